--- Saves and restores `math.random`, and the generators that the script made before its first step. A loop of the
--- user's may draw from them between `ddprt.trainer` and that step, in a resumed run too, so they are restored last.
local byte_of = require("ddprt.checkpoint.index").byte_of
local generator = require "ddprt.ffi.generator"
local pairs = require "ddprt.base.pairs"
local random = require "ddprt.ffi.random"

---@class ddprt.SavedRandomState
---@field random string its state in hexadecimal
---@field generators table<string, ddprt.Generator>

---@class ddprt.RandomState
---@field generators table<string, ddprt.Generator>? once the loop has begun
---@field package loaded? { random: string?, step: integer, states: table<string, ddprt.GeneratorState> }
local RandomState = {}
RandomState.__index = RandomState

--- Keeps what a checkpoint had, until `begin`.
---@param saved ddprt.SavedRandomState?
---@param step integer
---@param is_resized boolean
function RandomState:restore(saved, step, is_resized)
  self.loaded = { step = step, states = {} }
  if not saved then return end -- version 1 did not save them
  for name, loaded in pairs(saved.generators) do
    self.loaded.states[name] = generator.state(loaded)
  end
  self.loaded.random = not is_resized and saved.random or nil
end

--- Call it before the first step. It is safe to repeat.
function RandomState:begin()
  if self.generators then return end
  self.generators = generator.of_script()
  local loaded = self.loaded
  if not loaded then return end
  for name, own in pairs(self.generators) do
    if loaded.states[name] then generator.restore(loaded.states[name], own) end
  end
  if loaded.random then return random.restore((loaded.random:gsub("%x%x", byte_of))) end
  -- This seed is new to every rank. It differs by rank unless the script has seeded all ranks alike.
  random.seed(generator.key_of(random.state(), loaded.step))
end

---@return ddprt.SavedRandomState
function RandomState:saved()
  local drawn = {}
  for name, own in pairs(self.generators or {}) do
    drawn[name] = generator.state(own).draws > 0 and own or nil
  end
  local bytes = random.state()
  return { random = ("%02x"):rep(#bytes):format(bytes:byte(1, -1)), generators = drawn }
end

---@return ddprt.RandomState
return function()
  return setmetatable({}, RandomState)
end

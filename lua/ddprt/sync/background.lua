--- Reductions that outlive their call. Each runs in a coroutine that stops at its first wait for a collective, whether
--- or not that has arrived, and goes on only when its handle is waited for. So timing never reorders collectives.
local blame = require "ddprt.ffi.blame"
local collective = require "ddprt.ffi.collective"
local scheduler = require "ddprt.sync.scheduler"
local suspend = require "ddprt.ffi.suspend"

---@class ddprt.Reducing
---@field memory ddprt.Memory the policy's, for the bucket
---@field channel string|integer
---@field is_of_gradients boolean it works in the bucket's own buffer
---@field handle ddprt.Handle?
---@field is_done boolean?

---@class ddprt.Background
---@field package pending ddprt.Reducing[] in the order of their starts
local Background = {}
Background.__index = Background

--- Returns a function that runs `action` to its next wait and returns the handle waited for, or nil at its end.
---@param action fun()
---@return fun(): ddprt.Handle?
local function in_stages(action)
  local paused = scheduler.activity()
  local task = coroutine.create(function()
    local is_sound, problem = xpcall(action, blame.explain)
    return not is_sound and problem or nil
  end)
  return function()
    local outer = scheduler.activity()
    scheduler.leave(paused)
    suspend.background = task
    local _, yielded = coroutine.resume(task)
    suspend.background, paused = nil, scheduler.activity()
    scheduler.leave(outer)
    if coroutine.status(task) == "dead" then return yielded and error(yielded, 0) end
    if not collective.is_handle(yielded) then
      blame.raise_at(paused.site, "a hook must not call coroutine.yield: collectives suspend it by themselves")
    end
    return yielded
  end
end

--- Returns a handle whose `wait` gives `result`.
---@param reducing ddprt.Reducing
---@param action fun()
---@param result ddprt.Tensor
---@return ddprt.Handle
function Background:start(reducing, action, result)
  local stage = in_stages(action)
  -- The step's optimizer waits for whatever carries its flag.
  local function advance()
    if reducing.is_of_gradients then return stage() end
    return scheduler.without_flag(stage)
  end
  local awaited = advance()
  reducing.handle = collective.later(function()
    while awaited do
      awaited:wait()
      awaited = advance()
    end
    reducing.is_done = true
    return result
  end)
  table.insert(self.pending, reducing)
  return reducing.handle
end

--- Completes all reductions, or those that `is_wanted` picks.
---@param is_wanted? fun(reducing: ddprt.Reducing): boolean
function Background:complete(is_wanted)
  if #self.pending == 0 then return end
  local left = {}
  for _, reducing in ipairs(self.pending) do
    if not is_wanted or is_wanted(reducing) then reducing.handle:wait() end
    if not reducing.is_done then table.insert(left, reducing) end
  end
  self.pending = left
end

--- Completes a bucket's reduction on one channel, or on all.
---@param memory ddprt.Memory
---@param channel string|integer|nil
function Background:complete_channel(memory, channel)
  if #self.pending == 0 then return end
  self:complete(function(reducing)
    return reducing.memory == memory and (channel == nil or reducing.channel == channel)
  end)
end

---@return ddprt.Background
return function()
  return setmetatable({ pending = {} }, Background)
end

--- Random numbers that repeat with the run's seed, on any device.
local bit = require "bit"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local generator = {}

--- The run's seed.
generator.seed = 0

--- The first line that has drawn from the run's seed since `forget_uses`.
---@type string?
generator.first_use = nil

--- The run's seed, for something that cannot follow a later one.
---@return integer
function generator.use_seed()
  generator.first_use = generator.first_use or blame.site() or "the script"
  return generator.seed
end

--- Its whole state is plain values.
---@class ddprt.Generator
---@field package kind "shared"|"per_rank"
---@field package key integer
---@field package draws integer
local Generator = {}
Generator.__index = check.strict("a generator", Generator)

local KIND = check.one_of { "shared", "per_rank" }

local GOLDEN_RATIO = library.new("uint64_t", 0x9E3779B9) * 2 ^ 32 + 0x7F4A7C15

--- Hashes whole numbers and strings into a key that a Lua number holds.
---@param ... integer|string
---@return integer
function generator.key_of(...)
  local hash = library.new("uint64_t", 1)
  local function mix(value)
    hash = (hash + value + 1) * GOLDEN_RATIO
    hash = bit.bxor(hash, bit.rshift(hash, 29))
  end
  for _, part in ipairs { ... } do
    if type(part) == "string" then
      for index = 1, #part do
        mix(part:byte(index))
      end
    end
    mix(type(part) == "string" and #part or part)
  end
  return library.integer(bit.rshift(hash * GOLDEN_RATIO, 11))
end

---@param kind "shared"|"per_rank"
---@param key integer
---@return ddprt.Generator
function generator.with_key(kind, key)
  return setmetatable({ kind = kind, key = key, draws = 0 }, Generator)
end

---@alias ddprt.GeneratorState { kind: "shared"|"per_rank", key: integer, draws: integer }

---@param self ddprt.Generator
---@return ddprt.GeneratorState
function generator.state(self)
  return { kind = self.kind, key = self.key, draws = self.draws }
end

--- Gives the state to `self`, or else to a new generator.
---@param state ddprt.GeneratorState
---@param self ddprt.Generator?
---@return ddprt.Generator
function generator.restore(state, self)
  self = self or generator.with_key(state.kind, state.key)
  self.kind, self.key, self.draws = state.kind, state.key, state.draws
  return self
end

--- A part of a run in which new generators are numbered from 1 again. So a generator that only some ranks make, or that
--- a resumed run does not make again, cannot change the random streams of other parts.
---@class ddprt.GeneratorScope
---@field step integer
---@field name string which tells a step's scopes apart
---@field bucket integer? if it is not the one that is being worked on
---@field made? table<string, integer> how many of each kind each bucket has made

--- All that a script does outside its runs' steps.
---@type ddprt.GeneratorScope
local SCRIPT = { step = 0, name = "" }

---@return ddprt.GeneratorScope
local function current_scope()
  return task.current.rank_state.scope or SCRIPT
end

--- Returns the scope that it leaves.
---@param entered ddprt.GeneratorScope? by default the script's
---@return ddprt.GeneratorScope
function generator.enter(entered)
  local left, scope = current_scope(), entered or SCRIPT
  task.current.rank_state.scope = scope
  -- Two trainers that take turns are in the same step.
  if left ~= SCRIPT and scope ~= SCRIPT and left.step == scope.step then scope.made = scope.made or left.made end
  return left
end

--- Takes the scope's next stream. Returns a function that gives its key under a seed, and its name in the scope.
---@param kind "shared"|"per_rank"
---@return fun(seed: integer): integer
---@return string
function generator.next_stream(kind)
  local scope = current_scope()
  local made, step, name = scope.made or {}, scope.step, kind .. (scope.bucket or task.current.bucket) .. scope.name
  local number = (made[name] or 0) + 1
  scope.made, made[name] = made, number
  return function(seed)
    return generator.key_of(seed, step, name, number)
  end, kind .. " #" .. number
end

--- The streams of the script's generators that a job's seed may still change.
---@type table<ddprt.Generator, fun(seed: integer): integer>
local reseedable = setmetatable({}, { __mode = "k" })

--- How the script made each of its generators, and how many it had made by then.
---@type table<ddprt.Generator, { name: string, serial: integer }>
local of_script = setmetatable({}, { __mode = "k" })
local script_count = 0

--- A "shared" generator gives every rank the same values, and a "per_rank" one gives each its own. Without a seed, each
--- new generator has a stream of its own, which follows from the run's seed.
---@param kind "shared"|"per_rank"
---@param seed integer?
---@return ddprt.Generator
function generator.new(kind, seed)
  check.value("generator: the kind", kind, KIND)
  local key, stream, name
  if seed == nil then
    stream, name = generator.next_stream(kind)
    key = stream(generator.seed)
  else
    key = generator.key_of(check.value("generator: the seed", seed, check.whole))
  end
  local self = generator.with_key(kind, key)
  if current_scope() == SCRIPT then
    script_count = script_count + 1
    reseedable[self], of_script[self] = stream, { name = name or ("%s %d"):format(kind, seed), serial = script_count }
  end
  return self
end

--- The script's generators that have not drawn yet follow the new seed.
---@param seed integer
function generator.set_seed(seed)
  generator.seed = seed
  for self, stream in pairs(reseedable) do
    if self.draws == 0 then self.key = stream(seed) end
  end
end

--- The generators made so far keep their streams, whatever seed comes.
function generator.forget_uses()
  generator.first_use, reseedable = nil, setmetatable({}, { __mode = "k" })
end

--- New generators get the streams that a script's first ones do.
function generator.start_over()
  generator.forget_uses()
  SCRIPT.made = nil
end

--- The generators that the script has made and still holds, by names that they have in every run of it.
---@return table<string, ddprt.Generator>
function generator.of_script()
  if next(of_script) then collectgarbage() end
  local list, named = {}, {}
  for self in pairs(of_script) do
    list[#list + 1] = self
  end
  table.sort(list, function(a, b)
    return of_script[a].serial > of_script[b].serial
  end)
  local counts = {}
  for _, self in ipairs(list) do
    local name = of_script[self].name
    counts[name] = (counts[name] or 0) + 1
    named[counts[name] == 1 and name or ("%s (%d)"):format(name, counts[name])] = self
  end
  return named
end

--- The caller counts the draw once it has been made, so that a refused call leaves the generator as it was.
---@param self ddprt.Generator
---@return integer key
---@return integer draw
local function next_draw(self)
  if self.draws == 0 and reseedable[self] then generator.use_seed() end
  if self.kind == "shared" then return self.key, self.draws + 1 end
  return generator.key_of(self.key, task.current.rank_state.rank or job.rank()), self.draws + 1
end

--- For kernels that draw for themselves: returns `use(key, draw)`, and counts the draw unless that raises.
---@generic T
---@param self ddprt.Generator
---@param use fun(key: integer, draw: integer): T
---@return T
function generator.draw_with(self, use)
  local result = use(next_draw(self))
  self.draws = self.draws + 1
  return result
end

generator.kind = check.kind("a generator", function(value)
  return getmetatable(value) == Generator
end)

---@class ddprt.Generator
---@field uniform fun(self: ddprt.Generator, t: ddprt.Tensor, low: number?, high: number?): ddprt.Tensor
---@field normal fun(self: ddprt.Generator, t: ddprt.Tensor, mean: number?, deviation: number?): ddprt.Tensor
for name, distribution in pairs(library.constants { "uniform", "normal" }) do
  Generator[name] = function(self, filled, a, b)
    check.value(name .. ": what it fills", filled, tensor.kind)
    check.value(name .. ": a parameter", a or 0, check.number)
    check.value(name .. ": a parameter", b or 1, check.number)
    try(name, C.ddprt_fusable_random(filled, distribution, a or 0, b or 1, next_draw(self)))
    self.draws = self.draws + 1
    return filled
  end
end

--- Rounds floats to whole numbers in place: up with a probability of the fraction, and so without bias.
---@param rounded ddprt.Tensor
---@return ddprt.Tensor
function Generator:round(rounded)
  check.value("round: what it rounds", rounded, tensor.kind)
  try("round", C.ddprt_fusable_round_at_random(rounded, next_draw(self)))
  self.draws = self.draws + 1
  return rounded
end

--- A new i32 vector of `count` (by default all) distinct values from 0 to `population` - 1, in random order.
---@param population integer
---@param count integer?
---@param options? { device: string? }
---@return ddprt.Tensor
function Generator:sample(population, count, options)
  check.value("sample: the population", population, check.whole_between(0, 2 ^ 31 - 1))
  count = check.value("sample: the count", count or population, check.whole_between(0, population))
  local on = check.options("sample", options, { device = tensor.options.device }).device
  local positions = tensor.empty(count, "i32", on, "sample")
  try("sample", C.ddprt_tensor_sample(positions, population, next_draw(self)))
  self.draws = self.draws + 1
  return positions
end

--- A new i32 vector of `count` distinct values under `population`, in ascending order. The device draws them itself.
---@param population integer
---@param count integer
---@param options? { device: string? }
---@return ddprt.Tensor
function Generator:positions(population, count, options)
  check.value("positions: the population", population, check.whole_between(0, 2 ^ 31 - 1))
  check.value("positions: the count", count, check.whole_between(0, population))
  local on = check.options("positions", options, { device = tensor.options.device }).device
  local positions = tensor.empty(count, "i32", on, "positions")
  try("positions", C.ddprt_tensor_draw_positions(positions, population, next_draw(self)))
  self.draws = self.draws + 1
  return positions
end

--- A new i32 vector on the CPU: `count` entries, from `first` on, of the permutation that the next draw would choose.
---@param self ddprt.Generator
---@param population integer
---@param first integer
---@param count integer
---@return ddprt.Tensor
function generator.permutation_slice(self, population, first, count)
  local positions = tensor.empty(count, "i32", "cpu")
  try(nil, C.ddprt_permutation_slice(positions, first, population, next_draw(self)))
  return positions
end

--- A Lua number from 0 up to, but not including, 1.
---@return number
function Generator:number()
  return self:uniform(tensor.empty({}, "f32", "cpu")):item()
end

return generator

--- What the hooks' specs use on each rank: seeded gradients, comparisons, and a run that has no model.
local comm = require "ddprt.ffi.comm"
local ddprt = require "ddprt"
local declare = require "ddprt.declare"
local expect = require "spec.support.expect"
local new_stepper = require "ddprt.train.stepper"
local reference = require "spec.hooks.support.reference"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local kit = { reference = reference, refuses = expect.refusal }

--- Returns a function that gives whole numbers from `low` to `high`, the same in every process.
function kit.dice(seed)
  local state = seed * 7919 % 2147483646 + 1
  local function roll(low, high)
    state = state * 48271 % 2147483647
    return low + math.floor(state / 2147483647 * (high - low + 1))
  end
  for _ = 1, 5 do
    state = (state + roll(0, 2 ^ 30)) % 2147483646 + 1 -- so that near seeds part
  end
  return roll
end

--- Bell-shaped values of deviation about 1, which f32 holds exactly.
function kit.noise(count, seed)
  local roll = kit.dice(seed)
  return reference.list(count, function()
    return (roll(-2 ^ 20, 2 ^ 20) + roll(-2 ^ 20, 2 ^ 20) + roll(-2 ^ 20, 2 ^ 20)) / 2 ^ 20
  end)
end

--- Whole numbers from -8 to 8, whose sums are exact and full of ties.
function kit.whole_noise(count, seed)
  local roll = kit.dice(seed)
  return reference.list(count, function()
    return roll(-8, 8)
  end)
end

function kit.low_rank(rows, columns, rank, scale)
  local left, right =
    reference.rows_of(kit.noise(rows * rank, 1), rank), reference.rows_of(kit.noise(columns * rank, 2), rank)
  return reference.list(rows * columns, function(i)
    return (scale or 1) * reference.dot(left[math.floor((i - 1) / columns) + 1], right[(i - 1) % columns + 1])
  end)
end

function kit.flat(t)
  return t:view(-1):totable()
end

--- Fails unless the error's norm is within `tolerance` of the norm of `wanted`, or of `scale`. NaN fails.
function kit.close(wanted, got, tolerance, what, scale)
  local missed, norm = reference.norm(reference.add(got, wanted, -1)), scale or reference.norm(wanted)
  local is_close = missed <= tolerance * norm
  if not is_close then error(("%s: off by %g in a norm of %g"):format(what or "the result", missed, norm), 2) end
end

local Run = {}
Run.__index = Run

--- `shapes` is a list of {name, shape} in model order. `options` may have `bucket_mb`, `policy`, `optimizer` and `lr`.
function kit.run(hook, shapes, options)
  options = options or {}
  local self = setmetatable({ records = {}, views = {}, counts = {}, weights = {}, seeds = {} }, Run)
  self.stepper = new_stepper {
    parameters = reference.list(#shapes, function(index)
      return { name = shapes[index][1], shape = shapes[index][2] }
    end),
    hook = declare.as_hook("the hook", hook),
    policy = options.policy or {},
    optimizer = options.optimizer or ddprt.optim.sgd { lr = 1 },
    bucket_mb = options.bucket_mb or 25,
    listener = function(record)
      table.insert(self.records, record)
    end,
  }
  self.engine = self.stepper.engine
  for _, tensors in ipairs(self.engine.tensors) do
    for place, name in ipairs(tensors.names) do
      self.views[name], self.weights[name] = tensors.gradients[place], tensors.parameters[place]
    end
  end
  for index, entry in ipairs(shapes) do
    self.counts[entry[1]], self.seeds[entry[1]] = tensor.count_of(entry[2]), index
  end
  self.lr = options.lr or 1
  self.stepper:start(self.lr)
  return self
end

--- A step on the gradients that the buffers hold. Returns its record.
function Run:reduce()
  local engine, stepper = self.engine, self.stepper
  stepper:begin_step(1, self.lr)
  for index = 1, #engine.tensors do
    engine:bucket_ready(index)
    engine:advance()
  end
  stepper:update()
  stepper:end_step {}
  stepper:flush()
  return self.records[#self.records]
end

--- A step in which `gradient_of(name, rank, count)` gives each rank's gradients, by default noise. Returns, by name,
--- the results, which must be the same bits on all ranks; the exact means; and the lists of all ranks' gradients.
function Run:step(gradient_of)
  local world, results, means, given = ddprt.world(), {}, {}, {}
  gradient_of = gradient_of or self:drawn_from(kit.noise)
  for name, view in pairs(self.views) do
    given[name] = reference.list(world.size, function(index)
      return gradient_of(name, index - 1, self.counts[name])
    end)
    means[name] = reference.mean(given[name])
    view:copy(ddprt.tensor(given[name][world.rank + 1]))
  end
  self.record = self:reduce()
  for _, tensors in ipairs(self.engine.tensors) do
    local first = comm.overhead_broadcast(world, "rank 0's result", tensors.buffer:to "cpu")
    assert(values.to_bytes(first) == values.to_bytes(tensors.buffer:to "cpu"), "the ranks hold different bits")
  end
  for name, view in pairs(self.views) do
    results[name] = kit.flat(view)
  end
  return results, means, given
end

--- Gradients from `noise(count, seed)`, with a seed for this step and each rank and parameter.
function Run:drawn_from(noise)
  return function(name, rank, count)
    return noise(count, (#self.records * 10 + rank) * 100 + self.seeds[name])
  end
end

--- Runs `steps` steps of noise. Returns the results and the means, each by name and then by step.
function Run:history(steps)
  local results, means = {}, {}
  for step = 1, steps do
    local result, mean = self:step()
    for name in pairs(result) do
      results[name], means[name] = results[name] or {}, means[name] or {}
      results[name][step], means[name][step] = result[name], mean[name]
    end
  end
  return results, means
end

function Run:payload_bytes()
  local sum = 0
  for _, record in ipairs(self.records) do
    sum = sum + record.payload_bytes
  end
  return sum
end

--- A gradient function that gives every rank and parameter `list`.
function kit.always(list)
  return function()
    return list
  end
end

--- Returns `hook`, wrapped so that `states[index]` is its state for each bucket; and `states`.
function kit.watched(hook)
  local states = {}
  return function(bucket, state)
    states[bucket:index()] = state
    return hook(bucket, state)
  end, states
end

--- Fails unless `results` by step are PowerSGD's for `means`. f32 rounding compounds through Q, hence 2e-3.
function kit.follows_powersgd(means, results, columns, rank, error_feedback)
  assert.equal(rank, #reference.basis(reference.rows_of(results[1], columns)))
  assert.is_true(#means > 1)
  for step, wanted in pairs(reference.powersgd(means, results, columns, error_feedback)) do
    kit.close(wanted, results[step], 2e-3, "step " .. step)
  end
end

kit.SHAPES = {
  { "conv", { 16, 4, 3, 3 } },
  { "bias", { 16 } },
  { "wide", { 33, 130 } },
  { "tall", { 67, 19 } },
  { "tiny", { 2, 3 } },
  { "row", { 1, 100 } },
}

return kit

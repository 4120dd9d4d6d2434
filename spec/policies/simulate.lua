--- For the bodies of process.ranks: trains weights that start at zero on given gradients, with plain SGD.
local ddprt = require "ddprt"
local scripts = require "ddprt.cli.scripts"
local traffic = require "spec.support.traffic"

local simulate = { LR = 0.5 }

--- Whole numbers, so that sums are exact. Of each 20 scalars, 5 drift by `drift`, 14 only jitter and 1 never moves.
function simulate.drifting(drift)
  return function(step, rank, index)
    local hash = (step * 7919 + rank * 104729 + index * 1299709) % 1000003
    hash = hash * hash % 1000003
    hash = hash * (hash + 12345) % 1000003
    return index % 20 == 0 and 0 or hash % 33 - 16 + (index % 20 <= 5 and drift or 0)
  end
end

local function joined(model)
  local all = {}
  for _, parameter in ipairs(model) do
    for _, value in ipairs(parameter:tensor():view(-1):totable()) do
      all[#all + 1] = value
    end
  end
  return all
end

--- `case` has `steps`, and may have `policy` and `hook` (values or expressions), `shapes` (by default 200 scalars in
--- three buckets), `gradient(step, rank, index)`, `keys` of the job, and `finish`. Returns this rank's `weights`,
--- `payload` and `collectives` by step, the `final` weights, and the `trainer`.
function simulate.run(case)
  local rank, gradient = ddprt.world().rank, case.gradient or simulate.drifting(12)
  local model = { forward = function() end }
  for index, shape in ipairs(case.shapes or { { 30 }, { 70 }, { 10 }, { 90 } }) do
    model[index] = ddprt.nn.parameter(ddprt.zeros(shape))
  end
  local keys = {
    model = ddprt.nn.module(model),
    optimizer = ddprt.optim.sgd { lr = simulate.LR },
    bucket_mb = 2 ^ -12,
    policy = type(case.policy) == "string" and scripts.policy(case.policy) or case.policy,
    hook = type(case.hook) == "string" and scripts.hook(case.hook) or case.hook,
  }
  for name, value in pairs(case.keys or {}) do
    keys[name] = value
  end
  local result = { weights = {}, payload = {}, collectives = {}, trainer = ddprt.trainer(keys) }
  for step = 1, case.steps do
    local payload, collectives = traffic()
    result.trainer:step(function()
      local loss, done = 0, 0
      for _, parameter in ipairs(keys.model) do
        local gradients = {}
        for index = 1, parameter:tensor():numel() do
          gradients[index] = gradient(step, rank, done + index)
        end
        loss, done = (parameter * ddprt.tensor(gradients):view(parameter:shape())):sum() + loss, done + #gradients
      end
      return loss
    end)
    result.payload[step], result.collectives[step] = traffic() - payload, select(2, traffic()) - collectives
    result.weights[step] = joined(keys.model)
  end
  if case.finish then result.summary = result.trainer:finish() end
  result.final = joined(keys.model)
  return result
end

--- Returns the policy, and a list by step that gets what its `on_step` logs.
function simulate.logging(policy)
  local on_step, lines = policy.on_step, {}
  function policy.on_step(run, state)
    lines[run.step] = {}
    local function log(name, value)
      lines[run.step][name] = value
    end
    return on_step(setmetatable({ log = log }, { __index = run }), state)
  end
  return policy, lines
end

--- The weights that exact averaging gives after `steps`.
function simulate.exact(steps, count, gradient)
  local ranks, weights = ddprt.world().size, {}
  gradient = gradient or simulate.drifting(12)
  for index = 1, count do
    weights[index] = 0
    for step = 1, steps do
      for rank = 0, ranks - 1 do
        weights[index] = weights[index] - simulate.LR * gradient(step, rank, index) / ranks
      end
    end
  end
  return weights
end

--- Whether all ranks hold the same numbers.
function simulate.is_shared(numbers)
  local mine = ddprt.tensor(numbers, { device = "cpu" })
  return ddprt.world():allreduce(mine:clone(), "max"):eq(ddprt.world():allreduce(mine, "min")):min() == 1
end

return simulate

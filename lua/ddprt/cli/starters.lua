--- The files that `ddprt new` writes, by kind.
local starters = {}

starters.hook = [[
-- A hook leaves the ranks' mean gradient, or an estimate of it, in bucket:buffer().
-- This one sends each rank's largest values, and keeps the rest for later steps.
local ddprt = require "ddprt"

local RATIO = ddprt.args.ratio or 0.05 -- try --set ratio=0.01

---@param bucket ddprt.Bucket
return function(bucket)
  local g, comm = bucket:buffer(), bucket:comm()
  local residual = bucket:residual() -- starts as zeros, and lasts the run

  -- Choose what to send. Methods such as add and scatter work in place.
  local values, positions = residual:add(g):topk(math.ceil(RATIO * g:numel()), { magnitude = true })
  residual:scatter(positions, 0)

  -- Every rank must make the same collectives, in the same order.
  -- `equal` saves a round trip: leave it out if the ranks may send different counts.
  local all_values = comm:allgather(values, { equal = true })
  local all_positions = comm:allgather(positions, { equal = true })

  g:fill(0)
  for index = 1, comm.size do
    g:scatter_add(all_positions[index], all_values[index])
  end
  g:div(comm.size)
end
]]

starters.policy = [[
-- A policy decides when the ranks synchronise. Every rank must take the same decisions.
-- Under this one they train apart, and average what has changed every few steps.
local ddprt = require "ddprt"

local PERIOD = ddprt.args.period or 8 -- try --set period=32

-- bucket:reduce goes through the hook, so --hook compresses the change.
---@param bucket ddprt.Bucket
local function average(bucket)
  local weights = bucket:weights()
  local anchor = bucket:state().anchor ---@type ddprt.Tensor
  weights:copy(anchor:add(bucket:reduce(weights:clone():sub(anchor))))
end

---@type ddprt.Policy
return {
  -- The anchor is the weights as they were when the ranks last agreed.
  on_start = function(run)
    for _, bucket in ipairs(run.buckets) do
      bucket:state().anchor = bucket:weights():clone()
    end
  end,

  -- Without this function, every gradient would be averaged.
  on_gradients = function() end,

  -- After the optimizer.
  on_weights = function(bucket)
    if bucket:step() % PERIOD == 0 then average(bucket) end
  end,

  -- A run that ends between two averagings ends with one more.
  on_finish = function(run)
    if not run.is_ending or run.step % PERIOD == 0 then return end
    for _, bucket in ipairs(run.buckets) do
      average(bucket)
    end
  end,
}
]]

starters.optimizer = [[
-- An optimizer updates bucket:weights() from the gradients in bucket:buffer().
-- This one is Signum: it moves every weight by the rate, against the sign of its momentum.
local ddprt = require "ddprt"

return ddprt.optimizer {
  name = "signum",
  options = { lr = { default = 0.0003 }, momentum = { default = 0.9 } },
  make = function(options)
    ---@param bucket ddprt.Bucket
    return function(bucket, state)
      local g = bucket:buffer()
      state.velocity = state.velocity or ddprt.zeros_like(g) -- `state` is this bucket's, and checkpoints hold it
      state.velocity:mul(options.momentum):add(g)
      bucket:weights():sub(g:copy(state.velocity):sign(), bucket:lr())
    end
  end,
}
]]

starters.method = [[
-- A method joins a hook, a policy and an optimizer. Each is optional, and replaces the job's.
-- Under this one the ranks train apart with AdamW, and now and then share their largest changes.
local ddprt = require "ddprt"

local PERIOD = ddprt.args.period or 8 -- try --set period=32

---@type ddprt.Method
return {
  hook = ddprt.hooks.topk { ratio = 0.1 }, -- or a function of your own: see `ddprt new hook`
  policy = ddprt.policies.local_sgd { period = PERIOD },
  optimizer = ddprt.optim.adamw { lr = ddprt.args.lr or 0.001 }, -- for --set lr=, and --sweep lr= in compare
}
]]

starters.job = [[
-- A job is a model, its data and an optimizer. Options such as --hook and --epochs replace its keys.
local ddprt = require "ddprt"
local nn = ddprt.nn

---@type ddprt.Job
return {
  model = nn.sequential {
    nn.flatten(),
    nn.linear(784, 256),
    nn.relu(),
    nn.linear(256, 10),
  },
  data = ddprt.data.fashion_mnist(),
  optimizer = ddprt.optim.sgd { lr = ddprt.args.lr or 0.02, momentum = 0.9 }, -- try --set lr=0.05
  hook = ddprt.hooks.allreduce(), -- `ddprt list` shows the others
  epochs = 3,
  batch_size = 64, -- for each rank
}
]]

return starters

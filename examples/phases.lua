-- The perceptron of mlp.lua in three phases: exact averaging, PowerSGD, and adaptive frequency once the loss flattens.
--   ddprt train -n 2 examples/phases.lua
-- --set warmup=N and --set window=N change the first phase's steps, and those over which the loss is averaged.
local ddprt = require "ddprt"
local job = require "mlp"

local WARMUP, WINDOW = ddprt.args.warmup or 100, ddprt.args.window or 100

-- Whether this rank's loss fell by less than 5% from one window to the next. One rank's word ends the phase for all.
local function has_flattened(run, state)
  state.sum, state.count = (state.sum or 0) + run.loss, (state.count or 0) + 1
  if state.count < WINDOW then return false end
  local earlier = state.earlier or math.huge
  state.earlier, state.sum, state.count = state.sum, 0, 0
  return state.earlier > 0.95 * earlier
end

job.policy = ddprt.policies.phases {
  { steps = WARMUP, hook = ddprt.hooks.allreduce() },
  { ends = has_flattened, hook = ddprt.hooks.powersgd { rank = 2 } },
  { policy = ddprt.policies.adaptive_frequency { period = 8 } },
}

return job

--- The schedule that the periodic policies share: an exact warm-up, and then an averaging every so many steps. It keeps
--- `began`, `warm_until`, `period`, `due` and `averagings` in the policy's state, and counts from the policy's start.
local ddprt = require "ddprt"
local check = ddprt.check

local periodic = {}

periodic.WARMUP = { default = 0, kind = check.whole, help = "steps of exactly averaged gradients at the start" }
periodic.PERIOD = {
  kind = check.either(check.count, check.callable),
  default = 8,
  help = "steps between averagings, or a function(run, state) that returns them",
}

local EXACT = { hook = ddprt.hooks.allreduce.make(), channel = "warmup" }

---@param period integer|fun(run: ddprt.Run, state: table): integer
---@param run ddprt.Run
---@param state table
---@return integer
local function next_period(period, run, state)
  if type(period) == "number" then return period end
  local answer = period(run, state)
  if run.comm.rank == 0 and not check.count.test(answer) then
    local format = "period must return %s, but at step %d it returned %s"
    check.fail(format:format(check.count.expected, run.step, check.show(answer)), period)
  end
  return run.agree(run.comm.rank == 0 and answer or 0)
end

---@param run ddprt.Run
---@param state table
---@param options { period: any, warmup: integer }
function periodic.start(run, state, options)
  state.began, state.warm_until, state.averagings = run.step, run.step + options.warmup, 0
  state.period = next_period(options.period, run, state)
  state.due = state.warm_until + state.period
end

--- An `on_gradients` that averages during the warm-up. Returns whether it did.
---@param bucket ddprt.Bucket
---@param state table
---@return boolean
function periodic.warm_up(bucket, state)
  local is_warming = bucket:step() <= state.warm_until
  if is_warming then bucket:reduce(EXACT) end
  return is_warming
end

--- If the warm-up ends in this step, calls `anchor` on each bucket, whose weights are then the same on all ranks.
---@param run ddprt.Run
---@param state table
---@param anchor fun(bucket: ddprt.Bucket)
function periodic.after_warmup(run, state, anchor)
  if run.step ~= state.warm_until then return end
  -- An earlier phase may have left the optimizers' states different, and then the warm-up has made the weights differ.
  if state.began > 0 and run.step > state.began then run.average_replicas() end
  for _, bucket in ipairs(run.buckets) do
    anchor(bucket)
  end
end

--- Plans the next averaging. Call it after each one.
---@param run ddprt.Run
---@param state table
---@param options { period: any }
function periodic.advance(run, state, options)
  state.averagings = state.averagings + 1
  state.period = next_period(options.period, run, state)
  state.due = run.step + state.period
end

--- Whether the run ends between two averagings, and so needs one more. At the end of a phase, `phases` averages.
---@param run ddprt.Run
---@param state table
---@return boolean
function periodic.needs_last_round(run, state)
  return run.is_ending and run.step > state.due - state.period
end

--- An `on_resize` that accepts rank 0's state. Only what a `period` function stored there can differ between ranks,
--- and only rank 0's period counts.
function periodic.on_resize() end

return periodic

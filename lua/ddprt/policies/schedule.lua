--- The clock that the periodic policies share: an exact warm-up, and then an averaging every so many steps. It keeps
--- `began`, `warm_until`, `period`, `due` and `averagings` in the policy's state, and counts from the policy's start.
local allreduce = require "ddprt.hooks.allreduce"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

local schedule = {}

schedule.WARMUP = { kind = check.whole, default = 0, help = "steps of exactly averaged gradients at the start" }
schedule.PERIOD = {
  kind = check.either(check.count, check.callable),
  default = 8,
  help = "steps between averagings, or a function(run, state) that returns them",
}

local EXACT = { hook = allreduce(), channel = "warmup" }

---@param period integer|fun(run: ddprt.Run, state: table): integer
---@param run ddprt.Run
---@param state table
---@return integer
local function ask(period, run, state)
  if type(period) == "number" then return period end
  local answer = period(run, state)
  if run.comm.rank == 0 and not check.count.test(answer) then
    local format = "period must return %s, but at step %d it returned %s"
    blame.raise_at(blame.origin(period), format, check.count.expected, run.step, check.show(answer))
  end
  return run.agree(run.comm.rank == 0 and answer or 0)
end

---@param run ddprt.Run
---@param state table
---@param options { period: any, warmup: integer }
function schedule.start(run, state, options)
  state.began, state.warm_until, state.averagings = run.step, run.step + options.warmup, 0
  state.period = ask(options.period, run, state)
  state.due = state.warm_until + state.period
end

--- An `on_gradients` that averages during the warm-up. Returns whether it did.
---@param bucket ddprt.Bucket
---@param state table
---@return boolean
function schedule.warm_up(bucket, state)
  local is_warming = bucket:step() <= state.warm_until
  if is_warming then bucket:reduce(EXACT) end
  return is_warming
end

--- The buckets, if the warm-up ends now, with weights that the ranks share; or else none.
---@param run ddprt.Run
---@param state table
---@return ddprt.Bucket[]
function schedule.buckets_to_anchor(run, state)
  if run.step ~= state.warm_until then return {} end
  -- A policy that ran before this one may have left the optimizers' states apart, and so now the weights.
  if state.began > 0 and run.step > state.began then run.average_replicas() end
  return run.buckets
end

--- Comes after each averaging.
---@param run ddprt.Run
---@param state table
---@param options { period: any }
function schedule.advance(run, state, options)
  state.averagings = state.averagings + 1
  state.period = ask(options.period, run, state)
  state.due = run.step + state.period
end

--- The buckets, if the run ends between two averagings, and so with one more; or else none. A phase's switch averages
--- exactly instead.
---@param run ddprt.Run
---@param state table
---@return ddprt.Bucket[]
function schedule.buckets_to_finish(run, state)
  return run.is_ending and run.step > state.due - state.period and run.buckets or {}
end

return schedule

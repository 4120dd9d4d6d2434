--- What an engine shares with all its buckets.
local builtin = require "ddprt.builtin"
local contributions = require "ddprt.sync.contributions"
local new_background = require "ddprt.sync.background"
local new_replicas = require "ddprt.sync.replicas"
local new_traffic = require "ddprt.sync.traffic"
local tensor = require "ddprt.ffi.tensor"
local weighting = require "ddprt.sync.weighting"

--- What starts afresh in each step. The tables are by bucket.
---@class ddprt.StepState
---@field keeps_update table<integer, boolean>
---@field is_reduced table<integer, boolean> whether all its gradients were, over all ranks
---@field is_averaged table<integer, boolean> whether any were, over any ranks
---@field unused table<integer, table<string, boolean>?> the parameters that must not move
---@field reduced_versions table<integer, number> of the buffer, after its last reduction
---@field early_weights table<integer, number> what the gradients were multiplied by before `on_gradients`
---@field stage "gradients"|"optimizer"|false which of the step's parts is under way, if it has gradients
---@field only_reduces boolean whether `on_gradients` is the default
---@field is_reducing boolean whether a hook is running
---@field is_recording boolean whether the rollback is, when the scheduler's coroutine goes on
---@field differing_calls integer of hooks that leave the replicas different on purpose
---@field has_carried_flag boolean whether the last bucket so far had a collective of all ranks
---@field has_sent_flag boolean whether it had one for the flag alone
---@field has_hidden_average boolean whether the ranks have joined over something other than the buffer
---@field has_waited boolean whether `on_gradients` has waited for an asynchronous reduction
---@field async_comm ddprt.Comm|false of the last that it has started

---@class ddprt.Shared: ddprt.StepState
---@field flag ddprt.Tensor up if something to be reduced in this step was not finite
---@field late_flag ddprt.Tensor the same, for the results of reductions that may outlive their step
---@field has_screened boolean whether a flag may have gone up since it was last read
---@field hook ddprt.Hook the job's
---@field has_called_hook boolean in the run so far
---@field streak integer see weighting.first_streak
---@field has_optimizer_met boolean whether the optimizer's last update had a collective of all ranks
---@field is_last_step boolean whether the run is known to end with this step, and the policy can put work off
---@field has_put_off boolean whether it has, until a step that follows after all
---@field background ddprt.Background
---@field contributions ddprt.Contributions
---@field error_meter ddprt.ErrorMeter
---@field measure_every integer?
---@field replicas ddprt.Replicas
---@field traffic ddprt.Traffic
local Shared = {}
Shared.__index = Shared

---@param policy ddprt.Policy which `--watch` may have changed
function Shared:begin_step(policy)
  self.keeps_update, self.is_reduced, self.is_averaged, self.unused = {}, {}, {}, {}
  self.reduced_versions, self.early_weights = {}, {}
  self.stage = false ---@type "gradients"|"optimizer"|false
  self.only_reduces, self.is_reducing, self.is_recording = builtin.only_reduces(policy), false, true
  self.differing_calls, self.has_carried_flag, self.has_sent_flag = 0, false, false
  self.has_hidden_average, self.has_waited, self.async_comm = false, false, false
  self.flag:fill(0)
  self.traffic:count(false) -- an error may have ended the last step
  self.contributions:begin_step()
end

---@param options ddprt.EngineOptions
---@param run ddprt.Run
---@param buckets ddprt.Contents[]
---@param error_meter ddprt.ErrorMeter
---@return ddprt.Shared
return function(options, run, buckets, error_meter)
  local self = setmetatable({
    flag = tensor.empty({}, "i32"),
    late_flag = tensor.empty({}, "i32"):fill(0),
    has_screened = false,
    hook = options.hook,
    has_called_hook = false,
    streak = weighting.first_streak(options.policy),
    has_optimizer_met = false,
    is_last_step = false,
    has_put_off = false,
    contributions = contributions.new(buckets),
    error_meter = error_meter,
    measure_every = options.measure_error,
    replicas = new_replicas(run, buckets, options.checks_replicas or false),
    traffic = new_traffic(),
  }, Shared)
  self.background = new_background(run, self)
  self:begin_step(options.policy)
  return self
end

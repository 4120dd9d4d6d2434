--- The state that an engine shares with its buckets.
local new_background = require "ddprt.sync.background"
local new_contributions = require "ddprt.sync.contributions"
local new_error_meter = require "ddprt.sync.error_meter"
local new_replicas = require "ddprt.sync.replicas"
local new_rollback = require "ddprt.sync.rollback"
local new_timer = require "ddprt.sync.timer"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local weighting = require "ddprt.sync.weighting"

---@class ddprt.Task
---@field stage "gradients"|"optimizer"|nil the part of the step that it runs, if that has gradients

--- What starts afresh in each step. The tables are by bucket.
---@class ddprt.StepState
---@field keeps_update table<integer, boolean>
---@field is_reduced table<integer, boolean> whether all its gradients were, over all ranks
---@field is_averaged table<integer, boolean> whether any were, over any ranks
---@field unused table<integer, table<string, boolean>?> the parameters that must not move
---@field reduced_versions table<integer, number> of the buffer, after its last reduction
---@field early_weights table<integer, number> what the gradients were multiplied by before `on_gradients`
---@field only_reduces boolean whether the policy has no `on_gradients`
---@field differing_calls integer of hooks that leave the replicas different on purpose
---@field has_carried_flag boolean whether the last bucket so far had a collective of all ranks
---@field has_sent_flag boolean whether it had one for the flag alone
---@field has_indirect_average boolean whether the ranks have reduced something other than the buffer
---@field async_comm ddprt.Comm? of the last asynchronous reduction that `on_gradients` has started

---@class ddprt.Context: ddprt.StepState
---@field comm ddprt.Comm
---@field tensors ddprt.BucketTensors[]
---@field hook ddprt.Hook the job's
---@field policy ddprt.Policy
---@field run ddprt.Run
---@field state table the policy's
---@field nodes ddprt.StateNode[] the policy's state for each bucket, with its hooks'
---@field task ddprt.Task runs all but `on_gradients`
---@field flag ddprt.Tensor up if something to be reduced in this step was not finite
---@field late_flag ddprt.Tensor the same, for the results of reductions that may outlive their step
---@field may_have_flagged boolean whether a flag may have gone up since it was last read
---@field has_called_hook boolean in the run so far
---@field averaging_steps integer see `weighting.first_averaging_steps`
---@field optimizer_communicates boolean whether its last update had a collective of all ranks
---@field is_optimizer_guarded boolean?
---@field measure_every integer?
---@field host_weights ddprt.HostWeights?
---@field late_unused table<string, boolean>? this rank's, from a host that learns of them during backward
---@field observers { filled: fun(index: integer)?, reduced: fun()? } called outside the times
---@field background ddprt.Background
---@field contributions ddprt.Contributions
---@field error_meter ddprt.ErrorMeter
---@field guard ddprt.Guard? for a host that lets a GPU decide on skipping
---@field replicas ddprt.Replicas
---@field rollback ddprt.Rollback
---@field timer ddprt.StepTimer
---@field traffic ddprt.Traffic of hooks, policies and optimizers, and not the script's own
local Context = {}
Context.__index = Context

function Context:begin_step()
  self.keeps_update, self.is_reduced, self.is_averaged, self.unused = {}, {}, {}, {}
  self.reduced_versions, self.early_weights = {}, {}
  self.only_reduces = self.policy.on_gradients == nil -- `--watch` may have changed it
  self.differing_calls, self.has_carried_flag, self.has_sent_flag = 0, false, false
  self.has_indirect_average, self.async_comm = false, nil
  self.flag:fill(0)
  self.contributions:begin_step()
end

--- How many collectives all ranks have made. It leaves out the late ones of asynchronous reductions, since a checkpoint
--- would move those to another step.
---@return integer
function Context:world_collectives()
  return self.task.rank_state.world_collectives - self.background.late_collectives
end

---@param options ddprt.EngineOptions
---@param run ddprt.Run
---@return ddprt.Context
return function(options, run)
  local timer, traffic = new_timer(options.comm), { payload = 0, link = 0, host = 0 }
  local self = setmetatable({
    comm = options.comm,
    tensors = options.tensors,
    hook = options.hook,
    policy = options.policy,
    run = run,
    state = {},
    nodes = {},
    task = task.new(options.comm._rank_state, options.device),
    flag = tensor.empty({}, "i32", options.device),
    late_flag = tensor.empty({}, "i32", options.device):fill(0),
    may_have_flagged = false,
    has_called_hook = false,
    averaging_steps = weighting.first_averaging_steps(options.policy),
    optimizer_communicates = false,
    measure_every = options.measure_error,
    host_weights = options.host_weights,
    observers = {},
    background = new_background(run, traffic),
    contributions = new_contributions(options.tensors),
    error_meter = new_error_meter(timer),
    replicas = new_replicas(run, options),
    rollback = new_rollback(),
    timer = timer,
    traffic = traffic,
  }, Context)
  self.task.journal = self.rollback.journal
  self:begin_step()
  return self
end

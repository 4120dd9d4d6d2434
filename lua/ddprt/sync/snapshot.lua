--- All that an engine carries from one step to the next, but for the weights.
local pairs = require "ddprt.base.pairs"

local snapshot = {}

local RUN_FIELDS = { "step", "epoch", "lr", "seconds", "sync_seconds", "loss", "skipped", "planned_steps" }

---@class ddprt.Snapshot
---@field run table<string, any>
---@field policy table?
---@field buckets ddprt.StateNode[]?

--- Every rank calls it, between two steps. It copies no state, and the run goes on as if it had not been taken.
---@param engine ddprt.Engine
---@return ddprt.Snapshot
function snapshot.take(engine)
  engine:complete()
  local run, context = {}, engine.context
  for _, name in ipairs(RUN_FIELDS) do
    run[name] = engine.run[name]
  end
  -- These keys are part of the checkpoints' format.
  run.are_replicas_equal, run.is_excused = context.replicas.are_equal, context.replicas.may_differ
  run.has_called_hook, run.has_optimizer_met = context.has_called_hook, context.optimizer_communicates
  run.payload_bytes, run.link_bytes, run.host_bytes =
    context.traffic.payload, context.traffic.link, context.traffic.host
  run.streak, run.has_put_off = context.averaging_steps, engine.run.is_last_step
  return { run = run, policy = context.state, buckets = context.nodes }
end

--- Buckets hold their state nodes, so those are filled in place.
---@param nodes ddprt.StateNode[]
---@param saved ddprt.StateNode[]?
function snapshot.refill(nodes, saved)
  for index, node in ipairs(saved or {}) do
    for name, field in pairs(node) do
      nodes[index][name] = field
    end
  end
end

--- For an engine that has not started. What `saved` lacks stays fresh.
---@param engine ddprt.Engine
---@param saved ddprt.Snapshot
function snapshot.restore(engine, saved)
  local context, run = engine.context, saved.run
  for _, name in ipairs(RUN_FIELDS) do
    engine.run[name] = run[name]
  end
  -- Checkpoints of format version 1 have none of these.
  context.replicas.are_equal, context.replicas.may_differ = run.are_replicas_equal or false, run.is_excused or false
  context.has_called_hook, context.optimizer_communicates = run.has_called_hook ~= false, run.has_optimizer_met or false
  context.traffic.payload, context.traffic.link = run.payload_bytes or 0, run.link_bytes or 0
  context.traffic.host = run.host_bytes or 0
  if saved.policy then
    context.state, context.averaging_steps = saved.policy, run.streak or context.averaging_steps
    engine.run.is_last_step = run.has_put_off or false
  end
  snapshot.refill(context.nodes, saved.buckets)
end

return snapshot

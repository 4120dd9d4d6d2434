--- All that an engine carries from one step to the next, but for the weights.
local buckets = require "ddprt.sync.bucket"
local job = require "ddprt.ffi.job"

local snapshot = {}

local RUN_FIELDS = { "step", "epoch", "lr", "seconds", "sync_seconds", "loss", "skipped", "planned_steps" }

---@class ddprt.Snapshot
---@field run table<string, any>
---@field policy table?
---@field buckets ddprt.Memory[]?
---@field optimizer ddprt.Memory[]?
---@field stop { is_stopped: boolean, unsent: integer[], in_flight: integer[] }?

---@param engine ddprt.Engine
---@return ddprt.Memory[]
local function optimizer_memories(engine)
  local memories = {}
  for index, bucket in ipairs(engine.optimizer_buckets) do
    memories[index] = select(3, buckets.insides(bucket))
  end
  return memories
end

--- Every rank calls it, between two steps. It copies no state, and the run goes on as if it had not been taken.
---@param engine ddprt.Engine
---@return ddprt.Snapshot
function snapshot.take(engine)
  engine.shared.background:complete()
  engine.report:tell_all()
  local run, stop = {}, engine.report:stops()
  for _, name in ipairs(RUN_FIELDS) do
    run[name] = engine.run[name]
  end
  local shared = engine.shared
  run.are_replicas_equal, run.is_excused = shared.replicas.are_equal, shared.replicas.is_excused
  run.has_called_hook, run.payload_bytes, run.link_bytes =
    shared.has_called_hook, shared.traffic.payload, shared.traffic.link
  run.streak, run.has_put_off, run.has_optimizer_met = shared.streak, shared.has_put_off, shared.has_optimizer_met
  stop.is_stopped = engine.is_stopped
  local optimizer = optimizer_memories(engine)
  return { run = run, stop = stop, policy = engine.state, buckets = engine.memories, optimizer = optimizer }
end

--- Buckets hold their memories, so those are refilled.
---@param memories ddprt.Memory[]
---@param saved ddprt.Memory[]?
local function refill(memories, saved)
  for index, memory in ipairs(saved or {}) do
    for name, field in pairs(memory) do
      memories[index][name] = field
    end
  end
end

--- For an engine that has not started. What `saved` lacks stays fresh.
---@param engine ddprt.Engine
---@param saved ddprt.Snapshot
function snapshot.restore(engine, saved)
  for _, name in ipairs(RUN_FIELDS) do
    engine.run[name] = saved.run[name]
  end
  -- The first release saved none of these.
  local shared, run = engine.shared, saved.run
  shared.replicas.are_equal, shared.replicas.is_excused = run.are_replicas_equal or false, run.is_excused or false
  shared.has_optimizer_met = run.has_optimizer_met or false
  if saved.policy then
    shared.streak, shared.has_put_off = run.streak or shared.streak, run.has_put_off or false
  end
  shared.has_called_hook = run.has_called_hook ~= false
  shared.traffic.payload, shared.traffic.link = run.payload_bytes or 0, run.link_bytes or 0
  engine.state = saved.policy or engine.state
  refill(engine.memories, saved.buckets)
  refill(optimizer_memories(engine), saved.optimizer)
  if saved.stop then
    engine.is_stopped = saved.stop.is_stopped
    engine.report:restore(saved.stop)
  end
  job.set_position(engine.run.step, 0)
end

return snapshot

--- Clips an engine's reduced gradients, and runs an optimizer that is written in Lua on its buckets.
local callback = require "ddprt.sync.callback"
local new_bucket = require "ddprt.sync.policy_bucket"
local optimizer_bucket = require "ddprt.sync.optimizer_bucket"
local optimizers = require "ddprt.declare.optimizers"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local unused = require "ddprt.sync.unused"

---@class ddprt.OptimizerRunner
---@field buckets ddprt.Bucket[]
---@field nodes ddprt.StateNode[]
---@field is_guarded boolean whether it may run in a step that is skipped
---@field package engine ddprt.Engine
---@field package optimizer ddprt.Optimizer
---@field package clip_norm number?
local Runner = {}
Runner.__index = Runner

--- Scales the buckets' gradients down to a joint norm of `most`, if theirs is more. Returns what it was, or a function
--- that waits for that.
---@param context ddprt.Context
---@param indexes integer[]
---@param most number
---@return number|fun(): number
local function clip(context, indexes, most)
  local norms, total = tensor.empty(#indexes, "f64"), tensor.empty({}, "f64")
  for position, index in ipairs(indexes) do
    context.tensors[index].buffer:norm(2, { out = norms:narrow(1, position - 1, 1) }):close()
  end
  for _, index in ipairs(indexes) do
    training.clip(context.tensors[index].buffer, total, norms, most)
  end
  local norm = context.guard and context.guard.readout:read(total) or total:item()
  norms:close()
  total:close()
  return norm
end

---@param self ddprt.OptimizerRunner
---@param index integer
local function update_bucket(self, index)
  local context, bucket = self.engine.context, self.buckets[index]
  local started, before, tensors = spans.now(), context:world_collectives(), context.tensors[index]
  local saved = context.unused[index] and unused.save_weights(tensors, context.unused[index])
  task.set_position(context.run.step, index)
  callback.call("optimizer", self.optimizer, bucket, bucket:state())
  context.optimizer_communicates = context:world_collectives() > before
  local names = context.unused[index] or {} -- fewer by now, if the optimizer has reduced the gradients
  if context.optimizer_communicates and not context.is_averaged[index] then -- it has the other ranks' gradients too
    context.contributions:join(index, context.comm)
    names = context.contributions:unused(index)
  end
  if saved then unused.restore_weights(tensors, saved, names) end
  spans.add("optimizer", index, started)
end

--- Comes between the engine's `finish_reductions`, which returns `indexes`, and its `after_update`.
---@param indexes integer[]
function Runner:update(indexes)
  local context = self.engine.context
  local own = context.task
  task.switch(own)
  if self.clip_norm and #indexes > 0 then self.engine.logged.gradient_norm = clip(context, indexes, self.clip_norm) end
  own.stage, own.seconds = "optimizer", 0
  for _, index in ipairs(indexes) do
    if context.guard and context.guard.guarding then
      context.guard:run(self.nodes[index], self.optimizer, update_bucket, self, index)
    else
      update_bucket(self, index)
    end
  end
  context.timer.after_backward = context.timer.after_backward + own.seconds
  own.stage, own.seconds = nil, nil
end

---@param engine ddprt.Engine
---@param optimizer ddprt.Optimizer
---@param clip_norm number?
---@return ddprt.OptimizerRunner
return function(engine, optimizer, clip_norm)
  local self = { engine = engine, optimizer = optimizer, clip_norm = clip_norm, buckets = {}, nodes = {} }
  for index = 1, #engine.tensors do
    self.buckets[index], self.nodes[index] = new_bucket(engine.context, index)
  end
  self.is_guarded = optimizers.is_guarded(optimizer)
  engine.optimizer_nodes, engine.context.is_optimizer_guarded = self.nodes, self.is_guarded
  function engine.context.optimizer_state(index)
    engine:settle()
    return optimizer_bucket.tensors_of(self.optimizer, self.buckets[index])
  end
  return setmetatable(self, Runner)
end

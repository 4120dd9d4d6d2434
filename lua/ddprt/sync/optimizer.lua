--- Clips an engine's reduced gradients, and runs an optimizer that is written in Lua on its buckets.
local callback = require "ddprt.sync.callback"
local new_bucket = require "ddprt.sync.policy_bucket"
local optimizer_bucket = require "ddprt.sync.optimizer_bucket"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local unused = require "ddprt.sync.unused"

---@class ddprt.OptimizerRunner
---@field buckets ddprt.Bucket[]
---@field nodes ddprt.StateNode[]
---@field package engine ddprt.Engine
---@field package optimizer ddprt.Optimizer
---@field package clip_norm number?
local Runner = {}
Runner.__index = Runner

--- Scales the buckets' gradients down to a joint norm of `most`, if theirs is more. Returns what it was.
---@param context ddprt.Context
---@param indexes integer[]
---@param most number
---@return number
local function clip(context, indexes, most)
  local norms, total = tensor.empty(#indexes, "f64"), 0
  for position, index in ipairs(indexes) do
    context.tensors[index].buffer:norm(2, { out = norms:narrow(1, position - 1, 1) })
  end
  for _, norm in ipairs(norms:totable()) do -- the only wait for the device
    total = total + norm ^ 2
  end
  total = math.sqrt(total)
  if total > most then
    for _, index in ipairs(indexes) do
      context.tensors[index].buffer:mul(most / total)
    end
  end
  return total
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
    update_bucket(self, index)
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
  engine.optimizer_nodes = self.nodes
  function engine.context.optimizer_state(index)
    return optimizer_bucket.tensors_of(self.optimizer, self.buckets[index])
  end
  return setmetatable(self, Runner)
end

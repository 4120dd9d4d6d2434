--- What a hook, a policy or an optimizer sees of a bucket.
local blame = require "ddprt.base.blame"
local callback = require "ddprt.sync.callback"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local residuals = require "ddprt.sync.residuals"
local slices = require "ddprt.sync.slices"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

--- All that one hook keeps for one bucket. Wrappers and channels make a tree of these, of plain values and tensors.
---@class ddprt.StateNode
---@field round integer
---@field names string[]? of the parameters that the hook last had
---@field state table
---@field inner table<string|number, ddprt.StateNode>
---@field deferred ddprt.Tensor? a policy's: what to add to the next gradient

--- Gets what a hook sent, and that hook's state.
---@alias ddprt.OnSent fun(sent: ddprt.Tensor, state: table)

---@class ddprt.Bucket
---@field _context ddprt.Context
---@field _index integer
---@field _tensors ddprt.BucketTensors
---@field _comm ddprt.Comm
---@field _node ddprt.StateNode
---@field _in_hook boolean
---@field _hook false|ddprt.Hook what `reduce` runs in place of the job's
---@field _parts false|table<string, ddprt.Bucket[]> those that `update` has made, by the names that it got
---@field _lr false|number the rate of a part that `update` has made; false for a whole bucket
---@field package _on_sent false|ddprt.OnSent
---@field package _sent_parts false|{ all: ddprt.Tensor, missing: integer, state: table }
local Bucket = {}
Bucket.__index = check.strict("a bucket", Bucket)

local buckets = { methods = Bucket }

--- A policy's or an optimizer's bucket, unless the caller changes its fields.
---@param context ddprt.Context
---@param index integer
---@param node ddprt.StateNode
---@return ddprt.Bucket
function buckets.new(context, index, node)
  local fields = {
    _context = context,
    _index = index,
    _tensors = context.tensors[index],
    _comm = context.comm,
    _node = node,
    _in_hook = false,
    _hook = false,
    _lr = false,
    _parts = false,
    _on_sent = false,
    _sent_parts = false,
  }
  return setmetatable(fields, Bucket)
end

---@generic T
---@param list T[]
---@return T[]
local function copy_of(list)
  return table.move(list, 1, #list, 1, {})
end

--- Its position in reduction order, from 1.
---@return integer
function Bucket:index()
  return self._index
end

---@return boolean
function Bucket:is_last()
  return self._index == #self._context.tensors
end

---@return integer
function Bucket:step()
  return self._context.run.step
end

---@return integer
function Bucket:epoch()
  return self._context.run.epoch
end

---@return number
function Bucket:lr()
  local lr = self._lr or self._context.run.lr
  if lr ~= lr then blame.raise "lr: the learning rate is not known: pass the optimizer to comm_hook as optimizer=" end
  return lr
end

--- How many times this hook has been called on this bucket, this call included.
---@return integer
function Bucket:round()
  if not self._in_hook then blame.raise "round() counts a hook's calls; outside a hook, use step()" end
  return self._node.round
end

---@return ddprt.Comm
function Bucket:comm()
  return self._comm
end

--- The one flat tensor.
---@return ddprt.Tensor
function Bucket:buffer()
  return self._tensors.buffer
end

---@param what string
---@param t any
---@param count integer
function buckets.expect_floats(what, t, count)
  check.value(what, t, tensor.kind)
  if not tensor.is_float(t) then blame.raise("%s must be f32, f16 or bf16, not %s", what, t:dtype()) end
  if t:numel() ~= count then blame.raise("%s has %d elements, but the bucket has %d", what, t:numel(), count) end
end

--- Replaces the buffer's contents.
---@param t ddprt.Tensor of any float dtype
function Bucket:set_buffer(t)
  local buffer = self._tensors.buffer
  buckets.expect_floats("set_buffer: the tensor", t, buffer:numel())
  if not rawequal(t, buffer) then buffer:copy(t) end
end

--- A view of the buffer for each parameter, in its shape.
---@return ddprt.Tensor[]
function Bucket:gradients()
  return copy_of(self._tensors.gradients)
end

--- Views of a flat tensor of the buffer's size, one in each parameter's shape.
---@param t ddprt.Tensor of any dtype
---@return ddprt.Tensor[]
function Bucket:split(t)
  local count, shapes = self._tensors.buffer:numel(), {}
  if check.value("split: the tensor", t, tensor.kind):numel() ~= count then
    blame.raise("split: the tensor has %d elements, but the bucket has %d", t:numel(), count)
  end
  for index, gradient in ipairs(self._tensors.gradients) do
    shapes[index] = gradient:shape()
  end
  local flat = t:view(-1)
  local views = comm.split_flat(flat, shapes)
  flat:close()
  return views
end

---@return string[]
function Bucket:names()
  return copy_of(self._tensors.names)
end

--- By name, which of its parameters are embeddings or the output layer's weight.
---@return table<string, ddprt.ParameterRole>
function Bucket:roles()
  local all, roles = self._context.tensors[self._index].roles or {}, {}
  for _, name in ipairs(self._tensors.names) do
    roles[name] = all[name]
  end
  return roles
end

--- The parameters that the buffer's values come from: `names()`, except under a mask.
---@return string[]
function Bucket:sources()
  return copy_of((self._tensors.selection or self._tensors).names)
end

---@param self ddprt.Bucket
local function fetch_weights(self)
  local host_weights = self._context.host_weights
  if host_weights then host_weights.fetch(self._index) end
end

--- Each parameter's weights.
---@return ddprt.Tensor[]
function Bucket:parameters()
  if not self._tensors.parameters then
    blame.raise "parameters: this buffer holds packed values, not whole parameters"
  end
  fetch_weights(self)
  return copy_of(self._tensors.parameters)
end

--- All the weights, flat.
---@return ddprt.Tensor
function Bucket:weights()
  if not self._tensors.weights then blame.raise "weights: this is a part of a bucket; use parameters()" end
  fetch_weights(self)
  return self._tensors.weights
end

--- The caller's own table for this bucket.
---@return table
function Bucket:state()
  return self._node.state
end

--- The hook's error feedback, which is `state.residual`. It starts from zero, and starts again if the buffer's size
--- changes.
---@return ddprt.Tensor
function Bucket:residual()
  if not self._in_hook then blame.raise "residual() is a hook's; a policy has take_residual(channel)" end
  local state, buffer = self._node.state, self._tensors.buffer
  if not state.residual or state.residual:numel() ~= buffer:numel() then
    state.residual = values.zeros_like(buffer, { dtype = "f32" })
  end
  return state.residual
end

--- Whether the buffer holds selected or transformed values, and not whole parameters.
---@return boolean
function Bucket:is_packed()
  return not self._tensors.parameters
end

--- The sums behind each run's weighted means, in its current step.
---@type table<ddprt.Run, { step: integer, totals: table<string, number>, weights: table<string, number> }>
local logged = setmetatable({}, { __mode = "k" })

--- Adds to this step's metrics. With a weight, the metric is the weighted mean of the step's calls; else the last.
---@param name string
---@param value number|string|boolean
---@param weight number?
function Bucket:log(name, value, weight)
  local run = self._context.run
  if weight == nil then return run.log(name, value) end
  check.value("log: the name", name, check.string)
  check.value("log: a value that has a weight", value, check.number)
  if check.value("log: the weight", weight, check.not_negative) == 0 then return end
  if not logged[run] or logged[run].step ~= run.step then
    logged[run] = { step = run.step, totals = {}, weights = {} }
  end
  local totals, weights = logged[run].totals, logged[run].weights
  totals[name], weights[name] = (totals[name] or 0) + value * weight, (weights[name] or 0) + weight
  run.log(name, totals[name] / weights[name])
end

--- Tells a wrapper what this rank contributed, as the others will decode it. A function that returns the tensor is
--- called only if a wrapper wants to know.
---@param t ddprt.Tensor|fun(): ddprt.Tensor
function Bucket:sent(t)
  if type(t) == "function" then
    if not self._on_sent then return end
    t = t()
  end
  buckets.expect_floats("sent: the tensor", t, self._tensors.buffer:numel())
  if self._on_sent then self._on_sent(t, self._node.state) end
end

--- Returns an `on_sent` for a part of the buffer. It calls the bucket's own once the parts cover the buffer.
---@param self ddprt.Bucket
---@param whole ddprt.BucketTensors
---@param part ddprt.BucketTensors
---@param offsets integer[]
---@return ddprt.OnSent
local function collect_sent(self, whole, part, offsets)
  return function(sent, state)
    local done = 0
    local parts = self._sent_parts or { all = values.zeros_like(whole.buffer), missing = #whole.names, state = state }
    for index, gradient in ipairs(part.gradients) do
      local view = parts.all:narrow(1, offsets[index], gradient:numel())
      view:copy(sent:view(-1):narrow(1, done, gradient:numel())):close()
      done = done + gradient:numel()
    end
    self._sent_parts, parts.missing = parts, parts.missing - #part.names
    if state.residual then parts.state = state end
    if parts.missing > 0 then return end
    self._sent_parts = false
    self._on_sent(parts.all, parts.state)
    parts.all:close()
  end
end

---@param hook ddprt.Hook
---@param bucket ddprt.Bucket
local function call_hook(hook, bucket)
  local outer, outer_site = callback.enter("hook", hook)
  local returned = hook(bucket, bucket._node.state)
  if collective.is_handle(returned) then returned = returned:wait() end
  if tensor.is(returned) and not rawequal(returned, bucket._tensors.buffer) then
    blame.raise "the hook returned a tensor, which would be ignored: hand it to bucket:set_buffer"
  end
  callback.leave(outer, outer_site)
end

--- This is apart from `run_hook` because the JIT compiler gives up on a function that has a closure.
---@param hook ddprt.Hook
---@param bucket ddprt.Bucket
---@param mask ddprt.Tensor
local function call_hook_packed(hook, bucket, mask)
  residuals.packed_during(bucket._node.state, mask, bucket._tensors.buffer:numel(), function()
    call_hook(hook, bucket)
  end)
end

--- Runs a hook with the state that `self` keeps for it under `key`.
---@param self ddprt.Bucket
---@param key string|number
---@param hook ddprt.Hook
---@param tensors ddprt.BucketTensors
---@param communicator ddprt.Comm?
---@param on_sent false|ddprt.OnSent
function buckets.run_hook(self, key, hook, tensors, communicator, on_sent)
  local selection, buffer = tensors.selection, tensors.buffer
  if selection and buffer:numel() == 0 then -- a mask that selects nothing calls no hook
    if on_sent then on_sent(buffer, {}) end
    return
  end
  local context, made = self._context, declare.made(hook)
  if context.is_optimizer_guarded and task.current.stage == "optimizer" then
    blame.raise "a guarded optimizer cannot run a hook: use bucket:comm(), or leave out `guarded`"
  end
  if context.guard then context.guard:settle_hooks() end
  context.has_called_hook = context.has_called_hook or hook == context.hook
  if made and made.replicas_differ then context.differing_calls = context.differing_calls + 1 end
  local has_paused_recording = made and not made.rollback and task.set_recording(false)
  local node = self._node.inner[key] or { round = 0, state = {}, inner = {} }
  context.rollback:keep_hook(node, hook)
  self._node.inner[key], node.round = node, node.round + 1
  node.names = (selection or tensors).names
  local bucket = buckets.new(context, self._index, node)
  bucket._tensors = selection and slices.packed(buffer, selection) or tensors
  bucket._comm, bucket._in_hook, bucket._on_sent = communicator or self._comm, true, on_sent
  if selection then
    call_hook_packed(hook, bucket, selection.mask)
  else
    call_hook(hook, bucket)
  end
  if has_paused_recording then task.set_recording(true) end
end

buckets.KEY = check.either(check.string, check.integer)
local CALL = {
  buffer = { kind = tensor.kind },
  comm = { kind = comm.kind },
  names = { kind = check.table },
  on_sent = { kind = check.callable },
}

--- Runs a hook on parameters that lie apart, through a copy that lasts as long as the call.
---@param self ddprt.Bucket
---@param key string|number
---@param hook ddprt.Hook
---@param part ddprt.BucketTensors
---@param communicator ddprt.Comm?
---@param on_sent false|ddprt.OnSent
local function run_on_copy(self, key, hook, part, communicator, on_sent)
  local whole = self._tensors.buffer
  local joined = comm.join_flat(part.gradients, whole:dtype(), whole:device())
  local copy = slices.with_buffer(part, joined)
  buckets.run_hook(self, key, hook, copy, communicator, on_sent)
  for index, gradient in ipairs(part.gradients) do
    gradient:copy(copy.gradients[index])
    copy.gradients[index]:close()
  end
  copy.buffer:close()
  joined:close()
end

--- For wrappers: runs another hook, with a private state kept under `key`.
---@param key string|integer
---@param inner ddprt.Hook
---@param options? { buffer: ddprt.Tensor?, comm: ddprt.Comm?, names: string[]?, on_sent: ddprt.OnSent? }
function Bucket:call(key, inner, options)
  check.value("call: the key", key, buckets.KEY)
  inner = declare.as_hook("call: the inner hook", inner)
  local chosen, tensors = check.options("call", options, CALL), self._tensors
  local buffer, count, offsets = chosen.buffer, tensors.buffer:numel(), nil
  local whole, selection = tensors, nil
  if chosen.names then check.only_list("call", "the names", chosen.names) end
  if chosen.names and tensors.selection then
    if slices.is_whole(tensors.selection, chosen.names) then chosen.names = tensors.selection.names end
    whole, selection = slices.split(tensors, chosen.names)
  end
  if chosen.names then
    tensors, count, offsets = slices.by_name(whole, chosen.names)
    tensors.selection = selection
  end
  -- What is sent of another buffer says nothing about this one.
  local on_sent = not buffer and self._on_sent
  on_sent = chosen.on_sent or (on_sent and offsets and collect_sent(self, whole, tensors, offsets)) or on_sent
  if buffer then
    buckets.expect_floats("call: the buffer", buffer, offsets and count or buffer:numel())
    tensors = buffer:numel() == count and slices.with_buffer(tensors, buffer) or slices.packed(buffer:view(-1))
  end
  local run = tensors.buffer and buckets.run_hook or run_on_copy
  run(self, key, inner, tensors, chosen.comm, on_sent)
  if selection then selection.mask:close() end
end

return buckets

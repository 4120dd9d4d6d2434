--- What a hook, a policy or an optimizer sees of a bucket.
local blame = require "ddprt.ffi.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.ffi.check"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local scheduler = require "ddprt.sync.scheduler"
local tensor = require "ddprt.ffi.tensor"

--- All that one hook keeps for one bucket. Wrappers and channels make a tree of these, of plain values and tensors.
---@class ddprt.Memory
---@field round integer
---@field names string[]? of the parameters that the hook last had
---@field state table
---@field inner table<string|number, ddprt.Memory>

---@class ddprt.BucketPlace
---@field index integer
---@field is_last boolean
---@field run ddprt.Run
---@field hook ddprt.Hook the job's

---@class ddprt.Bucket
---@field package _place ddprt.BucketPlace
---@field package _contents ddprt.Contents
---@field package _comm ddprt.Comm
---@field package _memory ddprt.Memory
---@field package _in_hook boolean
---@field package _on_sent false|fun(sent: ddprt.Tensor)
local Bucket = {}
Bucket.__index = check.strict("a bucket", Bucket)

---@param place ddprt.BucketPlace
---@param contents ddprt.Contents
---@param communicator ddprt.Comm
---@param memory ddprt.Memory
---@param in_hook boolean
---@param on_sent false|fun(sent: ddprt.Tensor)
---@return ddprt.Bucket
local function new(place, contents, communicator, memory, in_hook, on_sent)
  local fields = {
    _place = place,
    _contents = contents,
    _comm = communicator,
    _memory = memory,
    _in_hook = in_hook,
    _on_sent = on_sent,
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
  check.self(self, Bucket, "index")
  return self._place.index
end

---@return boolean
function Bucket:is_last()
  check.self(self, Bucket, "is_last")
  return self._place.is_last
end

---@return integer
function Bucket:step()
  check.self(self, Bucket, "step")
  return self._place.run.step
end

---@return integer
function Bucket:epoch()
  check.self(self, Bucket, "epoch")
  return self._place.run.epoch
end

---@return number
function Bucket:lr()
  check.self(self, Bucket, "lr")
  return self._place.run.lr
end

--- How many times this hook has been called on this bucket, this call included.
---@return integer
function Bucket:round()
  check.self(self, Bucket, "round")
  if not self._in_hook then blame.raise "round() counts a hook's calls; outside a hook, use step()" end
  return self._memory.round
end

---@return ddprt.Comm
function Bucket:comm()
  check.self(self, Bucket, "comm")
  return self._comm
end

--- The one flat tensor.
---@return ddprt.Tensor
function Bucket:buffer()
  check.self(self, Bucket, "buffer")
  return self._contents.buffer
end

---@param what string
---@param t any
---@param count integer
local function expect_floats(what, t, count)
  check.value(what, t, tensor.kind)
  if not tensor.is_float(t) then blame.raise("%s must be f32, f16 or bf16, not %s", what, t:dtype()) end
  if t:numel() ~= count then blame.raise("%s has %d elements, but the bucket has %d", what, t:numel(), count) end
end

--- Replaces the buffer's contents.
---@param t ddprt.Tensor of any float dtype
function Bucket:set_buffer(t)
  check.self(self, Bucket, "set_buffer")
  local buffer = self._contents.buffer
  expect_floats("set_buffer: the tensor", t, buffer:numel())
  if not rawequal(t, buffer) then buffer:copy(t) end
end

--- A view of the buffer for each parameter, in its shape.
---@return ddprt.Tensor[]
function Bucket:gradients()
  check.self(self, Bucket, "gradients")
  return copy_of(self._contents.gradients)
end

---@return string[]
function Bucket:names()
  check.self(self, Bucket, "names")
  return copy_of(self._contents.names)
end

--- Each parameter's weights.
---@return ddprt.Tensor[]
function Bucket:parameters()
  check.self(self, Bucket, "parameters")
  if not self._contents.parameters then
    blame.raise "parameters: this buffer holds packed values, not whole parameters"
  end
  return copy_of(self._contents.parameters)
end

--- All the weights, flat.
---@return ddprt.Tensor
function Bucket:weights()
  check.self(self, Bucket, "weights")
  if not self._contents.weights then blame.raise "weights: this is a part of a bucket; use parameters()" end
  return self._contents.weights
end

--- The caller's own table for this bucket.
---@return table
function Bucket:state()
  check.self(self, Bucket, "state")
  return self._memory.state
end

--- Tells a wrapper what this rank contributed, as the others will decode it.
---@param t ddprt.Tensor
function Bucket:sent(t)
  check.self(self, Bucket, "sent")
  expect_floats("sent: the tensor", t, self._contents.buffer:numel())
  if self._on_sent then self._on_sent(t) end
end

---@param contents ddprt.Contents
---@param buffer ddprt.Tensor of as many elements as the gradients
---@return ddprt.Contents
local function with_buffer(contents, buffer)
  local shapes = {}
  for index, gradient in ipairs(contents.gradients) do
    shapes[index] = gradient:shape()
  end
  return {
    names = contents.names,
    parameters = contents.parameters,
    weights = contents.weights,
    buffer = buffer:view(-1),
    gradients = comm.split_flat(buffer:view(-1), shapes),
  }
end

--- The named parameters, with no buffer yet.
---@param contents ddprt.Contents
---@param names string[]
---@return ddprt.Contents
---@return integer count
local function part_of(contents, names)
  local places, count = {}, 0
  for index, name in ipairs(contents.names) do
    places[name] = index
  end
  local part = { names = copy_of(names), gradients = {}, parameters = contents.parameters and {} }
  for index, name in ipairs(names) do
    local place = places[name]
    if not place then blame.raise("call: %s is not in this bucket, or is listed twice", check.show(name)) end
    places[name], part.gradients[index] = nil, contents.gradients[place]
    if part.parameters then part.parameters[index] = contents.parameters[place] end
    count = count + part.gradients[index]:numel()
  end
  return part, count
end

--- Runs a hook with the memory that `self` keeps for it under `key`.
---@param self ddprt.Bucket
---@param key string|number
---@param hook ddprt.Hook
---@param contents ddprt.Contents
---@param communicator ddprt.Comm?
---@param on_sent false|fun(sent: ddprt.Tensor)
local function run_hook(self, key, hook, contents, communicator, on_sent)
  local memory = self._memory.inner[key] or { round = 0, state = {}, inner = {} }
  self._memory.inner[key], memory.round = memory, memory.round + 1
  memory.names = contents.names
  local outer = scheduler.enter("hook", hook)
  local returned = hook(new(self._place, contents, communicator or self._comm, memory, true, on_sent), memory.state)
  if collective.is_handle(returned) then returned = returned:wait() end
  if tensor.is(returned) and not rawequal(returned, contents.buffer) then
    blame.raise "the hook returned a tensor, which would be ignored: hand it to bucket:set_buffer"
  end
  scheduler.leave(outer)
end

local KEY = check.either(check.string, check.integer)
local CALL = {
  buffer = { kind = tensor.kind },
  comm = { kind = comm.kind },
  names = { kind = check.table },
  on_sent = { kind = check.callable },
}

--- For wrappers: runs another hook, with a private state kept under `key`.
---@param key string|integer
---@param inner ddprt.Hook
---@param options? { buffer: ddprt.Tensor?, comm: ddprt.Comm?, names: string[]?, on_sent: fun(sent: ddprt.Tensor)? }
function Bucket:call(key, inner, options)
  check.self(self, Bucket, "call")
  check.value("call: the key", key, KEY)
  inner = builtin.as_hook("call: the inner hook", inner)
  local chosen, contents = check.options("call", options, CALL), self._contents
  local buffer, count, part = chosen.buffer, contents.buffer:numel(), nil
  if chosen.names then
    part, count = part_of(contents, chosen.names)
    buffer = buffer or comm.join_flat(part.gradients, contents.buffer:dtype(), contents.buffer:device())
  end
  if buffer then
    expect_floats("call: the buffer", buffer, part and count or buffer:numel())
    contents = buffer:numel() == count and with_buffer(part or contents, buffer)
      or { names = { "packed" }, buffer = buffer:view(-1), gradients = { buffer:view(-1) } }
  end
  run_hook(self, key, inner, contents, chosen.comm, chosen.on_sent or (not buffer and self._on_sent))
  for index, gradient in ipairs(part and not chosen.buffer and part.gradients or {}) do
    gradient:copy(contents.gradients[index])
  end
end

---@param self ddprt.Bucket
---@return ddprt.BucketPlace
---@return ddprt.Contents
---@return ddprt.Memory
---@return boolean in_hook
local function insides(self)
  return self._place, self._contents, self._memory, self._in_hook
end

--- For the modules that add the methods of policies.
return {
  methods = Bucket,
  KEY = KEY,
  new = new,
  insides = insides,
  expect_floats = expect_floats,
  with_buffer = with_buffer,
  run_hook = run_hook,
}

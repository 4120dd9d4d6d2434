--- What a hook, a policy or an optimizer sees of a bucket.
local blame = require "ddprt.base.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local newest = require("ddprt.watch.loads").newest
local residuals = require "ddprt.sync.residuals"
local rollback = require "ddprt.sync.rollback"
local scheduler = require "ddprt.sync.scheduler"
local selections = require "ddprt.sync.selection"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

--- All that one hook keeps for one bucket. Wrappers and channels make a tree of these, of plain values and tensors.
---@class ddprt.Memory
---@field round integer
---@field names string[]? of the parameters that the hook last had
---@field state table
---@field inner table<string|number, ddprt.Memory>

--- Gets what a hook sent, and that hook's state.
---@alias ddprt.OnSent fun(sent: ddprt.Tensor, state: table)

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
---@field package _on_sent false|ddprt.OnSent
---@field package _sent_parts false|{ all: ddprt.Tensor, missing: integer, state: table }
local Bucket = {}
Bucket.__index = check.strict("a bucket", Bucket)

---@param place ddprt.BucketPlace
---@param contents ddprt.Contents
---@param communicator ddprt.Comm
---@param memory ddprt.Memory
---@param in_hook boolean
---@param on_sent false|ddprt.OnSent
---@return ddprt.Bucket
local function new(place, contents, communicator, memory, in_hook, on_sent)
  local fields = {
    _place = place,
    _contents = contents,
    _comm = communicator,
    _memory = memory,
    _in_hook = in_hook,
    _on_sent = on_sent,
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

--- The parameters that the buffer's values come from: `names()`, except under a mask.
---@return string[]
function Bucket:sources()
  check.self(self, Bucket, "sources")
  return copy_of((self._contents.selection or self._contents).names)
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

--- The hook's error feedback, which is `state.residual`. It starts from zero, and again if it no longer fits the
--- buffer, whose values are then other ones.
---@return ddprt.Tensor
function Bucket:residual()
  check.self(self, Bucket, "residual")
  if not self._in_hook then blame.raise "residual() is a hook's; a policy has take_residual(channel)" end
  local state, buffer = self._memory.state, self._contents.buffer
  if not state.residual or state.residual:numel() ~= buffer:numel() then
    state.residual = values.zeros_like(buffer, { dtype = "f32" })
  end
  return state.residual
end

--- Whether the buffer holds selected or transformed values, and not whole parameters.
---@return boolean
function Bucket:is_packed()
  check.self(self, Bucket, "is_packed")
  return not self._contents.parameters
end

--- The sums behind each run's weighted means, in its current step.
---@type table<ddprt.Run, { step: integer, totals: table<string, number>, weights: table<string, number> }>
local logged = setmetatable({}, { __mode = "k" })

--- Adds to this step's metrics. With a weight, the metric is the weighted mean of the step's calls; else the last.
---@param name string
---@param value number|string|boolean
---@param weight number?
function Bucket:log(name, value, weight)
  check.self(self, Bucket, "log")
  local run = self._place.run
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
  check.self(self, Bucket, "sent")
  if type(t) == "function" then
    if not self._on_sent then return end
    t = t()
  end
  expect_floats("sent: the tensor", t, self._contents.buffer:numel())
  if self._on_sent then self._on_sent(t, self._memory.state) end
end

---@param contents ddprt.Contents
---@param buffer ddprt.Tensor of as many elements as the gradients
---@return ddprt.Contents
local function with_buffer(contents, buffer)
  local shapes = {}
  for index, gradient in ipairs(contents.gradients) do
    shapes[index] = gradient:shape()
  end
  local flat = buffer:view(-1)
  return {
    names = contents.names,
    parameters = contents.parameters,
    weights = contents.weights,
    selection = contents.selection,
    buffer = flat,
    gradients = comm.split_flat(flat, shapes),
  }
end

--- The named parameters. The part has a buffer, which is a view, if they lie side by side in that order.
---@param contents ddprt.Contents
---@param names string[]
---@return ddprt.Contents part
---@return integer count
---@return integer[] offsets where each lies in the whole buffer
local function part_of(contents, names)
  local places, starts, start = {}, {}, 0
  for index, name in ipairs(contents.names) do
    places[name], starts[index], start = index, start, start + contents.gradients[index]:numel()
  end
  local part = { names = copy_of(names), gradients = {}, parameters = contents.parameters and {} }
  local offsets, count, is_adjacent = {}, 0, true
  for index, name in ipairs(names) do
    local place = places[name]
    if not place then blame.raise("call: %s is not in this bucket, or is listed twice", check.show(name)) end
    places[name], part.gradients[index], offsets[index] = nil, contents.gradients[place], starts[place]
    if part.parameters then part.parameters[index] = contents.parameters[place] end
    is_adjacent = is_adjacent and offsets[index] == offsets[1] + count
    count = count + part.gradients[index]:numel()
  end
  if is_adjacent then part.buffer = contents.buffer:narrow(1, offsets[1] or 0, count) end
  return part, count, offsets
end

--- A listener that puts a part's `sent` in its place, and tells `self`'s listener once the parts cover the buffer.
---@param self ddprt.Bucket
---@param whole ddprt.Contents
---@param part ddprt.Contents
---@param offsets integer[]
---@return ddprt.OnSent
local function collect_sent(self, whole, part, offsets)
  return function(sent, state)
    local done = 0
    local parts = self._sent_parts or { all = values.zeros_like(whole.buffer), missing = #whole.names, state = state }
    for index, gradient in ipairs(part.gradients) do
      local place = parts.all:narrow(1, offsets[index], gradient:numel())
      place:copy(sent:view(-1):narrow(1, done, gradient:numel())):close()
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
  local outer = scheduler.enter("hook", hook)
  local returned = hook(bucket, bucket._memory.state)
  if collective.is_handle(returned) then returned = returned:wait() end
  if tensor.is(returned) and not rawequal(returned, bucket._contents.buffer) then
    blame.raise "the hook returned a tensor, which would be ignored: hand it to bucket:set_buffer"
  end
  scheduler.leave(outer)
end

--- Runs a hook with the memory that `self` keeps for it under `key`.
---@param self ddprt.Bucket
---@param key string|number
---@param hook ddprt.Hook
---@param contents ddprt.Contents
---@param communicator ddprt.Comm?
---@param on_sent false|ddprt.OnSent
local function run_hook(self, key, hook, contents, communicator, on_sent)
  local selection, buffer = contents.selection, contents.buffer
  if selection and buffer:numel() == 0 then -- a mask that selects nothing calls no hook
    if on_sent then on_sent(buffer, {}) end
    return
  end
  local shared = self._place.shared
  shared.has_called_hook = shared.has_called_hook or hook == shared.hook
  hook = newest[hook] or hook -- so that errors name its lines, and not its stand-in's
  local recipe = builtin.recipes[hook]
  if recipe and recipe.replicas_differ then shared.differing_calls = shared.differing_calls + 1 end
  local is_paused = recipe and not recipe.has_rollback and rollback.record(false)
  local memory = self._memory.inner[key] or { round = 0, state = {}, inner = {} }
  rollback.keep_hook(memory)
  rollback.keep(hook)
  self._memory.inner[key], memory.round = memory, memory.round + 1
  memory.names = (selection or contents).names
  local seen = selection and selections.packed(buffer, selection) or contents
  local bucket = new(self._place, seen, communicator or self._comm, memory, true, on_sent)
  if selection then
    residuals.packed_during(memory.state, selection.mask, buffer:numel(), function()
      call_hook(hook, bucket)
    end)
  else
    call_hook(hook, bucket)
  end
  if is_paused then rollback.record(true) end
end

local KEY = check.either(check.string, check.integer)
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
---@param part ddprt.Contents
---@param communicator ddprt.Comm?
---@param on_sent false|ddprt.OnSent
local function run_on_copy(self, key, hook, part, communicator, on_sent)
  local whole = self._contents.buffer
  local joined = comm.join_flat(part.gradients, whole:dtype(), whole:device())
  local copy = with_buffer(part, joined)
  run_hook(self, key, hook, copy, communicator, on_sent)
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
  check.self(self, Bucket, "call")
  check.value("call: the key", key, KEY)
  inner = builtin.as_hook("call: the inner hook", inner)
  local chosen, contents = check.options("call", options, CALL), self._contents
  local buffer, count, offsets = chosen.buffer, contents.buffer:numel(), nil
  local whole, selection = contents, nil
  if chosen.names then check.only_list("call", "the names", chosen.names) end
  if chosen.names and contents.selection then
    if selections.is_whole(contents.selection, chosen.names) then chosen.names = contents.selection.names end
    whole, selection = selections.split(contents, chosen.names)
  end
  if chosen.names then
    contents, count, offsets = part_of(whole, chosen.names)
    contents.selection = selection
  end
  -- What is sent of another buffer says nothing about this one.
  local on_sent = not buffer and self._on_sent
  on_sent = chosen.on_sent or (on_sent and offsets and collect_sent(self, whole, contents, offsets)) or on_sent
  if buffer then
    expect_floats("call: the buffer", buffer, offsets and count or buffer:numel())
    contents = buffer:numel() == count and with_buffer(contents, buffer) or selections.packed(buffer:view(-1))
  end
  local run = contents.buffer and run_hook or run_on_copy
  run(self, key, inner, contents, chosen.comm, on_sent)
  if selection then selection.mask:close() end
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

--- The methods by which an optimizer runs others on parts of its bucket, and a policy reaches their state.
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local callback = require "ddprt.sync.callback"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local rate = require "ddprt.declare.rate"
local sharded = require "ddprt.sharded"
local slices = require "ddprt.sync.slices"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

---@class ddprt.Context
---@field peak_lr number? see `rate.peak`
---@field is_preparing boolean? whether an optimizer's `prepare` is running
---@field optimizer_state (fun(index: integer): table<string, ddprt.Tensor>)? from whoever runs the optimizer

---@class ddprt.Bucket
local Bucket = buckets.methods

local optimizer_bucket = {}

--- A bucket for each run of neighbours among the named parameters.
---@param self ddprt.Bucket
---@param names string[]
---@return ddprt.Bucket[]
local function find_parts(self, names)
  local is_wanted, runs, is_open = {}, {}, false
  for _, name in ipairs(names) do
    is_wanted[name] = true
  end
  for _, name in ipairs(self._tensors.names) do
    if is_wanted[name] and not is_open then table.insert(runs, {}) end
    is_open, is_wanted[name] = is_wanted[name], nil
    if is_open then table.insert(runs[#runs], name) end
  end
  if next(is_wanted) then
    blame.raise("update: %s is not in this bucket", check.show(check.sorted_keys(is_wanted)[1]))
  end
  local parts, weights = {}, self:weights()
  for index, run in ipairs(runs) do
    local tensors, count, offsets = slices.by_name(self._tensors, run)
    tensors.weights = weights:narrow(1, offsets[1], count)
    parts[index] = buckets.new(self._context, self._index, { round = 0, state = {}, inner = {} })
    parts[index]._tensors = tensors
  end
  return parts
end

---@param self ddprt.Bucket
---@param lr number|ddprt.Schedule|nil
---@return number
local function rate_of(self, lr)
  local run, peak = self._context.run, self._context.peak_lr
  if not lr then return self:lr() end
  if type(lr) == "number" then return peak and lr * (run.lr / peak) or lr end
  return rate.at(lr, run.step, run)
end

local NAMES = check.kind("a list of names", function(names)
  return type(names) == "table" and pcall(table.concat, names) and (names[1] ~= nil or next(names) == nil)
end)
local UPDATE = { names = { kind = NAMES }, lr = { kind = check.either(check.not_negative, declare.CALLABLE) } }

--- For optimizers that wrap others: runs `inner` on the named parameters, in place. It is called once for each run of
--- them that lie side by side, with a state for each, which is kept in `state.parts` under the run's first name.
---@param inner ddprt.Optimizer
---@param options? { names: string[]?, lr: number|ddprt.Schedule|nil } a number is the rate at the job's peak
function Bucket:update(inner, options)
  local is_preparing = self._context.is_preparing
  if not (is_preparing or task.current.stage == "optimizer") or self._in_hook then
    blame.raise "update is for optimizers"
  end
  inner = declare.as_optimizer("update: the inner optimizer", inner)
  if is_preparing then inner = (declare.made(inner) or {}).prepare end
  if not inner then return end
  local chosen = check.options("update", options, UPDATE)
  local names, state = chosen.names or self._tensors.names, self._node.state
  local key, lr = table.concat(names, "\0"), is_preparing and 0 or rate_of(self, chosen.lr)
  self._parts = self._parts or {}
  self._parts[key] = self._parts[key] or find_parts(self, names)
  state.parts = state.parts or {}
  for _, part in ipairs(self._parts[key]) do
    local first = part._tensors.names[1]
    state.parts[first] = state.parts[first] or {}
    part._node.state, part._lr = state.parts[first], lr
    local outer, outer_site = callback.enter("optimizer", inner)
    inner(part, part._node.state)
    callback.leave(outer, outer_site)
  end
end

--- Where a tensor of an optimizer's state is kept.
---@alias ddprt.StateSlot { holder: table, key: any }

--- Adds the float tensors in `fields` to the lists of their names.
---@param slots table<string, ddprt.StateSlot[]>
---@param fields table
---@param prefix string
---@param names string[] of the bucket's parameters
---@param seen table<table, boolean>
local function list_slots(slots, fields, prefix, names, seen)
  seen[fields] = true
  for _, key in ipairs(check.sorted_keys(fields)) do
    local value, name = fields[key], prefix .. tostring(key)
    if sharded.is(value) then
      blame.raise "optimizer_state: each rank has other values of a sharded optimizer's state: leave out `sharded`"
    elseif tensor.is(value) and tensor.is_float(value) then
      slots[name] = slots[name] or {}
      table.insert(slots[name], { holder = fields, key = key })
    elseif name == "parts" and type(value) == "table" then
      for _, first in ipairs(names) do
        if value[first] then list_slots(slots, value[first], "", names, seen) end
      end
    elseif type(value) == "table" and not getmetatable(value) and not seen[value] then
      list_slots(slots, value, name .. ".", names, seen)
    end
  end
end

--- For each view that `joined` has made, the tensor that it is a part of, and how many parts that has.
---@type table<ddprt.Tensor, { whole: ddprt.Tensor, count: integer }>
local joined_in = setmetatable({}, { __mode = "k" })

--- The slots' tensors end to end. They become views of the result, so this copies only once.
---@param slots ddprt.StateSlot[]
---@return ddprt.Tensor
local function joined(slots)
  local tensors, shapes = {}, {}
  local known = joined_in[slots[1].holder[slots[1].key]] ---@type table?
  for index, slot in ipairs(slots) do
    tensors[index] = slot.holder[slot.key]
    if joined_in[tensors[index]] ~= known then known = nil end
  end
  if #slots == 1 then return tensors[1] end
  if known and known.count == #slots then return known.whole end
  for index, t in ipairs(tensors) do
    shapes[index] = t:shape()
  end
  known = { whole = comm.join_flat(tensors, tensors[1]:dtype(), tensors[1]:device()), count = #slots }
  for index, view in ipairs(comm.split_flat(known.whole, shapes)) do
    slots[index].holder[slots[index].key], joined_in[view] = view, known
  end
  return known.whole
end

--- The tensors in the state of an optimizer that is written in Lua, by name.
---@param optimizer ddprt.Optimizer
---@param bucket ddprt.Bucket the optimizer's
---@return table<string, ddprt.Tensor>
function optimizer_bucket.tensors_of(optimizer, bucket)
  local slots, tensors, context = {}, {}, bucket._context
  local prepare = (declare.made(optimizer) or {}).prepare
  local was_recording = task.set_recording(false) -- a skipped step must not undo the zeros or the copies
  if prepare then
    context.is_preparing = true
    prepare(bucket, bucket:state())
    context.is_preparing = nil
  end
  list_slots(slots, bucket:state(), "", bucket._tensors.names, {})
  for name, of_name in pairs(slots) do
    tensors[name] = joined(of_name)
  end
  task.set_recording(was_recording)
  return tensors
end

--- For policies: the optimizer's own float tensors for this bucket, by name.
---@return table<string, ddprt.Tensor>
function Bucket:optimizer_state()
  if self._in_hook then blame.raise "optimizer_state is for policies, so a hook cannot call it" end
  local of_bucket = self._context.optimizer_state
  return of_bucket and of_bucket(self._index) or {}
end

return optimizer_bucket

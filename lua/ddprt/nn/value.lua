--- What a forward function computes with: a tensor, and what backward needs to know of it.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local generators = require "ddprt.ffi.generator"
local is_contiguous = require("ddprt.ffi.storage").is_contiguous
local journal = require "ddprt.ffi.journal"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local value = {}

--- How many parameters have been initialised before a trainer had them, and not loaded since.
value.early_draws = 0

---@class ddprt.ParameterOrigin
---@field shape integer[]
---@field initialize fun(weights: ddprt.Tensor, generator: ddprt.Generator)
---@field site string?
---@field early? { seed: integer, key: integer, reads: number } if it was drawn before a trainer had it
---@field views? table<ddprt.Tensor, boolean> those that `tensor()` gave out
---@field neighbours? ddprt.Value[] the parameters that share its memory in a bucket, itself included

---@class ddprt.Value
---@field _data ddprt.Tensor|false false until a parameter's or a deferred one is made, and once it is freed
---@field _gradient ddprt.Tensor|false
---@field _has_gradient boolean whether backward has written `_gradient` yet
---@field _is_tracked boolean whether it depends on a parameter
---@field _is_fixed boolean whether its numbers are read-only
---@field _tape table|false if it came from a parameter, a token for the forward pass that computed it
---@field _deferred false|{ shape: integer[], make: fun(): ddprt.Tensor } how to make `_data`, if it is ever needed
---@field _image false|ddprt.Image the same numbers with the channels last
---@field _is_buffer boolean whether it is saved with its model, but never trained
---@field _parameter false|ddprt.ParameterOrigin
local Value = {}
Value.__index = check.strict("a value in a forward function", Value)

value.methods = Value

---@param data ddprt.Tensor|false
---@param is_tracked boolean
---@return ddprt.Value
function value.new(data, is_tracked)
  return setmetatable({
    _data = data,
    _gradient = false,
    _has_gradient = false,
    _is_tracked = is_tracked,
    _is_fixed = false,
    _tape = false,
    _deferred = false,
    _image = false,
    _is_buffer = false,
    _parameter = false,
  }, Value)
end

---@param candidate any
---@return boolean
function value.is(candidate)
  return getmetatable(candidate) == Value
end

--- Returns a value as it is, and wraps a tensor as a constant.
---@param what string
---@param candidate any
---@return ddprt.Value
function value.of(what, candidate)
  if value.is(candidate) then return candidate end
  if not tensor.is(candidate) then
    blame.raise("%s must be a value or a tensor, not %s", what, check.show(candidate))
  end
  return value.new(candidate, false)
end

--- Makes a parameter's initial weights, and also returns whether they are random.
---@param origin ddprt.ParameterOrigin
---@param stream_key integer
---@return ddprt.Tensor
---@return boolean
local function draw(origin, stream_key)
  local weights = tensor.empty(origin.shape, "f32", nil, "a parameter")
  local generator = generators.with_key("shared", generators.key_of(stream_key, 1))
  origin.initialize(weights, generator)
  return weights, generators.state(generator).draws > 0
end

local FREED = "this value was freed at the end of the step or evaluation that computed it: to keep its numbers, take "
  .. "value:tensor():clone() inside the forward function"

--- A value's tensor. A parameter that has no weights yet is initialised.
---@param self ddprt.Value
---@return ddprt.Tensor
function value.data(self)
  local made, origin = self._data, self._parameter
  if made then return made end
  if self._deferred then
    self._data = self._deferred.make()
  elseif origin then
    local key = generators.next_stream "shared"(generators.seed)
    local weights, is_random = draw(origin, key)
    self._data = weights
    origin.early = is_random and { seed = generators.seed, key = key, reads = journal.reads(weights) } or nil
    value.early_draws = value.early_draws + (is_random and 1 or 0)
  else
    blame.raise(FREED)
  end
  return self._data --[[@as ddprt.Tensor]]
end

--- A value's numbers in another shape, for the caller to close. It is a view, unless the value is a strided tensor of
--- the user's.
---@param self ddprt.Value
---@param ... integer|integer[]
---@return ddprt.Tensor
---@return boolean is_view
function value.reshaped(self, ...)
  local given = value.data(self)
  if is_contiguous(given) then return given:view(...), true end
  local copy = given:clone()
  local view = copy:view(...)
  copy:close()
  return view, false
end

--- Closes a result's tensors. Any later use of it is an error.
---@param self ddprt.Value
function value.free(self)
  if self._data then self._data:close() end
  if self._gradient then self._gradient:close() end
  self._data, self._deferred, self._image = false, false, false
end

--- Says that a parameter's weights were loaded, so that a trainer keeps them even if they equal an early draw.
---@param self ddprt.Value
function value.mark_loaded(self)
  local origin = self._parameter
  if origin and origin.early then
    origin.early, value.early_draws = nil, value.early_draws - 1
  end
end

local USED = "the job's seed is %d, but the script %s '%s' after it was drawn under the seed %d: call "
  .. "ddprt.seed(%d) before making the model"

--- Whether weights were computed from the initial ones, as by scaling, and did not replace them: they keep some values,
--- or are correlated with them beyond chance.
---@param weights ddprt.Tensor
---@param drawn ddprt.Tensor
---@return boolean
local function is_made_from(weights, drawn)
  local count = drawn:numel()
  if weights:eq(drawn):norm(0) > 0 then return true end
  local a, b = weights:clone():sub(weights:mean()):view(-1), drawn:sub(drawn:mean()):view(-1)
  return count >= 4 and math.abs(a:dot(b)) > math.min(6 / math.sqrt(count), 0.9999) * a:norm() * b:norm()
end

--- Whether a parameter must be drawn again, because it was drawn under another seed than the job's and is untouched.
--- It raises if the script has used that draw, since whatever it made would keep the old values. A script's first job
--- never gets here: see train/seed.lua.
---@param self ddprt.Value
---@param name string
---@param seed integer
---@return boolean
local function has_missed_seed(self, name, seed)
  local origin = self._parameter --[[@as ddprt.ParameterOrigin]]
  local early = origin.early
  if not early or early.seed == seed then return false end
  local weights, drawn = value.data(self), draw(origin, early.key)
  local was_read = origin.views and journal.reads(weights) > early.reads -- through `tensor()`, not by a dry forward
  local is_as_drawn = weights:ne(drawn):norm(0) == 0
  if is_as_drawn and was_read then blame.raise(USED, seed, "read", name, early.seed, seed) end
  if not is_as_drawn and is_made_from(weights, drawn) then
    blame.raise(USED, seed, "changed", name, early.seed, seed)
  end
  return is_as_drawn
end

local MOVED = "a trainer has moved this parameter; take its tensor() again"

---@param self ddprt.Value a parameter
---@param weights ddprt.Tensor
local function redirect(self, weights)
  for view in pairs(self._parameter.views or {}) do
    tensor.redirect(view, weights)
  end
  self._data, self._parameter.neighbours = weights, nil
end

--- Makes `weights` a parameter's memory. What `tensor()` gave out follows; views made of those become errors.
---@param self ddprt.Value
---@param weights ddprt.Tensor
---@param name string its name in the model
---@param seed integer the job's
---@param neighbours ddprt.Value[]? those that are in the same bucket so far, which it joins
function value.move(self, weights, name, seed, neighbours)
  local origin = self._parameter --[[@as ddprt.ParameterOrigin]]
  local old = self._data
  if old and not has_missed_seed(self, name, seed) then
    weights:copy(old)
  else
    origin.initialize(weights, generators.with_key("shared", generators.key_of(seed, "weights", name)))
  end
  for _, other in ipairs(origin.neighbours or {}) do -- so that an earlier trainer's whole bucket can be retired
    if other ~= self then redirect(other, value.data(other):clone()) end
  end
  redirect(self, weights)
  if old then tensor.retire(old, MOVED) end
  origin.early, origin.neighbours = nil, neighbours
  if neighbours then table.insert(neighbours, self) end
end

--- A view of its numbers. A parameter's may be written, outside backward; a result's may not.
---@return ddprt.Tensor
function Value:tensor()
  local view, origin = value.data(self):view(), self._parameter
  if origin then
    origin.views = origin.views or setmetatable({}, { __mode = "k" })
    origin.views[view] = true
  end
  return view
end

--- The sizes as a new list, or the size of dimension `dim`.
---@param dim integer?
---@return any
function Value:shape(dim)
  local unmade = not self._data and (self._deferred or self._parameter)
  if unmade and dim == nil then return { unpack(unmade.shape) } end
  return unmade and unmade.shape[dim] or value.data(self):shape(dim)
end

---@return number
function Value:item()
  return value.data(self):item()
end

return value

--- The operations of a forward function, each with its gradient.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local value = require "ddprt.nn.value"

local data, record, add_gradient = value.data, tape.record, tape.add_gradient

---@class ddprt.Value
---@operator add(ddprt.Value|ddprt.Tensor|number): ddprt.Value
---@operator sub(ddprt.Value|ddprt.Tensor|number): ddprt.Value
---@operator mul(ddprt.Value|ddprt.Tensor|number): ddprt.Value
---@operator div(number): ddprt.Value
---@operator unm: ddprt.Value
local Value = value.methods

local functions = {}

--- Adds `left * right`, a matrix of the input's count, to its gradient.
---@param input ddprt.Value
---@param left ddprt.Tensor
---@param right ddprt.Tensor
local function add_product(input, left, right)
  local gradient, has_part = tape.gradient_of(input)
  local shape = left:shape()
  shape[#shape] = right:shape(-1)
  local out = gradient:view(shape)
  left:matmul(right, { out = out, beta = has_part and 1 or 0 })
  out:close()
end

--- x W' + b, over x's last dimension.
---@param x ddprt.Value
---@param weight ddprt.Value [outputs, inputs]
---@param bias ddprt.Value?
---@return ddprt.Value
function functions.linear(x, weight, bias)
  x = tape.keep(x, weight)
  local shape, weights = x:shape(), data(weight)
  local outputs, inputs = unpack(weights:shape())
  local rows = data(x):view(-1, inputs)
  shape[#shape] = outputs
  local result = tensor.empty(shape)
  local out = result:view(-1, outputs)
  if bias then out:copy(data(bias):expand(out:shape())) end
  rows:matmul(weights:transpose(), { out = out, beta = bias and 1 or 0 })
  out:close()
  rows:close()
  return record(result, { x, weight, bias }, function(gradient)
    local slopes, given = gradient:view(-1, outputs), data(x):view(-1, inputs)
    local flipped = slopes:transpose()
    if x._is_tracked then add_product(x, slopes, weights) end
    add_product(weight, flipped, given)
    if bias then
      local sums, has_part = tape.gradient_of(bias)
      slopes:sum { dim = 1, out = sums, accumulate = has_part }
    end
    slopes:close()
    given:close()
    flipped:close()
  end)
end

--- The mean over samples of the negative log-likelihood of each label under the softmax of its logits.
---@param logits ddprt.Value [samples, classes]
---@param labels ddprt.Tensor integers from 0
---@return ddprt.Value
function functions.cross_entropy(logits, labels)
  logits = value.of("cross_entropy: the logits", logits)
  labels = data(value.of("cross_entropy: the labels", labels))
  local losses, slopes, hits = training.cross_entropy(data(logits), labels)
  local mean = losses:mean { out = tensor.empty {} }
  losses:close()
  hits:close()
  return record(mean, { logits }, function(gradient)
    add_gradient(logits, slopes:mul(gradient), 1 / losses:numel())
    slopes:close()
  end)
end

---@return ddprt.Value
function Value:relu()
  check.self(self, Value, "relu")
  local result = data(self):clone():clamp(0)
  return record(result, { self }, function(gradient)
    local is_active = result:gt(0)
    add_gradient(self, gradient:where(is_active, 0))
    is_active:close()
  end)
end

--- The same elements in another shape, of which one size may be -1.
---@param ... integer|integer[]
---@return ddprt.Value
function Value:view(...)
  check.self(self, Value, "view")
  return record(data(self):view(...), { self }, function(gradient)
    local flat = gradient:view(-1)
    add_gradient(self, flat)
    flat:close()
  end, true)
end

---@param other ddprt.Value|ddprt.Tensor
---@return ddprt.Value
function Value:matmul(other)
  check.self(self, Value, "matmul")
  local right = value.of("matmul: the operand", other)
  local left = tape.keep(self, right)
  right = tape.keep(right, left)
  return record(data(left):matmul(data(right)), { left, right }, function(gradient)
    local left_flipped, right_flipped = data(left):transpose(), data(right):transpose()
    if left._is_tracked then add_product(left, gradient, right_flipped) end
    if right._is_tracked then add_product(right, left_flipped, gradient) end
    left_flipped:close()
    right_flipped:close()
  end)
end

--- The sum of all elements.
---@return ddprt.Value
function Value:sum(...)
  check.self(self, Value, "sum")
  if select("#", ...) > 0 then blame.raise "sum and mean of a value take no argument: they are over all elements" end
  return record(data(self):sum { out = tensor.empty {} }, { self }, function(gradient)
    add_gradient(self, gradient)
  end)
end

---@return ddprt.Value
function Value:mean(...)
  check.self(self, Value, "mean")
  return self:sum(...) / data(self):numel()
end

--- Operands of one shape, or of which one has a single element. The larger comes back first, with its values copied.
---@param what string
---@param a ddprt.Value|ddprt.Tensor|number
---@param b ddprt.Value|ddprt.Tensor|number
---@return ddprt.Value a
---@return ddprt.Value b
---@return ddprt.Tensor result a's values, in the shape of the result
local function pair(what, a, b)
  local left = type(a) == "number" and tape.constant(tensor.empty({}):fill(a)) or value.of(what, a)
  local right = type(b) == "number" and tape.constant(tensor.empty({}):fill(b)) or value.of(what, b)
  local left_shape, right_shape = tensor.show_shape(left:shape()), tensor.show_shape(right:shape())
  local is_right_larger = data(right):numel() ~= 1 or data(left):numel() == 1 and #right:shape() > #left:shape()
  local larger = is_right_larger and right or left
  if left_shape ~= right_shape and data(left):numel() ~= 1 and data(right):numel() ~= 1 then
    blame.raise(
      "%s must have the other's shape or one element, but the shapes are %s and %s",
      what,
      left_shape,
      right_shape
    )
  end
  return left, right, tensor.empty_like(data(larger), "f32"):copy(data(left))
end

--- Adds to an operand's gradient, summing where its one element was used for all.
---@param input ddprt.Value
---@param part ddprt.Tensor
---@param scale number?
local function add_broadcast(input, part, scale)
  if not input._is_tracked then return end
  if data(input):numel() ~= 1 then return add_gradient(input, part, scale) end
  local total = part:sum { out = tensor.empty {} }
  add_gradient(input, total, scale)
  total:close()
end

for name, sign in pairs { __add = 1, __sub = -1 } do
  Value[name] = function(a, b)
    local left, right, result = pair(sign == 1 and "an operand of +" or "an operand of -", a, b)
    return record(result:add(data(right), sign), { left, right }, function(gradient)
      add_broadcast(left, gradient)
      add_broadcast(right, gradient, sign)
    end)
  end
end

function Value.__mul(a, b)
  local left, right, result = pair("an operand of *", a, b)
  left, right = tape.keep(left, right), tape.keep(right, left)
  return record(result:mul(data(right)), { left, right }, function(gradient)
    if left._is_tracked then
      local part = gradient:clone():mul(data(right))
      add_broadcast(left, part)
      part:close()
    end
    if right._is_tracked then add_broadcast(right, gradient:mul(data(left))) end
  end)
end

function Value.__div(a, b)
  return a * (1 / check.value("a value's divisor", b, check.number))
end

function Value.__unm(a)
  return a * -1
end

return functions

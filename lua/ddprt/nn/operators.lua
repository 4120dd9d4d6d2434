--- A value's operators. One operand is broadcast to the shape of the other. Unlike NumPy, they never broadcast both:
--- [n, 1] - [n] is nearly always a mistake.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local gradients = require "ddprt.nn.gradient"
local sequence = require "ddprt.ffi.sequence"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local data, record = value.data, tape.record

---@alias ddprt.ValueOperand ddprt.Value|ddprt.Tensor|number

---@class ddprt.Value
---@operator add(ddprt.ValueOperand): ddprt.Value
---@operator sub(ddprt.ValueOperand): ddprt.Value
---@operator mul(ddprt.ValueOperand): ddprt.Value
---@operator div(ddprt.ValueOperand): ddprt.Value
---@operator pow(integer): ddprt.Value
---@operator unm: ddprt.Value
local Value = value.methods

---@param small integer[]
---@param large integer[]
---@return boolean
local function expands_to(small, large)
  for back = 0, #small - 1 do
    local size, wanted = small[#small - back], large[#large - back]
    if not wanted or size ~= wanted and size ~= 1 then return false end
  end
  return true
end

---@param symbol string
---@param a ddprt.ValueOperand
---@param b ddprt.ValueOperand
---@return ddprt.Value a
---@return ddprt.Value b
---@return integer[] shape of the result
local function pair(symbol, a, b)
  local what = "an operand of " .. symbol
  local left = type(a) == "number" and tape.constant(tensor.empty({}):fill(a)) or value.of(what, a)
  local right = type(b) == "number" and tape.constant(tensor.empty({}):fill(b)) or value.of(what, b)
  local first, second = left:shape(), right:shape()
  if expands_to(second, first) then return left, right, first end
  if expands_to(first, second) or tensor.count_of(first) == 1 then return left, right, second end
  if tensor.count_of(second) ~= 1 then
    local format = "%s must have the other's shape or one element, or expand to the other, but the shapes are %s and %s"
    blame.raise(format, what, tensor.show_shape(first), tensor.show_shape(second))
  end
  return left, right, first
end

--- Calls `result[method]` with the operand's numbers, broadcast to its shape.
---@param result ddprt.Tensor
---@param method string
---@param operand ddprt.Value
---@return ddprt.Tensor result
local function apply(result, method, operand)
  local given = data(operand)
  local broadcast = given:numel() == 1 and given:view() or given:expand(result:shape())
  result[method](result, broadcast)
  broadcast:close()
  return result
end

---@param operand ddprt.Value
---@param shape integer[]
---@return ddprt.Tensor
local function copy_of(operand, shape)
  return apply(tensor.empty(shape, "f32", data(operand):device()), "copy", operand)
end

--- Adds `part` to the operand's gradient, summed along the dimensions in which the operand was broadcast.
---@param operand ddprt.Value
---@param part ddprt.Tensor
local function add_summed(operand, part)
  local own, shape = operand:shape(), part:shape()
  for dim = #shape, 1, -1 do
    if shape[dim] ~= (own[dim - #shape + #own] or 1) then
      local whole = part
      part = whole:sum { dim = dim }
      whole:close()
    end
  end
  gradients.add_and_close(operand, part:view(-1))
  part:close()
end

---@param symbol "+"|"-"
---@param a ddprt.ValueOperand
---@param b ddprt.ValueOperand
---@return ddprt.Value
local function add(symbol, a, b)
  local left, right, shape = pair(symbol, a, b)
  local sign, first, second = symbol == "+" and 1 or -1, data(left), data(right)
  local is_alike = tensor.show_shape(first:shape()) == tensor.show_shape(second:shape())
  local result
  if is_alike and tensor.is_float(first) and tensor.is_float(second) then
    result = sequence.add(first, second, sign)
  else
    result = apply(copy_of(left, shape), sign == 1 and "add" or "sub", right)
  end
  return record(result, { left, right }, function(gradient)
    if right._is_tracked then
      local part = left._is_tracked and gradient:clone() or gradient
      add_summed(right, sign == 1 and part or part:mul(-1))
    end
    if left._is_tracked then add_summed(left, gradient) end
  end)
end

function Value.__add(a, b)
  local fused = value.is(a) and value.is(b) and a._image and b._image and a._image:add(b._image)
  return fused or add("+", a, b)
end

function Value.__sub(a, b)
  return add("-", a, b)
end

function Value.__mul(a, b)
  local left, right, shape = pair("*", a, b)
  left, right = tape.save(left, right), tape.save(right, left)
  return record(apply(copy_of(left, shape), "mul", right), { left, right }, function(gradient)
    if right._is_tracked then add_summed(right, apply(gradient:clone(), "mul", left)) end
    if left._is_tracked then add_summed(left, apply(gradient, "mul", right)) end
  end)
end

function Value.__div(a, b)
  local left, right, shape = pair("/", a, b)
  right = tape.save(right, left)
  local result = apply(copy_of(left, shape), "div", right)
  return record(result, { left, right }, function(gradient)
    apply(gradient, "div", right)
    if right._is_tracked then add_summed(right, gradient:clone():mul(result):mul(-1)) end
    if left._is_tracked then add_summed(left, gradient) end
  end)
end

function Value.__pow(base, exponent)
  check.value("the exponent of a value", exponent, check.count)
  if exponent == 1 then return base end
  local root = base ^ math.floor(exponent / 2)
  return exponent % 2 == 0 and root * root or root * root * base
end

function Value.__unm(a)
  return a * -1
end

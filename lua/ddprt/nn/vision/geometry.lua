--- The shapes of images, and of the windows that slide over them.
local check = require "ddprt.base.check"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local geometry = {}

local LARGEST_SIZE = 2 ^ 20

---@param least integer
---@return ddprt.Kind
local function size_or_pair(least)
  local size = check.whole_between(least, LARGEST_SIZE, "")
  local expected = ("a whole number from %d to %d, or a pair { height, width } of them"):format(least, LARGEST_SIZE)
  return check.kind(expected, function(given)
    if type(given) ~= "table" then return size.test(given) end
    return #check.sorted_keys(given) == 2 and size.test(rawget(given, 1)) and size.test(rawget(given, 2))
  end)
end

geometry.size, geometry.padding = size_or_pair(1), size_or_pair(0)

---@alias ddprt.Size integer|integer[] for both sides, or a height and a width

---@param size ddprt.Size
---@return integer[]
function geometry.pair(size)
  if type(size) == "table" then return { size[1], size[2] } end
  return { size, size }
end

local FORMS = { nil, "[samples, %s]", "[samples, %s, length]", "[samples, %s, height, width]" }

--- Checks a layer's input, and returns it as a value, with its shape.
---@param this ddprt.Layer
---@param given any
---@param channels integer? nil for any number
---@param ndims integer[]? the numbers of dimensions that it may have, by default 4
---@return ddprt.Value
---@return integer[]
function geometry.images(this, given, channels, ndims)
  local x = this:input(given)
  local shape, forms = x:shape(), {}
  local fits = (x._image or tensor.is_float(value.data(x))) and (not channels or shape[2] == channels)
  for dim = 2, #shape do
    fits = fits and shape[dim] > 0
  end
  for index, ndim in ipairs(ndims or { 4 }) do
    if fits and #shape == ndim then return x, shape end
    forms[index] = FORMS[ndim]:format(channels or "channels")
  end
  this:refuse(x, "floats of shape " .. table.concat(forms, " or "))
  return x, shape
end

--- Allocates the result of sliding a window over `x`, with its channels last.
---@param this ddprt.Layer
---@param x ddprt.Value
---@param window ddprt.Window
---@param channels integer
---@return ddprt.Tensor
function geometry.new_result(this, x, window, channels)
  local shape, least = x:shape(), {}
  local result = { shape[1], 0, 0, channels }
  for side = 1, 2 do
    least[side] = window.kernel[side - 1] - 2 * window.padding[side - 1]
    result[side + 1] = math.floor((shape[side + 2] - least[side]) / window.stride[side - 1]) + 1
  end
  if result[2] < 1 or result[3] < 1 then
    this:refuse(x, ("images of at least %d x %d"):format(math.max(least[1], 1), math.max(least[2], 1)))
  end
  return tensor.empty(result, "f32", nil, this.title)
end

return geometry

--- The tensor type: making one, asking about it, viewing and copying it. The other modules here add its operations.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local collector = require "ddprt.ffi.collector"
local device = require "ddprt.ffi.device"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local task = require "ddprt.ffi.task"

local C, try, integer = library.C, library.try, library.integer

---@alias ddprt.Dtype "f32"|"f16"|"bf16"|"i32"|"i64"|"u8"
---@alias ddprt.Shape integer[]|integer

---@class ddprt.TensorOptions
---@field dtype? ddprt.Dtype
---@field device? "cpu"|"cuda"

---@class ddprt.Tensor
local Tensor = {}

local tensor = { methods = Tensor, MOST_DIMS = C.DDPRT_MAX_DIMS }

local DTYPES = library.constants { "f32", "f16", "bf16", "i32", "i64", "u8", "f64" }
local POINTERS =
  { f32 = "float *", f16 = "uint16_t *", bf16 = "uint16_t *", i32 = "int32_t *", i64 = "int64_t *", u8 = "uint8_t *" }
local DTYPE_NAMES = {}
for name, number in pairs(DTYPES) do
  DTYPE_NAMES[number] = name
end

local HANDLE = ffi.typeof "ddprt_tensor *"
local slot, shape_slot = library.new "ddprt_tensor *[1]", library.new "ddprt_shape"

---@param value any
---@return boolean
function tensor.is(value)
  return type(value) == "cdata" and ffi.istype(HANDLE, value)
end

tensor.kind = check.kind("a tensor", tensor.is)
local DTYPE = check.one_of { "f32", "f16", "bf16", "i32", "i64", "u8" }
tensor.options = { dtype = { kind = DTYPE }, device = { kind = device.kind } }

--- C must never be handed anything else.
---@type ddprt.ExpectSelf
local function expect_self(self, _, method)
  if not tensor.is(self) then blame.raise("call %s on a tensor with a colon, as in t:%s(...)", method, method) end
end

--- Calls a C function whose first argument receives a new tensor, and returns that tensor.
---@param what string?
---@param make fun(slot: any, ...: any): integer
---@param ... any
---@return ddprt.Tensor
function tensor.make(what, make, ...)
  collector.keep_pace(task.current.fusion and task.current.fusion:make_room() or 0)
  local status = make(slot, ...)
  if status == C.DDPRT_ENOMEM then
    collectgarbage()
    status = make(slot, ...)
  end
  try(what, status)
  return tensor.adopt(slot[0])
end

---@param handle any
---@return ddprt.Tensor
function tensor.adopt(handle)
  return ffi.gc(handle, C.ddprt_tensor_free) --[[@as ddprt.Tensor]]
end

--- Fills a C shape. With `count`, one size may be -1, and is then worked out.
---@param what string
---@param shape any
---@param count integer?
---@param into any? by default a slot that the next call reuses
---@return any
function tensor.c_shape(what, shape, count, into)
  into = into or shape_slot
  if type(shape) == "number" then shape = { shape } end
  if type(shape) ~= "table" then
    blame.raise("%s: the shape must be a list of sizes, not %s", what, check.show(shape))
  end
  if #shape > C.DDPRT_MAX_DIMS then blame.raise("%s: a tensor has at most %d dimensions", what, C.DDPRT_MAX_DIMS) end
  check.only_list(what, "the shape", shape)
  local open, known = nil, 1
  for dim = 1, #shape do
    local size = shape[dim]
    if size == -1 and count and not open then
      open = dim
    elseif check.whole.test(size) then
      known = known * size
    else
      blame.raise("%s: a size must be %s, not %s", what, check.whole.expected, check.show(size))
    end
    into.sizes[dim - 1] = size
  end
  if open and (known == 0 or count % known ~= 0) then
    blame.raise("%s: %d elements cannot be seen as [%s]", what, count, table.concat(shape, ", "))
  end
  if open then into.sizes[open - 1] = count / known end
  into.ndim = #shape
  return into
end

--- A new tensor of undefined contents. The dtype may be the private "f64".
---@param shape ddprt.Shape
---@param dtype string?
---@param on string? the device
---@param what string?
---@return ddprt.Tensor
function tensor.empty(shape, dtype, on, what)
  local c_shape = tensor.c_shape(what or "zeros", shape)
  return tensor.make(what, C.ddprt_tensor_new, device.open(on), DTYPES[dtype or "f32"], c_shape)
end

---@param like ddprt.Tensor
---@param dtype string?
---@param what string?
---@return ddprt.Tensor
function tensor.empty_like(like, dtype, what)
  local number = dtype and DTYPES[dtype] or C.ddprt_tensor_dtype(like)
  return (tensor.make(what, C.ddprt_tensor_new, C.ddprt_tensor_device(like), number, C.ddprt_tensor_shape(like)))
end

--- Copies in host memory.
---@param self ddprt.Tensor
---@param host any
---@param dtype string
---@return ddprt.Tensor
function tensor.write(self, host, dtype)
  try(nil, C.ddprt_tensor_write(self, host, DTYPES[dtype]))
  return self
end

--- Returns a copy on the host, contiguous and of `dtype`, and its address, which lasts as long as the copy.
---@param self ddprt.Tensor
---@param dtype string
---@param what string?
---@return any pointer
---@return ddprt.Tensor copy
function tensor.read(self, dtype, what)
  task.wait_for_device(C.ddprt_tensor_device(self))
  local copy = tensor.empty(self:shape(), dtype, "cpu", what)
  try(what, C.ddprt_tensor_copy(copy, self))
  return tensor.address(copy), copy
end

local address_slot = library.new "void *[1]"

---@param self ddprt.Tensor
---@return any
function tensor.address(self)
  try("pointer", C.ddprt_tensor_data(address_slot, self))
  return ffi.cast(POINTERS[self:dtype()] or "double *", address_slot[0])
end

--- Makes writes to the tensor's memory an error that quotes `reason`, a constant string; nil allows them again.
---@type fun(self: ddprt.Tensor, reason: string?)
tensor.protect = C.ddprt_tensor_protect

--- Makes reading the tensor's memory an error too, for good. `reason`, a constant string, is the whole message.
---@type fun(self: ddprt.Tensor, reason: string)
tensor.retire = C.ddprt_tensor_retire

--- Makes the handle a view of `target`.
---@param self ddprt.Tensor
---@param target ddprt.Tensor
function tensor.redirect(self, target)
  local view = target:view()
  C.ddprt_tensor_trade_places(self, view)
  view:close()
end

---@return integer
function Tensor:numel()
  return integer(C.ddprt_tensor_count(self))
end

--- The sizes as a new list, or the size of dimension `dim`.
---@param dim integer?
---@return any
function Tensor:shape(dim)
  ffi.copy(shape_slot, C.ddprt_tensor_shape(self), ffi.sizeof(shape_slot) or 0)
  local sizes = {}
  for index = 1, shape_slot.ndim do
    sizes[index] = integer(shape_slot.sizes[index - 1])
  end
  return dim ~= nil and sizes[tensor.c_dim("shape", self, dim) + 1] or sizes
end

---@return ddprt.Dtype
function Tensor:dtype()
  return DTYPE_NAMES[C.ddprt_tensor_dtype(self)]
end

---@return "cpu"|"cuda"
function Tensor:device()
  return ffi.string(C.ddprt_device_name(C.ddprt_tensor_device(self)))
end

---@param self ddprt.Tensor
---@return boolean
function tensor.is_float(self)
  local dtype = self:dtype()
  return dtype == "f32" or dtype == "f16" or dtype == "bf16"
end

---@param self ddprt.Tensor
---@return integer
function tensor.nbytes(self)
  return self:numel() * integer(C.ddprt_dtype_nbytes(C.ddprt_tensor_dtype(self)))
end

---@param shape integer[]
---@return integer
function tensor.count_of(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

--- "[2, 3]"
---@param shape integer[]
---@return string
function tensor.show_shape(shape)
  return "[" .. table.concat(shape, ", ") .. "]"
end

--- A dimension counted from 1, or back from -1, as C counts it. nil is all elements as one.
---@param what string
---@param self ddprt.Tensor
---@param dim any
---@return integer
function tensor.c_dim(what, self, dim)
  if dim == nil then return C.DDPRT_FLAT end
  local ndim = C.ddprt_tensor_ndim(self)
  if not check.integer.test(dim) or dim == 0 or math.abs(dim) > ndim then
    local format = "%s: a tensor of shape %s has no dimension %s; dimensions count from 1"
    blame.raise(format, what, tensor.show_shape(self:shape()), check.show(dim))
  end
  return dim > 0 and dim - 1 or ndim + dim
end

--- Sizes or dimensions, given as one list or one by one.
---@param what string
---@param ... any
---@return any
local function as_one_list(what, ...)
  local count = select("#", ...)
  if count <= 1 then return (...) end
  local list = { ... }
  for index = 1, count do
    if type(list[index]) ~= "number" then
      blame.raise("%s takes one list or several numbers, but argument %d is %s", what, index, check.show(list[index]))
    end
  end
  return list
end

--- The same elements in another shape, of which one size may be -1. With no shape, in the same one. With a dtype, the
--- same bytes as that dtype.
---@param shape ddprt.Shape|ddprt.Dtype|nil
---@param ... integer the rest of the sizes, if they are not given as a list
---@return ddprt.Tensor
function Tensor:view(shape, ...)
  expect_self(self, Tensor, "view")
  shape = as_one_list("view", shape, ...)
  if type(shape) == "string" then
    return tensor.make("view", C.ddprt_tensor_view_dtype, self, DTYPES[check.value("view: the dtype", shape, DTYPE)])
  end
  local c_shape = shape ~= nil and tensor.c_shape("view", shape, self:numel()) or nil
  return tensor.make("view", C.ddprt_tensor_view, self, c_shape)
end

--- A view of `length` entries of dimension `dim`, from `offset`, which counts from 0.
---@param dim integer
---@param offset integer
---@param length integer
---@return ddprt.Tensor
function Tensor:narrow(dim, offset, length)
  if length == nil then blame.raise "narrow needs three numbers: a dimension, an offset and a length" end
  check.value("narrow: the dimension", dim, check.integer)
  check.value("narrow: the offset", offset, check.whole)
  check.value("narrow: the length", length, check.whole)
  return tensor.make("narrow", C.ddprt_tensor_narrow, self, tensor.c_dim("narrow", self, dim), offset, length)
end

local order_slot = library.new("int[?]", C.DDPRT_MAX_DIMS)

--- A view whose dimension i is this tensor's `order[i]`.
---@param order integer[]|integer
---@param ... integer
---@return ddprt.Tensor
function Tensor:permute(order, ...)
  expect_self(self, Tensor, "permute")
  order = as_one_list("permute", order, ...)
  if type(order) ~= "table" then order = { order } end
  check.only_list("permute", "the order", order)
  local shape = self:shape()
  if #order ~= #shape then
    blame.raise("permute: the order must name each dimension of %s once", tensor.show_shape(shape))
  end
  for index = 1, #shape do
    order_slot[index - 1] = tensor.c_dim("permute", self, order[index])
  end
  return tensor.make("permute", C.ddprt_tensor_permute, self, order_slot)
end

--- A view with the last two dimensions swapped.
---@return ddprt.Tensor
function Tensor:transpose(...)
  expect_self(self, Tensor, "transpose")
  local ndim = #self:shape()
  if ndim < 2 or select("#", ...) > 0 then
    blame.raise "transpose swaps the last two of two or more dimensions; see permute"
  end
  for dim = 0, ndim - 3 do
    order_slot[dim] = dim
  end
  order_slot[ndim - 2], order_slot[ndim - 1] = ndim - 1, ndim - 2
  return tensor.make("transpose", C.ddprt_tensor_permute, self, order_slot)
end

--- A view of the main diagonal of the last two dimensions.
---@return ddprt.Tensor
function Tensor:diagonal()
  expect_self(self, Tensor, "diagonal")
  return tensor.make("diagonal", C.ddprt_tensor_diagonal, self)
end

--- A read-only view that repeats missing leading dimensions, and those of size 1.
---@param shape ddprt.Shape
---@param ... integer the rest of the sizes, if they are not given as a list
---@return ddprt.Tensor
function Tensor:expand(shape, ...)
  expect_self(self, Tensor, "expand")
  shape = as_one_list("expand", shape, ...)
  return tensor.make("expand", C.ddprt_tensor_expand, self, tensor.c_shape("expand", shape))
end

--- Takes the values of `source`, of any dtype and device.
---@param source ddprt.Tensor|number
---@return ddprt.Tensor
function Tensor:copy(source)
  if type(source) == "number" then return self:fill(source) end
  check.value("copy: the source", source, tensor.kind)
  if C.ddprt_tensor_device(source) ~= C.ddprt_tensor_device(self) then
    task.wait_for_device(C.ddprt_tensor_device(source))
  end
  try("copy", C.ddprt_fusable_copy(self, source))
  return self
end

--- A new contiguous copy.
---@return ddprt.Tensor
function Tensor:clone()
  return tensor.empty_like(self):copy(self)
end

--- A new copy with another dtype or device: `t:to "f16"`, `t:to "cpu"`, `t:to { dtype = "f16", device = "cpu" }`.
---@param target ddprt.Dtype|"cpu"|"cuda"|ddprt.TensorOptions
---@return ddprt.Tensor
function Tensor:to(target, ...)
  expect_self(self, Tensor, "to")
  check.no_more("to", 1, "for both, write t:to { dtype = ..., device = ... }", target, ...)
  if DTYPE.test(target) then
    return tensor.empty_like(self, target --[[@as string]], "to"):copy(self)
  end
  local given = target --[[@as table]]
  if type(target) ~= "table" then
    check.value("to: the argument", target, check.either(DTYPE, device.kind))
    given = { device = target }
  end
  local options = check.options("to", given, tensor.options)
  return tensor.empty(self:shape(), options.dtype or self:dtype(), options.device or self:device(), "to"):copy(self)
end

--- The address of a contiguous CPU tensor, typed and indexed from 0. Nothing checks it, and it keeps nothing alive.
---@return ffi.cdata*
function Tensor:pointer()
  if self:device() ~= "cpu" then blame.raise "pointer: the tensor is on the GPU: copy it first, with t:to 'cpu'" end
  return tensor.address(self)
end

--- Gives the memory back now, once no view needs it. Safe to repeat.
function Tensor:close()
  C.ddprt_tensor_close(self)
end

---@param method string
---@return fun()
local function refuse_operator(method)
  return function()
    blame.raise("tensors have no operators: use a:%s(b), which works in place, or a:clone():%s(b)", method, method)
  end
end

ffi.metatype("struct ddprt_tensor", {
  __index = check.strict("a tensor", Tensor, nil, nil, expect_self),
  __newindex = function()
    blame.raise "a tensor has no fields to assign"
  end,
  __len = function()
    blame.raise "tensors have no operators: use t:numel() or t:shape(1)"
  end,
  __unm = function()
    blame.raise "tensors have no operators: use t:mul(-1), which works in place"
  end,
  __add = refuse_operator "add",
  __sub = refuse_operator "sub",
  __mul = refuse_operator "mul",
  __div = refuse_operator "div",
  __tostring = function(self)
    return self:__describe()
  end,
})

return tensor

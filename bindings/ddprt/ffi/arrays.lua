--- Arrays from files, gzipped or not, as read-only tensors on the CPU.
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local arrays = {}

arrays.READ_ONLY = "it holds a file's data; change a clone"

---@class ddprt.StoredArray
---@field offset integer
---@field shape integer[]
---@field kind "float"|"bfloat"|"signed"|"unsigned"|"bool"
---@field nbytes integer of one element
---@field is_big_endian boolean?
---@field is_fortran boolean? whether the first dimension varies fastest

--- How many bytes can be read from a file. Saying how many are expected saves inflating it to count them.
---@param path string
---@param expected number?
---@return integer
function arrays.content_nbytes(path, expected)
  local nbytes = library.new "uint64_t[1]"
  try(nil, C.ddprt_content_nbytes(nbytes, path, math.min(expected or 0, 2 ^ 53)))
  return library.integer(nbytes[0])
end

--- The description as C takes it.
---@param path string
---@param array ddprt.StoredArray
---@return any
function arrays.c_stored(path, array)
  local stored = library.new "ddprt_stored_array"
  tensor.c_shape(path, array.shape, nil, stored.shape)
  stored.offset, stored.kind = array.offset, C["DDPRT_STORED_" .. array.kind:upper()]
  stored.element_nbytes, stored.is_big_endian = array.nbytes, array.is_big_endian or false
  stored.is_fortran = array.is_fortran or false
  return stored
end

--- The caller has made sure that the file holds it.
---@param path string
---@param array ddprt.StoredArray
---@return ddprt.Tensor
function arrays.read(path, array)
  return tensor.make(nil, C.ddprt_array_read, path, arrays.c_stored(path, array))
end

--- Closes `array`, and returns a read-only copy with its dimensions in another order.
---@param array ddprt.Tensor
---@param order integer[]
---@return ddprt.Tensor
function arrays.permuted(array, order)
  local view = array:permute(order)
  local copy = view:clone()
  view:close()
  array:close()
  tensor.protect(copy, arrays.READ_ONLY)
  return copy
end

--- All of a file.
---@param path string
---@param nbytes integer? as `content_nbytes` gave
---@return ddprt.Tensor
function arrays.bytes(path, nbytes)
  local shape = { nbytes or arrays.content_nbytes(path) }
  return arrays.read(path, { offset = 0, shape = shape, kind = "unsigned", nbytes = 1 })
end

--- Raises if the tensor is a view of a mapped file that has been written to since.
---@param array ddprt.Tensor
function arrays.expect_unchanged(array)
  try(nil, C.ddprt_array_expect_unchanged(array))
end

return arrays

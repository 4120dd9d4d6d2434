--- Arrays and text from files, gzipped or not, as read-only tensors on the CPU.
local blame = require "ddprt.base.blame"
local formats = require "ddprt.ffi.formats"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local arrays = {}

local READ_ONLY = "it holds a file's data; change a clone"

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

--- The caller has made sure that the file holds it.
---@param path string
---@param array ddprt.StoredArray
---@return ddprt.Tensor
function arrays.read(path, array)
  local stored = library.new "ddprt_stored_array"
  tensor.c_shape(path, array.shape, nil, stored.shape)
  stored.offset, stored.kind = array.offset, C["DDPRT_STORED_" .. array.kind:upper()]
  stored.element_nbytes, stored.is_big_endian = array.nbytes, array.is_big_endian or false
  stored.is_fortran = array.is_fortran or false
  return tensor.make(nil, C.ddprt_array_read, path, stored)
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
  tensor.protect(copy, READ_ONLY)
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

--- Without a byte order mark, UTF-16 shows in the zeros that fill out ASCII.
local ENCODINGS = {
  { start = "^\255\254%z%z", name = "UTF-32LE", mark = 4 },
  { start = "^%z%z\254\255", name = "UTF-32BE", mark = 4 },
  { start = "^\255\254", name = "UTF-16LE", mark = 2 },
  { start = "^\254\255", name = "UTF-16BE", mark = 2 },
  { start = "^\239\187\191", mark = 3 },
  { start = "^%Z%z%Z%z%Z%z", name = "UTF-16LE", mark = 0 },
  { start = "^%z%Z%z%Z%z%Z", name = "UTF-16BE", mark = 0 },
}

--- Drops a byte order mark, and turns UTF-16 and UTF-32 into UTF-8.
---@param path string
---@param start string the file's first bytes
---@return ddprt.Tensor
---@return boolean is_unicode whether its start says so
local function decoded(path, start)
  local text = arrays.bytes(path)
  for _, encoding in ipairs(ENCODINGS) do
    if start:find(encoding.start) then
      text = text:narrow(1, encoding.mark, text:numel() - encoding.mark)
      return encoding.name and tensor.make(path, C.ddprt_text_to_utf8, text, encoding.name) or text, true
    end
  end
  return text, false
end

--- All of a text file, without a byte order mark, and as UTF-8 if it is UTF-16 or UTF-32. It raises for a binary file.
---@param path string
---@param wanted "table"|"text"
---@param otherwise string? the encoding to take it for if it is not Unicode; by default its bytes stay as they are
---@return ddprt.Tensor
function arrays.text(path, wanted, otherwise)
  local start = formats.start_of(path)
  local other = formats.explain(start, wanted)
  if other then blame.raise("%s is not %s: %s", path, wanted == "table" and "a CSV file" or "text", other) end
  local text, is_unicode = decoded(path, start)
  local binary = formats.explain_binary(text:pointer(), text:numel())
  if binary then
    blame.raise("%s is not text: %s. For token ids or other arrays, use ddprt.data.dataset", path, binary)
  end
  if is_unicode or not otherwise or C.ddprt_text_is_utf8(text:pointer(), text:numel()) then return text end
  return tensor.make(path, C.ddprt_text_to_utf8, text, otherwise)
end

return arrays

--- Digests, files with a checksum for each chunk, and where tensors lie in memory.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, integer = library.C, library.integer

local storage = { CHECKSUM_DIGITS = C.DDPRT_CHECKSUM_DIGITS }

--- What is raised for a damaged file; other failures are strings.
---@class ddprt.Damage
---@field message string
---@field is_damage true

--- These messages name no line of the user's: the ranks compare them first.
---@param status integer
local function try(status)
  if status ~= 0 then error(ffi.string(C.ddprt_last_error()), 0) end
end
storage.try = try

---@param status integer
local function try_reading(status)
  if status == C.DDPRT_EIO then error { message = ffi.string(C.ddprt_last_error()), is_damage = true } end
  try(status)
end

local digits = library.new("char[?]", C.DDPRT_DIGEST_DIGITS)

---@param text string
---@return string
function storage.checksum(text)
  C.ddprt_checksum(digits, text, #text)
  return ffi.string(digits, C.DDPRT_CHECKSUM_DIGITS)
end

--- Wide enough to stand for the contents.
---@param contents string|ddprt.Tensor
---@return string
function storage.digest(contents)
  if type(contents) == "string" then
    C.ddprt_digest(digits, contents, #contents)
  else
    try(C.ddprt_tensor_digest(digits, contents))
  end
  return ffi.string(digits, C.DDPRT_DIGEST_DIGITS)
end

--- The digest of an FFI array or struct; nil for a pointer, a number or a type.
---@param array ffi.cdata*
---@return string?
function storage.digest_of_array(array)
  local name = tostring(ffi.typeof(array))
  local nbytes = not name:find "[*&(]" and (name:find "%[" or name:find "struct") and ffi.sizeof(array)
  if not nbytes or tostring(array):find "^ctype" then return nil end
  C.ddprt_digest(digits, array, nbytes)
  return ffi.string(digits, C.DDPRT_DIGEST_DIGITS)
end

local placement = library.new "ddprt_placement"

--- Which storage the tensor views, and the addresses between which its elements lie; nil if it is closed.
---@param t ddprt.Tensor
---@return integer? storage
---@return integer first
---@return integer stop
function storage.placement(t)
  if C.ddprt_tensor_placement(placement, t) ~= 0 then return nil, 0, 0 end
  return integer(placement.storage), integer(placement.first), integer(placement.first + placement.span_nbytes)
end

---@param t ddprt.Tensor
---@return integer[]
function storage.strides(t)
  try(C.ddprt_tensor_placement(placement, t))
  local strides = {}
  for dim = 1, #t:shape() do
    strides[dim] = integer(placement.strides[dim - 1])
  end
  return strides
end

---@type fun(t: ddprt.Tensor): boolean
storage.is_contiguous = C.ddprt_tensor_is_contiguous

--- A flat view of `count` elements from `t`'s first, which other views of its storage must span.
---@param t ddprt.Tensor
---@param count integer
---@return ddprt.Tensor
function storage.span(t, count)
  return tensor.make(nil, C.ddprt_tensor_span, t, count)
end

---@param what string
---@param base ddprt.Tensor
---@param view { offset: integer, shape: integer[], strides: integer[] }
---@return ddprt.Tensor
function storage.strided_view(what, base, view)
  local strides = library.new("int64_t[?]", C.DDPRT_MAX_DIMS, view.strides)
  return tensor.make(what, C.ddprt_tensor_strided_view, base, view.offset, tensor.c_shape(what, view.shape), strides)
end

--- Why the tensor cannot be written; nil if it can.
---@param t ddprt.Tensor
---@return string?
function storage.why_read_only(t)
  return C.ddprt_tensor_expect_writable(t) ~= 0 and ffi.string(C.ddprt_last_error()) or nil
end

--- sum = (sum + x) / divisor, in f64 on the CPU.
---@param sum ddprt.Tensor
---@param x ddprt.Tensor
---@param divisor number
function storage.accumulate_mean(sum, x, divisor)
  try(C.ddprt_accumulate_mean(sum, x, divisor))
end

--- Writes a new file of `parts` end to end, and returns its size and checksums once it is on the disk.
---@param path string
---@param parts any[] strings and tensors
---@param chunk_nbytes integer
---@return integer nbytes
---@return string checksums
function storage.write_file(path, parts, chunk_nbytes)
  local nbytes, slot = 0, library.new "ddprt_sink *[1]"
  for _, part in ipairs(parts) do
    nbytes = nbytes + (type(part) == "string" and #part or tensor.nbytes(part))
  end
  local length = math.ceil(nbytes / chunk_nbytes) * C.DDPRT_CHECKSUM_DIGITS
  local checksums = library.new("char[?]", length)
  try(C.ddprt_sink_open(slot, path, nbytes, chunk_nbytes, checksums))
  local sink, status = slot[0], 0
  for _, part in ipairs(parts) do
    status = type(part) == "string" and C.ddprt_sink_write(sink, part, #part) or C.ddprt_sink_write_tensor(sink, part)
    if status ~= 0 then break end
  end
  if status == 0 then status = C.ddprt_sink_finish(sink) end
  C.ddprt_sink_free(sink)
  try(status)
  return nbytes, ffi.string(checksums, length)
end

---@class ddprt.CheckedFile
---@field package handle ffi.cdata*
---@field package checksums string which C borrows
local Source = {}
Source.__index = Source

---@param path string
---@param nbytes integer
---@param chunk_nbytes integer
---@param checksums string one for each chunk
---@return ddprt.CheckedFile
function storage.open_source(path, nbytes, chunk_nbytes, checksums)
  local slot = library.new "ddprt_source *[1]"
  try_reading(C.ddprt_source_open(slot, path, nbytes, chunk_nbytes, checksums))
  return setmetatable({ handle = ffi.gc(slot[0], C.ddprt_source_free), checksums = checksums }, Source)
end

---@param offset integer
---@param nbytes integer
function Source:verify(offset, nbytes)
  try_reading(C.ddprt_source_read(nil, self.handle, offset, nbytes))
end

---@param offset integer
---@param nbytes integer
---@return string
function Source:read(offset, nbytes)
  local bytes = library.new("char[?]", nbytes)
  try_reading(C.ddprt_source_read(bytes, self.handle, offset, nbytes))
  return ffi.string(bytes, nbytes)
end

--- Fills `box` from a stored array of the shape `whole`. `offset` is that of the box's first element.
---@param box ddprt.Tensor
---@param offset integer
---@param whole integer[]
---@param only_verify boolean
function Source:fill(box, offset, whole, only_verify)
  try_reading(C.ddprt_source_read_tensor(box, self.handle, offset, tensor.c_shape("load", whole), only_verify))
end

function Source:close()
  C.ddprt_source_free(ffi.gc(self.handle, nil))
end

return storage

--- One array from a file, whose first bytes show its format. The header is checked against the file's size first.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local formats = require "ddprt.ffi.formats"
local idx_header = require "ddprt.data.idx"
local llmc = require "ddprt.data.llmc"
local npy_header = require "ddprt.data.npy"
local safetensors_header = require "ddprt.data.safetensors"
local tensor = require "ddprt.ffi.tensor"

local array = {}

---@param path string
---@param header ddprt.StoredArray
---@return ddprt.StoredArray
local function check_size(path, header)
  local needed = tensor.count_of(header.shape) * header.nbytes
  local found = arrays.content_nbytes(path, header.offset + needed) - header.offset
  local shape = tensor.show_shape(header.shape)
  if found < needed then
    blame.raise("%s is cut short: shape %s takes %.0f bytes, but it has %.0f", path, shape, needed, found)
  end
  if found ~= needed then blame.raise("%s holds more than the shape in its header, %s", path, shape) end
  return header
end

---@param path string
---@param name string?
---@return ddprt.StoredArray
local function header_of(path, name)
  local start = formats.start_of(path)
  if start:find "^....%z%z%z%z{" then return files.with_reader(path, safetensors_header, name) end
  local read_header = start:find "^\147NUMPY" and npy_header
    or llmc.is_start(start) and llmc.header
    or start:find "^%z%z[\8-\14][\1-\8]" and idx_header
  if read_header then
    if name then blame.raise("%s holds one array, which has no name: leave out %s", path, check.show(name)) end
    return check_size(path, files.with_reader(path, read_header))
  end
  local advice = formats.explain(start, "array")
    or "ddprt.data.csv and ddprt.data.text read text, and ddprt.data.tokens bare tokens"
  return blame.raise("%s is not an IDX, .npy, safetensors or llm.c file: %s", path, advice) --[[@as any]]
end

--- The array's shape, and a function that reads it.
---@param path string
---@param name string? in a safetensors file
---@return integer[]
---@return fun(): ddprt.Tensor
function array.open(path, name)
  local header = header_of(path, name)
  local shape = header.shape
  if #shape > tensor.MOST_DIMS then
    blame.raise("%s has %d dimensions, but a tensor has at most %d", path, #shape, tensor.MOST_DIMS)
  end
  local function read()
    if not header.is_fortran or #shape < 2 then return arrays.read(path, header) end
    local order = {}
    header.shape = {}
    for dim = 1, #shape do
      order[dim], header.shape[dim] = #shape + 1 - dim, shape[#shape + 1 - dim]
    end
    return arrays.permuted(arrays.read(path, header), order)
  end
  return { unpack(shape) }, read
end

--- A read-only tensor on the CPU.
---@param path string
---@param name string? which, of a safetensors file with several
---@return ddprt.Tensor
function array.read(path, name)
  if name ~= nil then check.value("read: the name", name, check.string) end
  return select(2, array.open(check.value("read: the path", path, check.string), name))()
end

return array

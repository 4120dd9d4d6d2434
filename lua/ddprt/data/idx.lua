--- Reads an IDX file of bytes, the format of MNIST and its kin, gzipped or not.
local blame = require "ddprt.ffi.blame"
local files = require "ddprt.ffi.files"
local tensor = require "ddprt.ffi.tensor"

local UNSIGNED_BYTES, MOST_DIMS = 8, 8

---@param reader ddprt.Reader
---@param path string
---@return ddprt.Tensor
local function read(reader, path)
  local zeros, kind, ndim = reader:read(4):match "^(..)(.)(.)$"
  if zeros ~= "\0\0" or ndim:byte() < 1 or ndim:byte() > MOST_DIMS then blame.raise("%s is not an IDX file", path) end
  if kind:byte() ~= UNSIGNED_BYTES then
    blame.raise("%s holds IDX type 0x%02x, not unsigned bytes", path, kind:byte())
  end
  local shape, count = {}, 1
  for dim = 1, ndim:byte() do
    local a, b, c, d = reader:read(4):byte(1, 4)
    if not d then blame.raise("%s is cut short in its header", path) end
    shape[dim] = ((a * 256 + b) * 256 + c) * 256 + d
    count = count * shape[dim]
  end
  local described = tensor.show_shape(shape)
  if count > reader.limit then blame.raise("%s is too short for the shape in its header, %s", path, described) end
  local values = tensor.empty(shape, "u8", "cpu", path)
  local got = reader:fill(values)
  if got < count then
    blame.raise("%s is cut short: shape %s takes %d bytes, but it has %d", path, described, count, got)
  end
  -- Reading on to the end also makes zlib compare its checksum.
  if reader:read(1) ~= "" then blame.raise("%s holds more than the shape in its header, %s", path, described) end
  return values
end

---@param path string
---@return ddprt.Tensor
return function(path)
  local reader = files.open(path)
  local values = read(reader, path)
  reader:close()
  return values
end

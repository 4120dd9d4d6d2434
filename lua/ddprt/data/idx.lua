--- The header of an IDX file, the format of MNIST and its kin.
local blame = require "ddprt.base.blame"

local TYPES = {
  [0x08] = { "unsigned", 1 },
  [0x09] = { "signed", 1 },
  [0x0B] = { "signed", 2 },
  [0x0C] = { "signed", 4 },
  [0x0D] = { "float", 4 },
  [0x0E] = { "float", 8 },
}

---@param reader ddprt.Reader
---@param path string
---@return ddprt.StoredArray
return function(reader, path)
  local code, ndim = reader:read(4):byte(3, 4)
  local kind, nbytes = unpack(TYPES[code] or {})
  if not kind then blame.raise("%s has the type 0x%02x, which IDX does not define", path, code) end
  local shape = {}
  for dim = 1, ndim do
    local a, b, c, d = reader:read(4):byte(1, 4)
    if not d then blame.raise("%s is cut short in its header", path) end
    shape[dim] = ((a * 256 + b) * 256 + c) * 256 + d
  end
  return { offset = 4 + 4 * ndim, shape = shape, kind = kind, nbytes = nbytes, is_big_endian = true }
end

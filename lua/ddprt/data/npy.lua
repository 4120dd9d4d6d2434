--- The header of a .npy file: a Python dictionary, which is matched and never run.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local show = require "ddprt.show"

local LONGEST_HEADER = 2 ^ 20
local KINDS = { f = "float", i = "signed", u = "unsigned", b = "bool" }
local READABLE = check.one_of { "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1" }
local UNREADABLE = { O = "Python objects", U = "strings", S = "strings", c = "complex numbers", M = "dates" }

---@param reader ddprt.Reader
---@param path string
---@return string text
---@return integer offset of the data
local function read_text(reader, path)
  local version = reader:read(8):byte(7) or 1
  if version < 1 or version > 3 then blame.raise("%s is of .npy version %d, which ddprt cannot read", path, version) end
  local width = version == 1 and 2 or 4
  local a, b, c, d = reader:read(width):byte(1, 4)
  local length = (a or 0) + 256 * ((b or 0) + 256 * ((c or 0) + 256 * (d or 0)))
  if length > LONGEST_HEADER then blame.raise("%s is damaged: its header claims to be %d bytes long", path, length) end
  local text = reader:read(length)
  if length == 0 or #text < length then blame.raise("%s is cut short in its header", path) end
  return text, 8 + width + length
end

---@param tuple string?
---@return integer[]?
local function sizes_in(tuple)
  if not tuple then return nil end
  local sizes = {}
  for entry in tuple:gsub(",%s*$", ""):gsub("^%s*(%S.*)", "%1,"):gmatch "([^,]*)," do
    local size = tonumber(entry:match "^%s*(%d+)L?%s*$")
    if not check.whole.test(size) then return nil end
    table.insert(sizes, size)
  end
  return sizes
end

---@param reader ddprt.Reader
---@param path string
---@return ddprt.StoredArray
return function(reader, path)
  local text, offset = read_text(reader, path)
  local function field(name, pattern)
    return text:match("['\"]" .. name .. "['\"]%s*:%s*" .. pattern)
  end
  if field("descr", "%[") then
    blame.raise("%s holds records with named fields: save a plain array of numbers", path)
  end
  local descr, order = field("descr", "['\"]([^'\"]*)"), field("fortran_order", "(%a+)")
  local shape = sizes_in(field("shape", "%(([^)]*)%)"))
  if not (descr and shape and (order == "True" or order == "False")) then
    blame.raise("%s is damaged: its header needs a descr, a fortran_order and a shape", path)
  end
  local byte_order, code = descr:match "^([<>|=]?)(.*)$"
  if not READABLE.test(code) then
    local what = UNREADABLE[code:sub(1, 1)] or ("the dtype " .. show.plain(check.show(descr)))
    blame.raise("%s holds %s, which ddprt cannot read: save it as floats or integers", path, what)
  end
  return {
    offset = offset,
    shape = shape,
    kind = KINDS[code:sub(1, 1)],
    nbytes = tonumber(code:sub(2)),
    is_big_endian = byte_order == ">",
    is_fortran = order == "True",
  }
end

--- Plain data as a string and back, exactly: numbers, 64-bit integers, strings, booleans, and tables of those.
local ffi = require "ffi"

local serialize = {}

local CTYPES = { d = ffi.typeof "double[1]", i = ffi.typeof "int64_t[1]", u = ffi.typeof "uint64_t[1]" }

local function put(parts, value)
  local kind = type(value)
  if kind == "table" then
    parts[#parts + 1] = "{"
    for key, entry in next, value do
      put(parts, key)
      put(parts, entry)
    end
    parts[#parts + 1] = "n"
  elseif kind == "string" then
    parts[#parts + 1] = "s"
    put(parts, #value)
    parts[#parts + 1] = value
  elseif kind == "boolean" or kind == "nil" then
    parts[#parts + 1] = tostring(value):sub(1, 1)
  else
    local tag = kind == "number" and "d"
      or ffi.istype("int64_t", value) and "i"
      or ffi.istype("uint64_t", value) and "u"
    if not tag then error("cannot serialize a " .. kind) end
    parts[#parts + 1] = tag .. ffi.string(CTYPES[tag](value), 8)
  end
end
jit.off(put) -- see bindings/ddprt/base/pairs.lua on `pairs`

--- Returns the value that starts at `at`, and where the next one does.
local function take(text, at)
  local tag = text:sub(at, at)
  if CTYPES[tag] then
    local box = CTYPES[tag]()
    ffi.copy(box, text:sub(at + 1, at + 8), 8)
    return box[0], at + 9
  elseif tag == "s" then
    local length, first = take(text, at + 1)
    return text:sub(first, first + length - 1), first + length
  elseif tag == "{" then
    local result, key, after = {}, take(text, at + 1)
    while key ~= nil do
      result[key], after = take(text, after)
      key, after = take(text, after)
    end
    return result, after
  end
  if tag == "n" then return nil, at + 1 end
  return tag == "t", at + 1
end

function serialize.encode(value)
  local parts = {}
  put(parts, value)
  return table.concat(parts)
end

function serialize.decode(text)
  return (take(text, 1))
end

return serialize

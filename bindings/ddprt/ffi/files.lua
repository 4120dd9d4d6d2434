--- What Lua's `io` lacks, such as gzip.
local ffi = require "ffi"
local folders = require "ddprt.ffi.folders"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local files = {}

---@class ddprt.Reader
---@field package handle ffi.cdata*
local Reader = {}
Reader.__index = Reader

--- Returns fewer bytes only at the end of the file.
---@param nbytes integer
---@return string
function Reader:read(nbytes)
  local bytes, got = library.new("char[?]", nbytes), library.new "size_t[1]"
  try(nil, C.ddprt_reader_read(got, bytes, self.handle, nbytes))
  return ffi.string(bytes, got[0])
end

--- Returns `use(reader, path, ...)`, with a reader of the file, gzipped or not.
---@generic T
---@param path string
---@param use fun(reader: ddprt.Reader, path: string, ...: any): T
---@param ... any
---@return T
function files.with_reader(path, use, ...)
  local slot = library.new "ddprt_reader *[1]"
  try(nil, C.ddprt_reader_open(slot, path))
  local handle = ffi.gc(slot[0], C.ddprt_reader_free)
  local result = use(setmetatable({ handle = handle }, Reader), path, ...)
  C.ddprt_reader_free(ffi.gc(handle, nil))
  return result
end

--- Fills a contiguous CPU tensor from an open file, and returns whether there was enough.
---@param into ddprt.Tensor
---@param file file*
---@return boolean
function files.fill_from(into, file)
  local bytes = file:read(tensor.nbytes(into)) or ""
  ffi.copy(into:pointer(), bytes, #bytes)
  return #bytes == tensor.nbytes(into)
end

---@param path string
---@return boolean
function files.exists(path)
  return library.real_path(path) ~= nil
end

--- The paths that match a shell's pattern, with numbers in their order.
---@param pattern string
---@return string[]
function files.matching(pattern)
  local slot, paths = library.new "ddprt_matches *[1]", {}
  try(nil, C.ddprt_matches_find(slot, pattern))
  while C.ddprt_matches_path(slot[0], #paths) ~= nil do
    paths[#paths + 1] = ffi.string(C.ddprt_matches_path(slot[0], #paths))
  end
  C.ddprt_matches_free(slot[0])
  return paths
end

--- The first bytes of a file; none if it is no regular file, or cannot be read.
---@param path string
---@param nbytes integer at most
---@return string
function files.start_of(path, nbytes)
  local file = folders.type_of(path) == "file" and io.open(path, "rb")
  if not file then return "" end
  local bytes = file:read(nbytes)
  file:close()
  return bytes or ""
end

---@param a string
---@param b string
---@return boolean
function files.is_same(a, b)
  return files.exists(a) and library.real_path(a) == library.real_path(b)
end

return files

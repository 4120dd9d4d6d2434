--- What Lua's `io` lacks: gzip, folders, and the process's own standard output.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

ffi.cdef [[
char *realpath(const char *path, char *resolved);
int dup(int descriptor);
int dup2(int descriptor, int replaced);
]]

local files = {}

---@class ddprt.Reader
---@field limit number no more bytes than this can come out
---@field package handle ffi.cdata*
local Reader = {}
Reader.__index = Reader

--- Opens a file, gzipped or not.
---@param path string
---@return ddprt.Reader
function files.open(path)
  local slot = library.new "ddprt_reader *[1]"
  try(nil, C.ddprt_reader_open(slot, path))
  local handle = ffi.gc(slot[0], C.ddprt_reader_free)
  return setmetatable({ handle = handle, limit = library.integer(C.ddprt_reader_limit(handle)) }, Reader)
end

---@param self ddprt.Reader
---@param address any
---@param nbytes integer
---@return integer got
local function read(self, address, nbytes)
  local got = library.new "size_t[1]"
  try(nil, C.ddprt_reader_read(got, address, self.handle, nbytes))
  return library.integer(got[0])
end

--- Returns fewer bytes only at the end of the file.
---@param nbytes integer
---@return string
function Reader:read(nbytes)
  local bytes = library.new("char[?]", nbytes)
  return ffi.string(bytes, read(self, bytes, nbytes))
end

--- Fills a contiguous CPU tensor, and returns how many bytes there were for it.
---@param into ddprt.Tensor
---@return integer
function Reader:fill(into)
  return read(self, into:pointer(), tensor.nbytes(into))
end

function Reader:close()
  C.ddprt_reader_free(ffi.gc(self.handle, nil))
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
---@return string?
local function resolved(path)
  local buffer = library.new "char[4096]"
  return ffi.C.realpath(path, buffer) ~= nil and ffi.string(buffer) or nil
end

---@param path string
---@return boolean
function files.exists(path)
  return resolved(path) ~= nil
end

---@param a string
---@param b string
---@return boolean
function files.is_same(a, b)
  return files.exists(a) and resolved(a) == resolved(b)
end

---@param path string
function files.make_folder(path)
  try(nil, C.ddprt_make_folder(path))
end

--- Sends all that is written to stdout to stderr, until the function returned is called.
---@return fun()
function files.divert_stdout()
  io.stdout:flush()
  local saved = ffi.C.dup(1)
  ffi.C.dup2(2, 1)
  return function()
    io.stdout:flush()
    ffi.C.dup2(saved, 1)
  end
end

return files

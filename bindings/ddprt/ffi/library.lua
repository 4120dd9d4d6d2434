--- Loads libddprt.
local blame = require "ddprt.base.blame"
local ffi = require "ffi"
local generated = require "ddprt.ffi.generated"

local library = {}

local here = assert(package.searchpath("ddprt.ffi.generated", package.path)):match "^(.*/)"
ffi.cdef(generated.declarations)

---@type any
library.C = ffi.load(here .. generated.library)

library.version = ffi.string(library.C.ddprt_version())
if library.version ~= generated.version then
  error(("ddprt's Lua modules are version %s, but libddprt is %s"):format(generated.version, library.version), 0)
end

--- Raises the library's message if `status` is a failure.
---@param what string? the name that the user called
---@param status integer
function library.try(what, status)
  if status ~= 0 then blame.raise("%s%s", what and what .. ": " or "", ffi.string(library.C.ddprt_last_error())) end
end

--- A C function that raises where it would return a failure.
---@param what string the name that the user called
---@param callee fun(...: any): integer
---@return function
function library.raising(what, callee)
  return function(...)
    library.try(what, callee(...))
  end
end

--- The path of one of libddprt's modules.
---@param name "mpi"|"cuda"|"text"
---@return string
function library.module_path(name)
  return here .. generated.library:gsub("%.so$", "_" .. name .. ".so")
end

ffi.cdef "char *realpath(const char *path, char *resolved);"

--- The absolute path, with no links, or nil if there is no such file.
---@param path string
---@return string?
function library.real_path(path)
  local resolved = ffi.new "char[4096]" -- PATH_MAX
  return ffi.C.realpath(path, resolved) ~= nil and ffi.string(resolved) or nil
end

--- Where this build or installation has its Lua modules, or its examples.
---@param name "modules"|"examples"
---@return string
function library.folder(name)
  local path = name == "modules" and "../.." or generated.examples
  path = path:find "^/" and path or here .. path
  return library.real_path(path) or path
end

--- The FFI's `new`, for the type checker, which knows nothing of C fields.
---@type fun(ctype: any, ...: any): any
library.new = ffi.new

--- A command's words as C takes them. The array keeps nothing alive: `words` does.
---@param words string[]
---@return any
function library.argv(words)
  local array = library.new("const char *[?]", #words + 1)
  for index, word in ipairs(words) do
    array[index - 1] = word
  end
  return array
end

--- The library's own number for a name, such as "sum" for DDPRT_SUM.
---@param names string[]
---@return table<string, integer>
function library.constants(names)
  local numbers = {}
  for _, name in ipairs(names) do
    numbers[name] = library.C["DDPRT_" .. name:upper()]
  end
  return numbers
end

--- Unboxes a 64-bit integer.
---@type fun(boxed: any): integer
library.integer = tonumber

return library

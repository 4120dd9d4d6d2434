--- The standard output of this process, and of those that it starts.
local blame = require "ddprt.base.blame"
local ffi = require "ffi"

ffi.cdef "int dup2(int, int); int fcntl(int, int, ...); int close(int); int fileno(void *);"

local STDOUT, F_DUPFD_CLOEXEC = 1, 1030

local stdout = {}

--- Writes and flushes `text`, and raises if that fails.
---@param text string
function stdout.write(text)
  local ok, problem = io.stdout:write(text)
  if ok then
    ok, problem = io.stdout:flush()
  end
  if not ok then blame.raise_at(nil, "cannot write to stdout: %s", problem) end
end

--- Sends stdout to `file`, until the returned function is called.
---@param file file*
---@return fun()
function stdout.divert(file)
  io.stdout:flush()
  -- A child that inherited the copy would keep the reader of our output waiting for its end.
  local saved = ffi.C.fcntl(STDOUT, F_DUPFD_CLOEXEC, ffi.new("int", 3))
  ffi.C.dup2(ffi.C.fileno(file), STDOUT)
  return function()
    io.stdout:flush()
    ffi.C.dup2(saved, STDOUT)
    ffi.C.close(saved)
    saved = -1
  end
end

--- Collects stdout, until the returned function is called. That function returns the text.
---@return fun(): string
function stdout.capture()
  local file = assert(io.tmpfile())
  local restore = stdout.divert(file)
  return function()
    restore()
    file:seek "set"
    local text = file:read "*a"
    file:close()
    return text
  end
end

return stdout

--- Starting ranks and other commands. The C functions are the ddprt executable's own, so plain LuaJIT lacks them.
local blame = require "ddprt.base.blame"
local ffi = require "ffi"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"

ffi.cdef "int setenv(const char *, const char *, int); int unsetenv(const char *); char *strerror(int);"

---@type any
local C = ffi.C

local process = {}

local MOST_CORES = 1024 -- CPU_SETSIZE

---@param number integer? by default, the last C call's errno
---@return string
local function error_text(number)
  return ffi.string(C.strerror(number or ffi.errno()))
end

--- Sets variables of this process, and so of those that it starts. A value of false removes one.
---@param variables table<string, string|false>
function process.set_environment(variables)
  for name, value in pairs(variables) do
    if value then
      C.setenv(name, value, 1)
    else
      C.unsetenv(name)
    end
  end
end

--- Sets those of the variables that the user has not set.
---@param variables table<string, string>
function process.set_defaults(variables)
  for name, value in pairs(variables) do
    C.setenv(name, value, 0)
  end
end

--- A child's stderr is a pipe, so it is told the width of our terminal.
local function pass_on_terminal()
  process.set_environment { DDPRT_TERMINAL_COLUMNS = tostring(job.terminal_columns()) }
end

--- Runs mpirun's command line. If the job fails and no rank has said why, this prints the cause.
---@param command string[]
---@param options { ranks: integer, timeout: number, is_in_allocation: boolean }
---@return integer exit_code
---@return boolean is_fault whether a rank died or hung
function process.launch(command, options)
  pass_on_terminal()
  local result = C.ddprt_launch(library.argv(command), library.new("ddprt_launch_options", options))
  local cause, sites = ffi.string(result.cause), {}
  if cause ~= "" then
    for rank = 0, options.ranks - 1 do
      sites[rank + 1] = ffi.string(C.ddprt_launch_last_site(rank))
    end
    job.report_cause(cause, sites)
  end
  if result.stdout_error == 0 then return result.exit_code, result.is_fault end
  job.report_cause("cannot write to stdout: " .. error_text(result.stdout_error), {})
  return math.max(result.exit_code, 1), result.is_fault
end

--- On a rank: what it shares with the launcher, for `job.attach_launcher`.
---@return ffi.cdata*
function process.rank_status()
  return C.ddprt_launcher_status()
end

--- Moves this process into a network of its own, for good. Returns the reason if the system forbids that.
---@return string?
function process.enter_private_network()
  if not C.ddprt_enter_private_network() then return error_text() end
end

--- While this is on, a signal such as Ctrl-C goes to the children, and this process lives on.
---@param on boolean
function process.forward_signals(on)
  C.ddprt_child_forward_signals(on)
end

--- The last signal that `forward_signals` has taken.
---@return integer?
function process.signal()
  local number = C.ddprt_child_signal()
  return number ~= 0 and number or nil
end

--- The numbers of the cores that this process may run on.
---@return integer[]
function process.cores()
  local numbers, cores = library.new("int[?]", MOST_CORES), {}
  local count = C.ddprt_allowed_cores(numbers, MOST_CORES)
  if count < 0 then blame.raise("cannot list the cores: %s", error_text()) end
  for index = 1, count do
    cores[index] = numbers[index - 1]
  end
  return cores
end

---@return integer
function process.most_children()
  return C.DDPRT_MOST_CHILDREN
end

--- Starts a program, with no shell. Returns a number by which `wait` names it.
---@param command string[]
---@param options? { cores: integer[]?, gpus: string[]?, has_no_terminal: boolean? }
---@return integer
function process.start(command, options)
  options = options or {}
  local variables = {
    DDPRT_TERMINAL_COLUMNS = tostring(options.has_no_terminal and 0 or job.terminal_columns()),
    CUDA_VISIBLE_DEVICES = options.gpus and table.concat(options.gpus, ","),
  }
  local before, cores = {}, options.cores or {}
  for name in pairs(variables) do
    before[name] = os.getenv(name) or false
  end
  process.set_environment(variables)
  local child = C.ddprt_child_start(library.argv(command), library.new("int[?]", #cores, cores), #cores)
  if child < 0 then blame.raise("cannot run %s: %s", command[1], error_text()) end
  process.set_environment(before)
  return child
end

--- Waits until a child prints or ends.
---@return integer child
---@return string? printed nil if it has ended
---@return integer exit_code if it has
function process.wait()
  local event = library.new "ddprt_child_event"
  if not C.ddprt_child_wait(event) then blame.raise("cannot wait for a command: %s", error_text()) end
  return event.slot, event.nbytes > 0 and ffi.string(event.text, event.nbytes) or nil, event.exit_code
end

--- Runs a program, while there is no other child. All that it prints goes to our stderr.
---@param command string[]
---@return integer exit_code
function process.run(command)
  process.start(command)
  while true do
    local _, printed, code = process.wait()
    if not printed then return code end
    io.stderr:write(printed)
  end
end

return process

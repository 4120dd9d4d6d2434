--- Runs scripts that must fail, and checks how they do.
local assert = require "luassert"
local devices = require "spec.support.devices"
local hosts = require "spec.support.hosts"
local process = require "spec.support.process"

local failing = {}

--- The scripts' own lines start at 2.
local PREAMBLE = 'local ddprt, ffi = require "ddprt", require "ffi"; local world = ddprt.world(); '
  .. 'local rank, zeros = world.rank, ddprt.zeros; ffi.cdef "int raise(int); int kill(int, int); '
  .. 'int getpid(); int getppid(); int usleep(int); void _exit(int);"\n'

--- An expression for a script under `-n`: the id of mpirun, which is the parent of the rank's parent.
failing.MPIRUN = 'tonumber(io.open("/proc/" .. ffi.C.getppid() .. "/stat"):read("*a"):match "%) . (%d+)")'

function failing.script(text)
  return process.file("job.lua", PREAMBLE .. text)
end

local function is_running(script)
  local pattern = script:gsub("job%.lua$", "job[.]lua")
  return process.execute({ "sh", "-c", "grep -qas " .. process.quote(pattern) .. " /proc/[0-9]*/cmdline" }).code == 0
end

function failing.expect_no_process(script)
  for _ = 1, 50 do
    if not is_running(script) then return end
    os.execute "sleep 0.1"
  end
  error("a process still runs " .. script)
end

--- Runs ddprt in a process group of its own, with signals as a terminal leaves them and its process id in $LAUNCHER.
function failing.launch(words)
  local start = 'export LAUNCHER=$$; exec env --default-signal "$@"'
  return process.execute { "setsid", "sh", "-c", start, "sh", process.executable, unpack(words) }
end

function failing.is_open_mpi_4()
  return process.execute({ "mpirun", "--version" }).stdout:find "%) 4%." ~= nil
end

local MODULES = process.build .. "/lua/?"

--- Runs a command on 2 ranks of the user's own mpirun.
function failing.mpirun(words)
  local env = {
    OMPI_MCA_orte_tmpdir_base = process.folder(),
    LUA_PATH = ("%s.lua;%s/init.lua;%s"):format(MODULES, MODULES, package.path),
  }
  local options = devices.with({ env = hosts.MPIRUN_ENV }, { env = env })
  local result = process.execute({ "mpirun", "--oversubscribe", "-n", 2, unpack(words) }, options)
  result.stderr = result.stderr:gsub("%[warn%] Epoll[^\n]*\n", "") -- now and then, from mpirun's own shutdown
  -- Only Open MPI 4 can be kept from adding a notice of its own.
  if not failing.is_open_mpi_4() then result.stderr = result.stderr:gsub("%-%-%-%-%-.*", "") end
  return result
end

--- Expects a failure, one message and nothing after it that holds each of `parts`, and no process left.
function failing.expect(result, script, parts)
  local errors = result.stderr
  assert.are_not.equal(0, result.code, errors)
  assert.are.equal(1, select(2, errors:gsub("ddprt: error: ", "")), errors)
  local message = errors:match("ddprt: error: .*"):gsub(script:gsub("%p", "%%%0"), "job.lua")
  assert.is_nil(message:find "\n%S", errors)
  assert.is_nil(errors:find "%-%-%-%-%-", errors)
  for _, part in ipairs(parts) do
    assert.matches(part, message, 1, true)
  end
  failing.expect_no_process(script)
end

--- `options` are those of spec.support.process.
function failing.run(ranks, text, parts, options)
  local script = failing.script(text)
  local result = process.ddprt({ "run", "-n", ranks, script }, options)
  failing.expect(result, script, parts)
  return result
end

return failing

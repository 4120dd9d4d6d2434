local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local process = require "spec.support.process"

local LAUNCHER, GROUP = 'tonumber(os.getenv "LAUNCHER")', '-tonumber(os.getenv "LAUNCHER")'
local CATCH = 'local job = require "ddprt.ffi.job"; job.catch_signals(); world:barrier()\n'

--- The last rank sends the signal, and all stop as a training loop would.
local function stopping(target, number)
  return failing.script(CATCH .. ([[
assert(job.caught_signal() == nil)
world:barrier()
if rank == world.size - 1 then ffi.C.kill(%s, %d) end
local number
repeat
  assert(ffi.C.usleep(20000) == 0, "a system call was interrupted")
  number = world:allreduce(ddprt.tensor { select(2, job.caught_signal()) or 0 }, "max"):item()
until number > 0
if job.caught_signal() then print((job.caught_signal())) end
job.set_exit_code(128 + number)]]):format(target, number))
end

local function without_forwarding(stderr)
  return (stderr:gsub("^%w+: Forwarding signal[^\n]*\n", ""))
end

describe("a job that catches signals #cpu", function()
  for _, case in ipairs {
    { "the launcher's whole group", 3, GROUP, 2, "SIGINT" },
    { "the launcher", 2, LAUNCHER, 15, "SIGTERM" },
    { "the launcher", 2, LAUNCHER, 10, "SIGUSR1" },
    { "one rank", 2, "ffi.C.getpid()", 15, "SIGTERM" },
    { "a rank's parent", 2, "ffi.C.getppid()", 2, "SIGINT" },
    { "a rank's parent", 2, "ffi.C.getppid()", 15, "SIGTERM" },
    { "our mpirun", 2, failing.MPIRUN, 10, "SIGUSR1" },
    { "a lone rank", 1, LAUNCHER, 2, "SIGINT" },
    { "a lone rank", 1, LAUNCHER, 10, "SIGUSR1" },
  } do
    local target, ranks, pid, number, name = unpack(case)
    it(("ends quietly, with its own code, after %s to %s"):format(name, target), function()
      local result = failing.launch { "run", "-n", ranks, stopping(pid, number) }
      assert.are.same({ 128 + number, "" }, { result.code, without_forwarding(result.stderr) })
      expect.mentions(result.stdout, name)
    end)
  end

  it("does so after SIGUSR1 to the user's own mpirun", function()
    local result = failing.mpirun { process.executable, "run", stopping("ffi.C.getppid()", 10) }
    assert.are.same({ 138, "" }, { result.code, without_forwarding(result.stderr) })
    expect.mentions(result.stdout, "SIGUSR1")
  end)

  for ranks = 1, 2 do
    it(("stops at a second SIGINT, on %d ranks"):format(ranks), function()
      local script = failing.script(CATCH .. ([[
if rank == 0 then ffi.C.kill(%s, 2) end
repeat ffi.C.usleep(100000) until job.caught_signal()
if rank == 0 then print "survived"; io.stdout:flush(); ffi.C.usleep(200000); ffi.C.kill(%s, 2) end
while true do ffi.C.usleep(1000) end]]):format(GROUP, GROUP))
      local result = failing.launch { "run", "-n", ranks, script }
      assert.are.same({ 130, "survived\n" }, { result.code, result.stdout })
      failing.expect_no_process(script)
    end)
  end

  for ranks = 1, 2 do
    it(("is ended by them again once it has released them, on %d ranks"):format(ranks), function()
      local script = failing.script(CATCH .. ([[
ffi.C.raise(10); assert(job.caught_signal() == "SIGUSR1")
job.release_signals(); world:barrier()
ffi.C.kill(%s, 15); ffi.C.usleep(6e7)]]):format(LAUNCHER))
      assert.are.equal(143, failing.launch({ "run", "-n", ranks, script }).code)
    end)
  end

  it("multiplies matrices unharmed in a hail of them", function()
    local script = failing.script([[
local a, b, out = zeros({ 64, 784 }):fill(1), zeros({ 256, 784 }):fill(1):transpose(), zeros { 64, 256 }
a:matmul(b, { out = out })
]] .. CATCH .. [[
os.execute(("(for i in $(seq 3000); do kill -USR1 %d || break; done; touch %s) &"):format(ffi.C.getpid(), arg[1]))
repeat assert(a:matmul(b, { out = out }):sum() == 64 * 256 * 784) until io.open(arg[1])
print((job.caught_signal()))]])
    local result = failing.launch { "run", "--threads", 2, script, process.folder() .. "/over" }
    assert.are.equal("SIGUSR1\n", process.expect_success(result).stdout)
  end)
end)

it("the command that resumes a run comes back as a shell would need it #cpu", function()
  local script = failing.script [[
local job = require "ddprt.ffi.job"
job.words[2] = "train"
if rank == 1 then io.write(job.resume_command()) end]]
  local words = { "run", "-n", "2", script, "it's", "$(x) *", "", "a\nb", "~" }
  local line = process.expect_success(process.ddprt(words)).stdout
  local split = process.execute({ "sh", "-c", "printf '%s|' " .. line }).stdout
  assert.are.equal(process.executable .. "|train|" .. table.concat(words, "|", 2) .. "|--resume|", split)
end)

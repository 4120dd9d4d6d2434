local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local machine = require "ddprt.cli.comparison.machine"
local process = require "spec.support.process"
local sweeps = require "spec.report.sweeps"
local time_left = require "ddprt.cli.comparison.time_left"
local variants_in = require "ddprt.report.variants"

local EIGHT = { 0, 1, 2, 3, 8, 9, 10, 11 }

describe("the machine of --jobs", function()
  it("lends each run cores of its own, and lends them again", function()
    local shares = machine.new({ cores = EIGHT, quota = 8 }, 2)
    local first, second = shares:take(2, 9), shares:take(1, 9)
    assert.are.same({ cores = { 0, 1, 2, 3 }, threads = 2 }, first)
    assert.are.same({ cores = { 8, 9, 10, 11 }, threads = 4 }, second)
    assert.is_nil(shares:take(1, 9))
    shares:give_back(first)
    assert.are.same({ 0, 1, 2, 3 }, shares:take(4, 9).cores)
  end)

  it("counts ranks, threads and a container's quota, and runs alone what is too large", function()
    local shares = machine.new({ cores = EIGHT, quota = 4 }, math.huge, 2)
    local first = shares:take(1, 9)
    assert.are.same({ cores = { 0, 1, 2, 3 } }, first)
    assert.is_nil(shares:take(16, 9))
    shares:give_back(first)
    assert.are.same({}, shares:take(16, 9))
    assert.is_nil(shares:take(1, 9))
    expect.mentions(shares:shortage(16, 9), "1 at a time", "needs 32 cores", "has 4")
    assert.is_nil(shares:shortage(1, 2))
  end)

  it("lends each rank a GPU", function()
    local shares = machine.new({ cores = EIGHT, quota = 8, gpus = { "7", "5", "3", "1", "0" } }, math.huge)
    assert.are.same({ { "7", "5" }, { "3", "1" } }, { shares:take(2, 9).gpus, shares:take(2, 9).gpus })
    assert.is_nil(shares:take(2, 9))
    expect.mentions(shares:shortage(2, 9), "2 at a time", "needs 2 GPUs", "has 5")
  end)
end)

describe("the time left", function()
  local timed = {
    { variant = 1, hook = "a", seconds = 10 },
    { variant = 2, hook = "a", seconds = 30 },
    { variant = 3, hook = "b", seconds = 80 },
  }

  local function left(variant, hook, elapsed, at_once)
    return { run = { variant = variant, hook = hook }, elapsed = elapsed or 0, at_once = at_once or 1 }
  end

  it("goes by another seed, or else another value, or else all runs", function()
    assert.are.equal(10 + 20 + 40, time_left({ left(1, "a"), left(4, "a"), left(5, "c") }, timed))
    assert.is_nil(time_left({ left(1, "a") }, {}))
  end)

  it("counts runs side by side, but is no less than the longest needs", function()
    assert.are.equal(40, time_left({ left(2, "a", 10, 2), left(2, "a", 0, 2), left(2, "a", 0, 2) }, timed))
    assert.are.equal(80, time_left({ left(3, "b", 0, 2), left(1, "a", 99, 2) }, timed))
  end)
end)

local has_two_cores = tonumber(process.execute({ "nproc" }).stdout) >= 2
  and not process.execute({ "cat", "/sys/fs/cgroup/cpu.max" }).stdout:find "^100000 100000"
local describe_with_two = has_two_cores and describe or pending

describe_with_two("ddprt compare --jobs", function()
  --- Each run writes where it is to a file, and waits for the other's. So they cannot run one after another.
  local function meeting_in(folder)
    local body = [[return { on_start = function()
      local cores = io.open("/proc/self/status"):read("*a"):match "Cpus_allowed_list:%%s*(%%S+)"
      local file = assert(io.open(%q .. ddprt.args.x, "w"))
      file:write(cores, " ", os.getenv "CUDA_VISIBLE_DEVICES" or "")
      file:close()
      io.stderr:write "half a "
      os.execute(("until [ -e %%s ]; do sleep 0.02; done"):format(%q .. 3 - ddprt.args.x))
      io.stderr:write("line of ", ddprt.args.x, "\n")
    end }]]
    return process.file("meet.lua", "local _ = ddprt.args.x\n" .. body:format(folder .. "/", folder .. "/"))
  end

  it("runs side by side on other cores, prints whole lines, and marks the runs", function()
    local folder, out = process.folder(), process.folder()
    local words = { "--policy", meeting_in(folder), "--sweep=x=1,2", "--resume" }
    local job = jobs.small()
    local result = sweeps.run(job, out, "--jobs=auto", unpack(words))
    assert.are_not.equal(process.read(folder .. "/1"), process.read(folder .. "/2"))
    expect.mentions(result.stderr, "\n[1] half a line of 1\n", "\n[2] half a line of 2\n", "\n[2] finished after")
    assert.is_true(variants_in({ result.rows[1].runs[1].folder })[1].shared_machine)
    -- Their first steps stay shared when they go on alone.
    process.summary { "compare", job, "--threads=1", "--steps=6", "--out", out, unpack(words) }
    assert.are.same({ true, true }, jobs.column(variants_in { out }, "shared_machine"))
  end)

  it("gives each run a GPU of those that are visible #emulated", function()
    local folder = process.folder()
    local options = devices.with(devices.emulated, { env = { DDPRT_EMULATE_GPUS = "2", CUDA_VISIBLE_DEVICES = "5,3" } })
    local words = { "--steps=1", "--jobs=2", "--policy", meeting_in(folder), "--sweep=x=1,2" }
    process.summary({ "compare", jobs.small(), "--out", process.folder(), unpack(words) }, options)
    assert.are.same(
      { "5", "3" },
      { process.read(folder .. "/1"):match " (.*)", process.read(folder .. "/2"):match " (.*)" }
    )
  end)

  it("does not mark runs that are too large to go together", function()
    local out = process.folder()
    local words = { "compare", jobs.small(), "--out", out, "--steps=1", "--jobs=2", "--sweep=lr=0.1,0.2" }
    local first_core = process.read("/proc/self/status"):match "Cpus_allowed_list:%s*(%d+)"
    local result = process.execute { "taskset", "-c", first_core, process.executable, unpack(words) }
    expect.mentions(process.expect_success(result).stderr, "go 1 at a time")
    assert.are.same({ false, false }, jobs.column(variants_in { out }, "shared_machine"))
  end)

  for signal, code in pairs { INT = 130, USR1 = 138 } do
    it("stops every run at SIG" .. signal .. ", and resumes them", function()
      local job, out = jobs.small "steps = 1e9", process.folder()
      local script = [[
        signal=$1 out=$2; shift 2
        env --default-signal=INT "$@" & pid=$!
        until [ -s "$out"/1-*/metrics.jsonl ] && [ -s "$out"/2-*/metrics.jsonl ]; do sleep 0.05; done
        kill -$signal $pid; wait $pid]]
      local policy = "{ on_step = function(run) if os.getenv 'STOP' then run.stop() end end }"
      local words = { "compare", job, "--threads=1", "--out", out, "--json", "--resume", "--policy", policy }
      local flags = { "--jobs=2", "--sweep=lr=0.01,0.02,0.03" }
      local command = { "sh", "-c", script, "sh", signal, out, process.executable, unpack(words) }
      command[#command + 1], command[#command + 2] = unpack(flags)
      local result, states = sweeps.read(process.execute(command)), {}
      for index, row in ipairs(result.rows) do
        states[index] = row.runs[1].state
      end
      assert.are.same({ code, { "interrupted", "interrupted", "not started" } }, { result.code, states })
      local rows = process.summary(words, { flags = flags, env = { STOP = "1" } }).results
      assert.are.same({ result.rows[1].steps + 1, result.rows[2].steps + 1, 1 }, jobs.column(rows, "steps"))
    end)
  end
end)

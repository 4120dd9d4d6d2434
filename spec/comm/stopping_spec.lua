local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- A job whose loss runs `text` in its third step, just after rank 0 has sent the command SIGTERM.
local function terminated(text, more_keys)
  return jobs.small(([[loss = function(output, labels)
    local job = require "ddprt.ffi.job"
    if require("ddprt.ffi.task").current.step == 3 then
      if job.rank() == 0 then os.execute "kill -TERM $LAUNCHER" end
      %s
    end
    return nn.cross_entropy(output, labels)
  end, %s]]):format(text, more_keys or ""))
end

describe("SIGTERM #cpu", function()
  for _, case in ipairs {
    { "a compiled loop", 1, "while true do end" },
    { "a compiled loop", 2, "while true do end" },
    { "a loop of collectives", 2, "while true do ddprt.world():barrier() end" },
  } do
    local name, ranks, text = unpack(case)
    it(("ends %s on %d ranks, names the step, and is no reason to restart"):format(name, ranks), function()
      local job = terminated(text)
      local restarts = ranks > 1 and { "--max-restarts", 1, "--out", process.folder() } or {}
      local result = failing.launch { "train", job, "-n", ranks, "--timeout", 2, unpack(restarts) }
      failing.expect(result, job, { "signal 15 (Terminated) ends the job unsaved", "step 3" })
      assert.are.equal(143, result.code)
    end)
  end

  it("ends a loop long before the timeout", function()
    local job = terminated "while true do end"
    local result = failing.launch { "train", job, "--timeout", 3600 }
    failing.expect(result, job, { "signal 15 (Terminated) ends the job unsaved", "step 3" })
  end)

  it("lets a run save whose steps are slower than the limit", function()
    local job = jobs.small [[loss = function(output, labels)
      os.execute(require("ddprt.ffi.task").current.step == 2 and "kill -TERM $LAUNCHER; sleep 1.5" or "sleep 1.5")
      return nn.cross_entropy(output, labels)
    end]]
    local result = failing.launch { "train", job, "--timeout", 1, "--out", process.folder() }
    expect.mentions(result.stderr, "SIGTERM stopped the run after step 2, which is saved")
    assert.are.equal(143, result.code)
  end)
end)

--- In a shell with job control, as at a terminal. Prints the command's state, how often the count of steps changed
--- while it was stopped, and its exit code.
local CTRL_Z = [[
set -m
"$@" &
steps() { cat "$OUT"/metrics.jsonl "$OUT"/*/metrics.jsonl 2>/dev/null | wc -l; }
states() { for pid in $(cat "$OUT".pids); do ps -o state= -p "$pid"; done | tr -d '\n'; }
until [ "$(steps)" -gt 0 ]; do sleep 0.1; done
kill -TSTP -- -$!
until [ "$(states)$(ps -o state= -p $!)" = TTT ]; do sleep 0.1; done
before=$(steps)
sleep 4
echo "$(($(steps) - before))"
kill -CONT -- -$!
until [ "$(steps)" -gt $((before + 50)) ]; do kill -0 $! && sleep 0.1 || exit; done
kill -INT $!
wait -f $!
echo $?]]

describe("Ctrl-Z stops the ranks for longer than the timeout, and they go on after it #cpu", function()
  for _, command in ipairs { "train", "compare" } do
    it("in " .. command, function()
      local out = process.folder() .. "/out"
      local job = jobs.small(("steps = os.execute(%q) and 1e8"):format "echo $PPID >>$OUT.pids")
      local words = { process.executable, command, job, "-n", 2, "--timeout", 3, "--out", out }
      local shell = { "env", "--default-signal", "bash", "-c", CTRL_Z, "bash", unpack(words) }
      local result = process.execute(shell, { env = { OUT = out } })
      assert.matches("^0\n.*130\n$", result.stdout)
      expect.mentions(result.stderr, "SIGINT stopped the run")
    end)
  end
end)

describe("OpenMP's threads #cpu", function()
  local function spin_count(...)
    local words = { "env", "-u", "GOMP_SPINCOUNT", "-u", "OMP_WAIT_POLICY", "OMP_DISPLAY_ENV=verbose", ... }
    local result = process.execute { "sh", "-c", '"$@" "$0" list', process.executable, unpack(words) }
    return tonumber(result.stderr:match "GOMP_SPINCOUNT = '(%d+)'")
  end

  it("soon sleep, and so leave the cores to another job, unless the user says otherwise", function()
    assert.is_true(spin_count() <= 1000)
    assert.are.equal(5000, spin_count "GOMP_SPINCOUNT=5000")
    assert.is_true(spin_count "OMP_WAIT_POLICY=active" > 1e9)
  end)
end)

local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Runs a line of shell, in which $0 is ddprt and $1 the file.
local function shell(line, file, ...)
  return process.execute { "sh", "-c", line, process.executable, file, ... }
end

describe("with -n #cpu", function()
  it("a loop round ddprt reads all its lines, from a pipe or a file", function()
    local script, lines = failing.script "if rank == 0 then print(...) end", process.file("lines", "a\nb\nc\n")
    local loop = 'while read -r word; do "$0" run -n 2 "$1" "$word"; done'
    for _, line in ipairs { 'cat "$2" | ' .. loop, loop .. ' <"$2"' } do
      assert.are.equal("a\nb\nc\n", process.expect_success(shell(line, script, lines)).stdout)
    end
  end)

  it("rank 0 reads what is left of stdin, and the others nothing", function()
    local script = failing.script 'local text = io.read "*a"; assert(rank == 0 or text == ""); io.write(text)'
    local rest, lines = '{ read -r first; "$0" run -n 2 "$1"; }', process.file("lines", "a\nb\nc\n")
    for _, line in ipairs { 'cat "$2" | ' .. rest, rest .. ' <"$2"' } do
      assert.are.equal("b\nc\n", process.expect_success(shell(line, script, lines)).stdout)
    end
  end)

  it("a script gets the arguments that mean something to mpirun", function()
    local script = failing.script 'if rank == 1 then io.write(table.concat(arg, "|")) end'
    local words = { "one", ":", " :", "--mca", "pml", "none", "--app", "-h", " ", "", ":" }
    local result = process.ddprt { "run", "-n", 2, script, "--", unpack(words) }
    assert.are.equal(table.concat(words, "|"), process.expect_success(result).stdout)
  end)

  it("all of a long output reaches a slow reader", function()
    local script = failing.script "for line = 1, rank == 0 and 30000 or 0 do print(line) end"
    local result = shell('"$0" run -n 2 "$1" | { sleep 1; cat; }', script)
    assert.are.equal(process.execute({ "seq", 30000 }).stdout, result.stdout)
  end)

  it("the job ends when nothing reads its output any more", function()
    local script = failing.script 'while true do print "line"; io.stdout:flush(); ffi.C.usleep(1000) end'
    local result = shell('{ env --default-signal "$0" run -n 2 "$1"; echo "exit $?" >&2; } | head -n 1', script)
    expect.mentions(result.stderr, "signal 13", "exit 141")
    failing.expect_no_process(script)
  end)
end)

describe("output that cannot be written is a failure #cpu", function()
  for _, flags in ipairs { "-n 1", "-n 2", "-n 2 --max-restarts 1" } do
    for redirection, cause in pairs { [">/dev/full"] = "No space left", [">&-"] = "Bad file descriptor" } do
      it(("of train --json %s %s, which keeps its files"):format(flags, redirection), function()
        local out = process.folder() .. "/out"
        local result = shell(('"$0" train "$1" --out "$2" --json %s %s'):format(flags, redirection), jobs.small(), out)
        expect.failure(result, cause)
        assert.are.same({ 1, 12 }, { result.code, #jobs.metrics(out) })
      end)
    end
  end

  for _, command in ipairs { 'run "$1"', 'run -n 2 "$1"', "list" } do
    it("of " .. command, function()
      local script = failing.script 'print "result"; io.stdout:flush()'
      expect.failure(shell(('"$0" %s >/dev/full'):format(command), script), "cannot write to stdout")
    end)
  end

  it("but not if there is none", function()
    process.expect_success(shell('"$0" run -n 2 "$1" <&- >&-', failing.script "world:barrier()"))
  end)
end)

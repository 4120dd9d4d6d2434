local expect = require "spec.support.expect"
local process = require "spec.support.process"

local PASSING = 'it("passes", function() end)\n'

--- Runs a folder of spec files, given by name.
local function run(sources, ...)
  local folder = process.folder()
  for name, source in pairs(sources) do
    process.write(("%s/%s_spec.lua"):format(folder, name), source)
  end
  local env = { DDPRT_SPEC_JOBS = 2, FOLDER = folder }
  local result = process.execute({ "luajit", "spec/support/parallel.lua", folder, ... }, { env = env })
  result.totals = result.stdout:match "([^\n]*)\n$"
  return result
end

describe("the runner of spec files", function()
  it("runs them at once, keeps each one's output whole, and adds up their totals", function()
    local waiting = [[it("waits for the other", function()
      print "%s before"; io.stdout:flush()
      local script = 'cd "$FOLDER"; touch %s; until [ -e %s ]; do sleep 0.01; done'
      assert.are.equal(0, require("spec.support.process").execute({ "sh", "-c", script }).code)
      print "%s after"
    end)
    pending "is for later"]]
    local result = run { a = waiting:format("a", "a", "b", "a"), b = waiting:format("b", "b", "a", "b") }
    expect.mentions(result.stdout, "a before\na after\n", "b before\nb after\n", ("pending: is for later\n"):rep(2))
    assert.are.same({ 0, "2 passed, 0 failed, 2 pending" }, { result.code, result.totals })
  end)

  for _, case in ipairs {
    { "fails", 'it("fails", function() error "on purpose" end)', 1, "on purpose" },
    { "does not compile", "it(", 1, "b_spec.lua:1:" },
    { "ends early with 0", 'it("exits", function() os.exit(0) end)', 1, "before its last spec, with exit code 0" },
    { "is killed", 'it("dies", function() os.execute "kill -9 $PPID" end)', 1, "with exit code 137" },
    {
      "crashes on the way out",
      PASSING .. 'require("busted").subscribe({ "exit" }, function() os.exit(3) end)',
      2,
      "after its last spec, with exit code 3",
    },
    {
      "loses its shell",
      [[it("passes", function() os.execute "kill -9 $(ps -o ppid= -p $PPID)" end)]],
      1,
      "with exit code unknown",
    },
  } do
    it("fails when a file " .. case[1], function()
      local result = run { a = PASSING, b = case[2] }
      expect.mentions(result.stdout, "FAILED", case[4])
      assert.are.same({ 1, case[3] .. " passed, 1 failed, 0 pending" }, { result.code, result.totals })
    end)
  end

  it("fails on a path that has no specs", function()
    local result = run({ a = PASSING }, process.folder(), "no/such_spec.lua")
    assert.are.equal(1, result.code)
    expect.mentions(result.stdout, "No test files found", "Cannot find file or directory: no/such_spec.lua")
  end)

  it("gives filters to each file, and leaves other options to one busted", function()
    local source = PASSING .. 'it("isn\'t fine #bad", function() error "on purpose" end)'
    local sources = { a = source, b = source }
    for _, words in ipairs { { "--exclude-tags=bad" }, { "--filter-out", "isn't fine" } } do
      local result = run(sources, unpack(words))
      assert.are.same({ 0, "2 passed, 0 failed, 0 pending" }, { result.code, result.totals })
    end
    local result = run(sources, "--no-keep-going")
    assert.are.same({ 1, "1 passed, 1 failed, 0 pending" }, { result.code, result.totals })
  end)
end)

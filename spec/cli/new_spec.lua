local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function new(folder, ...)
  return process.execute { "env", "-C", folder, process.executable, "new", ... }
end

local PARAMETERS = 643 -- of the small job

describe("ddprt new", function()
  for kind, nbytes in pairs { hook = 304 * 8 * math.ceil(0.05 * PARAMETERS), policy = 304 / 8 * 4 * PARAMETERS } do
    it("writes a " .. kind .. " that learns, and sends less", function()
      local folder = process.folder()
      process.expect_success(new(folder, kind, "mine"))
      local words = { "train", "-n", 2, jobs.small(), "--steps", 304, "--set", "lr=0.02", "--threads", 1 }
      local summary = process.summary(words, { flags = { "--" .. kind, folder .. "/mine.lua" } })
      assert.is_true(summary.test_accuracy > 0.85)
      assert.are.equal(nbytes, summary.payload_bytes)
    end)
  end

  for _, kind in ipairs { "method", "optimizer" } do
    it("writes one " .. kind .. " that learns", function()
      local folder = process.folder()
      process.expect_success(new(folder, kind, "mine"))
      local words = { "train", jobs.small(), "--steps", 600, "--" .. kind, folder .. "/mine.lua" }
      assert.is_true(process.summary(words).test_accuracy > 0.8)
    end)
  end

  it("writes a hook that spends no round trip on shapes", function()
    local folder = process.folder()
    process.expect_success(new(folder, "hook", "mine"))
    process.summary { "train", "-n", 2, jobs.small(), "--steps", 2, "--hook", folder .. "/mine.lua", "--out", folder }
    local record = process.read(folder .. "/collectives.jsonl")
    assert.matches('"call":"allgather"', record)
    assert.is_nil(record:find "allgather of")
  end)

  it("writes a method whose rate can be set, and points to its file when .lua is left out", function()
    local folder = process.folder()
    process.expect_success(new(folder, "method", "mine"))
    local job, out = jobs.small(), folder .. "/run"
    process.summary { "train", job, "--steps", 1, "--method", folder .. "/mine.lua", "--set", "lr=0.25", "--out", out }
    assert.are.equal(0.25, jobs.metrics(out)[1].lr)
    local result = process.execute { "env", "-C", folder, process.executable, "train", job, "--method", "mine" }
    assert.matches("did you mean the file 'mine.lua'?", result.stderr, 1, true)
  end)

  it("prints a command that a shell runs, whatever the name", function()
    local folder, name = process.folder(), "-a b/it's $(touch hit) %s\n\27[m"
    local printed = process.expect_success(new(folder, "job", "--", name)).stdout
    assert.is_nil(printed:find "\27")
    local command = printed:match "Try it:\n(.*)\n" .. " --threads 1 --json"
    local result = process.expect_success(process.execute { "env", "-C", folder, "bash", "-c", command })
    assert.is_true(require("dkjson").decode(result.stdout).test_accuracy > 0.7)
    assert.is_nil(io.open(folder .. "/hit"))
  end)

  it("replaces no file, and writes through no link", function()
    local folder = process.folder()
    process.write(folder .. "/mine.lua", "precious")
    process.execute { "ln", "-s", "absent", folder .. "/link.lua" }
    for _, name in ipairs { "mine", "mine.lua", "link" } do
      local result = new(folder, "hook", name)
      assert.are.equal(1, result.code)
      assert.matches("%.lua exists already", result.stderr)
    end
    assert.are.equal("precious", process.read(folder .. "/mine.lua"))
    assert.is_nil(io.open(folder .. "/absent"))
  end)

  it("refuses what is no file's name", function()
    for _, name in ipairs { "", ".", "..", "hooks/" } do
      assert.matches("NAME must be a file's name", new(process.folder(), "hook", name).stderr)
    end
  end)

  it("points editors at the modules, unless they have settings there or above", function()
    local folder = process.folder()
    process.expect_success(new(folder, "hook", "first"))
    local settings = require("dkjson").decode(process.read(folder .. "/.luarc.json"))
    assert.are.same({ process.build .. "/lua" }, settings["workspace.library"])
    process.write(folder .. "/.luarc.json", "{}")
    process.expect_success(new(folder, "hook", "second"))
    process.expect_success(new(folder, "hook", "inner/third"))
    assert.are.equal("{}", process.read(folder .. "/.luarc.json"))
    assert.is_nil(io.open(folder .. "/inner/.luarc.json"))
  end)
end)

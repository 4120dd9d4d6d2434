local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

describe("ddprt train", function()
  it("prints one object with --json though the script prints, and writes the same to --out", function()
    local out = process.folder() .. "/a b/it's"
    local job = jobs.small "hook = function(b) print 'noise' b:comm():allreduce(b:buffer(), 'mean') end"
    local summary = process.summary { "train", "-n", 2, job, "--epochs", 2, "--out", out }
    assert.are.same(summary, (dkjson.decode(process.read(out .. "/summary.json"))))
    assert.are.same(
      { 60, 2, 60 * 643 * 4, 0 },
      { summary.steps, summary.ranks, summary.payload_bytes, summary.skipped_steps }
    )
    assert.is_true(summary.step_ms >= summary.exposed_sync_ms and summary.sync_ms > 0 and summary.test_accuracy > 0.9)
    local lines = jobs.metrics(out)
    for step, line in ipairs(lines) do
      assert.are.same(
        { step, math.ceil(step / 30), 643 * 4, step == 30 },
        { line.step, line.epoch, line.payload_bytes, line.test_accuracy ~= nil }
      )
    end
    assert.are.same({ 60, summary.loss }, { #lines, lines[60].loss })
  end)

  it("shows a bar on a terminal, and plain lines elsewhere", function()
    local words = { process.executable, "train", "-n", "2", jobs.small(), "--hook", "powersgd" }
    local plain = process.expect_success(process.execute(words))
    expect.mentions(plain.stderr, "step 1/12  loss ", "steps/s", " left", "saved", "test accuracy")
    assert.are.equal("", plain.stdout)
    assert.is_nil(plain.stderr:find "[\r\27]")
    local command = "stty cols 140; " .. table.concat(words, " ")
    local shown = process.execute({ "script", "-qec", command, "/dev/null" }, { env = { TERM = "xterm" } }).stdout
    assert.matches("\r%[=+ +%] step 1/12  loss .* left .*saved.-\27%[K", shown)
  end)

  it("uses the threads that it is given, with the same result", function()
    local function threads_of(count)
      return process.ranks(1, function(ddprt)
        local sum = ddprt.generator("shared"):normal(ddprt.zeros(1e6)):sum()
        return { tonumber(require("spec.support.process").read("/proc/self/status"):match "Threads:%s*(%d+)"), sum }
      end, { flags = { "--threads", count } })[1]
    end
    local one, four = threads_of(1), threads_of(4)
    assert.are.same({ one[1] + 3, one[2] }, four)
  end)

  it("measures the error outside the bytes, and leaves the training as it was", function()
    local job, out =
      jobs.small "hook = function(b) b:comm():allreduce(b:buffer(), 'mean'):mul(0.75) end", process.folder()
    local plain = process.summary { "train", "-n", 2, job }
    local measured = process.summary { "train", "-n", 2, job, "--measure-error", 5, "--out", out }
    assert.are.same({ plain.loss, plain.payload_bytes }, { measured.loss, measured.payload_bytes })
    expect.near(0.25, measured.compression_error, 1e-6)
    for step, line in ipairs(jobs.metrics(out)) do
      assert.are.equal(step % 5 == 0, line.compression_error ~= nil)
    end
  end)
end)

describe("ddprt run", function()
  it("gives a script its arguments, --set's values and its neighbouring modules, on every rank", function()
    local script = process.file(
      "main.lua",
      [[
      local words = { ddprt.world().size, require "helper", arg[1], select(2, ...),
        ddprt.args.n + 1, tostring(ddprt.args.b == false), ddprt.args.s }
      io.write(table.concat(words, "|") .. "\n")]]
    )
    process.write(script:gsub("main", "helper"), "return 'helped'")
    local result = process.ddprt {
      "run",
      script,
      "a $b",
      "-n",
      3,
      "--set",
      "n=1.5",
      "--set",
      "b=false",
      "--set",
      "s=x=y",
      "--",
      "--z",
    }
    assert.are.equal(("3|helped|a $b|--z|2.5|true|x=y\n"):rep(3), process.expect_success(result).stdout)
  end)
end)

describe("ddprt bench", function()
  for rank, count in pairs { [1] = 45935, [2] = 82260, [4] = 154910 } do
    it(("sends %d values a step of ResNet-18 at rank %d, as the paper does"):format(count, rank), function()
      local summary = process.summary { "bench", "-n", 2, "--steps", 2, "--hook", ("powersgd{rank=%d}"):format(rank) }
      assert.are.same({ 11173962, 2 * 4 * count }, { summary.parameters, summary.payload_bytes })
    end)
  end

  it("takes a job's shapes, and refills the gradients before each step", function()
    local hook = [[function(bucket, state)
      state.sum = state.sum or bucket:buffer():sum()
      assert(state.sum ~= 0 and bucket:buffer():sum() == state.sum)
      bucket:buffer():fill(0)
    end]]
    expect.mentions(
      process.expect_success(process.ddprt { "bench", "--shapes", jobs.small("hook = " .. hook) }).stdout,
      "643 values in 1 bucket",
      "ms a step"
    )
  end)

  it("leaves out a job's frozen parameters", function()
    local summary = process.summary { "bench", "--steps", 1, "--shapes", jobs.small "frozen = { '^0' }" }
    assert.are.same({ 3 * 41, 3 * 41 * 4 }, { summary.parameters, summary.payload_bytes })
  end)

  it("knows GPT-2's shapes", function()
    local count = 0
    for _, parameter in ipairs(require("ddprt.cli.shapes").gpt2()) do
      count = count + parameter.shape[1] * (parameter.shape[2] or 1)
    end
    assert.are.equal(124439808, count)
  end)
end)

describe("ddprt list", function()
  it("lists every built-in with its options and their defaults", function()
    local listed, text = process.summary { "list" }, process.ddprt({ "list" }).stdout
    for _, group in ipairs { "hooks", "policies", "optim" } do
      for name in pairs(require("ddprt")[group]) do
        expect.mentions(text, "\n  " .. name)
      end
      for _, entry in ipairs(listed[group]) do
        for _, option in ipairs(entry.options) do
          expect.mentions(text, "      " .. option.name, option.help, option.expected)
        end
      end
    end
    expect.mentions(text, "min_compression_rate = 2")
  end)
end)

describe("ddprt run", function()
  it("loads no other command and no trainer for a script that does not train", function()
    local script = process.file("main.lua", "for name in pairs(package.loaded) do print(name) end")
    local loaded = process.expect_success(process.ddprt { "run", script }).stdout
    expect.mentions(loaded, "ddprt.cli.run\n")
    for _, name in ipairs { "cli.bench", "train.trainer", "sync.engine", "hooks", "data", "report", "checkpoint" } do
      assert.is_nil(loaded:find("ddprt." .. name, 1, true), name)
    end
  end)
end)

describe("ddprt --help", function()
  it("shows examples for every command that runs a script", function()
    for _, command in ipairs { "train", "run", "bench", "replay" } do
      expect.mentions(process.ddprt({}).stdout, "   " .. command)
      expect.mentions(
        process.expect_success(process.ddprt { command, "--help" }).stdout,
        "\n  ddprt " .. command,
        "--hook"
      )
    end
  end)
end)

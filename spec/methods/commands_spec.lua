local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local METHOD = [[
return ddprt.method {
  name = "mine",
  options = { ratio = { default = 0.5 } },
  make = function(options)
    local hooks = ddprt.hooks
    return { hook = hooks.topk { ratio = options.ratio }, policy = ddprt.policies.local_sgd { period = 3 },
             optimizer = ddprt.optim.adam { lr = 0.01 }, clip_norm = false }
  end,
}
]]
local PARTS = "policy = ddprt.policies.local_sgd { period = 3 }, optimizer = ddprt.optim.adam { lr = 0.01 },"

--- Returns the model's bytes, what was said, and the metrics.
local function train(keys, ...)
  local out = process.folder()
  local said = process.expect_success(process.ddprt { "train", jobs.small(keys), "--out", out, ... }).stderr
  return process.read(out .. "/model.safetensors"), said, jobs.metrics(out), out
end

describe("a method", function()
  local file = process.file("mine.lua", METHOD)

  it("replaces the job's parts and says so, as a file, a table or the job's key; a flag replaces its part", function()
    local wanted = train(PARTS .. "hook = ddprt.hooks.topk { ratio = 0.5 }")
    local got, said = train("clip_norm = 0.01, hook = ddprt.hooks.sign", "--method", file)
    assert.is_true(wanted == got)
    expect.mentions(
      said,
      "mine replaces the job's hook",
      "the learning rate is 0.01, not 0.1",
      "turns off the job's clip"
    )
    local keyed, _, _, out = train(("method = dofile %q"):format(file))
    assert.is_true(wanted == keyed)
    assert.equal("mine", process.summary({ "report", out, "--out", out .. "/report.html" }).results[1].name)
    assert.is_true(wanted == train(PARTS, "--method", "topk{ratio=0.5}"))
    got, said = train("", "--method", file, "--hook", "allreduce")
    assert.is_true(train(PARTS) == got and got ~= wanted)
    expect.mentions(said, "mine runs with allreduce in place of its own hook")
  end)

  it("has the rate that its optimizer was given, in the shape of the job's schedule, or else the job's", function()
    local results = process.ranks(1, function(ddprt)
      local optim, found = ddprt.optim, {}
      local function rising(step)
        return step / 8
      end
      for index, job in ipairs {
        { optimizer = optim.sgd { lr = 0.5 }, method = optim.sgd { lr = 0.25 } },
        { optimizer = optim.sgd { lr = 0.5 }, method = optim.sgd { momentum = 0.9 } },
        { optimizer = optim.sgd { lr = 0.5 }, method = optim.adam },
        { optimizer = optim.adam { lr = 0.5 }, method = optim.adam },
        { optimizer = optim.sgd, lr = 0.5, method = optim.adam },
        { optimizer = optim.sgd, lr = ddprt.schedules.warmup(2, 0.5), method = optim.adam { lr = 4 } },
        { optimizer = optim.sgd, lr = rising, method = optim.adam { lr = 4 } },
        { optimizer = optim.sgd, lr = 0.5, method = optim.adam { lr = rising } },
        { method = { optimizer = optim.adam } },
      } do
        job.model = ddprt.nn.linear(1, 1)
        found[index] = ddprt.trainer(job).run.lr
      end
      return found
    end)
    assert.same({ 0.25, 0.5, 0.001, 0.5, 0.5, 2, 4, 0.125, 0.001 }, results[1])
  end)

  it("says what becomes of the job's weight decay", function()
    local _, said = train("optimizer = ddprt.optim.adamw { weight_decay = 0.1 }", "--optimizer", "sgd", "--steps", 1)
    expect.mentions(said, "sgd replaces the job's optimizer: the job's weight decay is gone")
    _, said = train("optimizer = ddprt.optim.adamw { weight_decay = 0.1 }", "--method", "muloco", "--steps", 1)
    expect.mentions(said, "the weight decay is 0.1 and 0.01, not 0.1")
  end)

  it("refuses what is no method, and a resume with another", function()
    local job = jobs.small()
    expect.failure(process.ddprt { "train", job, "--method", "{ hok = topk }" }, "no option 'hok'", "hook")
    expect.failure(process.ddprt { "train", job, "--method", "{ hook = local_sgd }" }, "local_sgd is a policy")
    expect.failure(process.ddprt { "train", job, "--optimizer", "adamv" }, "no built-in 'adamv'", "adam")
    expect.failure(process.ddprt { "train", job, "--hook", file }, "but mine is a method: give it as the method")
    local words = { "train", job, "--out", process.folder(), "--resume", "--checkpoint-every", 2 }
    process.summary(words, { flags = { "--steps", 2, "--method", file } })
    expect.failure(process.ddprt(words, { flags = { "--method", "topk" } }), "the optimizer was adam, and is sgd")
  end)

  it("resumes bit for bit with the low-bit all-reduce's residuals in groups of two sizes", function()
    local method = "{ hook = quantized_allreduce{error_feedback=true}, "
      .. "policy = hierarchical{ {period=1, size=2}, {period=2} } }"
    local words, out = { "train", jobs.small(), "-n", 4, "--method", method }, process.folder()
    process.summary(words, { flags = { "--out", out, "--steps", 3, "--checkpoint-every", 3 } })
    process.summary(words, { flags = { "--out", out, "--steps", 6, "--resume" } })
    local unbroken = train("", "-n", 4, "--method", method, "--steps", 6)
    assert.is_true(unbroken == process.read(out .. "/model.safetensors"))
  end)

  it("says so in every command if its policy never calls the hook", function()
    local job, trace = jobs.small "hook = ddprt.hooks.topk", process.folder()
    process.write(trace .. "/rank0.safetensors", jobs.vectors { ["gradients/1/w"] = { 3, 4 } })
    for _, words in ipairs {
      { "train", job, "--steps", 1, "--method", "dion" },
      { "bench", "--shapes", job, "--steps", 1, "--method", "sparseloco" },
      { "replay", trace, "--hook", "topk", "--policy", "examples/policies/exponential_gossip.lua" },
    } do
      expect.mentions(
        process.expect_success(process.ddprt(words)).stderr,
        "warning: the hook was never called in 1 step"
      )
    end
    assert.equal("", process.expect_success(process.ddprt { "replay", trace, "--method", "demo" }).stderr)
    assert.equal("", process.expect_success(process.ddprt { "replay", trace, "--method", "diloco" }).stderr)
  end)

  it("is a row of compare, in the order given, under each optimizer", function()
    local words = { "compare", jobs.small(), "--steps", 2, "--out", process.folder() .. "/all" }
    local flags = { "--method", "local_sgd", "--hook", "fp16", "--method", "sign" }
    table.move({ "--optimizer", "adam", "--optimizer", "sgd{lr=0}" }, 1, 4, #flags + 1, flags)
    local results = process.summary(words, { flags = flags }).results
    local names = { "local_sgd + adam", "fp16 + adam", "sign + adam" }
    names = { names[1], names[2], names[3], "local_sgd + sgd{lr=0}", "fp16 + sgd{lr=0}", "sign + sgd{lr=0}" }
    assert.same(names, jobs.column(results, "name"))
    assert.same({ "sign", "adam" }, { results[3].method, results[3].optimizer })
    assert.is_true(results[3].payload_bytes < results[2].payload_bytes)
  end)

  it("is replayed with its optimizer, its rate and its clipping", function()
    local trace = process.folder()
    process.write(
      trace .. "/rank0.safetensors",
      jobs.vectors { ["gradients/1/w"] = { 3, 4 }, ["gradients/2/w"] = { 0, 2 } }
    )
    local function weights(...)
      local out = process.folder()
      process.summary { "replay", trace, "--out", out, ... }
      return jobs.read_tensors(out .. "/rank0.safetensors")["weights/2/w"].values
    end
    assert.same({ -2.25, -4 }, weights("--optimizer", "sgd{lr=0.5, momentum=0.5}"))
    assert.same({ -4.5, -8 }, weights("--optimizer", "sgd{lr=0.5, momentum=0.5}", "--lr", 1))
    assert.same(
      { -1.5, -6 },
      weights("--method", "{ optimizer = sgd{lr=function(step) return step end}, clip_norm = 2.5 }")
    )
    local runs = process.summary({ "replay", trace, "--method", "fp16", "--hook", "noop" }).runs
    assert.same({ "fp16", "noop" }, { runs[1].method, runs[2].hook })
  end)

  it("has its optimizer run and timed by bench, which leaves out a job's own", function()
    local words = { "bench", "--shapes", jobs.small "optimizer = error, lr = 1", "--steps", 2 }
    assert.is_nil(process.summary(words).optimizer_ms)
    local summary = process.summary(words, { flags = { "-n", 2, "--optimizer", "adam{sharded=true}" } })
    assert.is_true(summary.optimizer_ms > 0 and summary.payload_bytes > 2 * 4 * summary.parameters)
  end)
end)

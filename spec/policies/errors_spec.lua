local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

describe("a bad policy", function()
  it("is refused with its cause", function()
    local reduce = "{on_gradients = function(bucket) bucket:reduce(%s) end}"
    local cases = {
      { "local_sgd{period=0}", "period must be a whole number of 1 or more or a function, not 0" },
      { "freezing{period=2.5}", "not 2.5" },
      { "masked_accumulation{period=0}", "period must be a whole number of 1 or more, not 0" },
      { "adaptive_frequency{max_period=0.5}", "max_period must be a whole number of 1 or more" },
      { "local_sgd{period=function() return 0.5 end}", "period must return a whole number of 1 or more" },
      { "local_sgd{outer={momentun=0.9}}", "did you mean 'momentum'?" },
      { "local_sgd{outer={momentum=1}}", "momentum must be under 1" },
      { "freezing{ema=1}", "ema must be a number from 0 to under 1" },
      { "hierarchical{ {period=2, size=2} }", "level 1: groups of 2 do not divide 1 rank" },
      { "hierarchical{ {period=1.5} }", "level 1: period must be a whole number" },
      { "hierarchical{ {size=1} }", "level 1 needs a period" },
      { "hierarchical{ {period=8}, {period=2} }", "level 1 can never average" },
      { "hierarchical{ {period=2}, warmpu=1 }", "did you mean 'warmup'?" },
      { "phases{ {steps=5}, {policy=hierarchical{ {period=2, size=2} }} }", "groups of 2 do not divide 1 rank" },
      { "hierarchical(2)", "must be a table" },
      { "hierarchical{}", "needs levels" },
      { "phases{}", "must be a list of one or more phases" },
      { "phases{ {}, {} }", "phase 2 can never be reached: give phase 1 steps, epochs or ends" },
      { "phases{ {steps=0}, {} }", "phase 1: steps must be a whole number of 1 or more" },
      { "phases{ {epochs=1}, {} }", "this run has no epochs of a known length" },
      { "phases{ {hook=local_sgd} }", "must be a hook, but local_sgd is a policy" },
      { "phases{ {steps=1}, {policy={on_wieghts=print}} }", "did you mean 'on_weights'?" },
      { "{on_gradient=print}", "did you mean 'on_gradients'?" },
      { "{on_step=function(run) run.agree(true) end}", "agree: the value must be a number, not true" },
      { reduce:format "{mask=bucket:buffer()}", "the mask must be u8" },
      { reduce:format "{mask=ddprt.zeros(2):eq(0)}", "the mask has 2 elements, but the bucket has 4" },
      { reduce:format "ddprt.zeros(3), {mask=bucket:buffer():gt(99)}", "of which the mask selects 0" },
      { reduce:format "ddprt.zeros(3)", "the tensor has 3 elements, but the bucket has 4" },
      { reduce:format "{asinc=true}", "did you mean 'async'?" },
      { reduce:format "{async=true, hook=function() coroutine.yield() end}", "must not call coroutine.yield" },
      { reduce:format "{async=true, hook=function() error 'mine' end}", "mine" },
      { reduce:format "{hook=function(inner) inner:reset() end}", "reset is for policies" },
    }
    local messages = process.ranks(1, function(_, _, given)
      local messages = {}
      for index, case in ipairs(given) do
        local run = require("spec.policies.simulate").run
        messages[index] = tostring(select(2, pcall(run, { policy = case[1], steps = 1, shapes = { { 4 } } })))
      end
      return messages
    end, { argument = cases })[1]
    for index, case in ipairs(cases) do
      expect.mentions(messages[index], case[2])
    end
  end)

  it("is refused if the job is too short for a phase, but not if the command line cuts it short", function()
    local words = { "train", jobs.small(), "--steps", 3, "--policy", "phases{ {steps=12}, {} }" }
    expect.failure(process.ddprt(words), "phase 2 can never be reached: it starts at step 13", "the run has 12")
    words[6] = "phases{ {steps=11}, {} }"
    assert.are.equal(3, process.summary(words).steps)
  end)

  it("is refused before the first step if a phase inside another cannot be reached", function()
    local out, policy = process.folder(), "phases{ {steps=6}, {policy=phases{ {steps=%d}, {} }} }"
    local result = process.ddprt { "train", jobs.small(), "--out", out, "--policy", policy:format(6) }
    expect.failure(result, "phase 2.2 can never be reached: it starts at step 13")
    assert.are.same({}, jobs.metrics(out))
    assert.are.equal(12, process.summary({ "train", jobs.small(), "--policy", policy:format(5) }).steps)
    local late = "phases{ {ends=function(run) return run.step == 11 end}, {policy=phases{ {steps=5}, {} }} }"
    assert.are.equal(12, process.summary({ "train", jobs.small(), "--policy", late }).steps)
  end)

  it("is refused if a phase cannot be reached from the step where --reset-state starts it", function()
    local words = { "train", jobs.small(), "--out", process.folder(), "--resume" }
    process.summary(words, { flags = { "--steps", 8 } })
    local result = process.ddprt(words, { flags = { "--reset-state", "--policy", "phases{ {steps=4}, {} }" } })
    assert.are.equal(1, result.code)
    expect.mentions(result.stderr, "phase 2 can never be reached: it starts at step 13")
  end)

  it("is warned of if it leaves a residual on a channel of its own at a change of phase", function()
    local function stderr_with(on_finish)
      local own = "{on_gradients = function(bucket) bucket:reduce{channel='mine'} end, on_finish = %s}"
      local policy = ("phases{ {steps=3, hook=topk, policy=%s}, {} }"):format(own:format(on_finish))
      return process.expect_success(process.ddprt { "train", jobs.small(), "--policy", policy }).stderr
    end
    expect.mentions(stderr_with "nil", "warning: phase 1 ends with a residual on the channel 'mine'")
    local settled = "function(run) for _, b in ipairs(run.buckets) do b:defer(b:take_residual 'mine') end end"
    assert.is_nil(stderr_with(settled):find "warning")
  end)

  local function failure_of(policy, ...)
    return process.ddprt { "train", "-n", 2, jobs.small(), "--timeout", 20, "--policy", policy, ... }
  end

  it("ends the job at the start if its options differ between ranks", function()
    local result = failure_of "local_sgd{period=2 + ddprt.world().rank}"
    expect.failure(result, "local_sgd.period = 3 where rank 0 has local_sgd.period = 2")
  end)

  it("ends the job if its decisions differ between ranks", function()
    local policy = "{on_gradients=function(b) if b:step() % (2 + b:comm().rank) == 0 then b:reduce() end end}"
    expect.failure(failure_of(policy), "step 2", "step 3")
  end)

  it("ends the job if its masks differ, even with as many selected, or are empty on one rank", function()
    local policy = [[{on_gradients = function(b)
      local mask = ddprt.zeros_like(b:buffer(), {dtype="u8"})
      mask:narrow(1, %s):fill(1)
      b:reduce{mask=mask, async=%s}
    end}]]
    local shifted, empty = "b:comm().rank, 1", "0, b:comm().rank"
    expect.failure(failure_of(policy:format(shifted, false)), "a mask that selects 1 of 643")
    expect.failure(failure_of(policy:format(empty, true)), "a mask that selects 0 of 643", "selects 1 of 643")
    expect.failure(failure_of(policy:format(empty, false), "--no-check"), "the mask must be the same on all ranks")
  end)
end)

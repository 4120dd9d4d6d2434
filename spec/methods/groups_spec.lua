local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Runs on a rank. Each case trains four vectors in one bucket, whose gradients do not depend on the weights.
local function cases(ddprt, world)
  local nn, optim, refusal = ddprt.nn, ddprt.optim, require("spec.support.expect").refusal
  local NAMES = { "a", "b", "c", "d" }
  local function train(job, skip)
    local fields = { forward = error }
    for index, name in ipairs(NAMES) do
      fields[name] = nn.parameter(ddprt.zeros(2 * index + 1):fill(index))
    end
    job.model, job.steps = nn.module(fields), 4
    local trainer, weights = ddprt.trainer(job), {}
    for step in trainer:steps() do
      trainer:step(function()
        local loss
        for index, name in ipairs(NAMES) do
          local term = not (skip and skip(name, step)) and (job.model[name] * (index - step / 3 + world.rank)):sum()
          loss = loss and term and loss + term or loss or term
        end
        return loss
      end)
    end
    trainer:finish()
    for _, name in ipairs(NAMES) do
      weights[name] = job.model[name]:tensor():totable()
    end
    return weights
  end
  local function schedule(peak)
    return ddprt.schedules.warmup(2, ddprt.schedules.cosine { lr = peak })
  end
  local function sometimes(name, step)
    return name == "c" and step == 2 or name == "b" and step == 1
  end
  local function apart(job, other)
    local first, second = train(job, sometimes), train(other, sometimes)
    return { a = first.a, b = second.b, c = first.c, d = second.d }
  end
  local function grouped(first, rest, job)
    job.optimizer = optim.groups { { { "a", "c" }, first }, rest }
    return train(job, sometimes)
  end

  -- Each parameter moves as under its optimizer alone, in the steps that use it. Rates of 2^-n scale exactly.
  local wanted = apart(
    { optimizer = optim.adamw { lr = schedule(0.5) } },
    { optimizer = optim.sgd { lr = schedule(0.125) } }
  )
  assert.same(wanted, grouped(optim.adamw { lr = 0.5 }, optim.sgd, { lr = schedule(0.125) }))
  assert.same(wanted, grouped(optim.adamw { lr = 0.5 }, optim.sgd { lr = schedule(0.125) }, {}))
  assert.same(wanted, grouped(optim.adamw { lr = schedule(0.5) }, optim.sgd, { lr = schedule(0.125) }))
  assert.same(wanted, grouped(optim.adamw { lr = 0.5, sharded = true }, optim.sgd, { lr = schedule(0.125) }))
  local function own(bucket)
    bucket:weights():sub(bucket:buffer(), bucket:lr())
  end
  assert.same(wanted, grouped(optim.adamw { lr = 0.5 }, own, { lr = schedule(0.125) }))
  local nested = optim.groups { { "a", optim.adamw { lr = 0.5 } }, optim.adamw { lr = 0.5 } }
  assert.same(wanted, grouped(nested, optim.sgd, { lr = schedule(0.125) }))

  -- A group with no rate has the job's; the first that picks a parameter wins; frozen ones stay.
  local plain = train { optimizer = optim.adam { lr = 0.25 } }
  local frozen = train {
    optimizer = optim.groups { { { "a", "b" }, optim.adam }, { { "b", "c" }, optim.adam }, optim.sgd { lr = 0.25 } },
    frozen = "a",
  }
  assert.same({ { 1, 1, 1 }, plain.b, plain.c }, { frozen.a, frozen.b, frozen.c })
  assert.not_same(plain.d, frozen.d)

  -- A policy's writes to the state reach every group.
  local sizes
  local forgetting = {
    on_weights = function(bucket)
      sizes = {}
      for name, t in pairs(bucket:optimizer_state()) do
        sizes[name] = t:fill(0):numel()
      end
    end,
  }
  local heavy = optim.sgd { lr = 0.125, momentum = 0.9 }
  local forgotten = train { optimizer = optim.groups { { "b", heavy }, heavy }, policy = forgetting }
  assert.same(train { optimizer = optim.sgd { lr = 0.125 } }, forgotten)
  assert.same({ velocity = 24 }, sizes)
  train { optimizer = optim.groups { { "b", heavy }, optim.adam }, policy = forgetting }
  assert.same({ velocity = 5, mean = 19, square = 19 }, sizes)
  train {
    optimizer = optim.adam,
    policy = {
      on_start = function(run)
        local bucket = run.buckets[1]
        local mean = bucket:optimizer_state().mean
        bucket:split(mean)[2]:fill(1)
        assert.same({ 7, 0 }, { mean:narrow(1, 9, 7):sum(), mean:sum() - 7 })
      end,
    },
  }

  if world.size > 1 then return end
  refusal(
    "group 1: the Lua pattern 'z' matches no parameter",
    train,
    { optimizer = optim.groups { { "z", heavy }, heavy } }
  )
  refusal("no group picks 'd'", train, { optimizer = optim.groups { { "[abc]", heavy } } })
  refusal("group 1 must be a pair", optim.groups, { heavy, heavy })
  refusal("but topk is a hook", optim.groups, { { "a", ddprt.hooks.topk }, heavy })
  refusal("leave out `sharded`", train, { optimizer = optim.adam { sharded = true }, policy = forgetting })
  refusal("reduce needs a whole bucket", grouped, function(bucket)
    bucket:reduce()
  end, heavy, {})
end

devices.describe("optim.groups", function(device)
  it("gives each parameter what its optimizer would alone, and a policy the state of all", function()
    process.ranks(1, cases, device)
    process.ranks(3, cases, device)
  end)
end)

describe("optim.groups", function()
  it("warns of a group that gets nothing, and resumes sharded on other ranks, but not in other groups", function()
    local job, out = jobs.small(), process.folder()
    local function train(ranks, steps, which)
      local format = "groups{ {%s, adam{sharded=true}}, {function() end, adam}, sgd{lr=0.1, momentum=0.5} }"
      local words = { "train", job, "-n", ranks, "--steps", steps, "--optimizer", format:format(which) }
      return process.ddprt(words, { flags = { "--out", out, "--resume", "--checkpoint-every", 2 } })
    end
    expect.mentions(process.expect_success(train(3, 2, "'weight'")).stderr, "warning: groups: group 2 has no parameter")
    expect.failure(train(2, 4, "'0.weight'"), "the optimizer groups the parameters in another way")
    process.expect_success(train(2, 4, "'weight'"))
    assert.equal(4, #jobs.metrics(out))
  end)
end)

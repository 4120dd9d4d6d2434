--- Training runs that resume on another rank count.
local process = require "spec.support.process"

local function on_ranks(ddprt, world, given)
  local cases, expect = require "spec.checkpoint.resume_cases", require "spec.support.expect"
  local kit, runs = require "spec.checkpoint.kit", require "spec.checkpoint.runs"
  for name, value in pairs { period = 3, delay = 2, warmup = 4, window = 2 } do
    ddprt.args[name] = value -- for the examples
  end
  local function train(name, keys, options)
    options.out, options.resume = ("%s/%d/%s"):format(given.folder, world.size, name), true
    local job = runs.job(keys)
    return runs.train(job, options), job
  end
  local function note(name, t) -- the first launch's values, for the later ones
    local path = ("%s/%s"):format(given.folder, name)
    if given.is_first then ddprt.checkpoint.save(path, { t }) end
    return ddprt.checkpoint.load(path)[1]:totable()
  end
  local last, count = given.is_first and 5 or 8, 0

  for index, name in ipairs(require("ddprt.base.check").sorted_keys(cases)) do
    if name:find "^policy" or name:find "^hook = [efw]" or name:find "example" or name:find "Adam" then
      io.stderr:write("case: ", name, "\n")
      local summary = train(index, cases[name](), { steps = last })
      assert(summary.steps == last and summary.loss, name)
      count = count + 1
    end
  end
  local timed = { policy = dofile "examples/policies/time_share.lua" }
  assert.are.equal(last, train("timed", timed, { steps = last }).steps)

  -- What the hook and the optimizer first see after the resume is what they last left.
  local sign, adam, seen = ddprt.hooks.sign(), ddprt.optim.adam { sharded = true }, {}
  local function looking(name, inner, look)
    return function(bucket, state)
      if bucket:step() == 6 then seen[name] = look(state) end
      inner(bucket, state)
      if bucket:step() == 5 then seen[name] = look(state) end
    end
  end
  train("values", {
    bucket_mb = 1,
    lr = 0.01,
    hook = looking("residual", sign, function(state)
      return world:allreduce(state.residual:clone(), "mean")
    end),
    optimizer = looking("square", adam, function(state)
      return state.square:gather()
    end),
  }, { steps = last })
  assert(seen.residual:norm() > 0.01 and seen.square:norm() > 0)
  expect.near(note("residual", seen.residual), seen.residual:totable(), 1e-7) -- the roundings of two means in f32
  assert.are.same(note("square", seen.square), seen.square:totable())

  -- Counters that differed are rank 0's, and so is one that it did not have.
  local sgd, counters = ddprt.optim.sgd { lr = 0.1 }, nil
  local function missing(bucket, state)
    if bucket:step() == 6 then counters = { state.steps, state.missed } end
    sgd(bucket, {})
    state.steps, state.missed = 10 + world.rank, { a = 1 + world.rank, b = world.rank > 0 and 1 or nil }
  end
  train("counters", { optimizer = missing, lr = 0.1, bucket_mb = 1 }, { steps = last })
  assert.are.same(not given.is_first and { 10, { a = 1 } } or nil, counters)

  local function counting(bucket, state)
    world:allreduce(bucket:buffer(), "mean")
    state.mine = world.rank
  end
  if given.is_first then return train("own", { hook = counting }, { steps = last }) and count end
  local parts = { "saved on 3 ranks", "buckets[1].inner.gradients.state.mine", "--reset-state" }
  kit.refuses(parts, train, "own", { hook = counting }, { steps = last })
  local _, job = train("own", { policy = { on_finish = function() end } }, { steps = last, reset_state = true })
  local weights = job.model[1].weight:tensor()
  kit.expect_equal(world:broadcast(weights:clone(), 0), weights) -- though the saving ranks had trained apart
  return count
end

local function in_groups(ddprt, world, folder)
  local runs = require "spec.checkpoint.runs"
  local function make()
    local levels = { { period = 2, size = 2 }, { period = 6 } }
    return { policy = ddprt.policies.hierarchical(levels), hook = ddprt.hooks.sign }
  end
  if world.size == 4 then return runs.expect_exact(make, folder, { 3 }).steps end
  local job = runs.job(make())
  job.policy.on_finish = function() end
  runs.train(job, { out = folder .. "/resumed", resume = true, steps = 14 })
  return runs.bits(job.model)
end

describe("a run on another rank count #cpu", function()
  local function launch(ranks, body, argument)
    return process.ranks(ranks, body, { argument = argument, flags = { "--threads", 1 }, deadline = 300 })
  end

  it("goes from 3 to 2 and to 5 with every policy, exact shards, and the residuals' mean", function()
    local folder = process.folder()
    local count = launch(3, on_ranks, { folder = folder, is_first = true })[1]
    assert.is_true(count > 10)
    for _, ranks in ipairs { 2, 5 } do
      process.execute { "cp", "-r", folder .. "/3", folder .. "/" .. ranks }
      assert.are.equal(count, launch(ranks, on_ranks, { folder = folder })[1])
    end
  end)

  it("makes hierarchical's groups anew", function()
    local folder = process.folder()
    assert.are.equal(12, launch(4, in_groups, folder)[1])
    local bits = launch(2, in_groups, folder)
    assert.are.same(bits[1], bits[2])
  end)
end)

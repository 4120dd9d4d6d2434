local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local new_feed = require "ddprt.data.feed"
local process = require "spec.support.process"
local support = require "spec.data.support"

--- What this rank gets of 48 numbered samples in each step of two epochs, and its position after three steps.
local function drain(ddprt_, _, options)
  local ids = ddprt_.generator("shared", 1):sample(48)
  local data = { train = ddprt_.data.dataset(ids, ids) }
  local feed =
    require "ddprt.data.feed" { data = data, seed = 3, batch_size = options.batch, accumulate = options.accumulate }
  local steps, position = {}, nil
  if options.position then feed:restore(options.position, 3) end
  local planned = feed:steps_until(2)
  while feed.epoch <= 2 do
    local taken = {}
    for _, batch in ipairs(feed:next(#steps + 1) or {}) do
      for _, id in ipairs(batch.labels:totable()) do
        table.insert(taken, id)
      end
    end
    steps[#steps + 1] = taken[1] and taken
    position = #steps == 3 and feed:position() or position
  end
  assert(planned == #steps)
  return { steps = steps, position = position }
end

local function joined(ranks)
  local all = {}
  for step = 1, #ranks[1].steps do
    for _, rank in ipairs(ranks) do
      for _, id in ipairs(rank.steps[step]) do
        table.insert(all, id)
      end
    end
  end
  return all
end

describe("the feed", function()
  local whole = drain(ddprt, nil, { batch = 4, accumulate = 1 })
  local order = joined { whole }

  it("cuts a batch into micro-batches", function()
    assert.are.same(whole.steps, drain(ddprt, nil, { batch = 2, accumulate = 2 }).steps)
  end)

  it("goes on in mid-epoch with the same samples, on other ranks and batches", function()
    assert.are.same({ 1, 12 }, { whole.position.epoch, whole.position.samples })
    local rest = process.ranks(3, drain, { argument = { batch = 1, accumulate = 2, position = whole.position } })
    assert.are.same({ unpack(order, 13) }, joined(rest))
  end)

  it("starts the next epoch if what is left is too little for a larger batch", function()
    local rest = drain(ddprt, nil, { batch = 48, accumulate = 1, position = whole.position })
    assert.are.same({ unpack(order, 49) }, joined { rest })
  end)

  it("restores a function's state, and its random numbers", function()
    local job = { accumulate = 2, data = {} }
    function job.data.train(request)
      request.state.calls = (request.state.calls or 0) + 1
      return ddprt.tensor { request.generator:number() }, ddprt.tensor { request.state.calls }
    end
    local function take(feed, step)
      local batches = feed:next(step)
      return { batches[1].inputs:item(), batches[2].inputs:item(), batches[2].labels:item() }
    end
    local first, second, buffer = new_feed(job), new_feed(job), require "spec.support.serialize"
    local before = take(first, 1)
    second:restore(buffer.decode(buffer.encode(first:position())))
    local after = take(first, 2)
    assert.are.same(after, take(second, 2))
    assert.is_true(after[3] == 4 and after[1] ~= before[1] and after[1] ~= after[2])
  end)
end)

--- Trains on 20 samples, of which rank r takes `plan[r + 1][i]`, a first one and a count, as its i-th batch.
local function train_on(ddprt_, world, options)
  local inputs = ddprt_.generator("shared", 5):normal(ddprt_.zeros { 20, 3 })
  local labels = select(2, inputs:topk(1, { dim = 2 })):view(-1)
  local reused, model = ddprt_.zeros { 20, 3 }, ddprt_.nn.linear(3, 3)
  local function give(request)
    local first, count = unpack(options.plan[request.rank + 1][request.index] or {})
    if first then
      return reused:narrow(1, 0, count):copy(inputs:narrow(1, first, count)), labels:narrow(1, first, count)
    end
  end
  local summary = ddprt_.train {
    model = model,
    data = { train = give, test = world.size > 1 and give or ddprt_.data.dataset(inputs, labels) },
    optimizer = ddprt_.optim.sgd { lr = 0.3, momentum = 0.5 },
    epochs = 2,
    accumulate = options.accumulate,
    out = options.out,
  }
  local weights = ddprt_.nn.parameters(model)[1].tensor:totable()
  return { summary.steps, summary.loss, summary.test_accuracy, summary.test_loss, weights }
end

describe("a function as the data", function()
  it("gives the mean by sample where batches are unequal or empty, and ranks run out", function()
    local out = process.folder()
    local alone = process.ranks(1, train_on, { argument = { plan = { { { 0, 11 }, { 11, 7 }, { 18, 2 } } } } })[1]
    local plan = {
      { { 0, 1 }, { 1, 4 }, { 11, 0 }, { 11, 3 }, { 18, 2 } },
      { { 5, 2 }, { 7, 4 }, { 14, 4 } },
      {},
    }
    assert.are.equal(6, alone[1])
    for _, result in ipairs(process.ranks(3, train_on, { argument = { plan = plan, accumulate = 2, out = out } })) do
      expect.near(alone, result, 1e-6)
    end
    local lines = jobs.metrics(out)
    assert.are.same({ 1, 1, 1, 2, 2, 2 }, jobs.column(lines, "epoch"))
    assert.is_number(lines[4].test_loss)
  end)

  local BATCH = "inputs:narrow(1, 0, 4), labels:narrow(1, 0, 4)"

  it("ends the run, with a warning, once it has no more epochs", function()
    local job = jobs.small(("data = function(request) if request.step <= 3 then return %s end end"):format(BATCH))
    expect.mentions(process.expect_success(process.ddprt { "train", job }).stderr, "the run ends at step 3", "3 steps")
  end)

  for _, case in ipairs {
    { "no batch", "data = function() end", "gave no batch" },
    {
      "unequal counts",
      "data = function() return inputs, labels:narrow(1, 0, 4) end",
      "shape [480, 12] and shape [4]",
    },
    {
      "no test sample",
      ("data = { train = function() return %s end, test = function() end }"):format(BATCH),
      "no sample",
    },
  } do
    it("is named if it gives " .. case[1], function()
      local job = jobs.small(case[2])
      expect.failure(process.ddprt { "train", job }, job .. ":" .. jobs.KEYS_LINE, case[3])
    end)
  end
end)

describe("the loop", function()
  it("gives 2 micro-batches of 8 what it gives a batch of 16, with no collective for the data", function()
    local function train(batch, keys)
      local summary = process.summary { "train", jobs.small(keys), "--set", "batch=" .. batch, "--threads", 1 }
      return { summary.loss, summary.test_loss }
    end
    expect.near(train(16), train(8, "accumulate = 2"), 1e-5)
    local ids, traffic = ddprt.zeros(8), require "spec.support.traffic"
    local before = select(2, traffic())
    new_feed({ data = { train = ddprt.data.dataset(ids, ids) }, seed = 0, batch_size = 2, accumulate = 1 }):next(1)
    assert.are.equal(before, (select(2, traffic())))
  end)

  it("refuses a test label that the model has no class for at the first step", function()
    local out = process.folder()
    local job = jobs.small [[data = {
      train = ddprt.data.dataset(inputs, labels),
      test = ddprt.data.dataset(inputs, labels:clone():add(1)),
    }]]
    expect.failure(process.ddprt { "train", job, "--out", out }, "label 3 is out of range: the model has 3 classes")
    assert.are.same({}, jobs.metrics(out))
  end)

  it("refuses a negative label at the first step too", function()
    local out = process.folder()
    local job = jobs.small [[data = {
      train = ddprt.data.dataset(inputs, labels),
      test = ddprt.data.dataset(inputs, labels:clone():add(-1)),
    }]]
    expect.failure(process.ddprt { "train", job, "--out", out }, "label -1 is out of range: the model has 3 classes")
    assert.are.same({}, jobs.metrics(out))
  end)

  it("evaluates in batches no larger than training's, and counts each label of a sequence", function()
    local largest = 0
    local model = ddprt.nn.module {
      gain = ddprt.nn.parameter(ddprt.tensor(1)),
      forward = function(self, x)
        largest = math.max(largest, x:shape(1))
        return self.gain * x
      end,
    }
    local function loss(output)
      return output:mean()
    end
    local logits = ddprt.tensor({ { 1, 0, 0 }, { 0, 0, 1 } }):expand(5, 2, 3)
    local labels = ddprt.tensor({ { 0, 2 }, { 0, 1 }, { 1, 1 }, { 2, 2 }, { 0, 2 } }, { dtype = "i32" })
    local trainer = ddprt.trainer { model = model, loss = loss, batch_size = 2, optimizer = ddprt.optim.sgd { lr = 1 } }
    expect.near(0.6, trainer:evaluate(ddprt.data.dataset(logits, labels)).test_accuracy, 1e-12)
    assert.are.equal(2, largest)
  end)
end)

describe("a skewed split", function()
  local share_out = require "ddprt.data.shares"

  it("gives a rank a share of each class with a Dirichlet's variance", function()
    local counts, ranks = {}, 4
    for class = 1, 1000 do
      counts[class] = 4000
    end
    for _, alpha in ipairs { 0.1, 1, 30 } do
      local shares, variance = share_out(counts, ranks, alpha, ddprt.generator("shared", 1)), 0
      for _, own in ipairs(shares) do
        for _, count in ipairs(own) do
          variance = variance + (count / 4000 - 1 / ranks) ^ 2 / (ranks * #counts)
        end
      end
      -- The estimate's own error is about 3%.
      expect.near(1, variance / ((1 - 1 / ranks) / ranks / (ranks * alpha + 1)), 0.1)
    end
  end)

  it("gives all ranks equally many, whatever the classes' sizes", function()
    for _, alpha in ipairs { 1e-6, 0.05, 1e6 } do
      local left = { 500, 0, 3, 97, 1 }
      for _, own in ipairs(share_out({ unpack(left) }, 7, alpha, ddprt.generator("shared", 2))) do
        assert.are.equal(85, ddprt.tensor(own):sum())
        for class, count in ipairs(own) do
          left[class] = left[class] - count
          assert.is_true(count >= 0 and left[class] >= 0)
        end
      end
    end
  end)

  it("puts each sample on one rank, which trains on its own", function()
    local seen = {}
    for _, rank in
      ipairs(process.ranks(3, function(ddprt_)
        local ids = ddprt_.generator("shared", 1):sample(120)
        local part = ddprt_.data.skew(ddprt_.data.dataset(ids, ids:clone():div(20)), { alpha = 0.01 })
        local feed = require "ddprt.data.feed" { data = { train = part }, seed = 0, batch_size = 40, accumulate = 1 }
        return { ids = feed:next(1)[1].inputs:totable(), counts = part.class_counts, epoch = feed.epoch }
      end))
    do
      local counts = { 0, 0, 0, 0, 0, 0 }
      for _, id in ipairs(rank.ids) do
        assert.is_nil(seen[id + 1])
        seen[id + 1], counts[math.floor(id / 20) + 1] = true, counts[math.floor(id / 20) + 1] + 1
      end
      assert.are.same({ counts, 2 }, { rank.counts, rank.epoch })
      assert.is_true(math.max(unpack(counts)) >= 15) -- an even split has 7
    end
    assert.are.equal(120, #seen)
  end)

  it("needs classes", function()
    support.refuses(function()
      ddprt.data.skew(ddprt.data.dataset(ddprt.zeros(4), ddprt.zeros(4)), { alpha = 1 })
    end, "one label a sample")
  end)

  it("sets policies apart in examples/skewed.lua", function()
    local function accuracy(policy)
      local words = { "train", "-n", 2, "--threads", 1, "examples/skewed.lua", "--policy", policy }
      return process.summary(words).test_accuracy
    end
    assert.is_true(accuracy "every_step" > accuracy "local_sgd{period=200}" + 0.03)
  end)
end)

--- Training on token files: their order, ranks, checkpoints, the model's vocabulary, and more of them than memory.
local ddprt = require "ddprt"
local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local new_feed = require "ddprt.data.feed"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"
local support = require "spec.data.support"

local nn, tokens = ddprt.nn, ddprt.data.tokens

--- A bare file in which each of 13 tokens follows from the one before, except at the positions in `strays`.
local function cycle(count, strays)
  local list = {}
  for position = 0, count - 1 do
    list[position + 1] = strays and strays[position] or position * 5 % 13
  end
  return support.file("cycle.bin", support.packed("uint16_t", list))
end

local function keys_for(data)
  local model = nn.sequential { nn.embedding(13, 8), nn.linear(8, 13) }
  return { model = model, data = data }
end

--- The first token of each of this rank's samples, step by step for two epochs. Each token of the file is its position.
local function drain(ddprt_, _, options)
  local data = ddprt_.data.tokens(options.path, { context = 2 })
  local feed = require "ddprt.data.feed" { data = data, seed = 3, batch_size = options.batch, accumulate = 1 }
  if options.position then feed:restore(options.position, 2) end
  local steps = {}
  while feed.epoch <= 2 do
    table.insert(steps, feed:next(#steps + 1)[1].inputs:narrow(2, 0, 1):clone():view(-1):totable())
  end
  return steps
end

local function joined(ranks)
  local all = {}
  for step = 1, #ranks[1] do
    for _, rank in ipairs(ranks) do
      table.move(rank[step], 1, #rank[step], #all + 1, all)
    end
  end
  return all
end

describe("the order of token files", function()
  local counted, starts = {}, {}
  for position = 0, 96 do
    counted[position + 1] = position
    starts[#starts + 1] = position < 96 and position % 2 == 0 and position or nil
  end
  local path = support.file("counted.bin", support.packed("uint16_t", counted))
  local order = joined { drain(ddprt, nil, { path = path, batch = 6 }) }

  it("has each window once an epoch, and is new in each", function()
    local first, second = { unpack(order, 1, 48) }, { unpack(order, 49) }
    assert.are_not.same(first, second)
    for _, epoch in ipairs { first, second } do
      assert.are_not.same(starts, epoch)
      table.sort(epoch)
      assert.are.same(starts, epoch)
    end
  end)

  it("goes on in mid-epoch on another rank count", function()
    local argument = { path = path, batch = 4, position = { epoch = 1, samples = 12 } }
    assert.are.same({ unpack(order, 13) }, joined(process.ranks(3, drain, { argument = argument })))
  end)

  it("is a sampler's too", function()
    local set = tokens(path, { context = 2 }).train
    local inputs = set:batch((ddprt.data.sampler(set, 3, { seed = 3 }):positions(18)))
    assert.are.same({ unpack(order, 52, 54) }, inputs:narrow(2, 0, 1):clone():view(-1):totable())
  end)
end)

describe("a run on token files #cpu", function()
  local generator = require "ddprt.ffi.generator"
  local seed_before = generator.seed
  teardown(function()
    generator.set_seed(seed_before)
  end)

  it("resumes exactly", function()
    local path = cycle(130)
    runs.expect_exact(function()
      return keys_for(tokens(path, { context = 4, test = 0.2 }))
    end, process.folder(), { 4, 7 })
  end)

  local function from_function(data)
    local set = data.train
    return function(request)
      return set:batch(ddprt.tensor({ request.index }, { dtype = "i32" }))
    end
  end
  local function as_it_is(data)
    return data
  end

  for name, wrap in pairs { ["a data set"] = as_it_is, ["a function"] = from_function } do
    it("resumes on the same tokens in another format, and on no others, as " .. name, function()
      local out, bare = process.folder() .. "/run", cycle(130)
      local function train(path, steps, context)
        local job = runs.job(keys_for(wrap(tokens(path, { context = context or 4 }))))
        return runs.train(job, { out = out, steps = steps, resume = true, checkpoint_every = 2 })
      end
      train(bare, 2)
      expect.refusal("data has changed", train, cycle(130, { [77] = 1 }), 4)
      expect.refusal("data has changed", train, bare, 4, 8)
      local npy = support.file("same.npy", support.npy("<u2", "130,", process.read(bare)))
      assert.are.equal(4, train(npy, 4).steps)
    end)
  end

  it("finds a stray token of a small test set in its first step", function()
    local test = cycle(41, { [30] = 13 })
    local job = runs.job(keys_for(tokens(cycle(130), { context = 4, test = test })))
    job.policy = {
      on_step = function()
        error "a step has ended"
      end,
    }
    expect.refusal(test .. " has the token 13 at position 30 (byte 60), but the vocabulary is 0 to 12", runs.train, job)
  end)

  it("names a stray token that comes through a function", function()
    local path = cycle(130, { [9] = 500 })
    local job = runs.job(keys_for(from_function(tokens(path, { context = 4 }))))
    expect.refusal(path .. " has the token 500 at position 9", runs.train, job)
  end)

  it("names a stray token in a copy of the batch, but blames the file for no other bad index", function()
    local path = cycle(9, { [2] = 21 })
    local inputs = tokens(path, { context = 8 }).train:batch(ddprt.tensor({ 0 }, { dtype = "i32" }))
    expect.refusal(
      path .. " has the token 21 at position 2",
      nn.without_gradients,
      nn.embedding(13, 2),
      inputs:to "i64"
    )
    local positions = ddprt.tensor({ 7, 8 }, { dtype = "i32" })
    expect.refusal("from 0 to 7, but got 8", nn.without_gradients, nn.embedding(8, 2), positions)
    inputs:close()
  end)

  it("lets a script replace a token, or a loss ignore it", function()
    local set = tokens(cycle(9, { [2] = 20 }), { context = 8 }).train
    local inputs, labels = set:batch(ddprt.tensor({ 0 }, { dtype = "i32" }))
    nn.without_gradients(function()
      nn.embedding(13, 2)(inputs:clamp(0, 12))
      local loss = nn.cross_entropy(ddprt.zeros { 1, 8, 13 }, labels, { ignore_index = 20 })
      expect.near(math.log(13), loss:item(), 1e-6)
      return loss
    end)
  end)
end)

--- A loss of its own, so that only the layers know the vocabulary.
local SCRIPT = [[
local ddprt = require "ddprt"
local nn, args = ddprt.nn, ddprt.args
return {
  model = nn.sequential { nn.embedding(13, 8), nn.linear(8, 13) },
  data = ddprt.data.tokens(args.train, { context = 4, test = args.test }),
  loss = function(logits, labels) return nn.cross_entropy(logits:view(-1, 13), labels:view(-1)) end,
  optimizer = ddprt.optim.adamw { lr = 0.2 }, batch_size = 4, epochs = 4,
}
]]

devices.describe("ddprt train on token files", function(device)
  local script = process.file("job.lua", SCRIPT)
  local function command(train, test)
    return {
      "train",
      script,
      "-n",
      device == devices.gpu and 1 or 2,
      "--set",
      "train=" .. train,
      "--set",
      "test=" .. test,
    }
  end

  it("learns", function()
    local summary = process.summary(command(cycle(129), cycle(41)), device)
    assert.are.equal(1, summary.test_accuracy)
    assert.is_true(summary.test_loss < 0.1)
  end)

  it("names a stray input in training", function()
    local train = cycle(129, { [0] = 13 })
    expect.failure(process.ddprt(command(train, cycle(41)), device), train .. " has the token 13 at position 0")
  end)

  it("names a stray label in the last rank's part of a test", function()
    local test = cycle(41, { [40] = 50256 })
    expect.failure(process.ddprt(command(cycle(129), test), device), test .. " has the token 50256 at position 40")
  end)
end)

describe("token files", function()
  local function memory_kb()
    return tonumber(process.read("/proc/self/status"):match "VmRSS:%s*(%d+)")
  end

  -- 2^36 tokens, in a hole of 128 GiB. A list of their windows alone would take 4 GiB.
  it("may be larger than memory", function()
    local path, far = process.folder() .. "/huge.bin", 2 ^ 35 + 640
    local huge = assert(io.open(path, "wb"))
    huge:seek("set", 2 * far)
    huge:write(support.packed("uint16_t", { 7, 8, 9 }))
    huge:seek("set", 2 * 2 ^ 36)
    huge:write(support.packed("uint16_t", { 5 }))
    huge:close()
    local before, data = memory_kb(), tokens(path, { context = 64, test = 0.25, test_tokens = 256 })
    assert.are.same({ 0.75 * 2 ^ 30, 4 }, { data.train.count, data.test.count })
    local at = ddprt.tensor({ far / 64 }, { dtype = "i32" })
    assert.are.same({ 7, 8, 9, 0 }, { unpack(data.train:batch(at):totable()[1], 1, 4) })
    local feed = new_feed { data = data, seed = 1, batch_size = 4, accumulate = 1 }
    feed:next(1) -- it would keep a list alive
    local out = process.folder() .. "/run"
    for steps = 1, 2 do
      local options = { out = out, steps = steps, resume = true, checkpoint_every = 1 }
      assert.are.equal(steps, runs.train(runs.job(keys_for(data)), options).steps)
    end
    assert.is_true(memory_kb() - before < 2 ^ 20)
    assert.are.equal(feed.steps_per_epoch, 0.75 * 2 ^ 28)
    expect.refusal("has the token 9 at position 34359739010 (byte 68719478020)", function()
      tokens(path, { context = 64, vocabulary = 9 }).train:batch(at)
    end)
    expect.refusal(
      "has 4294967296 windows of 16 tokens, but a data set can have at most",
      tokens,
      path,
      { context = 16 }
    )
  end)

  it("may be more than a process can hold open", function()
    local folder = process.folder()
    for index = 1, 3000 do
      process.write(("%s/%d.bin"):format(folder, index), support.packed("uint16_t", { index, 0 }))
    end
    local source = [[
      local ddprt = require "ddprt"
      local set = ddprt.data.tokens(%q, { context = 4 }).train
      print(set.count, unpack(set:batch(ddprt.tensor({ 1234 }, { dtype = "i32" })):totable()[1]))
    ]]
    local script = process.file("many.lua", source:format(folder .. "/*.bin"))
    local result = process.execute { "prlimit", "--nofile=256", process.executable, "run", script }
    assert.are.equal("1499\t2469\t0\t2470\t0\n", process.expect_success(result).stdout)
  end)

  it("that are too many to read are known by a sample that has both ends of each", function()
    local function description(last_token)
      local folder = process.folder()
      for index = 1, 3 do
        local shard = assert(io.open(("%s/%d.bin"):format(folder, index), "wb"))
        shard:seek("set", 2 ^ 26 + 1000 * index)
        shard:write(support.packed("uint16_t", { index == 2 and last_token or 1 }))
        shard:close()
      end
      return require("ddprt.data.identity").begin(tokens(folder .. "/*.bin").train)().inputs
    end
    expect.mentions(description(1), "checksum of a sample")
    assert.are.equal(description(1), description(1))
    assert.are_not.equal(description(1), description(2))
  end)
end)

--- Cases for step_spec.lua, each of which runs on both of 2 ranks.
local assert = require "luassert"
local expect = require "spec.support.expect"

local cases = {}

local function case(title, body)
  table.insert(cases, { title, body })
end

--- A trainer with SGD at a rate of 1, and its model of these parameters.
local function trainer_of(ddprt, weights, job)
  local model = { forward = function() end }
  for name, first in pairs(weights) do
    model[name] = ddprt.nn.parameter(ddprt.tensor(first))
  end
  job.model, job.optimizer = ddprt.nn.module(model), job.optimizer or ddprt.optim.sgd { lr = 1 }
  return ddprt.trainer(job), model
end

local function weights_of(ddprt, model)
  local weights = {}
  for _, parameter in ipairs(ddprt.nn.parameters(model)) do
    weights[parameter.name] = parameter.tensor:totable()
  end
  return weights
end

--- Trains a small perceptron on 8 samples a rank. Returns its weights and the trainer.
local function perceptron(ddprt, job, steps)
  local nn, draw = ddprt.nn, ddprt.generator("per_rank", 1)
  job.model = nn.sequential { nn.linear(6, 9), nn.relu(), nn.linear(9, 7), nn.relu(), nn.linear(7, 2) }
  job.optimizer = job.optimizer or ddprt.optim.sgd { lr = 0.1, momentum = 0.9, weight_decay = 0.1 }
  local trainer, size = ddprt.trainer(job), 8 / (job.accumulate or 1)
  for _ = 1, steps do
    local inputs = draw:normal(ddprt.zeros { 8, 6 })
    trainer:step(function(micro_batch)
      local miss = job.model(inputs:narrow(1, (micro_batch - 1) * size, size)) - 1
      return (miss * miss):mean()
    end)
  end
  return weights_of(ddprt, job.model), trainer
end

case("accumulates to what one large batch gives", function(ddprt)
  local whole, of_whole = perceptron(ddprt, {}, 3)
  local parts, of_parts = perceptron(ddprt, { accumulate = 4, bucket_mb = 1e-4 }, 3)
  expect.near({ whole, of_whole.run.loss }, { parts, of_parts.run.loss }, 1e-6)
end)

case("reduces what only one micro-batch used, in one call of the hook", function(ddprt, world)
  local calls = 0
  local trainer, model = trainer_of(ddprt, { a = 0, b = 0, unused = 0 }, {
    accumulate = 2,
    hook = function(bucket)
      calls = calls + 1
      bucket:comm():allreduce(bucket:buffer(), "mean")
    end,
  })
  for _ = 1, 2 do
    trainer:step(function(micro_batch)
      return micro_batch == 1 and model.a * (2 + 4 * world.rank) or model.b
    end)
  end
  assert.are.same({ 2, { a = -4, b = -1, unused = 0 } }, { calls, weights_of(ddprt, model) })
end)

case("weighs its micro-batches, of which a rank may have none", function(ddprt, world)
  local trainer, model = trainer_of(ddprt, { w = 1 }, {})
  local function batch(factor, weight)
    return {
      weight = weight,
      forward = function()
        return model.w * factor
      end,
    }
  end
  require("ddprt.train.trainer").update(trainer, { batch(1, 1) }, 1)
  model.w:tensor():fill(1)
  require("ddprt.train.trainer").update(trainer, world.rank == 0 and { batch(2, 1.5), batch(6, 0.5) } or {}, 1)
  assert.are.same({ -2, world.rank == 0 and 3 or 0 }, { model.w:item(), trainer.run.loss })
end)

case("clips after the reduction, by the norm of all buckets", function(ddprt, world)
  local trainer, model = trainer_of(ddprt, { x = 0, y = 0 }, { clip_norm = 1, bucket_mb = 1e-6 })
  assert.are.equal(2, #trainer.run.buckets)
  for _, size in ipairs { 1, 0.125, 0 } do
    trainer:step(function()
      return (world.rank == 0 and model.x * 6 or model.y * 8) * size
    end)
  end
  expect.near({ x = -0.6 - 0.375, y = -0.8 - 0.5 }, weights_of(ddprt, model), 2e-7)
end)

case("moves no bit of a frozen parameter under momentum, decay and PowerSGD, and sends none", function(ddprt)
  local first = perceptron(ddprt, {}, 0)
  local hook = ddprt.hooks.powersgd { rank = 1, warmup = 1 }
  local last, trainer = perceptron(ddprt, { frozen = { "^0%.", "2.weight" }, hook = hook }, 4)
  for name, weights in pairs(last) do
    local is_frozen = name:find "^0" or name == "2.weight"
    assert[is_frozen and "are" or "are_not"].same(first[name], weights)
  end
  assert.are.same({ "4.bias", "4.weight", "2.bias" }, trainer.run.buckets[1]:names())
  assert.are.equal(1, #trainer.run.buckets)
  for _, parameter in ipairs(trainer._placed.frozen) do
    assert.is_false(parameter.value._gradient)
  end
end)

case("passes gradients through a frozen layer", function(ddprt)
  local free = perceptron(ddprt, {}, 1)
  local frozen = perceptron(ddprt, {
    frozen = function(name)
      return name:find "^2"
    end,
  }, 1)
  assert.are.same({ free["0.weight"], free["4.weight"] }, { frozen["0.weight"], frozen["4.weight"] })
end)

case("starts from rank 0's frozen weights and buffers, and exports them with the mean buffers", function(ddprt, world)
  local module, process = require "ddprt.nn.module", require "spec.support.process"
  local model = ddprt.nn.module {
    w = ddprt.nn.parameter(ddprt.tensor { 1 }),
    fixed = ddprt.nn.parameter(ddprt.tensor { 5 + world.rank }),
    norm = { mean = module.buffer(ddprt.tensor { 0.1, 3 + world.rank, -math.huge }) },
    forward = function() end,
  }
  local out, mean = process.folder(), model.norm.mean:tensor()
  local job, told = { model = model, optimizer = ddprt.optim.adam, frozen = "fixed", out = out }, nil
  function job.after(summary)
    told = { summary.ranks, io.open(out .. "/model.safetensors") ~= nil }
  end
  local trainer = ddprt.trainer(job)
  assert.are.same({ 5, 3 }, { model.fixed:item(), mean:totable()[2] })
  mean:narrow(1, 1, 1):add(world.rank)
  trainer:finish()
  assert.are.same({ 2, world.rank == 0 }, told)
  local wanted = ddprt.tensor({ 0.1, 3.5, -math.huge }):totable()
  assert.are.same(wanted, mean:totable())
  if world.rank > 0 then return end
  local stored = require("spec.support.jobs").read_tensors(out .. "/model.safetensors")
  assert.are.same({ { 5 }, wanted }, { stored.fixed.values, stored["norm.mean"].values })
end)

case("evaluates with the mean buffers, and leaves counts alone", function(ddprt, world)
  local module, tape = require "ddprt.nn.module", require "ddprt.nn.tape"
  local model = ddprt.nn.module {
    w = ddprt.nn.parameter(ddprt.tensor { 1 }),
    shift = module.buffer(ddprt.tensor { 0 }),
    count = module.buffer(ddprt.tensor({ 7 + world.rank }, { dtype = "i32" })),
    forward = function(self, x)
      assert.is_false(tape.is_training())
      return x + self.shift
    end,
  }
  local function loss(output)
    return (output * output):mean()
  end
  local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam, loss = loss }
  model.shift:tensor():fill(4 * world.rank)
  model.count:tensor():add(world.rank)
  assert.are.equal(4, trainer:evaluate(ddprt.data.dataset(ddprt.zeros { 4, 1 }, ddprt.zeros(4))).test_loss)
  assert.are.same({ "i64", 7 + world.rank }, { model.count:tensor():dtype(), model.count:item() })
end)

case("gives forward new random numbers for each rank, step, micro-batch and request", function(ddprt, world)
  local tape = require "ddprt.nn.tape"
  local function draws(seed)
    local trainer, model = trainer_of(ddprt, { w = 0 }, { accumulate = 2, seed = seed })
    local drawn = {}
    for _ = 1, 2 do
      trainer:step(function()
        assert.is_true(tape.is_training())
        table.insert(drawn, tape.generator():number())
        table.insert(drawn, tape.generator():number())
        return model.w
      end)
    end
    return drawn
  end
  local first, seen = draws(3), {}
  assert.are_not.same(first, draws(4))
  assert.are.same(first, draws(3))
  for _, of_rank in ipairs(world:allgather(ddprt.tensor(first))) do
    for _, number in ipairs(of_rank:totable()) do
      assert.is_nil(seen[number])
      seen[number] = true
    end
  end
end)

case("rounds the factors of products, forward and backward, and adds in f32; but not a hook's", function(ddprt)
  -- 257 takes 9 bits, 2049 takes 12, and 1 + 2^-12 takes 13.
  for _, row in ipairs { { "f32", 257, 2049, 1 + 2 ^ -12 }, { "fp16", 257, 2048, 1 }, { "bf16", 256, 2048, 1 } } do
    local precision, a, b, c = unpack(row)
    local x, seen = ddprt.tensor { { 257, 2049, 0.25 } }, {}
    local trainer, model = trainer_of(ddprt, { w = { { 1, 2 }, { 1, 0 }, { 1, 0 } } }, {
      precision = precision,
      loss_scale = 1,
      hook = function(bucket)
        seen = { bucket:buffer():totable(), x:matmul(ddprt.zeros({ 3, 1 }):fill(1)):item() }
      end,
    })
    trainer:step(function()
      local product = require("ddprt.nn.value").of("x", x):matmul(model.w)
      assert.are.same({ { a + b + 0.25, 2 * a } }, product:tensor():totable())
      return (product * ddprt.tensor { { 1, 1 + 2 ^ -12 } }):sum()
    end)
    expect.near({ { a, a * c, b, b * c, 0.25, 0.25 * c }, 2306.25 }, seen, 2 ^ -12)
    assert.are.equal(2306.25, x:matmul(ddprt.zeros({ 3, 1 }):fill(1)):item())
  end
end)

local function slope_of(ddprt, slope, job, steps)
  job.model, job.optimizer = ddprt.nn.linear(1, 1, { bias = false }), ddprt.optim.sgd { lr = 1 }
  job.precision = "fp16"
  local trainer, skipped = ddprt.trainer(job), {}
  job.model.weight:tensor():fill(0)
  for step = 1, steps do
    trainer:step(function()
      return job.model(ddprt.tensor { { 1 } }):sum() * slope
    end)
    skipped[step] = trainer.run.skipped
  end
  return job.model.weight:item(), skipped, trainer
end

case("keeps, by a loss scale, a gradient that fp16 would lose", function(ddprt)
  assert.are.equal(0, (slope_of(ddprt, 2 ^ -30, { loss_scale = 1 }, 1)))
  assert.are.equal(-2 ^ -30, (slope_of(ddprt, 2 ^ -30, { loss_scale = 2 ^ 16 }, 1)))
  assert.are.equal(-2 ^ -30, (slope_of(ddprt, 2 ^ -30, {}, 1)))
end)

case("halves a dynamic scale on all ranks when one overflows, doubles it again, and logs it", function(ddprt, world)
  local out = require("spec.support.process").folder()
  local job = { loss_scale = { interval = 2 }, out = out }
  local weight, skipped, trainer = slope_of(ddprt, world.rank == 1 and 2 or 0, job, 6)
  assert.are.same({ -3, { true, true, false, false, true, false } }, { weight, skipped })
  trainer:finish()
  if world.rank > 0 then return end
  local jobs = require "spec.support.jobs"
  assert.are.same({ 2 ^ 16, 2 ^ 15, 2 ^ 14, 2 ^ 14, 2 ^ 15, 2 ^ 14 }, jobs.column(jobs.metrics(out), "loss_scale"))
end)

case("lowers only its own rank's scale where the ranks train apart", function(ddprt, world)
  local job = { loss_scale = "dynamic", policy = ddprt.policies.local_sgd { period = 4 } }
  local weight, skipped = slope_of(ddprt, world.rank == 1 and 2 or 0.5, job, 3)
  assert.are.same(
    world.rank == 1 and { -2, { true, true, false } } or { -1.5, { false, false, false } },
    { weight, skipped }
  )
end)

case("lowers the scale under a policy that never skips", function(ddprt)
  local policy = {
    on_gradients = function(bucket)
      bucket:keep_update()
    end,
  }
  assert.are.equal(-2, (slope_of(ddprt, 2, { loss_scale = "dynamic", policy = policy }, 3)))
end)

case("hides every change of scale from PowerSGD", function(ddprt)
  local function weights(scale)
    return (perceptron(ddprt, { loss_scale = scale, hook = ddprt.hooks.powersgd { rank = 1, warmup = 1 } }, 5))
  end
  assert.are.same(weights(nil), weights { initial = 4, interval = 1 })
end)

case("draws by the job's seed the weights that were only read before, and keeps those that were set", function(ddprt)
  local function weights(seed, is_read)
    local model = ddprt.nn.linear(2, 2)
    model.bias:tensor():fill(3)
    if is_read then model(ddprt.zeros { 1, 2 }) end
    ddprt.trainer { model = model, optimizer = ddprt.optim.adam, seed = seed }
    return weights_of(ddprt, model)
  end
  local read = weights(11, true)
  assert.are.same({ 3, 3 }, read.bias)
  assert.are_not.same(read, weights(12, true))
  assert.are.same(read, weights(11, false))
end)

case("refuses a forward function that changes a frozen parameter after using it", function(ddprt)
  local trainer, model = trainer_of(ddprt, { w = 1, fixed = 2 }, { frozen = "fixed" })
  trainer:step(function()
    model.fixed:tensor():fill(3)
    return model.w * model.fixed
  end)
  assert.are.equal(-2, model.w:item())
  expect.refusal("changed this parameter after it had used it", trainer.step, trainer, function()
    local loss = model.w * model.fixed
    model.fixed:tensor():fill(4)
    return loss
  end)
end)

case("refuses a view of the first trainer's bucket once a second has a part of it", function(ddprt)
  local _, model = trainer_of(ddprt, { a = 1, b = 2 }, {})
  local whole, stale = model.b:tensor(), model.a:tensor():view(-1)
  local part = ddprt.nn.module { a = model.a, forward = function() end }
  ddprt.trainer({ model = part, optimizer = ddprt.optim.sgd { lr = 1 } }):step(function()
    return model.a * 3
  end)
  expect.refusal("a trainer has moved this parameter", stale.item, stale)
  whole:add(5)
  assert.are.same({ -2, 7 }, { model.a:item(), model.b:item() })
end)

case("takes a parameter's early tensor along, and refuses a view that stayed behind", function(ddprt)
  local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.tensor { 1, 2 }), forward = function() end }
  local early, closed = model.w:tensor(), model.w:tensor()
  local part = early:narrow(1, 0, 1)
  closed:close()
  ddprt.trainer({ model = model, optimizer = ddprt.optim.sgd { lr = 1 } }):step(function()
    return model.w:sum()
  end)
  assert.are.same({ 0, 1 }, early:totable())
  assert.is_false((pcall(closed.totable, closed)))
  for _, use in ipairs { { part.fill, part, 0 }, { part.item, part }, { part.clone, part } } do
    expect.mentions(select(2, pcall(unpack(use))), "a trainer has moved this parameter")
  end
end)

case("keeps loaded weights that equal those it would draw again", function(ddprt)
  local model, path = ddprt.nn.linear(2, 2), os.tmpname()
  ddprt.nn.save(model, path)
  local saved = weights_of(ddprt, model)
  ddprt.nn.load(model, path)
  os.remove(path)
  ddprt.trainer { model = model, optimizer = ddprt.optim.adam, seed = 77 }
  assert.are.same(saved, weights_of(ddprt, model))
end)

case("says what to do about a value that is kept past its step, and keeps a clone", function(ddprt)
  local trainer, model = trainer_of(ddprt, { w = 2 }, {})
  local norm, kept, image, clone = ddprt.nn.batch_norm1d(1), nil, nil, nil
  trainer:step(function()
    kept = model.w * 3
    clone = kept:tensor():clone()
    return kept
  end)
  ddprt.nn.without_gradients(function()
    image = norm(ddprt.zeros { 2, 1 })
  end)
  local function reuse()
    return kept + model.w
  end
  for _, use in ipairs { { kept.item, kept }, { image.relu, image }, { trainer.step, trainer, reuse } } do
    expect.mentions(select(2, pcall(unpack(use))), "this value was freed", "value:tensor():clone()")
  end
  assert.are.equal(6, clone:item())
end)

case("keeps an inner nn.gradients from adding to the gradient of the step's own values", function(ddprt)
  local trainer, model = trainer_of(ddprt, { w = 2 }, {})
  local problems = {}
  trainer:step(function()
    local outer = model.w * 3
    for index, factor in ipairs { 10, false } do
      problems[index] = select(
        2,
        pcall(ddprt.nn.gradients, model, function()
          return factor and outer * factor or outer
        end)
      )
    end
    return outer
  end)
  assert.are.equal(2 - 3, model.w:item())
  expect.mentions(problems[1], "backward cannot reach")
  expect.mentions(problems[2], "backward cannot reach")
end)

case("is refused after the finish, as a second finish is", function(ddprt)
  local trainer, model = trainer_of(ddprt, { w = 2 }, {})
  trainer:finish()
  expect.mentions(select(2, pcall(trainer.finish, trainer)), "this trainer has finished")
  expect.mentions(
    select(
      2,
      pcall(trainer.step, trainer, function()
        return model.w
      end)
    ),
    "this trainer has finished"
  )
end)

case("is not counted without end where the job's length is in epochs", function(ddprt)
  local trainer = trainer_of(ddprt, { w = 2 }, { epochs = 2 })
  expect.mentions(select(2, pcall(trainer.steps, trainer)), "only ddprt.train counts the job's epochs")
end)

case("names the image layer whose parameter was replaced by something else", function(ddprt)
  local convolution, norm = ddprt.nn.conv2d(2, 2, 1), ddprt.nn.batch_norm2d(2)
  convolution.weight, norm.bias = ddprt.zeros { 2, 2, 1, 1 }, nil
  local images = ddprt.zeros { 1, 2, 3, 3 }
  expect.mentions(select(2, pcall(convolution, images)), "nn.conv2d(2, 2, 1): its weight must be a parameter")
  expect.mentions(select(2, pcall(norm, images)), "nn.batch_norm2d(2): its bias must be a parameter of shape [2]")
end)

return cases

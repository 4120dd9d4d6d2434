local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function means(case)
  case("is over all tokens, as on one rank, however they are shared out", function(ddprt, world)
    local nn, near = ddprt.nn, require("spec.support.expect").near
    -- A list of labels for each rank and micro-batch. Each token's input is its place.
    local labels = { { { 0, -100, -100 }, { 1 } }, { { -100 }, { -100, -100 } }, { { 2, 1, 1, 0 }, { 2, -100 } } }
    local function plain_mean(bucket)
      bucket:comm():allreduce(bucket:buffer(), "mean")
    end
    local function reduce(bucket)
      bucket:reduce()
    end
    local counts, total = { {}, {}, {}, {} }, 0
    for rank = 1, world.size do
      for _, list in ipairs(labels[rank]) do
        for place, label in ipairs(list) do
          counts[place][label], total = (counts[place][label] or 0) + 1, total + (label >= 0 and 1 or 0)
        end
      end
    end
    local wanted = {}
    for _, of in ipairs(counts) do -- from equal logits, a token's gradient is 1/3 less its label's indicator
      local all = (of[0] or 0) + (of[1] or 0) + (of[2] or 0)
      for class = 0, 2 do
        table.insert(wanted, ((of[class] or 0) - all / 3) / total)
      end
    end
    local function reduce_copy(bucket)
      bucket:set_buffer(bucket:reduce(bucket:buffer():clone(), { channel = "copy" }))
    end
    local function mean_of_copy(bucket)
      bucket:set_buffer(bucket:comm():allreduce(bucket:buffer():clone(), "mean"))
    end
    local in_phases = ddprt.policies.phases { { policy = { on_gradients = plain_mean } } }
    local edited = ddprt.policies.local_sgd()
    edited.on_gradients = mean_of_copy
    for _, policy in ipairs {
      {},
      in_phases,
      ddprt.policies.phases { { policy = { on_gradients = mean_of_copy } } },
      edited,
      { on_gradients = reduce },
      { on_gradients = plain_mean },
      { on_gradients = reduce_copy },
      { on_gradients = mean_of_copy },
    } do
      local model = nn.embedding(4, 3)
      model.weight:tensor():fill(0)
      local trainer =
        ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, policy = policy, accumulate = 2 }
      trainer:step(function(micro_batch)
        local list = labels[world.rank + 1][micro_batch]
        local places = ddprt.tensor({ 0, 1, 2, 3 }, { dtype = "i32" }):narrow(1, 0, #list)
        return nn.cross_entropy(model(places), ddprt.tensor(list, { dtype = "i32" })) + (model.weight ^ 2):mean()
      end)
      near(wanted, model.weight:tensor():view(-1):totable(), 1e-6)
      near(math.log(3), trainer:finish().loss, 1e-6)
    end
  end)

  case("is over the terms of mse_loss, of a plain mean, and of mean_of", function(ddprt, world)
    local nn, sum, count = ddprt.nn, 0, 0
    for rank = 0, world.size - 1 do
      sum, count = sum + (2 * rank + 1) * rank, count + 2 * rank + 1
    end
    for _, loss_of in ipairs {
      function(w, y)
        return nn.mse_loss(w * ddprt.zeros_like(y):fill(1), y)
      end,
      function(w, y)
        return (w * 0):mean() + ((w - y) ^ 2):mean()
      end,
      function(w, y)
        local ys = y:view(-1, 1)
        return nn.mse_loss(w, ddprt.zeros(1)) + nn.mse_loss(w * ddprt.zeros_like(ys):fill(1), ys)
      end,
      function(w, y)
        local each = 0
        for index = 1, y:numel() do -- a loss for each sequence
          each = nn.mse_loss(w:view(1, 1), y:narrow(1, index - 1, 1)) + each
        end
        return each / y:numel()
      end,
      function(w, y)
        return nn.mean_of(((w - y) ^ 2):sum(), y:numel())
      end,
    } do
      local model = nn.module { w = nn.parameter(ddprt.zeros(1)), forward = function() end }
      ddprt.trainer({ model = model, optimizer = ddprt.optim.sgd { lr = 0.5 } }):step(function()
        return loss_of(model.w, ddprt.zeros(2 * world.rank + 1):fill(world.rank))
      end)
      require("spec.support.expect").near(sum / count, model.w:item(), 1e-6)
    end
  end)

  case("keeps the rest of a loss whose labels are all ignored", function(ddprt)
    local nn = ddprt.nn
    local model = nn.module { w = nn.parameter(ddprt.zeros(2)), forward = print }
    ddprt.trainer({ model = model, optimizer = ddprt.optim.sgd { lr = 1 } }):step(function()
      return nn.cross_entropy(model.w:view(1, 2), ddprt.tensor({ -100 }, { dtype = "i32" })) + (model.w * 3):sum()
    end)
    assert.are.same({ -3, -3 }, model.w:tensor():totable())
  end)

  case("is the rank's own in a step in which a user's policy turns out not to average", function(ddprt, world)
    local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros(1)), forward = print }
    local function on_gradients(bucket)
      if bucket:step() == 9 then bucket:reduce() end
    end
    local job = { model = model, optimizer = ddprt.optim.sgd { lr = 0.5 }, policy = { on_gradients = on_gradients } }
    ddprt.trainer(job):step(function()
      return ((model.w - ddprt.zeros(world.rank + 1):fill(3)) ^ 2):mean()
    end)
    require("spec.support.expect").near(3, model.w:item(), 1e-6)
  end)

  case("is each rank's own where they train apart, at no collective", function(ddprt, world)
    local traffic, nn = require "spec.support.traffic", ddprt.nn
    local model =
      nn.module { w = nn.parameter(ddprt.zeros(1)), idle = nn.parameter(ddprt.tensor { 1 }), forward = print }
    local optimizer = ddprt.optim.sgd { lr = 0.5, weight_decay = 1 }
    local trainer = ddprt.trainer { model = model, optimizer = optimizer, policy = ddprt.policies.local_sgd() }
    local before = select(2, traffic())
    trainer:step(function()
      return ((model.w - ddprt.zeros(world.rank + 1):fill(3)) ^ 2):mean()
    end)
    assert.are.same({ 3, 1 }, { model.w:item(), model.idle:item() })
    assert(world.size == 1 or select(2, traffic()) == before)
  end)

  case("counts tokens in an evaluation, without the label that the loss ignores", function(ddprt, world)
    local nn, near = ddprt.nn, require("spec.support.expect").near
    local model = nn.embedding(1, 2)
    model.weight:tensor():copy(ddprt.tensor { { 2, 0 } })
    local function loss(output, labels)
      return nn.cross_entropy(output, labels, { ignore_index = 255 })
    end
    local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0 }, loss = loss }
    local result = trainer:evaluate(function(request)
      local list = ({ { 0, 255 }, { 1, 1, 1, 255 }, { 255 } })[request.index]
      if not list then return nil end
      local shape = { request.index % world.size == world.rank and 1 or 0, #list }
      return ddprt.zeros(shape, { dtype = "i32" }), ddprt.tensor({ list }, { dtype = "i32" }):narrow(1, 0, shape[1])
    end)
    near({ 0.25, math.log(1 + math.exp(-2)) + 1.5 }, { result.test_accuracy, result.test_loss }, 1e-6)
  end)

  case("weights the buffers by what each rank saw", function(ddprt, world)
    local model, sum, count = ddprt.nn.batch_norm1d(1, { momentum = 1 }), 0, 0
    local function batch(request)
      if request.index > 1 or request.rank == 2 then return nil end
      local x = ddprt.zeros({ 2 + 4 * request.rank, 1 }):fill(10 + request.rank)
      return x, ddprt.zeros_like(x)
    end
    for rank = 0, math.min(world.size - 1, 1) do
      sum, count = sum + (2 + 4 * rank) * (10 + rank), count + 2 + 4 * rank
    end
    ddprt.train {
      model = model,
      data = batch,
      loss = ddprt.nn.mse_loss,
      optimizer = ddprt.optim.sgd { lr = 0 },
      epochs = 1,
    }
    require("spec.support.expect").near(sum / count, model.running_mean:item(), 1e-5)
  end)
end

local function unused(case)
  case("has the bits of one that was trained only in the steps that used it", function(ddprt, world)
    local nn, optim = ddprt.nn, ddprt.optim
    local function train(optimizer, uses_b)
      local model = nn.module {
        a = nn.parameter(ddprt.zeros(5):fill(1)),
        b = nn.parameter(ddprt.zeros(7):fill(1)),
        forward = print,
      }
      local trainer = ddprt.trainer { model = model, optimizer = optimizer, lr = 0.1 }
      for _, is_used in ipairs(uses_b) do
        trainer:step(function()
          local of_b = (model.b ^ 2):sum() -- computed, but not always a part of the loss
          return is_used and world.rank == world.size - 1 and model.a:sum() + of_b or model.a:sum()
        end)
      end
      return model.b:tensor():totable()
    end
    local function shrinking(bucket)
      bucket:weights():mul(0.9):sub(bucket:buffer(), bucket:lr())
    end
    for _, optimizer in ipairs {
      optim.sgd { momentum = 0.9, weight_decay = 0.1 },
      optim.adamw(),
      optim.adam { sharded = true },
      shrinking,
    } do
      local wanted = train(optimizer, { true, true, true })
      assert.is_true(wanted[1] < 0.9)
      assert.are.same(wanted, train(optimizer, { false, true, false, false, true, true, false }))
    end
  end)

  case("gets what error feedback sent for it meanwhile, once it is used again", function(ddprt)
    local nn, seen = ddprt.nn, {}
    local model = nn.module { a = nn.parameter(ddprt.zeros(2)), b = nn.parameter(ddprt.zeros(2)), forward = print }
    local trainer =
      ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, hook = ddprt.hooks.topk { ratio = 0.25 } }
    for step, of_b in ipairs { { 8, 4 }, false, false, { 0, 0 } } do
      trainer:step(function()
        return (model.a * 0):sum() + (of_b and (model.b * ddprt.tensor(of_b)):sum() or 0)
      end)
      seen[step] = model.b:tensor():totable()
    end
    assert.are.same({ { -8, 0 }, { -8, 0 }, { -8, 0 }, { -8, -4 } }, seen)
  end)

  case("moves on all ranks if one used it, where the optimizer does the reducing", function(ddprt, world)
    local nn = ddprt.nn
    local model = nn.module { forward = print }
    model.a, model.b, model.c = nn.parameter(ddprt.zeros(1)), nn.parameter(ddprt.zeros(1)), nn.parameter(ddprt.zeros(1))
    local function optimizer(bucket)
      bucket:weights():sub(bucket:reduce()):sub(1)
    end
    local job = { model = model, optimizer = optimizer, lr = 1, policy = { on_gradients = function() end } }
    ddprt.trainer(job):step(function()
      return (model.a + (world.rank == 0 and model.b * world.size or 0)):sum()
    end)
    require("spec.support.expect").near({ -2, -2, 0 }, { model.a:item(), model.b:item(), model.c:item() }, 1e-6)
  end)

  case("moves if a policy on any rank gives it a gradient", function(ddprt, world)
    local model = ddprt.nn.module {
      a = ddprt.nn.parameter(ddprt.zeros(1)),
      b = ddprt.nn.parameter(ddprt.zeros(1)),
      forward = print,
    }
    local function on_gradients(bucket)
      if world.rank == 0 then bucket:buffer():add(world.size) end
      bucket:reduce()
    end
    ddprt
      .trainer({ model = model, optimizer = ddprt.optim.sgd { lr = 1 }, policy = { on_gradients = on_gradients } })
      :step(function()
        return model.a:sum()
      end)
    assert.are.same({ -2, -1 }, { model.a:item(), model.b:item() })
  end)
end

local function traffic(case)
  case("count an optimizer's collectives, and none of the script's", function(ddprt, world)
    local job = require "ddprt.ffi.job"
    local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros(10)), forward = print }
    local clock, seconds = 0, job.seconds
    local function optimizer(bucket)
      -- A clock that runs only here, by a second at each look, so that the spec times nothing.
      function job.seconds()
        clock = clock + 1
        return clock
      end
      bucket:comm():allreduce(ddprt.zeros(3), "sum")
      job.seconds = seconds
    end
    local trainer = ddprt.trainer { model = model, optimizer = optimizer, lr = 1 }
    for _ = 1, 2 do
      world:allreduce(ddprt.zeros(1000), "sum")
      trainer:step(function()
        world:allreduce(ddprt.zeros(100), "sum")
        return model.w:sum()
      end)
    end
    world:allreduce(ddprt.zeros(1000), "sum")
    local summary = trainer:finish()
    assert.are.equal(2 * 4 * 13, summary.payload_bytes)
    assert.is_true(summary.mean_sync_ms >= 2000)
  end)
end

for _, group in ipairs { { "the mean", means }, { "an unused parameter", unused }, { "bytes and times", traffic } } do
  local title, cases = unpack(group)
  devices.describe(title, function(device)
    for _, ranks in ipairs(device == devices.cpu and { 1, 2, 3 } or { 2 }) do
      together(ranks, device, cases)
    end
  end)
end

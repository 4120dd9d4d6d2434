--- Jobs whose resumed runs must equal unbroken ones. Each gives the keys for `runs.job`.
local ddprt = require "ddprt"
local runs = require "spec.checkpoint.runs"

local hooks, nn, optim, policies = ddprt.hooks, ddprt.nn, ddprt.optim, ddprt.policies

local cases = {}

local SCOPE = setmetatable({}, {
  __index = function(_, name)
    return rawget(hooks, name) or rawget(policies, name) or _G[name]
  end,
})

--- The runs stop after steps 2, 4 and 7: in these warm-ups, at the first phase's end, and in mid-period.
for _, keys in ipairs {
  "hook = allreduce()",
  "hook = noop()",
  "hook = fp16(powersgd { rank = 2, warmup = 3 })",
  "hook = bf16()",
  "hook = batched_powersgd { warmup = 3 }",
  "hook = warmup(3, topk { ratio = 0.1 })",
  "hook = error_feedback(quantize { bits = 2, stochastic = true })",
  "hook = quantized_allreduce { format = 'mxfp4', error_feedback = true }",
  "hook = per_parameter { { 'weight', sign() } }",
  "method = require('ddprt').methods.demo { k = 4 }",
  "method = require('ddprt').methods.sparseloco { period = 3, k = 6 }",
  "method = dofile 'examples/methods/dgc.lua'",
  "policy = every_step(), hook = dofile 'examples/hooks/random_k.lua'",
  "hook = dofile 'examples/hooks/accordion.lua'",
  "hook = dofile 'examples/hooks/powersgd.lua'",
  "hook = dofile 'examples/hooks/scaled_sign.lua'",
  "hook = dofile 'examples/hooks/threshold.lua'",
  "policy = local_sgd { period = 3, warmup = 3, outer = {} }, hook = powersgd()",
  "policy = hierarchical { { period = 1, size = 1 }, { period = 3 }, warmup = 3 }, hook = sign()",
  "policy = freezing { period = 2, ema = 0.5, threshold = 0.9, check_every = 2 }, hook = topk { ratio = 0.5 }",
  "policy = adaptive_frequency { period = 3, ema = 0.5, threshold = 0.9 }",
  "policy = masked_accumulation { period = 3, ema = 0.5, threshold = 0.9, switch_below = 0.5 }, hook = sign()",
  "policy = phases { { steps = 4, hook = sign() }, { steps = 4, policy = local_sgd { period = 2 } }, {} }",
  "policy = dofile 'examples/policies/adacomm.lua'",
  "policy = dofile 'examples/policies/exponential_gossip.lua'",
  "policy = dofile 'examples/policies/gift.lua' { period = 2, window = 1 }, hook = sign()",
  "policy = dofile 'examples/policies/ring_gossip.lua'",
  "policy = dofile 'examples/policies/streaming_diloco.lua', hook = powersgd()",
} do
  cases[keys] = setfenv(assert(loadstring("return { " .. keys .. " }")), SCOPE)
end

cases["the example of phases"] = function()
  package.loaded.mlp = {}
  return { policy = dofile("examples/phases.lua").policy }
end

cases["the example of 1-bit Adam"] = function()
  local load_data = ddprt.data.fashion_mnist
  ddprt.data.fashion_mnist = function() end
  local job = dofile "examples/optimizers/one_bit_adam.lua"
  ddprt.data.fashion_mnist = load_data
  return { optimizer = job.optimizer, policy = job.policy, lr = 0.01 }
end

cases["a hook with generators, and views of its bucket, in its state"] = function()
  return {
    hook = function(bucket, state)
      state.noise, state.views = state.noise or ddprt.generator "per_rank", state.views or bucket:gradients()
      state.weights = state.weights or bucket:weights():view(-1)
      state.views[1]:add(state.noise:normal(ddprt.zeros_like(state.views[1])), 0.1)
      bucket:comm():allreduce(bucket:buffer():add(state.weights, 0.1), "mean")
    end,
  }
end

cases["generators that are made late: by a schedule, a policy, a hook, and after an asynchronous wait"] = function()
  local function draw()
    return ddprt.generator("shared"):number()
  end
  local policy = dofile "examples/policies/streaming_diloco.lua"
  local on_step = policy.on_step or function() end
  function policy.on_step(run, state)
    state.drawn = draw()
    on_step(run, state)
  end
  return {
    policy = policy,
    lr = function()
      return draw() / 10
    end,
    hook = function(bucket, state)
      if bucket:step() > 5 then state.noise = state.noise or ddprt.generator "per_rank" end
      if state.noise then bucket:buffer():mul(state.noise:number()) end
      bucket:comm():allreduce(bucket:buffer(), "mean"):mul(draw())
    end,
  }
end

cases["an asynchronous hook that reads the step late"] = function()
  return {
    policy = dofile "examples/policies/streaming_diloco.lua",
    hook = function(bucket)
      bucket:comm():allreduce(bucket:buffer(), "mean"):div(bucket:step())
    end,
  }
end

cases["sharded AdamW, a schedule, dropout, batch norm, frozen weights, and tests at the epochs' ends"] = function()
  return {
    model = nn.sequential { nn.linear(12, 16), nn.batch_norm1d(16), nn.relu(), nn.dropout(0.3), nn.linear(16, 3) },
    data = { train = runs.data(), test = runs.data(8) },
    optimizer = optim.adamw { lr = ddprt.schedules.cosine { lr = 0.01 }, sharded = true },
    frozen = { "0.bias" },
    accumulate = 1,
    batch_size = 5, -- so that a stop falls on an epoch's end
    clip_norm = 1,
  }
end

cases["Adam and a dynamic loss scale that differ between ranks"] = function()
  local function loss(output, labels)
    return nn.cross_entropy(output, labels) * (ddprt.world().rank == 1 and 2 ^ 31 or 1)
  end
  return {
    optimizer = optim.adam(),
    policy = policies.local_sgd { period = 3 },
    loss = loss,
    loss_scale = { initial = 2 ^ 100, interval = 3 },
  }
end

cases["a function source with a state, which runs out on one rank first"] = function()
  local function give(request)
    if request.index > (request.rank == 0 and 3 or 5) then return end
    request.state.count = (request.state.count or request.rank) + 1
    local inputs = request.generator:normal(ddprt.zeros { 4, 12 }):add(request.state.count / 10)
    return inputs, ddprt.tensor({ 0, 1, 2, request.state.count % 3 }, { dtype = "i32" })
  end
  return { data = { train = give, test = runs.data() }, steps = false, epochs = 2 }
end

cases["a stop that one rank asks for just before a checkpoint"] = function()
  local function on_step(run)
    if run.step == 9 and run.comm.rank == 1 then run.stop() end
  end
  return { policy = { on_step = on_step } }
end

return cases

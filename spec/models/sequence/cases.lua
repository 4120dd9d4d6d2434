--- The twins of the cases in tools/fixtures/sequence.py: the inputs' shapes, a layer, and a forward function.
local ddprt = require "ddprt"
local fixture = require "spec.models.sequence.fixture"
local nn = ddprt.nn

local function layer(module, shape)
  return { shapes = { shape }, layer = module, forward = module }
end

local function of_inputs(shapes, forward)
  return { shapes = shapes, forward = forward }
end

local function activation(module, scale)
  return of_inputs({ { 3, 37 } }, function(x)
    return module(scale * x)
  end)
end

local function of_ids(module, shape, count)
  local function forward()
    return module(fixture.classes(shape, count, 5))
  end
  return { shapes = {}, layer = module, forward = forward }
end

local function of_qkv(queries, keys, options)
  return of_inputs({ queries, keys, keys }, function(q, k, v)
    return nn.attention(q, k, v, options)
  end)
end

local twice = nn.layer_norm(19)
local tied = nn.sequential { nn.embedding(7, 6), nn.tanh(), nn.linear(6, 7) }
tied[3].weight = tied[1].weight

return {
  relu = activation(nn.relu(), 1),
  gelu = activation(nn.gelu(), 3),
  gelu_tanh = activation(nn.gelu { approximate = "tanh" }, 3),
  tanh = activation(nn.tanh(), 3),
  sigmoid = activation(nn.sigmoid(), 6),
  linear = layer(nn.linear(7, 5), { 2, 3, 7 }),
  layer_norm = layer(nn.layer_norm(67), { 5, 7, 67 }),
  layer_norm_of_two = layer(nn.layer_norm({ 3, 5 }, { eps = 0.1, bias = false }), { 2, 3, 5 }),
  layer_norm_plain = layer(nn.layer_norm(9, { elementwise_affine = false }), { 9 }),
  layer_norm_twice = {
    shapes = { { 3, 19 } },
    layer = twice,
    forward = function(x)
      return twice(x) * twice(x + 100) + x
    end,
  },
  rms_norm = layer(nn.rms_norm(67), { 5, 7, 67 }),
  rms_norm_of_two = layer(nn.rms_norm({ 3, 5 }, { eps = 0.1 }), { 2, 3, 5 }),
  rms_norm_of_one = layer(nn.rms_norm(1, { eps = 1 }), { 1 }),
  rms_norm_of_small = of_inputs({ { 2, 9 } }, function(x) -- so small that the default eps matters
    return nn.rms_norm(9, { elementwise_affine = false })(x / 4096)
  end),
  swiglu = of_inputs({ { 3, 37 }, { 3, 37 } }, function(gate, up)
    return nn.swiglu(6 * gate, up)
  end),
  swiglu_of_one = of_inputs({ { 1 } }, function(x)
    return nn.swiglu(x, x)
  end),
  rotary = of_inputs({ { 2, 3, 19, 6 } }, nn.rotary),
  rotary_joined = of_inputs({ { 2, 7, 76 } }, function(x)
    return nn.rotary(x, { base = 500, head_dim = 38 })
  end),
  rotary_of_one = of_inputs({ { 1, 1, 1, 2 } }, nn.rotary),
  grouped = of_qkv({ 2, 6, 19, 3 }, { 2, 2, 19, 3 }),
  grouped_joined = of_qkv({ 2, 37, 20 }, { 2, 37, 10 }, { is_causal = true, head_dim = 5 }),
  grouped_deep = of_qkv({ 1, 2, 9, 35 }, { 1, 1, 9, 35 }, { is_causal = true, scale = 0.05, enable_gqa = true }),
  more_keys = of_qkv({ 2, 2, 5, 3 }, { 2, 1, 37, 3 }),
  more_keys_causal = of_qkv({ 1, 2, 18, 3 }, { 1, 2, 37, 3 }, { is_causal = true, enable_gqa = false }),
  fewer_keys_causal = of_qkv({ 2, 37, 6 }, { 2, 18, 3 }, { is_causal = true, head_dim = 3 }),
  one_key = of_qkv({ 1, 1, 1, 1 }, { 1, 1, 1, 1 }, { is_causal = true }),
  attention_to_itself = of_inputs({ { 2, 2, 5, 3 } }, function(x)
    return nn.attention(x, x, x)
  end),
  embedding = of_ids(nn.embedding(11, 5), { 3, 13 }, 11),
  tied = of_ids(tied, { 2, 5 }, 7),
  attention = layer(nn.multihead_attention(6, 2), { 2, 19, 6 }),
  attention_causal = layer(nn.multihead_attention(15, 3, { causal = true }), { 2, 37, 15 }),
  attention_deep = layer(nn.multihead_attention(35, 1, { causal = true, bias = false }), { 1, 33, 35 }),
  attention_of_one = layer(nn.multihead_attention(4, 4, { causal = true }), { 3, 1, 4 }),
  residual = layer(nn.residual(nn.linear(5, 5)), { 4, 5 }),
  residual_shortcut = layer(nn.residual(nn.linear(5, 3), nn.linear(5, 3, { bias = false })), { 4, 5 }),
  broadcast = of_inputs({ { 2, 3, 5 }, { 5 }, { 2, 1, 5 }, { 3, 1 } }, function(a, b, c, d)
    return (b - a + c) * d / (b * b + 1) - c
  end),
  reused = of_inputs({ { 3, 4 } }, function(x)
    return (x + x) + (x - x:view(3, 4)) + x * x + 2 / (x * x + 1)
  end),
  exp_log = of_inputs({ { 3, 7 } }, function(x)
    return (x:exp() + 1):log() + x:abs():sqrt()
  end),
  reductions = of_inputs({ { 2, 3, 4 } }, function(x)
    return (x - x:mean { dim = 2, keepdim = true }):exp():sum { dim = -1 } * x:mean() + x:sum()
  end),
  softmax = of_inputs({ { 2, 3, 4 } }, function(x)
    return (60 * x):softmax() + x:softmax { dim = 2 }
  end),
  layouts = of_inputs({ { 2, 3, 4 } }, function(x)
    return x:permute(-1, 1, 2):narrow(1, 1, 2):matmul(x:narrow(3, 0, 3):transpose())
  end),
  cat = of_inputs({ { 2, 3 }, { 2, 1 } }, function(a, b)
    return nn.cat({ a, b, a }, { dim = 2 })
  end),
  cross_entropy = of_inputs({ { 2, 3, 4, 37 } }, function(x)
    return nn.cross_entropy(4 * x, fixture.classes({ 2, 3, 4 }, 37, 5))
  end),
  mse_loss = of_inputs({ { 5, 3 }, { 5, 3 } }, nn.mse_loss),
  mse_loss_of_column = of_inputs({ { 5, 1 } }, function(x)
    return nn.mse_loss(x, fixture.classes({ 5 }, 3, 5))
  end),
}

local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local manual = require "spec.support.manual"
local process = require "spec.support.process"

local function use_operations(ddprt)
  local nn, found = ddprt.nn, {}
  local scaled_product = nn.operation("scaled_product", function(a, scale, b)
    return a:clone():mul(b):mul(scale),
      function(gradient)
        return gradient:clone():mul(b):mul(scale), false, gradient:mul(a):mul(scale)
      end
  end)
  local reversed = nn.operation("reversed", function(x)
    return x, function(gradient)
      return gradient:mul(-1)
    end
  end)
  local model = nn.module { w = nn.parameter(ddprt.tensor { 1, 2 }), forward = print }
  local constant = ddprt.tensor { 10, 20 }
  local gradients, loss = nn.gradients(model, function()
    local sum = scaled_product(model.w, 3, reversed(model.w * 2)) + scaled_product(model.w, 1, constant)
    constant:fill(0)
    return (sum + scaled_product(model.w, 1, model.w)):sum()
  end)
  found.gradient, found.loss, found.weights = gradients.w:totable(), loss, model.w:tensor():totable()
  found.plain =
    { nn.without_gradients(function(word)
      return reversed(model.w), nil, word, nn.is_training()
    end, "word") }
  found.plain[1] = found.plain[1]:totable()
  return found
end

devices.describe("an operation of the user's", function(device)
  it("is followed by backward, with constants, numbers and inputs that come twice", function()
    local found = process.ranks(1, use_operations, device)[1]
    -- 3 w (2 w), whose two paths cancel; 10 w1 + 20 w2; and w^2.
    assert.are.equal(30 + 50 + 5, found.loss)
    assert.are.same({ 10 + 2, 20 + 4 }, found.gradient)
    assert.are.same({ 1, 2 }, found.weights)
    assert.are.same({ { 1, 2 }, nil, "word", false }, found.plain)
  end)
end)

--- Each is a line that makes `layer`, the input that the next line gives it, and parts of the message.
local MISTAKES = {
  { "nn.linear(3, 2)", "x", "nn.linear(3, 2) needs floats whose last dimension is 3", "[2, 5, 4]" },
  { "nn.linear(4, 2); layer.weight = nn.linear(2, 4).weight", "x", "nn.linear(4, 2): its weight", "[2, 4]", "[4, 2]" },
  { "function(y) return (nn.linear(4, 2)(y):matmul(ddprt.zeros { 2, 3 })) end", "x", "shapes [2, 5, 2] and [2, 3]" },
  { "nn.layer_norm(5)", "x", "nn.layer_norm(5) needs", "[2, 5, 4]" },
  { "nn.layer_norm { 4, 4 }", "x", "nn.layer_norm({4, 4}) needs floats whose shape ends in [4, 4]" },
  { "nn.layer_norm {}", "x", "nn.layer_norm: a size must be" },
  { "nn.embedding(9, 3)", "x", "nn.embedding(9, 3) needs integers, but got f32" },
  { "nn.embedding(9, 3)", "ids:clone():fill(9)", "nn.embedding(9, 3) needs integers from 0 to 8, but got 9" },
  { "nn.embedding(9, 3)", "ids:clone():fill(-1)", "but got -1" },
  { "nn.multihead_attention(6, 2)", "x", "nn.multihead_attention(6, 2) needs", "[2, 5, 4]" },
  { "nn.multihead_attention(4, 2)", "x:view(10, 4)", "[batch, length, 4]", "[10, 4]" },
  { "nn.multihead_attention(4, 2)", "x, x, x", "self-attention" },
  { "nn.multihead_attention(4, 3)", "x", "a multiple of the number of heads" },
  { "nn.multihead_attention(4, 2, { casual = true })", "x", "did you mean 'causal'" },
  { "nn.rms_norm(5)", "x", "nn.rms_norm(5) needs floats whose last dimension is 5", "[2, 5, 4]" },
  { "nn.rms_norm(4, { bias = true })", "x", "nn.rms_norm", "'bias'" },
  {
    "nn.attention(x, x, x)",
    "x",
    "q must be [batch, heads, length, head_dim], or with the option head_dim",
    "[2, 5, 4]",
  },
  { "nn.attention(x, x, x, { head_dim = 3 })", "x", "[batch, length, heads * 3]", "[2, 5, 4]" },
  { "nn.attention(x, x, ids)", "x", "nn.attention: v must be floats, not i32" },
  { "nn.attention(x, x)", "x", "nn.attention: v must be a value or a tensor, not nil" },
  { "nn.attention(x, x, x, x)", "x", "no mask" },
  { "nn.attention(x, x, x, { causal = true })", "x", "did you mean 'is_causal'" },
  { "nn.attention(x, x, x:view(2, 10, 2), { head_dim = 2 })", "x", "v must have k's shape, [2, 5, 4], not [2, 10, 2]" },
  { "nn.attention(x:view(1, 10, 4), x, x, { head_dim = 2 })", "x", "[1, 10, 4]", "[2, 5, 4]", "the same batch size" },
  { "nn.attention(x:view(2, 10, 2), x, x, { head_dim = 2 })", "x", "heads, 1, must be a multiple of k's, 2" },
  { "nn.attention(x:view(2, 2, 5, 2), x:view(2, 1, 5, 4), x:view(2, 1, 5, 4))", "x", "heads must have the same size" },
  { "nn.attention(x:view(2, 1, 20), x, x, { head_dim = 4, enable_gqa = false })", "x", "without enable_gqa" },
  { "nn.attention(x, x:narrow(2, 0, 0), x:narrow(2, 0, 0), { head_dim = 2 })", "x", "at least one key" },
  { "nn.rotary(x)", "x", "nn.rotary: the input must be [batch, heads, length, head_dim]" },
  { "nn.rotary(x:view(2, 2, 2, 5))", "x", "must be even, not 5" },
  { "nn.rotary(x:view(2, 1, 5, 4), { head_dim = 2 })", "x", "[batch, heads, length, 2]", "[2, 1, 5, 4]" },
  { "nn.swiglu(x, x:view(10, 4))", "x", "up must have gate's shape, [2, 5, 4], not [10, 4]" },
  { "nn.residual(nn.linear(4, 1))", "x", "nn.residual: its body gives shape [2, 5, 1]", "[2, 5, 4]" },
  { "nn.residual(nn.gelu)", "x", "call it, as in nn.gelu()" },
  { "nn.gelu(x)", "x", "apply it as in nn.gelu()(x)" },
  { "nn.dropout(1.5)", "x", "a number from 0 to 1" },
  { "nn.cross_entropy(x, ids:view(5, 2))", "x", "[2, 5, 4]", "the labels have shape [5, 2]" },
  { "nn.mse_loss(x, x:view(5, 2, 4))", "x", "the targets have shape [5, 2, 4]" },
  { "nn.parameter(ddprt.zeros { 3, 1 }) - ddprt.zeros(3)", "x", "[3, 1] and [3]" },
  { "nn.cat { x, ids }", "x", "entry 2 has shape [2, 5]" },
  { "nn.operation('f', function(t) return t:sum() end)", "p", "f must return a tensor of floats" },
  { "nn.operation('f', function(t) return t end)", "p", "its backward function" },
  { "nn.operation('f', function(t) return t:mul(2), print end)", "p", "change a clone" },
  { "nn.operation('f', function(t) return t, function() end end)", "p", "gradient of argument 1", "not nil" },
  { "nn.operation('f', function(t) return t, function() return x end end)", "p", "shape [3]", "[2, 5, 4]" },
}

local function make_mistakes(ddprt, _, mistakes)
  local messages = {}
  for index, mistake in ipairs(mistakes) do
    local source = ("local ddprt, nn, x, ids, p = ...\nlocal layer = %s\nlocal y = layer(%s)\nreturn y:sum()"):format(
      unpack(mistake)
    )
    local model = ddprt.nn.module { p = ddprt.nn.parameter(ddprt.zeros(3)), forward = print }
    local x, ids = ddprt.zeros { 2, 5, 4 }, ddprt.zeros({ 2, 5 }, { dtype = "i32" })
    local function forward()
      return assert(loadstring(source, "@model.lua"))(ddprt, ddprt.nn, x, ids, model.p)
    end
    local ok, message = pcall(mistake[2] == "p" and ddprt.nn.gradients or forward, model, forward)
    messages[index] = ok and "no error" or message
  end
  return messages
end

describe("a mistake in a model #cpu", function()
  local messages
  lazy_setup(function()
    messages = process.ranks(1, make_mistakes, { argument = MISTAKES })[1]
  end)

  for index, mistake in ipairs(MISTAKES) do
    it(("names the line of %s, given %s"):format(mistake[1], mistake[2]), function()
      expect.mentions(messages[index], "model.lua:2: ", unpack(mistake, 3))
    end)
  end
end)

describe("the first weights #cpu", function()
  it("have PyTorch's names, order and spread", function()
    local found = process.ranks(1, function(ddprt)
      local nn, found = ddprt.nn, { names = {}, spreads = {} }
      local model = nn.sequential { nn.embedding(100, 96), nn.layer_norm(96), nn.multihead_attention(96, 4) }
      for index, parameter in ipairs(nn.parameters(model)) do
        found.names[index] = parameter.name
        found.spreads[index] = parameter.tensor:norm() / math.sqrt(parameter.tensor:numel())
      end
      return found
    end)[1]
    local names = "0.weight 1.weight 1.bias 2.in_proj_weight 2.in_proj_bias 2.out_proj.weight 2.out_proj.bias"
    assert.are.equal(names, table.concat(found.names, " "))
    expect.near({ 1, 1, 0 }, { unpack(found.spreads, 1, 3) }, 0.03)
    expect.near({ math.sqrt(2 / (96 + 288)), 0, math.sqrt(1 / 3 / 96), 0 }, { unpack(found.spreads, 4) }, 0.002)
  end)
end)

describe("docs/models.md #cpu", function()
  it("has a model that learns, and attention and an operation that work", function()
    local attention, job, operation = unpack(manual.snippets "docs/models.md")
    assert.is_true(process.summary({ "train", job, "--steps", 150, "--threads", 1 }).test_accuracy > 0.7)
    process.expect_success(process.ddprt { "run", attention })
    process.expect_success(process.ddprt { "run", operation })
  end)
end)

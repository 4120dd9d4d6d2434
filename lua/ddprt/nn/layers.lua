--- The built-in layers, by their public names. Names, layouts and initial weights are PyTorch's.
local batch_norm = require "ddprt.nn.vision.batch_norm"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local functions = require "ddprt.nn.functions"
local layer = require "ddprt.nn.layer"
local methods = require "ddprt.nn.methods"
local module = require "ddprt.nn.module"
local pooling = require "ddprt.nn.vision.pooling"
local sequence = require "ddprt.ffi.sequence"
local tensor = require "ddprt.ffi.tensor"
local token_batches = require "ddprt.ffi.token_batches"
local value = require "ddprt.nn.value"
require "ddprt.nn.operators"

local filled, uniform = layer.filled, layer.uniform

local layers = {
  conv2d = require "ddprt.nn.vision.convolution",
  max_pool2d = pooling.max,
  avg_pool2d = pooling.average,
  adaptive_avg_pool2d = pooling.adaptive_average,
  batch_norm1d = batch_norm("batch_norm1d", { 2, 3 }),
  batch_norm2d = batch_norm("batch_norm2d", { 4 }),
}

local ON = { kind = check.boolean, default = true }

---@param inputs integer
---@param outputs integer
---@param options? { bias: boolean? }
---@return ddprt.Module
function layers.linear(inputs, outputs, options)
  check.value("nn.linear: the number of inputs", inputs, check.count)
  check.value("nn.linear: the number of outputs", outputs, check.count)
  local this, bound = layer.new("linear", inputs, outputs), 1 / math.sqrt(inputs)
  local made = module.new {
    weight = uniform({ outputs, inputs }, bound),
    bias = check.options("nn.linear", options, { bias = ON }).bias and uniform({ outputs }, bound) or nil,
    forward = function(self, x)
      return functions.linear(
        this:floats(x, { inputs }),
        this:parameter(self, "weight", { outputs, inputs }),
        self.bias and this:parameter(self, "bias", { outputs })
      )
    end,
  }
  module.layer_kinds[made] = "linear"
  return made
end

local EMBEDDING = { deviation = { kind = check.not_negative, default = 1 } }

--- A row of `width` for each of the integers from 0 to `count` - 1.
---@param count integer
---@param width integer
---@param options? { deviation: number? } of the initial weights
---@return ddprt.Module
function layers.embedding(count, width, options)
  check.value("nn.embedding: the number of rows", count, check.count)
  check.value("nn.embedding: the width", width, check.count)
  local this = layer.new("embedding", count, width)
  local deviation = check.options("nn.embedding", options, EMBEDDING).deviation
  local made = module.new {
    weight = module.lazy_parameter({ count, width }, function(weights, generator)
      generator:normal(weights, 0, deviation)
    end),
    forward = function(self, ids)
      ids = this:input(ids)
      local given = value.data(ids)
      if tensor.is_float(given) then this:refuse(ids, "integers") end
      token_batches.expect_below(given, count)
      -- On a GPU this check would wait for the device, so there the kernel reports a bad index, a little later.
      if given:device() == "cpu" and given:numel() > 0 and (given:min() < 0 or given:max() >= count) then
        local bad = given:min() < 0 and given:min() or given:max()
        this:raise(" needs integers from 0 to %d, but got %.0f", count - 1, bad)
      end
      return functions.embedding(ids, this:parameter(self, "weight", { count, width }))
    end,
  }
  module.layer_kinds[made] = "embedding"
  return made
end

--- The last sizes of a norm's input.
---@param title string
---@param shape integer|integer[]
---@return integer[]
local function normalized_sizes(title, shape)
  local sizes = { shape }
  if type(shape) == "table" then
    check.only_list(title, "the shape", shape)
    sizes = { unpack(shape) }
  end
  for dim = 1, math.max(#sizes, 1) do
    check.value(title .. ": a size", sizes[dim], check.count)
  end
  return sizes
end

local LAYER_NORM = { eps = { kind = check.not_negative, default = 1e-5 }, elementwise_affine = ON, bias = ON }

--- Normalises over the last dimension, or over the last ones if `shape` is a list.
---@param shape integer|integer[]
---@param options? { eps: number?, elementwise_affine: boolean?, bias: boolean? }
---@return ddprt.Module
function layers.layer_norm(shape, options)
  local sizes = normalized_sizes("nn.layer_norm", shape)
  local this = layer.new("layer_norm", shape)
  local chosen = check.options("nn.layer_norm", options, LAYER_NORM)
  if options and options.bias and not chosen.elementwise_affine then
    this:raise ": there is no bias without elementwise_affine: leave out one of the two options"
  end
  return module.new {
    weight = chosen.elementwise_affine and filled(sizes, 1) or nil,
    bias = chosen.elementwise_affine and chosen.bias and filled(sizes, 0) or nil,
    forward = function(self, x)
      return functions.layer_norm(
        this:floats(x, sizes),
        tensor.count_of(sizes),
        (self.weight or self.bias) and this:parameter(self, "weight", sizes),
        self.bias and this:parameter(self, "bias", sizes),
        chosen.eps,
        true
      )
    end,
  }
end

local F32_EPSILON = 2 ^ -23
local RMS_NORM = { eps = { kind = check.not_negative, default = F32_EPSILON }, elementwise_affine = ON }

--- Divides by the root of the mean square over the last dimension, or over the last ones if `shape` is a list.
---@param shape integer|integer[]
---@param options? { eps: number?, elementwise_affine: boolean? }
---@return ddprt.Module
function layers.rms_norm(shape, options)
  local sizes = normalized_sizes("nn.rms_norm", shape)
  local this, chosen = layer.new("rms_norm", shape), check.options("nn.rms_norm", options, RMS_NORM)
  return module.new {
    weight = chosen.elementwise_affine and filled(sizes, 1) or nil,
    forward = function(self, x)
      local weight = self.weight and this:parameter(self, "weight", sizes)
      return functions.layer_norm(this:floats(x, sizes), tensor.count_of(sizes), weight, nil, chosen.eps, false)
    end,
  }
end

local ATTENTION =
  { causal = { kind = check.boolean, default = false }, dropout = { kind = check.share, default = 0 }, bias = ON }

--- Self-attention over [batch, length, width]. With `causal`, a position sees only itself and those before it.
---@param width integer
---@param heads integer
---@param options? { causal: boolean?, dropout: number?, bias: boolean? }
---@return ddprt.Module
function layers.multihead_attention(width, heads, options)
  check.value("nn.multihead_attention: the width", width, check.count)
  check.value("nn.multihead_attention: the number of heads", heads, check.count)
  local this = layer.new("multihead_attention", width, heads)
  if width % heads ~= 0 then this:raise ": the width must be a multiple of the number of heads" end
  local chosen = check.options("nn.multihead_attention", options, ATTENTION)
  local out_proj = layers.linear(width, width, { bias = false })
  out_proj.bias = chosen.bias and filled({ width }, 0) or nil
  return module.new {
    order = { "in_proj_weight" },
    in_proj_weight = uniform({ 3 * width, width }, math.sqrt(6 / (4 * width))), -- Glorot and Bengio's bound
    in_proj_bias = chosen.bias and filled({ 3 * width }, 0) or nil,
    out_proj = out_proj,
    forward = function(self, x, ...)
      if select("#", ...) > 0 then this:raise " is self-attention: call it with one input" end
      x = this:floats(x, { width })
      if #x:shape() ~= 3 then this:refuse(x, ("floats of shape [batch, length, %d]"):format(width)) end
      local qkv = functions.linear(
        x,
        this:parameter(self, "in_proj_weight", { 3 * width, width }),
        self.in_proj_bias and this:parameter(self, "in_proj_bias", { 3 * width })
      )
      local scale = sequence.default_scale(width / heads)
      return self.out_proj(functions.attention({ qkv }, heads, scale, chosen.causal, chosen.dropout))
    end,
  }
end

--- In a training step, zeroes each element with probability `rate`, and scales up the rest to keep the mean.
---@param rate number? by default 0.5
---@return ddprt.Module
function layers.dropout(rate)
  rate = check.value("nn.dropout: the rate", rate == nil and 0.5 or rate, check.share) --[[@as number]]
  local this = layer.new("dropout", rate)
  return module.new {
    forward = function(_, x)
      return functions.dropout(this:floats(x, {}), rate)
    end,
  }
end

--- Makes the constructor of a module with no parameters out of a function of one value.
---@param name string
---@param forward fun(x: ddprt.Value, options: table?): ddprt.Value
---@param declared table<string, ddprt.Option>?
---@return fun(options: table?): ddprt.Module
local function plain_layer(name, forward, declared)
  local title = "nn." .. name
  return function(options)
    if options ~= nil and (not declared or value.is(options) or tensor.is(options)) then
      local format = "%s() makes a layer, and takes no %s; apply it as in %s()(x)"
      blame.raise(format, title, declared and "input" or "argument", title)
    end
    local chosen = declared and check.options(title, options, declared)
    return module.new {
      forward = function(_, x)
        return forward(value.of(title .. ": the input", x), chosen)
      end,
    }
  end
end

layers.relu = plain_layer("relu", value.methods.relu)
layers.gelu = plain_layer("gelu", value.methods.gelu, methods.GELU)
layers.tanh = plain_layer("tanh", value.methods.tanh)
layers.sigmoid = plain_layer("sigmoid", value.methods.sigmoid)

--- Keeps the first dimension, and joins the rest.
layers.flatten = plain_layer("flatten", function(x)
  local samples = x:shape(1)
  return x:view(samples, tensor.count_of { select(2, unpack(x:shape())) })
end)

return layers

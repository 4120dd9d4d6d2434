--- The parts of a transformer that have no parameters, as functions of values: attention, rotary positions and SwiGLU.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local functions = require "ddprt.nn.functions"
local sequence = require "ddprt.ffi.sequence"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local show_shape = tensor.show_shape

local transformer = {}

---@param what string
---@param given any
---@return ddprt.Value
local function floats(what, given)
  local x = value.of(what, given)
  if not tensor.is_float(value.data(x)) then blame.raise("%s must be floats, not %s", what, value.data(x):dtype()) end
  return x
end

---@alias ddprt.HeadSizes { batch: integer, heads: integer, length: integer, head_dim: integer }

--- The sizes of [batch, heads, length, head_dim], or with `head_dim` also of [batch, length, heads * head_dim]. Three
--- dimensions need that option, since without it all the heads would silently be taken for one.
---@param what string
---@param x ddprt.Value
---@param head_dim integer?
---@return ddprt.HeadSizes
local function sizes_of(what, x, head_dim)
  local shape = x:shape()
  if #shape == 4 and shape[2] > 0 and shape[4] > 0 and shape[4] == (head_dim or shape[4]) then
    return { batch = shape[1], heads = shape[2], length = shape[3], head_dim = shape[4] }
  end
  if not (head_dim and #shape == 3 and shape[3] > 0 and shape[3] % head_dim == 0) then
    local needed = head_dim and ("[batch, heads, length, %d] or [batch, length, heads * %d]"):format(head_dim, head_dim)
      or "[batch, heads, length, head_dim], or with the option head_dim [batch, length, heads * head_dim]"
    blame.raise("%s must be %s, but has shape %s", what, needed, show_shape(shape))
  end
  return { batch = shape[1], heads = shape[3] / head_dim, length = shape[2], head_dim = head_dim }
end

--- What the keys need in order to fit the queries, if they do not.
---@param queries ddprt.HeadSizes
---@param keys ddprt.HeadSizes
---@param enable_gqa boolean
---@return string?
local function misfit(queries, keys, enable_gqa)
  if keys.batch ~= queries.batch then return "they must have the same batch size" end
  if keys.head_dim ~= queries.head_dim then return "their heads must have the same size" end
  if keys.length == 0 and queries.length > 0 then return "there must be at least one key" end
  if queries.heads % keys.heads ~= 0 then
    return ("q's number of heads, %d, must be a multiple of k's, %d"):format(queries.heads, keys.heads)
  end
  if not enable_gqa and keys.heads ~= queries.heads then return "without enable_gqa they must have as many heads" end
end

local HEAD_DIM = { kind = check.count }

local ATTENTION = {
  is_causal = { kind = check.boolean, default = false },
  dropout_p = { kind = check.share, default = 0 },
  scale = { kind = check.positive },
  enable_gqa = { kind = check.boolean, default = true },
  head_dim = HEAD_DIM,
}

--- softmax(scale q k') v for each head, as PyTorch's scaled_dot_product_attention. The result has q's shape.
---@param q ddprt.Value|ddprt.Tensor
---@param k ddprt.Value|ddprt.Tensor each of its heads serves a group of consecutive heads of q
---@param v ddprt.Value|ddprt.Tensor of k's shape
---@param options? { is_causal: boolean?, dropout_p: number?, scale: number?, enable_gqa: boolean?, head_dim: integer? }
---@return ddprt.Value
function transformer.attention(q, k, v, options)
  local inputs = { floats("nn.attention: q", q), floats("nn.attention: k", k), floats("nn.attention: v", v) }
  if value.is(options) or tensor.is(options) then blame.raise "nn.attention takes no mask but { is_causal = true }" end
  local chosen = check.options("nn.attention", options, ATTENTION)
  local queries = sizes_of("nn.attention: q", inputs[1], chosen.head_dim)
  local keys = sizes_of("nn.attention: k", inputs[2], chosen.head_dim)
  local k_shape, v_shape = show_shape(k:shape()), show_shape(v:shape())
  if k_shape ~= v_shape then blame.raise("nn.attention: v must have k's shape, %s, not %s", k_shape, v_shape) end
  local problem = misfit(queries, keys, chosen.enable_gqa)
  if problem then
    blame.raise("nn.attention: q has shape %s and k has %s, but %s", show_shape(q:shape()), k_shape, problem)
  end
  local scale = chosen.scale or sequence.default_scale(queries.head_dim)
  return functions.attention(inputs, queries.heads, scale, chosen.is_causal, chosen.dropout_p)
end

local ROTARY = { base = { kind = check.positive, default = 10000 }, head_dim = HEAD_DIM }

--- Llama's rotary positions, counted from 0. As in Hugging Face's models, a head's first half pairs with its second.
---@param x ddprt.Value|ddprt.Tensor queries or keys, laid out as for `attention`
---@param options? { base: number?, head_dim: integer? }
---@return ddprt.Value
function transformer.rotary(x, options)
  local input, chosen = floats("nn.rotary: the input", x), check.options("nn.rotary", options, ROTARY)
  local head_dim = sizes_of("nn.rotary: the input", input, chosen.head_dim).head_dim
  if head_dim % 2 ~= 0 then blame.raise("nn.rotary turns pairs, so a head's size must be even, not %d", head_dim) end
  return functions.rotary(input, head_dim, chosen.base)
end

--- silu(gate) * up, where silu(x) is x sigmoid(x).
---@param gate ddprt.Value|ddprt.Tensor
---@param up ddprt.Value|ddprt.Tensor of the same shape
---@return ddprt.Value
function transformer.swiglu(gate, up)
  gate, up = floats("nn.swiglu: gate", gate), floats("nn.swiglu: up", up)
  local gate_shape, up_shape = show_shape(gate:shape()), show_shape(up:shape())
  if gate_shape ~= up_shape then
    blame.raise("nn.swiglu: up must have gate's shape, %s, not %s", gate_shape, up_shape)
  end
  return functions.swiglu(gate, up)
end

return transformer

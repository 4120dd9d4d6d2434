-- A small Llama that learns to predict the next byte of a text, or the next token of token files.
--   ddprt train -n 2 examples/llama.lua --steps 1000 --set text=FILE
--   ddprt train -n 2 examples/llama.lua --steps 1000 --set 'tokens=train_*.bin' --set test=val.bin
-- These can be set too: context, width, heads, kv_heads, hidden, layers, batch, lr, precision, test (the share held
-- out, or token files), and for tokens vocabulary, dtype and test_tokens (by default a test reads at most 2^18).
-- The parameters have the names of Hugging Face's LlamaForCausalLM.
local ddprt = require "ddprt"
local nn, args, schedules = ddprt.nn, ddprt.args, ddprt.schedules

local CONTEXT, WIDTH, HEADS, LAYERS = args.context or 128, args.width or 128, args.heads or 4, args.layers or 4
local KV_HEADS = args.kv_heads or (HEADS % 2 == 0 and HEADS / 2 or HEADS)
local HEAD_DIM, HIDDEN = WIDTH / HEADS, args.hidden or (64 * math.ceil(8 * WIDTH / 3 / 64))
local VOCABULARY, LR = args.tokens and (args.vocabulary or 50304) or 256, args.lr or 3e-3
local FORTUNES = "/usr/share/games/fortunes/cookie"

if HEAD_DIM % 2 ~= 0 then error "the width must be an even multiple of the number of heads" end

local function read_data()
  local options = { context = CONTEXT, test = args.test or 0.05 }
  if args.tokens then
    if args.text then error "set text or tokens, not both" end
    options.vocabulary, options.dtype = VOCABULARY, args.dtype
    options.test_tokens = args.test_tokens or (options.test ~= 0 and 2 ^ 18 or nil)
    return ddprt.data.tokens(tostring(args.tokens), options)
  end
  if not args.text and not io.open(FORTUNES) then
    error(FORTUNES .. " is missing: run `apt-get install fortunes`, or give a text with --set text=FILE")
  end
  return ddprt.data.text(tostring(args.text or FORTUNES), options)
end

local function linear(inputs, outputs)
  return nn.linear(inputs, outputs, { bias = false })
end

local function norm()
  return nn.rms_norm(WIDTH, { eps = 1e-6 })
end

local function attention()
  return nn.module {
    order = { "q_proj", "k_proj", "v_proj", "o_proj" },
    q_proj = linear(WIDTH, WIDTH),
    k_proj = linear(WIDTH, KV_HEADS * HEAD_DIM),
    v_proj = linear(WIDTH, KV_HEADS * HEAD_DIM),
    o_proj = linear(WIDTH, WIDTH),
    forward = function(self, x)
      local q = nn.rotary(self.q_proj(x), { head_dim = HEAD_DIM })
      local k = nn.rotary(self.k_proj(x), { head_dim = HEAD_DIM })
      return self.o_proj(nn.attention(q, k, self.v_proj(x), { head_dim = HEAD_DIM, is_causal = true }))
    end,
  }
end

local function mlp()
  return nn.module {
    order = { "gate_proj", "up_proj", "down_proj" },
    gate_proj = linear(WIDTH, HIDDEN),
    up_proj = linear(WIDTH, HIDDEN),
    down_proj = linear(HIDDEN, WIDTH),
    forward = function(self, x)
      return self.down_proj(nn.swiglu(self.gate_proj(x), self.up_proj(x)))
    end,
  }
end

local layers = {}
for index = 1, LAYERS do
  layers[index] = nn.module {
    order = { "input_layernorm", "self_attn", "post_attention_layernorm", "mlp" },
    input_layernorm = norm(),
    self_attn = attention(),
    post_attention_layernorm = norm(),
    mlp = mlp(),
    forward = function(self, x)
      x = x + self.self_attn(self.input_layernorm(x))
      return x + self.mlp(self.post_attention_layernorm(x))
    end,
  }
end

return {
  model = nn.module {
    order = { "model", "lm_head" },
    model = {
      embed_tokens = nn.embedding(VOCABULARY, WIDTH, { deviation = 0.1 }),
      layers = nn.sequential(layers),
      norm = norm(),
    },
    lm_head = linear(WIDTH, VOCABULARY),
    forward = function(self, tokens)
      return self.lm_head(self.model.norm(self.model.layers(self.model.embed_tokens(tokens))))
    end,
  },
  data = read_data(),
  optimizer = ddprt.optim.adamw { betas = { 0.9, 0.95 }, weight_decay = 0.01 },
  lr = schedules.warmup({ fraction = 0.1 }, schedules.cosine { lr = LR, to = LR / 10 }),
  clip_norm = 1,
  precision = args.precision,
  steps = 50, -- a first look: a longer --steps stretches the schedule to its own length
  batch_size = args.batch or 16, -- for each rank
}

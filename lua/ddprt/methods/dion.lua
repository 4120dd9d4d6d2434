--- Dion (Ahn et al., 2025): one step of power iteration finds a low-rank part P R' of each matrix's momentum M. The
--- weights move along its orthonormalised form, and the rest of M waits. P and R are linear in M, so each rank keeps
--- its own M, and only they are averaged. P, Q and R are stored transposed.
local ddprt = require "ddprt"
local factors = require "ddprt.methods.shared.factors"
local inner = require "ddprt.methods.shared.inner"
local check = ddprt.check

--- M and R are kept at this multiple of their values, so that sums of the largest gradients stay finite.
local SHRINK = 2 ^ -20
--- A column of R under this share of R's norm is rounding error, where exact arithmetic gives zero.
local NOISE = 1e-5

---@param x ddprt.Tensor
---@return ddprt.Tensor
local function tall(x)
  return x:shape(1) < x:shape(2) and x:transpose() or x
end

--- tall(x) = beta tall(x) + alpha P Q', with the same bits on all ranks.
---@param x ddprt.Tensor
---@param p ddprt.Tensor
---@param q ddprt.Tensor
---@param alpha number
---@param beta number
local function add_product(x, p, q, alpha, beta)
  if x:shape(1) < x:shape(2) then
    p, q = q, p
  end
  p:transpose():matmul(q, { out = x, alpha = alpha, beta = beta, reproducible = true })
end

--- Turns R into Q, and keeps that for the next step. A zero column would find nothing there, so the old one stays.
---@param r ddprt.Tensor
---@param kept_q ddprt.Tensor
---@return ddprt.Tensor q
local function normalize_columns(r, kept_q)
  local norms = r:norm(2, { dim = 2, keepdim = true })
  local is_signal = norms:gt(norms:norm(2, { dim = { 1, 2 } }):mul(NOISE)):expand(r:shape())
  r:div(norms:add(1e-8 * SHRINK):expand(r:shape()))
  kept_q:copy(r:where(is_signal, kept_q))
  return r:where(is_signal, 0)
end

--- Updates the matrices, and leaves the other parameters the mean of their gradients.
---@param bucket ddprt.Bucket
---@param state table
---@param layout ddprt.FactorLayout
---@param options table
local function dion(bucket, state, layout, options)
  local comm, lr, m, q = bucket:comm(), bucket:lr(), state.m or {}, state.q or {}
  local all, matrices, others = factors.new(bucket, layout)
  state.m, state.q = m, q
  for _, x in ipairs(matrices) do
    m[x.name] = (m[x.name] or ddprt.zeros_like(x.g)):add(x.g, SHRINK) -- M += g
    q[x.name] = q[x.name] or ddprt.generator("shared", options.seed):normal(ddprt.zeros_like(x.r))
    q[x.name]:matmul(tall(m[x.name]):transpose(), { out = x.p }) -- P = M Q
  end
  for _, x in ipairs(others) do
    x.p:copy(x.g)
  end
  layout.plan:orthonormalize_p(comm:allreduce(all.p, "mean"), options.seed + bucket:step())
  for _, x in ipairs(others) do
    x.g:copy(x.p)
  end
  for _, x in ipairs(matrices) do
    x.p:matmul(tall(m[x.name]), { out = x.r }) -- R = M'P
  end
  if #matrices > 0 then comm:allreduce(all.r, "mean") end
  for _, x in ipairs(matrices) do
    add_product(m[x.name], x.p, x.r, options.momentum - 1, 1) -- M -= (1 - momentum) P R'
    local scale = math.sqrt(x.w:shape(1) / x.w:shape(2))
    add_product(x.w, x.p, normalize_columns(x.r, q[x.name]), -lr * scale, 1 - lr * options.weight_decay)
  end
end

local FRACTION = check.number("a number over 0, up to 1", function(fraction)
  return fraction > 0 and fraction <= 1
end)

---@param lr ddprt.DeclaredOption
---@return table<string, ddprt.DeclaredOption>
local function options_with(lr)
  return {
    lr = lr,
    fraction = { default = 0.25, kind = FRACTION, help = "Q's columns, as a share of the matrix's shorter side" },
    momentum = { default = 0.95, kind = check.share, help = "the share of P R' that M keeps" },
    weight_decay = { default = 0.01, kind = check.not_negative, help = "a step takes lr times this share off w" },
    adamw = { kind = check.table, help = "AdamW's options for the other parameters, such as an lr of their own" },
    hidden = { kind = check.selector, help = "Dion's matrices; by default all but embeddings" },
    seed = ddprt.hooks.powersgd.options.seed,
  }
end

local optimizer = ddprt.optimizer {
  name = "dion",
  guarded = true,
  options = options_with { default = 0.01, kind = inner.LR.kind },
  make = function(options)
    local adamw = inner.make(ddprt.optim.adamw, options.adamw, { weight_decay = options.weight_decay })
    local layouts = setmetatable({}, { __mode = "k" })
    local function update(bucket, state)
      layouts[bucket] = layouts[bucket] or factors.lay_out(bucket, options)
      dion(bucket, state, layouts[bucket], options)
      bucket:update(adamw, { names = layouts[bucket].others, lr = options.adamw and options.adamw.lr })
    end
    local function check_parameters(parameters) -- a resume refuses a change of what this returns
      check.picks("dion: hidden", options.hidden, parameters)
      local ranks = {}
      for index, parameter in ipairs(parameters) do
        ranks[index] = factors.part(options, parameter.name, parameter.shape, parameter.role).rank
      end
      local layout = table.concat(ranks, " ")
      if not layout:find "[1-9]" then check.warn "dion has no matrix among its parameters, so all get AdamW" end
      return layout
    end
    return update, { wraps = { adamw }, check_parameters = check_parameters }
  end,
}

--- The gradients stay local. With a collective here, the ranks still weight them, and skip steps together. Unlike
--- a barrier, an empty all-reduce does not make the host wait for a GPU.
---@param bucket ddprt.Bucket
local function meet(bucket)
  bucket:comm():allreduce(ddprt.zeros(0, { device = bucket:buffer():device() }), "sum")
end

local policy = ddprt.policy {
  name = "dion",
  make = function()
    return { on_gradients = meet }
  end,
}

return ddprt.method {
  name = "dion",
  help = "orthonormal low-rank updates of each matrix from local momentum, and AdamW for the rest",
  options = options_with(inner.LR),
  make = function(options)
    return { policy = policy, optimizer = optimizer(options) }
  end,
}

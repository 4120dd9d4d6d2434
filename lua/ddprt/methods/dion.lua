--- Dion (Ahn et al., 2025): one step of power iteration finds a low-rank part P R' of each matrix's momentum M. The
--- weights move along its orthonormalised form, and the rest of M waits. P and R are linear in M, so each rank keeps
--- its own M, and only they are averaged. Each factor is stored transposed, with a row for each of its columns.
local ddprt = require "ddprt"
local inner = require "ddprt.methods.shared.inner"
local check = ddprt.check

--- M and R are kept at this multiple of their values, so that sums of the largest gradients stay finite.
local SHRINK = 2 ^ -20
--- A column of R under this share of R's norm is rounding error, where exact arithmetic gives zero.
local NOISE = 1e-5

--- A parameter as a matrix of m >= n, and where its factors lie. One that is no matrix lies whole among the P.
---@alias ddprt.DionPart { rows: integer, columns: integer, rank: integer, p_offset: integer, r_offset: integer }

---@param bucket ddprt.Bucket
---@param options table
---@return { parts: ddprt.DionPart[], others: string[], plan: ddprt.LowRank }
local function lay_out(bucket, options)
  local names, roles, parts, sizes, others, p_offset, r_offset = bucket:names(), bucket:roles(), {}, {}, {}, 0, 0
  for index, gradient in ipairs(bucket:gradients()) do
    local name, shape, m, n, rank = names[index], gradient:shape(), gradient:numel(), 1, 0
    local is_hidden = roles[name] ~= "embedding"
    if options.hidden then is_hidden = ddprt.picks(options.hidden, name, shape, roles[name]) end
    if is_hidden and #shape >= 2 and m > 0 then
      m, n = math.max(shape[1], m / shape[1]), math.min(shape[1], m / shape[1])
      rank = math.ceil(options.fraction * n)
    else
      table.insert(others, name)
    end
    sizes[index] = { rows = m, columns = n, rank = rank }
    parts[index] = { rows = m, columns = n, rank = rank, p_offset = p_offset, r_offset = r_offset }
    p_offset, r_offset = p_offset + math.max(rank, 1) * m, r_offset + rank * n
  end
  local plan = ddprt.compress.low_rank(sizes, { device = bucket:buffer():device() })
  return { parts = parts, others = others, plan = plan }
end

--- x = beta x + alpha P Q', or its transpose if x is wide. All ranks must get the same bits of the weights.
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

---@param state table
---@param name string
---@param gradient ddprt.Tensor
---@param part ddprt.DionPart
---@param seed integer
---@return { m: ddprt.Tensor, q: ddprt.Tensor }
local function state_of(state, name, gradient, part, seed)
  state.matrices = state.matrices or {}
  local kept = state.matrices[name] or { m = ddprt.zeros_like(gradient:view(gradient:shape(1), -1)) }
  if not kept.q or kept.q:shape(1) ~= part.rank then -- a resume may change the fraction
    kept.q =
      ddprt.generator("shared", seed):normal(ddprt.zeros({ part.rank, part.columns }, { device = kept.m:device() }))
  end
  state.matrices[name] = kept
  return kept
end

--- Updates the matrices, and leaves the other parameters the mean of their gradients, which travel with the P.
---@param bucket ddprt.Bucket
---@param state table
---@param layout table
---@param options table
local function update_matrices(bucket, state, layout, options)
  local names, gradients, weights, unused = bucket:names(), bucket:gradients(), bucket:parameters(), bucket:unused()
  local plan, comm, lr, on = layout.plan, bucket:comm(), bucket:lr(), { device = bucket:buffer():device() }
  local all_p, all_r, matrices, exact = ddprt.zeros(plan.p_count, on), ddprt.zeros(plan.q_count, on), {}, {}
  for index, part in ipairs(layout.parts) do
    local p = all_p:narrow(1, part.p_offset, math.max(part.rank, 1) * part.rows)
    if part.rank == 0 then
      exact[index] = p:copy(gradients[index])
    elseif not unused[names[index]] then
      local kept = state_of(state, names[index], gradients[index], part, options.seed)
      kept.m:add(gradients[index]:view(-1), SHRINK) -- M += g
      local tall = kept.m:shape(1) < kept.m:shape(2) and kept.m:transpose() or kept.m
      p = kept.q:matmul(tall:transpose(), { out = p:view(part.rank, -1) }) -- P = M Q
      local r = all_r:narrow(1, part.r_offset, part.rank * part.columns):view(part.rank, -1)
      table.insert(matrices, { kept = kept, tall = tall, p = p, r = r, w = weights[index]:view(kept.m:shape()) })
    end
  end
  plan:orthonormalize_p(comm:allreduce(all_p, "mean"), options.seed + bucket:step()) -- P = orthonormalize(mean(P))
  for _, matrix in ipairs(matrices) do
    matrix.p:matmul(matrix.tall, { out = matrix.r }) -- R = M'P
  end
  if plan.q_count > 0 then comm:allreduce(all_r, "mean") end
  for _, matrix in ipairs(matrices) do
    local fan_out, fan_in = unpack(matrix.w:shape())
    add_product(matrix.kept.m, matrix.p, matrix.r, options.momentum - 1, 1) -- M -= (1 - momentum) P R'
    local q = normalize_columns(matrix.r, matrix.kept.q)
    add_product(matrix.w, matrix.p, q, -lr * math.sqrt(fan_out / fan_in), 1 - lr * options.weight_decay)
  end
  for index, mean in ddprt.pairs(exact) do
    gradients[index]:copy(mean)
  end
end

local FRACTION = check.number("a number over 0, up to 1", function(fraction)
  return fraction > 0 and fraction <= 1
end)
local SEED = ddprt.hooks.powersgd.options.seed
local OPTIONS = {
  fraction = { default = 0.25, kind = FRACTION, help = "Q's columns, as a share of the matrix's shorter side" },
  momentum = { default = 0.95, kind = check.share, help = "the share of the part that was sent which M keeps" },
  lr = inner.LR,
  weight_decay = { default = 0.01, kind = check.not_negative, help = "a step takes lr times this share off a weight" },
  adamw = { kind = check.table, help = "AdamW's options for the other parameters, such as an lr of their own" },
  hidden = { kind = check.selector, help = "Dion's matrices; by default all but embeddings" },
  seed = SEED,
}

local WITH_LR = { lr = { default = 0.01, kind = inner.LR.kind } }
for name, option in ddprt.pairs(OPTIONS) do
  WITH_LR[name] = WITH_LR[name] or option
end

local optimizer = ddprt.optimizer {
  name = "dion",
  options = WITH_LR,
  make = function(options)
    local adamw = inner.make(ddprt.optim.adamw, options.adamw, { weight_decay = options.weight_decay })
    local layouts = setmetatable({}, { __mode = "k" })
    local function update(bucket, state)
      layouts[bucket] = layouts[bucket] or lay_out(bucket, options)
      update_matrices(bucket, state, layouts[bucket], options)
      bucket:update(adamw, { names = layouts[bucket].others, lr = options.adamw and options.adamw.lr })
    end
    local function check_parameters(parameters)
      check.picks("dion: hidden", options.hidden, parameters)
    end
    return update, { wraps = { adamw }, check_parameters = check_parameters }
  end,
}

--- The gradients stay local. With a collective here, the ranks still weight them, and skip steps together.
local policy = ddprt.policy {
  name = "dion",
  make = function()
    return {
      on_gradients = function(bucket)
        bucket:comm():barrier()
      end,
    }
  end,
}

return ddprt.method {
  name = "dion",
  help = "orthonormal low-rank updates of each matrix from local momentum, and AdamW for the rest",
  options = OPTIONS,
  make = function(options)
    return { policy = policy, optimizer = optimizer(options) }
  end,
}

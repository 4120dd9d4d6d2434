--- PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration a round gives each gradient matrix M
--- as a product P Q' of two thin factors, and only those are averaged.
local builtin = require "ddprt.builtin"
local check = require "ddprt.ffi.check"
local compress = require "ddprt.compress"
local values = require "ddprt.ffi.values"

--- A gradient as a matrix with its first dimension for rows, at rank 0 if compressing it would save too little.
---@param gradient ddprt.Tensor
---@param options table
---@return ddprt.LowRankPart
local function matrix_of(gradient, options)
  local count, rows = gradient:numel(), gradient:shape()[1] or 1
  local columns = count == 0 and 0 or count / rows
  local rank = math.min(rows, columns, options.rank)
  local pays = (rows + columns) * rank * options.min_compression_rate < count
  return { rows = rows, columns = columns, rank = pays and rank or 0 }
end

--- The plan and P can be made again from the shapes, so they are kept out of the state.
---@type table<table, { plan: ddprt.LowRank, p: ddprt.Tensor }>
local scratch = setmetatable({}, { __mode = "k" })

---@param bucket ddprt.Bucket
---@param state table
---@param options table
---@return ddprt.LowRank
---@return ddprt.Tensor p
local function prepare(bucket, state, options)
  if not scratch[state] then
    local parts = {}
    for index, gradient in ipairs(bucket:gradients()) do
      parts[index] = matrix_of(gradient, options)
    end
    local plan = compress.low_rank(parts)
    scratch[state] = { plan = plan, p = values.zeros(plan.p_count) }
    state.q = state.q or values.zeros(plan.q_count)
    if options.error_feedback then state.residual = state.residual or values.zeros_like(bucket:buffer()) end
  end
  return scratch[state].plan, scratch[state].p
end

---@param bucket ddprt.Bucket
---@param state table
---@param options table
local function reduce(bucket, state, options)
  local plan, p = prepare(bucket, state, options)
  local buffer, comm, q = bucket:buffer(), bucket:comm(), state.q
  -- Zero and dependent columns are drawn at random from this seed: the same on all ranks, and new in every round.
  local seed = (options.seed * 1000003 + bucket:index()) % 2 ^ 26 * 2 ^ 26 + bucket:round() % 2 ^ 26

  if not options.warm_start then q:fill(0) end
  plan:orthonormalize_q(q, seed)
  plan:project(p, buffer, q, state.residual) -- M = gradient + residual; P = M Q
  comm:allreduce(p, "mean") -- the gradients that are not compressed ride along in P
  if plan.q_count > 0 then
    plan:orthonormalize_p(p, seed + 2 ^ 52)
    plan:backproject(q, buffer, p, state.residual) -- Q = M'P; residual = M - P Q'
    comm:allreduce(q, "mean")
  end
  plan:reconstruct(buffer, p, q)
end

---@type fun(options: table?): ddprt.Hook
return builtin.declare {
  name = "powersgd",
  role = "hook",
  help = "a low-rank approximation of each gradient matrix, with error feedback",
  options = {
    rank = { kind = check.count, default = 1, help = "columns of the factors" },
    warmup = { kind = check.whole, default = 0, help = "rounds of the exact mean at the start" },
    min_compression_rate = {
      kind = check.not_negative,
      default = 2,
      help = "compress only what shrinks by more than this",
    },
    error_feedback = { kind = check.boolean, default = true, help = "add what was dropped to the next gradient" },
    warm_start = { kind = check.boolean, default = true, help = "start from the last round's Q" },
    seed = { kind = check.whole_between(0, 2 ^ 32), default = 0, help = "of the first Q" },
  },
  make = function(options)
    return function(bucket, state)
      if bucket:round() <= options.warmup then
        bucket:comm():allreduce(bucket:buffer(), "mean")
      else
        reduce(bucket, state, options)
      end
    end
  end,
}

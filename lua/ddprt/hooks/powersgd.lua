--- PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration a round approximates each matrix M by
--- the product of two thin factors P and Q, and only those are averaged.
local ddprt = require "ddprt"
local matrices = require "ddprt.hooks.shared.matrices"

--- A round. Each pass of the plan covers all the matrices in `m`; gradients that are not compressed travel in P.
---@param bucket ddprt.Bucket
---@param factors ddprt.Factors
---@param residual ddprt.Tensor?
---@param seed integer
local function power_iteration(bucket, factors, residual, seed)
  local m, comm = bucket:buffer(), bucket:comm()
  local plan, p, q = factors.plan, factors.p, factors.q

  plan:project(p, m, plan:orthonormalize_q(q, seed), residual) -- M = gradient + residual, and P = M Q
  plan:orthonormalize_p(comm:allreduce(p, "mean"), seed + 2 ^ 52) -- P = orthonormalize(mean(P))
  plan:backproject(q, m, p) -- Q = M'P
  local own_q = residual and factors.own_q:copy(q)
  bucket:sent(matrices.contribution(factors, m, residual)) -- P Q', computed only if a wrapper asks
  if plan.q_count > 0 then comm:allreduce(q, "mean") end -- Q = mean(Q)
  plan:reconstruct(m, p, q, residual, own_q) -- residual = M - P own_Q', and the result is P Q'
end

local check = ddprt.check
local SEED = check.number("a whole number from 0 to 4294967296", function(seed)
  return check.whole.test(seed) and seed <= 2 ^ 32
end)

return ddprt.hook {
  name = "powersgd",
  help = "a low-rank approximation of each gradient matrix, with error feedback",
  options = {
    rank = {
      default = 1,
      kind = check.either(check.count, check.callable),
      help = "columns of the factors, or a function(name, bucket, state) that returns them",
    },
    warmup = { default = 0, kind = check.whole, help = "rounds of the exact mean at the start" },
    min_compression_rate = {
      default = 2,
      kind = check.not_negative,
      help = "compress only what shrinks by more than this",
    },
    error_feedback = { default = true, help = "add what was dropped to the next gradient" },
    warm_start = { default = true, help = "start from the last round's Q" },
    seed = { default = 0, kind = SEED, help = "of the first Q" },
  },
  make = function(options, layout) -- batched_powersgd gives another layout
    local exact = ddprt.hooks.allreduce()
    layout = layout or matrices.each_gradient
    return function(bucket, state)
      local count = bucket:buffer():numel()
      local sent = count
      if bucket:round() <= options.warmup then
        exact(bucket, state)
      else
        local parts, residual = layout(bucket, state, options), options.error_feedback and bucket:residual() or nil
        local factors = matrices.factors(bucket:buffer(), parts, state, residual)
        if not options.warm_start then factors.q:fill(0) end
        -- Zero and dependent columns are drawn from this seed, which all ranks share and each round changes.
        local seed = (options.seed * 1000003 + bucket:index()) % 2 ^ 26 * 2 ^ 26 + bucket:round() % 2 ^ 26
        power_iteration(bucket, factors, residual, seed)
        sent = factors.plan.p_count + factors.plan.q_count
      end
      bucket:log("compression_rate", count / sent, sent) -- the weight makes it one rate for all of the step's buckets
    end
  end,
}

--- PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration a round gives each matrix M of a buffer
--- as a product P Q' of two thin factors, and only those are averaged. Its two hooks differ in what the matrices are.
local allreduce = require "ddprt.hooks.allreduce"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local common = require "ddprt.hooks.common"
local compress = require "ddprt.compress"
local values = require "ddprt.ffi.values"

local low_rank = {}

---@class ddprt.PowerSgdOptions
---@field rank? integer|fun(name: string, bucket: ddprt.Bucket, state: table): integer
---@field warmup? integer
---@field min_compression_rate? number
---@field error_feedback? boolean
---@field warm_start? boolean
---@field seed? integer

low_rank.OPTIONS = {
  rank = {
    kind = check.either(check.count, check.callable),
    default = 1,
    help = "columns of the factors, or a function(name, bucket, state) that returns them",
  },
  warmup = { kind = check.whole, default = 0, help = "rounds of the exact mean at the start" },
  min_compression_rate = {
    kind = check.not_negative,
    default = 2,
    help = "compress only what shrinks by more than this",
  },
  error_feedback = common.ERROR_FEEDBACK,
  warm_start = { kind = check.boolean, default = true, help = "start from the last round's Q" },
  seed = { kind = check.whole_between(0, 2 ^ 32), default = 0, help = "of the first Q" },
}

---@alias ddprt.MatricesOf fun(bucket: ddprt.Bucket, state: table, options: table): ddprt.LowRankPart[]

---@param name string
---@param bucket ddprt.Bucket
---@param state table
---@param options table
---@return integer
local function wanted_rank(name, bucket, state, options)
  if type(options.rank) == "number" then return options.rank end
  local rank = options.rank(name, bucket, state)
  if not check.count.test(rank) then
    local format = "rank must return %s, but for '%s' it returned %s"
    blame.raise_at(blame.origin(options.rank), format, check.count.expected, name, check.show(rank))
  end
  return rank
end

--- The whole buffer as one square, padded with zeros.
---@type ddprt.MatricesOf
function low_rank.one_square(bucket, state, options)
  local count = bucket:buffer():numel()
  local side = math.ceil(math.sqrt(count))
  local rank = wanted_rank(bucket:is_packed() and "packed" or "bucket", bucket, state, options)
  return { { count = count, rows = side, columns = side, rank = math.min(side, rank) } }
end

--- Each gradient with its first dimension for rows, at rank 0 if compressing it would save too little.
---@type ddprt.MatricesOf
function low_rank.each_gradient(bucket, state, options)
  if bucket:is_packed() then return low_rank.one_square(bucket, state, options) end
  local names, parts = bucket:names(), {}
  for index, gradient in ipairs(bucket:gradients()) do
    local count, rows = gradient:numel(), gradient:shape()[1] or 1
    local columns = count == 0 and 0 or count / rows
    local rank = math.min(rows, columns, wanted_rank(names[index], bucket, state, options))
    local pays = (rows + columns) * rank * options.min_compression_rate < count
    parts[index] = { count = count, rows = rows, columns = columns, rank = pays and rank or 0 }
  end
  return parts
end

---@param a ddprt.LowRankPart[]
---@param b ddprt.LowRankPart[]
---@return boolean
local function are_same(a, b)
  if #a ~= #b then return false end
  for index, part in ipairs(a) do
    for name, size in pairs(part) do
      if b[index][name] ~= size then return false end
    end
  end
  return true
end

--- Lays Q out for new parts. A matrix keeps its leading columns unless their length changes; the rest are zero, which
--- has them drawn again.
---@param q ddprt.Tensor the new one, of zeros
---@param parts ddprt.LowRankPart[]
---@param state table
---@return ddprt.Tensor q
local function carry_columns(q, parts, state)
  local from, to = 0, 0
  for index, old in ipairs(state.parts and #state.parts == #parts and state.parts or {}) do
    local new = parts[index]
    local kept = old.columns == new.columns and math.min(old.rank, new.rank) * new.columns or 0
    q:narrow(1, to, kept):copy(state.q:narrow(1, from, kept))
    from, to = from + old.rank * old.columns, to + new.rank * new.columns
  end
  return q
end

--- Views of the parts of `flat` that are sent as they are.
---@param flat ddprt.Tensor
---@param parts ddprt.LowRankPart[]
---@return ddprt.Tensor[]
local function uncompressed(flat, parts)
  local views, offset = {}, 0
  for _, part in ipairs(parts) do
    if part.rank == 0 then table.insert(views, flat:narrow(1, offset, part.count)) end
    offset = offset + part.count
  end
  return views
end

--- The plan, P and this rank's own Q can be made again from the parts, so they are kept out of the state.
---@type table<table, { parts: ddprt.LowRankPart[], plan: ddprt.LowRank, p: ddprt.Tensor, own_q: ddprt.Tensor }>
local scratch = setmetatable({}, { __mode = "k" })

---@param buffer ddprt.Tensor
---@param parts ddprt.LowRankPart[]
---@param state table
---@return ddprt.LowRank
---@return ddprt.Tensor p
local function prepare(buffer, parts, state)
  local on = { device = buffer:device() }
  if not (scratch[state] and are_same(scratch[state].parts, parts)) then
    local plan = compress.low_rank(parts, on)
    scratch[state] =
      { parts = parts, plan = plan, p = values.zeros(plan.p_count, on), own_q = values.zeros(plan.q_count, on) }
  end
  if not (state.parts and are_same(state.parts, parts)) then
    state.q, state.parts = carry_columns(values.zeros(scratch[state].plan.q_count, on), parts, state), parts
    -- A matrix that is no longer compressed sends what it still owes.
    local gradients = uncompressed(buffer, parts)
    for index, owed in ipairs(state.residual and uncompressed(state.residual, parts) or {}) do
      gradients[index]:add(owed)
      owed:fill(0):close()
    end
  end
  return scratch[state].plan, scratch[state].p
end

--- Turns the buffer into this rank's contribution: P Q' with its own Q, and its own values where none are compressed.
---@param buffer ddprt.Tensor
---@param plan ddprt.LowRank
---@param p ddprt.Tensor
---@param state table
---@return ddprt.Tensor buffer
local function own_contribution(buffer, plan, p, state)
  local views, own = uncompressed(buffer, state.parts), {}
  for index, view in ipairs(views) do
    own[index] = view:clone()
  end
  plan:reconstruct(buffer, p, state.q)
  for index, view in ipairs(views) do
    view:copy(own[index])
  end
  common.close(views, own)
  return buffer
end

---@param bucket ddprt.Bucket
---@param state table
---@param parts ddprt.LowRankPart[]
---@param options table
---@return integer values_sent
local function reduce(bucket, state, parts, options)
  local buffer, comm = bucket:buffer(), bucket:comm()
  local residual = options.error_feedback and bucket:residual() or nil
  local plan, p = prepare(buffer, parts, state)
  local q = state.q
  -- Zero and dependent columns are drawn at random from this seed: the same on all ranks, and new in every round.
  local seed = (options.seed * 1000003 + bucket:index()) % 2 ^ 26 * 2 ^ 26 + bucket:round() % 2 ^ 26

  if not options.warm_start then q:fill(0) end
  plan:orthonormalize_q(q, seed)
  plan:project(p, buffer, q, residual) -- M = gradient + residual; P = M Q
  comm:allreduce(p, "mean") -- the gradients that are not compressed ride along in P
  plan:orthonormalize_p(p, seed + 2 ^ 52)
  plan:backproject(q, buffer, p) -- Q = M'P
  local own_q = residual and scratch[state].own_q:copy(q)
  bucket:sent(function()
    return own_contribution(residual and buffer:clone() or buffer, plan, p, state)
  end)
  if plan.q_count > 0 then comm:allreduce(q, "mean") end
  plan:reconstruct(buffer, p, q, residual, own_q) -- residual = M - P own_Q'
  return plan.p_count + plan.q_count
end

---@param matrices_of ddprt.MatricesOf
---@param options table
---@return ddprt.Hook
function low_rank.hook(matrices_of, options)
  local exact = allreduce()
  local function hook(bucket, state)
    local count = bucket:buffer():numel()
    local sent = count
    if bucket:round() <= options.warmup then
      exact(bucket, state)
    else
      sent = reduce(bucket, state, matrices_of(bucket, state, options), options)
    end
    bucket:log("compression_rate", count / sent, sent) -- so weighted, it is the whole step's values over those sent
  end
  return hook
end

return low_rank

--- How PowerSGD's hooks see a buffer as matrices, and the memory of their factors. It keeps `parts` (the matrices) and
--- `q` in the hook's state.
local ddprt = require "ddprt"
local check = ddprt.check

local matrices = {}

---@alias ddprt.MatrixLayout fun(bucket: ddprt.Bucket, state: table, options: table): ddprt.LowRankPart[]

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
    check.fail(format:format(check.count.expected, name, check.show(rank)), options.rank)
  end
  return rank
end

--- The whole buffer as one square, padded with zeros.
---@type ddprt.MatrixLayout
function matrices.one_square(bucket, state, options)
  local count = bucket:buffer():numel()
  local side = math.ceil(math.sqrt(count))
  local rank = wanted_rank(bucket:is_packed() and "packed" or "bucket", bucket, state, options)
  return { { count = count, rows = side, columns = side, rank = math.min(side, rank) } }
end

--- Each gradient with its first dimension for rows, at rank 0 if compressing it would save too little.
---@type ddprt.MatrixLayout
function matrices.each_gradient(bucket, state, options)
  if bucket:is_packed() then return matrices.one_square(bucket, state, options) end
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
    local other = b[index]
    if part.count ~= other.count or part.rank ~= other.rank then return false end
    if part.rows ~= other.rows or part.columns ~= other.columns then return false end
  end
  return true
end

--- Lays Q out for new parts. A matrix keeps its leading columns unless their length changes; the other columns
--- are zero, so the next round draws them at random.
---@param q ddprt.Tensor the new one, of zeros
---@param parts ddprt.LowRankPart[]
---@param state table
---@return ddprt.Tensor q
local function carry_columns(q, parts, state)
  if not state.parts or #state.parts ~= #parts then return q end
  local from, to = 0, 0
  for index, old in ipairs(state.parts) do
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

---@class ddprt.Factors
---@field parts ddprt.LowRankPart[]
---@field plan ddprt.LowRank
---@field p ddprt.Tensor
---@field q ddprt.Tensor `state.q`
---@field own_q ddprt.Tensor this rank's Q, before it is averaged

--- By the hook's state. Only Q lasts from round to round, so the rest stays out of the state and of checkpoints.
---@type table<table, ddprt.Factors>
local cached = setmetatable({}, { __mode = "k" })

--- Returns the factors for these parts. If the parts have changed, it carries Q and the residual over.
---@param buffer ddprt.Tensor
---@param parts ddprt.LowRankPart[]
---@param state table
---@param residual ddprt.Tensor?
---@return ddprt.Factors
function matrices.factors(buffer, parts, state, residual)
  local factors, on = cached[state], { device = buffer:device() }
  if not (factors and are_same(factors.parts, parts)) then
    local plan = ddprt.compress.low_rank(parts, on)
    local p, own_q = ddprt.zeros(plan.p_count, on), ddprt.zeros(plan.q_count, on)
    factors = { parts = parts, plan = plan, p = p, q = state.q, own_q = own_q }
    cached[state] = factors
  end
  if not (state.parts and are_same(state.parts, parts)) then
    state.q, state.parts = carry_columns(ddprt.zeros(factors.plan.q_count, on), parts, state), parts
    if residual then -- a matrix that is no longer compressed sends its residual now
      local gradients = uncompressed(buffer, parts)
      for index, owed in ipairs(uncompressed(residual, parts)) do
        gradients[index]:add(owed)
        owed:fill(0):close()
      end
    end
  end
  factors.q = state.q
  return factors
end

--- For `bucket:sent`: a function that computes P Q' before Q is averaged. Parts of rank 0 keep their values.
---@param factors ddprt.Factors
---@param m ddprt.Tensor overwritten, unless there is a residual to compute from it
---@param residual ddprt.Tensor?
---@return fun(): ddprt.Tensor
function matrices.contribution(factors, m, residual)
  return function()
    local sent, own = residual and m:clone() or m, {}
    local views = uncompressed(sent, factors.parts)
    for index, view in ipairs(views) do
      own[index] = view:clone()
    end
    factors.plan:reconstruct(sent, factors.p, factors.q)
    for index, view in ipairs(views) do
      view:copy(own[index]):close()
      own[index]:close()
    end
    return sent
  end
end

return matrices

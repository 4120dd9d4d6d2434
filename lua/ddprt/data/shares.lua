--- How many samples of each class each rank gets. A class is shared out by a draw from a Dirichlet distribution, as in
--- Yurochkin et al. (2019); the shares are then scaled until all ranks have equally many samples, and so steps.

local SCALINGS, LEAST_LOG_SHARE = 200, -30

--- The logarithm of a draw from Gamma(alpha), by Marsaglia and Tsang's method. For a small alpha the draw underflows.
---@param alpha number
---@param draws ddprt.Generator
---@return number
local function log_gamma(alpha, draws)
  local function log_uniform()
    return math.log(1 - draws:number())
  end
  local d = alpha + 1 - 1 / 3
  while true do
    local x = math.sqrt(-2 * log_uniform()) * math.cos(2 * math.pi * draws:number())
    local v = (1 + x / math.sqrt(9 * d)) ^ 3
    if v > 0 and log_uniform() < x * x / 2 + d * (1 - v + math.log(v)) then
      return math.log(d * v) + log_uniform() / alpha
    end
  end
end

--- Scales each group of the cells so that their amounts sum to its total.
---@param cells table[]
---@param by "rank"|"class"
---@param totals number[] by group
local function scale(cells, by, totals)
  local sums = {}
  for _, cell in ipairs(cells) do
    sums[cell[by]] = (sums[cell[by]] or 0) + cell.amount
  end
  for _, cell in ipairs(cells) do
    cell.amount = cell.amount / sums[cell[by]] * totals[cell[by]]
  end
end

--- A cell for each rank and each class that has samples, with an amount in proportion to the rank's share.
---@param counts integer[]
---@param ranks integer
---@param alpha number
---@param draws ddprt.Generator
---@return table[]
local function draw_cells(counts, ranks, alpha, draws)
  local cells = {}
  for class, count in ipairs(counts) do
    local logs, largest = {}, -math.huge
    for rank = 1, count > 0 and ranks or 0 do
      logs[rank] = log_gamma(alpha, draws)
      largest = math.max(largest, logs[rank])
    end
    for rank, log in ipairs(logs) do
      -- No share may be 0, which no scaling could raise.
      table.insert(cells, { rank = rank, class = class, amount = math.exp(math.max(log - largest, LEAST_LOG_SHARE)) })
    end
  end
  return cells
end

--- `shares[rank + 1][class + 1]`. Samples too few to give every rank one more are left out.
---@param counts integer[] of each class
---@param ranks integer
---@param alpha number
---@param draws ddprt.Generator
---@return integer[][]
return function(counts, ranks, alpha, draws)
  local cells, shares, left, capacity, total = draw_cells(counts, ranks, alpha, draws), {}, {}, {}, 0
  for class, count in ipairs(counts) do
    left[class], total = count, total + count
  end
  local rank_sizes = {}
  for rank = 1, ranks do
    shares[rank], rank_sizes[rank], capacity[rank] = {}, total / ranks, math.floor(total / ranks)
    for class = 1, #counts do
      shares[rank][class] = 0
    end
  end
  for _ = 1, SCALINGS do -- Sinkhorn's iteration
    scale(cells, "class", counts)
    scale(cells, "rank", rank_sizes)
  end
  table.sort(cells, function(a, b)
    if a.amount ~= b.amount then return a.amount > b.amount end
    return a.class < b.class or a.class == b.class and a.rank < b.rank
  end)
  -- The second round hands out what rounding has left, to the ranks that have the most of a class.
  for round = 1, 2 do
    for _, cell in ipairs(cells) do
      local rank, class = cell.rank, cell.class
      local given = math.min(round == 1 and math.floor(cell.amount) or math.huge, left[class], capacity[rank])
      shares[rank][class], left[class], capacity[rank] =
        shares[rank][class] + given, left[class] - given, capacity[rank] - given
    end
  end
  return shares
end

--- The spread of a figure over seeds, and whether two means differ by more than it.
local noise = {}

local CONFIDENCE, SLICES = 0.95, 400

--- A difference below this share of the means is rounding, even where the seeds agree exactly.
local ROUNDING = 1e-9

---@class ddprt.Spread
---@field mean number
---@field deviation number? of the sample; nil with one seed
---@field count integer

--- nil unless every seed has the figure.
---@generic T
---@param seeds T[]
---@param figure fun(seed: T): number?
---@return ddprt.Spread?
function noise.spread(seeds, figure)
  local values, sum, squares = {}, 0, 0
  for index, seed in ipairs(seeds) do
    local value = figure(seed)
    if not value then return nil end
    values[index], sum = value, sum + value
  end
  local mean = sum / #values
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  return { mean = mean, deviation = #values > 1 and math.sqrt(squares / (#values - 1)) or nil, count = #values }
end

--- With t = sqrt(freedom) tan(angle), Student's density is proportional to cos(angle)^(freedom - 1).
---@param angle number
---@param freedom number
---@return number
local function area_up_to(angle, freedom)
  local sum = 0
  for slice = 1, SLICES do
    sum = sum + math.cos(angle * (slice - 0.5) / SLICES) ^ (freedom - 1)
  end
  return sum * angle / SLICES
end

--- Welch's t-test, two-sided. It is false with one seed, whose noise is not known.
---@param a ddprt.Spread?
---@param b ddprt.Spread?
---@return boolean
function noise.is_lower(a, b)
  if not (a and b and a.deviation and b.deviation) then return false end
  local gap = b.mean - a.mean
  if gap <= ROUNDING * math.abs(b.mean) then return false end
  local of_a, of_b = a.deviation ^ 2 / a.count, b.deviation ^ 2 / b.count
  local variance = of_a + of_b
  if variance == 0 then return true end
  local freedom = 1 / ((of_a / variance) ^ 2 / (a.count - 1) + (of_b / variance) ^ 2 / (b.count - 1))
  local angle = math.atan(gap / math.sqrt(variance * freedom))
  return area_up_to(angle, freedom) > CONFIDENCE * area_up_to(math.pi / 2, freedom)
end

return noise

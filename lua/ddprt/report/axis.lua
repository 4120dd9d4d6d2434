--- A plot's axis: its range, and round numbers to mark on it.
local axis = {}

---@class ddprt.Axis
---@field ticks number[]
---@field is_log boolean
---@field place fun(value: number): number from 0 at its start to 1 at its end

local MOST_TICKS, LARGEST = 6, 1e300
local LOG_MARKS = { { 1, 1.5, 2, 3, 5, 7 }, { 1, 2, 3, 5 }, { 1, 2, 5 }, { 1, 3 }, { 1 } }

---@param low number
---@param high number
---@param least_step number?
---@return number[]
local function even_ticks(low, high, least_step)
  local rough = math.max((high - low) / MOST_TICKS, least_step or 0)
  local power, ticks = 10 ^ math.floor(math.log10(rough)), {}
  local step = power * (rough <= power and 1 or rough <= 2 * power and 2 or rough <= 5 * power and 5 or 10)
  for count = math.ceil(low / step), math.floor(high / step + 1e-9) do
    table.insert(ticks, count == 0 and 0 or count * step)
  end
  return ticks
end

--- `margin` is a share of the range, added at both ends.
---@param low number
---@param high number
---@param margin number
---@param least_step number?
---@return ddprt.Axis
function axis.linear(low, high, margin, least_step)
  low, high = math.max(-LARGEST, math.min(low, LARGEST)), math.max(-LARGEST, math.min(high, LARGEST))
  if high - low <= math.max(1e-6 * math.abs(high), 1e-300) then
    local half = math.abs(high) > 1e-290 and 0.1 * math.abs(high) or 1
    low, high = low == 0 and 0 or low - half, high + half
  end
  low, high = low - margin * (high - low), high + margin * (high - low)
  return {
    ticks = even_ticks(low, high, least_step),
    is_log = false,
    place = function(value)
      return (value - low) / (high - low)
    end,
  }
end

---@param from number the powers of ten at the ends
---@param to number
---@param marks number[]
---@param stride integer
---@return number[]
local function log_ticks(from, to, marks, stride)
  local ticks = {}
  for power = stride * math.floor(from / stride), to, stride do
    for _, mark in ipairs(marks) do
      local exponent = power + math.log10(mark)
      if exponent >= from and exponent <= to then table.insert(ticks, mark * 10 ^ power) end
    end
  end
  return ticks
end

---@param low number over 0
---@param high number several times that
---@param margin number
---@return ddprt.Axis
function axis.log(low, high, margin)
  local from, to = math.log10(low), math.log10(high)
  from, to = from - margin * (to - from), to + margin * (to - from)
  local attempt, ticks = 0, {}
  while attempt == 0 or #ticks > MOST_TICKS do
    attempt = attempt + 1
    ticks = log_ticks(from, to, LOG_MARKS[attempt] or { 1 }, math.max(1, attempt - #LOG_MARKS + 1))
  end
  return {
    ticks = ticks,
    is_log = true,
    place = function(value)
      return value > 0 and (math.log10(value) - from) / (to - from) or -1
    end,
  }
end

--- Like `axis.log`, with a place for zero at its start.
---@param low number over 0
---@param high number
---@return ddprt.Axis
function axis.log_with_zero(low, high)
  local inner = axis.log(low, math.max(high, 4 * low), 0.08)
  return {
    ticks = { 0, unpack(inner.ticks) },
    is_log = true,
    place = function(value)
      return value > 0 and 0.15 + 0.85 * inner.place(value) or 0.03
    end,
  }
end

--- A tick's label: 0.25, 1500, 20k, 1.5M, 1e-5.
---@param value number
---@return string
function axis.label(value)
  local size = math.abs(value)
  if size >= 1e4 and size < 1e12 then
    local group = math.floor(math.log10(size) / 3 + 1e-9)
    return ("%.7g%s"):format(value / 1000 ^ group, ({ "k", "M", "G", "T" })[group])
  end
  return (("%.7g"):format(value):gsub("e%+?(%-?)0*", "e%1"))
end

---@param share number
---@return string
function axis.percent(share)
  return axis.label(100 * share) .. "%"
end

--- Labels for an axis whose plain ticks all have as many decimals: 2.8, 3.0, 3.2.
---@param scale ddprt.Axis
---@return fun(value: number): string
function axis.labels_of(scale)
  local decimals = 0
  for _, tick in ipairs(scale.ticks) do
    local fraction = axis.label(tick):match "^%-?%d+%.?(%d*)$"
    if scale.is_log or not fraction then return axis.label end
    decimals = math.max(decimals, #fraction)
  end
  return function(value)
    return ("%." .. decimals .. "f"):format(value)
  end
end

return axis

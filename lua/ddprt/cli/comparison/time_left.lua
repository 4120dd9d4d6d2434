--- Estimates how long the rest of a comparison takes, from the runs that have finished.
local description = require "ddprt.report.description"

--- A run that is going or waiting.
---@class ddprt.Remaining
---@field run ddprt.PlannedRun
---@field elapsed number seconds
---@field at_once integer how many like it go at a time

--- Another seed is the best guide, and then another value of the same method.
---@param run ddprt.PlannedRun
---@param other ddprt.PlannedRun
---@return integer
local function likeness(run, other)
  for _, part in ipairs(description.PARTS) do
    if run[part] ~= other[part] then return 1 end
  end
  return run.variant == other.variant and 3 or 2
end

---@param run ddprt.PlannedRun
---@param timed ddprt.PlannedRun[]
---@return number
local function expected_seconds(run, timed)
  local best, sum, count = 0, 0, 0
  for _, other in ipairs(timed) do
    local own = likeness(run, other)
    if own > best then
      best, sum, count = own, 0, 0
    end
    if own == best then
      sum, count = sum + other.seconds, count + 1
    end
  end
  return sum / count
end

---@param remaining ddprt.Remaining[]
---@param timed ddprt.PlannedRun[] with their `seconds`
---@return number? seconds nil if there is nothing to go by
return function(remaining, timed)
  if not timed[1] then return nil end
  local total, longest = 0, 0
  for _, each in ipairs(remaining) do
    local left = math.max(0, expected_seconds(each.run, timed) - each.elapsed)
    total, longest = total + left / each.at_once, math.max(longest, left)
  end
  return math.max(total, longest)
end

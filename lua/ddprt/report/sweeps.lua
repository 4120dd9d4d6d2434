--- What a report's variants say about one swept name.
local rates = require "ddprt.report.rates"

local sweeps = {}

---@param report ddprt.Findings
---@return string[]
function sweeps.names(report)
  local names, seen = {}, {}
  for _, variant in ipairs(report.variants) do
    for _, each in ipairs(variant.swept) do
      if not seen[each.name] then table.insert(names, each.name) end
      seen[each.name] = true
    end
  end
  return names
end

--- The results that differ only in one swept value. A method that does not read it has one result, with no value.
---@class ddprt.SweepLine
---@field name string
---@field style integer
---@field stops { result: ddprt.Result, at: ddprt.SweptValue?, has_trained: boolean }[]

--- Whether two variants of a method have the same learning rates, but for the one named.
---@param own ddprt.Variant
---@param other ddprt.Variant
---@param name string
---@return boolean
local function has_same_rates(own, other, name)
  for _, each in ipairs(own.swept) do
    if each.name ~= name and each.text ~= (rates.swept_value(other, each.name) or {}).text then return false end
  end
  return true
end

--- Along a learning rate, a line has all of a method's rates. Along anything else, each point is at its own best.
---@param report ddprt.Findings
---@param name string
---@return ddprt.SweepLine[]
function sweeps.lines(report, name)
  local lines, by_name = {}, {}
  for place, method in ipairs(report.compared) do
    local key = rates.method_of(method.variant, name)
    if not by_name[key] then
      by_name[key] = { name = key, style = place, stops = {} }
      table.insert(lines, by_name[key])
    end
    for _, index in ipairs(method.members) do
      local variant = report.variants[index]
      if variant == method.variant or variant.rates[name] and has_same_rates(method.variant, variant, name) then
        local stop = { result = report.results[index], at = rates.swept_value(variant, name) }
        stop.has_trained = rates.has_trained(variant)
        table.insert(by_name[key].stops, stop)
      end
    end
  end
  return lines
end

return sweeps

--- Picks each method's best learning rate, where the rate was swept.
local next = require("ddprt.base.next").interpreted
local rates = {}

--- Equal for variants that differ only in their learning rates, and in the value of `except`.
---@param variant ddprt.Variant
---@param except string?
---@return string
function rates.method_of(variant, except)
  local words = { variant.family }
  for _, each in ipairs(variant.swept) do
    if not variant.rates[each.name] and each.name ~= except then table.insert(words, each.name .. "=" .. each.text) end
  end
  return table.concat(words, ", ")
end

---@param variant ddprt.Variant
---@param name string
---@return ddprt.SweptValue?
function rates.swept_value(variant, name)
  for _, each in ipairs(variant.swept) do
    if each.name == name then return each end
  end
end

--- Whether its loss ended as NaN, or far above its start. The first step is one batch, which may be an easy one, so a
--- loss that is not a hundred times that must also have doubled since its lowest mean over ten steps or more.
---@param run ddprt.PastRun
---@return boolean
function rates.has_diverged(run)
  local losses, lowest = run.series.loss, math.huge
  if #losses.bins == 0 then return false end
  local first, last = losses:smoothed(1), losses:smoothed(#losses.bins)
  if not last then return true end
  if not (first and first > 0 and last > 2 * first) then return false end
  for index, bin in ipairs(losses.bins) do
    if bin.step >= 10 then lowest = math.min(lowest, losses:smoothed(index) or math.huge) end
  end
  return last > 100 * first or last > 2 * lowest
end

--- Whether its figures are of runs that finished, and none of those diverged. A seed that failed counts against it,
--- since the mean of those that survived would flatter it.
---@param variant ddprt.Variant
---@return boolean
function rates.has_trained(variant)
  for _, run in ipairs(variant.runs) do
    if run.state == "failed" then return false end
  end
  for _, run in ipairs(variant.counted) do
    if run.state ~= "finished" or rates.has_diverged(run) then return false end
  end
  return true
end

--- The variants of one method.
---@class ddprt.RateGroup
---@field members integer[] their places in the report
---@field is_swept boolean whether they differ in a learning rate
---@field best integer?
---@field edges string[] the rates whose best value is the least or the greatest that was tried

--- The member with the lowest mean test loss, or training loss if the method was never tested. A comparison that was
--- stopped has more seeds of some members, so the means are of the seeds that all have finished, if there are any.
---@param members integer[]
---@param variants ddprt.Variant[]
---@param results ddprt.Result[]
---@return integer?
local function best_of(members, variants, results)
  local key, sound, is_lacking = "loss", {}, {}
  for _, index in ipairs(members) do
    if variants[index].counted[1].series.test_loss.bins[1] then key = "test_loss" end
  end
  for _, index in ipairs(members) do
    if rates.has_trained(variants[index]) and results[index][key] then
      table.insert(sound, index)
      for round, run in ipairs(results[index].runs) do
        is_lacking[round] = is_lacking[round] or run.state ~= "finished"
      end
    end
  end
  local best, lowest
  for _, index in ipairs(sound) do
    local sum, count = 0, 0
    for round, run in ipairs(results[index].runs) do
      if not is_lacking[round] then
        sum, count = sum + run[key], count + 1
      end
    end
    local mean = count > 0 and sum / count or results[index][key]
    if not best or mean < lowest then
      best, lowest = index, mean
    end
  end
  return best
end

---@param group ddprt.RateGroup
---@param variants ddprt.Variant[]
---@return string[]
local function edges_of(group, variants)
  local best, edges = variants[group.best], {}
  for _, own in ipairs(best.swept) do
    local has_lower, has_higher = false, false
    for _, index in ipairs(group.members) do
      local other = (rates.swept_value(variants[index], own.name) or {}).value
      local is_repeat = variants[index].same_as == best.name -- the rate did nothing
      if type(other) == "number" and type(own.value) == "number" and not is_repeat then
        has_lower, has_higher = has_lower or other < own.value, has_higher or other > own.value
      end
    end
    if has_lower ~= has_higher then table.insert(edges, own.name) end
  end
  return edges
end

--- In the order given.
---@param variants ddprt.Variant[]
---@param results ddprt.Result[] with their losses
---@return ddprt.RateGroup[]
function rates.groups(variants, results)
  local groups, by_method = {}, {}
  for index, variant in ipairs(variants) do
    local is_swept = next(variant.rates) ~= nil
    local key = is_swept and rates.method_of(variant) or index
    if not by_method[key] then
      by_method[key] = { members = {}, is_swept = is_swept, edges = {} }
      table.insert(groups, by_method[key])
    end
    table.insert(by_method[key].members, index)
  end
  for _, group in ipairs(groups) do
    group.best = group.is_swept and best_of(group.members, variants, results) or nil
    if group.best then group.edges = edges_of(group, variants) end
  end
  return groups
end

return rates

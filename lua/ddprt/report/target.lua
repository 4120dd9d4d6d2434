--- The loss that runs are timed to, where the user names none.
local rates = require "ddprt.report.rates"

---@param runs ddprt.PastRun[]
---@param share number
---@return number? loss the lowest that all of them reach in that share of their steps
local function common_loss(runs, share)
  local common
  for _, run in ipairs(runs) do
    local losses, lowest = run.series.loss, math.huge
    for index, bin in ipairs(losses.bins) do
      if bin.step > math.ceil(share * run.total.step) then break end
      lowest = math.min(lowest, losses:smoothed(index) or math.huge)
    end
    if lowest < math.huge then common = math.max(common or lowest, lowest) end
  end
  return common
end

--- The lowest loss that every finished run reaches. So that one bad run cannot make it trivial, it is no higher than
--- what the first that trained had reached halfway.
---@param variants ddprt.Variant[]
---@return number?
return function(variants)
  local all, finished, halfway = {}, {}, nil
  for _, variant in ipairs(variants) do
    for _, run in ipairs(variant.counted) do
      table.insert(run.state == "finished" and finished or all, run)
    end
    if rates.has_trained(variant) then halfway = halfway or common_loss(variant.counted, 0.5) end
  end
  local target = common_loss(finished, 1) or common_loss(all, 1)
  if not target or target == 0 then return target end
  target = math.min(target, halfway or target)
  -- Rounded up, so that the figure shown is the figure used.
  local unit = 10 ^ (math.floor(math.log10(math.max(math.abs(target), 1e-300))) - 2)
  return tonumber(("%.3g"):format((math.floor(target / unit) + 1) * unit))
end

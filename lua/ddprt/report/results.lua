--- The figures of a comparison. docs/experiments.md defines them.
local text = require "ddprt.report.text"

---@class ddprt.RunResult
---@field folder string
---@field state string
---@field error string?
---@field seed integer?
---@field steps integer
---@field skipped_steps integer?
---@field missing_steps integer?
---@field reloaded_at integer?
---@field apart string?
---@field earlier { last_step: integer, options: string }[]?
---@field test_accuracy number?
---@field loss number? smoothed, at the end
---@field payload_bytes number?
---@field seconds number?
---@field step_ms number? the median
---@field mean_step_ms number?
---@field steps_to_target integer?
---@field seconds_to_target number?
---@field link_bytes_to_target number?

--- It also has the figures of ddprt.RunResult as means, and with several seeds their deviations, as NAME_sd.
---@class ddprt.Result
---@field name string
---@field method string?
---@field optimizer string?
---@field hook string?
---@field policy string?
---@field seeds integer how many runs the figures are of
---@field reached integer how many of those reached the target
---@field beats_first "always"|"below"|"above"|"never"|nil
---@field break_even_bits_per_second number?
---@field runs ddprt.RunResult[]
---@field [string] any

local AVERAGED = {
  "steps",
  "test_accuracy",
  "loss",
  "payload_bytes",
  "seconds",
  "step_ms",
  "mean_step_ms",
  "steps_to_target",
  "seconds_to_target",
  "link_bytes_to_target",
}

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
--- what the first had reached halfway.
---@param variants ddprt.Variant[]
---@return number?
local function default_target(variants)
  local all, finished, halfway = {}, {}, nil
  for _, variant in ipairs(variants) do
    for _, run in ipairs(variant.counted) do
      table.insert(run.state == "finished" and finished or all, run)
    end
    if variant.counted[1].state == "finished" then halfway = halfway or common_loss(variant.counted, 0.5) end
  end
  local target = common_loss(finished, 1) or common_loss(all, 1)
  if not target or target == 0 then return target end
  target = math.min(target, halfway or target)
  -- Rounded up, so that the figure shown is the figure used.
  local unit = 10 ^ (math.floor(math.log10(math.max(math.abs(target), 1e-300))) - 2)
  return tonumber(("%.3g"):format((math.floor(target / unit) + 1) * unit))
end

---@param given string?
---@return string?
local function clean(given)
  return given and text.clean(given)
end

---@param run ddprt.PastRun
---@param target number?
---@return ddprt.RunResult
local function result_of_run(run, target)
  local losses, total, summary = run.series.loss, run.total, run.summary
  local result = { folder = clean(run.folder), state = run.state, error = clean(run.error), steps = total.step }
  result.seed, result.skipped_steps, result.earlier =
    run.about.seed, summary.skipped_steps, run.earlier[1] and run.earlier
  result.missing_steps, result.reloaded_at = run.missing_steps > 0 and run.missing_steps or nil, run.reloaded_at
  result.apart = clean(run.apart)
  if total.step == 0 then return result end
  result.test_accuracy = summary.test_accuracy or run.series.test_accuracy.last
  result.loss, result.payload_bytes = losses:smoothed(#losses.bins), summary.payload_bytes or total.bytes
  result.step_ms, result.mean_step_ms = summary.step_ms, 1e3 * total.seconds / (total.step - run.missing_steps)
  if result.missing_steps then return result end -- their time is not known
  result.seconds = total.seconds
  if not target then return result end
  for index, bin in ipairs(losses.bins) do
    if (losses:smoothed(index) or math.huge) <= target then
      result.steps_to_target, result.seconds_to_target, result.link_bytes_to_target =
        bin.step, bin.seconds, bin.link_bytes
      break
    end
  end
  return result
end

--- nil unless every run has the figure.
---@param runs ddprt.RunResult[]
---@param name string
---@return number? mean
---@return number? deviation of the sample
local function spread(runs, name)
  local sum, squares = 0, 0
  for _, run in ipairs(runs) do
    if not run[name] then return nil end
    sum = sum + run[name]
  end
  for _, run in ipairs(runs) do
    squares = squares + (run[name] - sum / #runs) ^ 2
  end
  return sum / #runs, #runs > 1 and math.sqrt(squares / (#runs - 1)) or nil
end

---@param variant ddprt.Variant
---@param target number?
---@return ddprt.Result
local function result_of(variant, target)
  ---@type table<string, any>
  local result = { name = variant.name, hook = clean(variant.about.hook), policy = clean(variant.about.policy) }
  result.method, result.optimizer = clean(variant.about.method), clean(variant.about.optimizer)
  result.runs, result.seeds, result.reached = {}, #variant.counted, 0
  local by_run, counted = {}, {}
  for index, run in ipairs(variant.runs) do
    result.runs[index] = result_of_run(run, target)
    by_run[run] = result.runs[index]
  end
  for index, run in ipairs(variant.counted) do
    counted[index], result.reached = by_run[run], result.reached + (by_run[run].steps_to_target and 1 or 0)
  end
  for _, name in ipairs(AVERAGED) do
    result[name], result[name .. "_sd"] = spread(counted, name)
  end
  return result
end

--- The time to the target on a link of B bits a second is `seconds + bits / B`. nil where that is not known.
---@param result ddprt.Result
---@param variant ddprt.Variant
---@return { seconds: number, bits: number }?
local function cost_of(result, variant)
  if not result.seconds_to_target then return nil end
  for _, run in ipairs(variant.counted) do
    if run.has_moved then return nil end
  end
  local bits, link = 8 * result.link_bytes_to_target, variant.counted[1].about.link_bits_per_second
  return { seconds = result.seconds_to_target - bits / (link or math.huge), bits = bits }
end

---@param seconds number that a run takes more than the first
---@param bits number that it sends more
---@return string
---@return number? bits_per_second
local function verdict(seconds, bits)
  if seconds >= 0 and bits >= 0 then return "never" end
  if seconds <= 0 and bits <= 0 then return "always" end
  return bits < 0 and "below" or "above", -bits / seconds
end

---@param variants ddprt.Variant[]
---@param target number?
---@return ddprt.Result[]
---@return number? target_loss
return function(variants, target)
  target = target or default_target(variants)
  local results = {}
  for index, variant in ipairs(variants) do
    local result = result_of(variant, target)
    results[index] = result
    local own, first = cost_of(result, variant), cost_of(results[1], variants[1])
    if index > 1 and own and first and own.bits + first.bits > 0 then
      result.beats_first, result.break_even_bits_per_second =
        verdict(own.seconds - first.seconds, own.bits - first.bits)
    end
  end
  return results, target
end

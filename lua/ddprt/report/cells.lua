--- The results in words, for every form of the table.
local noise = require "ddprt.report.noise"
local rates = require "ddprt.report.rates"
local show = require "ddprt.show"

local cells = {}

cells.NONE = "-"

--- With no exponent for ordinary sizes.
---@param value number
---@param digits integer? significant ones; 3 by default
---@return string
function cells.number(value, digits)
  digits = digits or 3
  local shortest = ("%." .. digits .. "g"):format(value)
  local size = math.abs(tonumber(shortest) or 0)
  if not (size >= 1e-4 and size < 1e6) then return shortest end
  return ("%." .. math.max(0, digits - 1 - math.floor(math.log10(size))) .. "f"):format(tonumber(shortest))
end

---@param seconds number
---@return string
function cells.seconds(seconds)
  if seconds < 0.9995 then return cells.number(1e3 * seconds) .. " ms" end
  return seconds < 100 and cells.number(seconds) .. " s" or show.duration(seconds)
end

---@param bits_per_second number
---@return string
function cells.rate(bits_per_second)
  return (show.bytes(bits_per_second):gsub("B$", "bit/s"))
end

---@class ddprt.Column
---@field title string
---@field key string of ddprt.Result, or of one of its networks
---@field network integer?
---@field unit "share"|"loss"|"bytes"|"time"
---@field format fun(value: number): string
---@field is_optional boolean? it is left out if no run has it

---@param value number
---@return string
local function four_digits(value)
  return cells.number(value, 4)
end

---@type ddprt.Column[]
local FIXED = {
  {
    title = "test accuracy",
    key = "test_accuracy",
    unit = "share",
    is_optional = true,
    format = function(share)
      return ("%.2f%%"):format(100 * share)
    end,
  },
  { title = "test loss", key = "test_loss", unit = "loss", format = four_digits, is_optional = true },
  { title = "perplexity", key = "test_perplexity", unit = "loss", format = four_digits, is_optional = true },
  { title = "final loss", key = "loss", unit = "loss", format = cells.number },
  { title = "sent", key = "payload_bytes", unit = "bytes", format = show.bytes },
  { title = "on the link", key = "link_bytes", unit = "bytes", format = show.bytes },
  {
    title = "mean step",
    key = "mean_step_ms",
    unit = "time",
    format = function(milliseconds)
      return cells.seconds(milliseconds / 1e3)
    end,
  },
}

---@param report ddprt.Findings
---@return ddprt.Column[]
function cells.columns(report)
  local columns, target = {}, report.target_loss and ("loss %g"):format(report.target_loss) or "target"
  for _, column in ipairs(FIXED) do
    local is_wanted = not column.is_optional
    for _, variant in ipairs(report.variants) do
      is_wanted = is_wanted or variant.counted[1].series[column.key].bins[1] ~= nil
    end
    if is_wanted then table.insert(columns, column) end
  end
  local function add_time(title, key, network)
    table.insert(columns, { title = title, key = key, network = network, unit = "time", format = cells.seconds })
  end
  add_time("time to " .. target, "seconds_to_target")
  for index, net in ipairs(report.networks) do
    add_time("modelled time at " .. net.name, "modelled_seconds", index)
    add_time(("modelled to %s at %s"):format(target, net.name), "modelled_seconds_to_target", index)
  end
  return columns
end

---@param result ddprt.Result
---@param column ddprt.Column
---@return ddprt.Spread?
function cells.spread(result, column)
  local figures = column.network and result.networks[column.network] or result
  local mean = figures[column.key]
  return mean and { mean = mean, deviation = figures[column.key .. "_sd"], count = result.seeds }
end

--- Whether one result is better than another by more than the noise. Bytes are counted, so one seed's will do.
---@param own ddprt.Result
---@param other ddprt.Result
---@param column ddprt.Column
---@return boolean
function cells.is_better(own, other, column)
  local low, high = cells.spread(own, column), cells.spread(other, column)
  if not (low and high) then return false end
  if column.unit == "bytes" and not (low.deviation and high.deviation) then return low.mean < high.mean end
  if column.unit == "share" then return noise.is_lower(high, low) end
  return noise.is_lower(low, high)
end

--- The method that is better than all others. To be quick or to send little is no merit in one that did not learn.
---@param report ddprt.Findings
---@param column ddprt.Column
---@return ddprt.Result?
function cells.winner(report, column)
  local rivals = {}
  for _, method in ipairs(report.compared) do
    local result = method.result
    local has_learnt = result.seconds_to_target or column.unit == "loss" or column.unit == "share"
    local has_finished = method.variant.counted[1].state == "finished" and result.best ~= false
    if cells.spread(result, column) and has_learnt and has_finished then table.insert(rivals, method) end
  end
  for _, own in ipairs(rivals) do
    local wins = #rivals > 1 and rates.has_trained(own.variant)
    for _, other in ipairs(rivals) do
      wins = wins and (other == own or cells.is_better(own.result, other.result, column))
    end
    if wins then return own.result end
  end
end

--- In the unit that the mean is shown in, and with its decimals, or up to two more so that it is not 0.
---@param spread ddprt.Spread
---@param column ddprt.Column
---@return string
local function deviation_of(spread, column)
  local number, decimals = column.format(spread.mean):match "^(%-?%d+%.?(%d*))[ %%]?%a*$"
  local shown = tonumber(number) or 0
  if shown == 0 then return column.format(spread.deviation) end
  local unit = 10 ^ math.floor(math.log10(spread.mean / shown) + 0.5)
  local digits = math.max(#decimals, 2 - math.floor(math.log10(math.abs(shown))))
  local deviation = spread.deviation / unit
  digits = math.max(digits, math.min(digits + 2, -math.floor(math.log10(deviation))))
  return ("%%.%df"):format(digits):format(deviation)
end

---@param result ddprt.Result
---@param column ddprt.Column
---@return string value
---@return string? deviation over the seeds, unless they agree
function cells.figure(result, column)
  local spread = cells.spread(result, column)
  if spread then
    local is_spread = (spread.deviation or 0) > 1e-9 * math.abs(spread.mean)
    return column.format(spread.mean), is_spread and deviation_of(spread, column) or nil
  end
  if result.steps == 0 then return cells.NONE end
  if not result.loss and (column.key == "loss" or column.key == "test_loss") then return "not finite" end
  if column.unit ~= "time" then return cells.NONE end
  if not (result.seconds and column.key:find "_to_target$") or result.reached == result.seeds then
    return "not known"
  end
  return result.reached == 0 and "not reached" or ("%d of %d seeds"):format(result.reached, result.seeds)
end

local VERDICTS = {
  always = "on any link",
  never = "on no link",
  ["one seed"] = "needs more seeds",
  ["within noise"] = "no clear win",
}

---@param result ddprt.Result
---@return string
function cells.verdict(result)
  local rate = result.break_even_bits_per_second
  if rate then return result.beats_first .. " " .. cells.rate(rate) end
  return VERDICTS[result.beats_first or result.no_verdict] or cells.NONE
end

--- What a reader must know before trusting a row.
---@param result ddprt.Result
---@return string[]
function cells.remarks(result)
  local remarks, seeds_of, not_modelled, caveat = {}, {}, nil, nil
  for _, run in ipairs(result.runs) do
    local function add(format, ...)
      local remark = format:format(...)
      if not seeds_of[remark] then
        seeds_of[remark], remarks[#remarks + 1] = {}, remark
      end
      table.insert(seeds_of[remark], ("%d"):format(run.seed or 0))
    end
    if run.state ~= "finished" then
      local when = run.steps > 0 and (" after step %d"):format(run.steps) or ""
      add("%s%s%s", run.state, when, run.error and ": " .. run.error or "")
    else
      if (run.skipped_steps or 0) > 0 then
        add("%d of %d steps skipped for inf or NaN", run.skipped_steps, run.steps)
      end
      if run.diverged then add "diverged" end
      if run.tested_at then add("last tested at step %d of %d", run.tested_at, run.steps) end
    end
    if run.missing_steps then add("%d of %d steps are missing from the metrics", run.missing_steps, run.steps) end
    if run.reloaded_at then add("--watch changed its code at step %d", run.reloaded_at) end
    if run.apart then add("%s", run.apart) end
    for _, before in ipairs(run.earlier or {}) do
      add("up to step %d it had %s", before.last_step, before.options)
    end
    not_modelled, caveat = not_modelled or run.not_modelled, caveat or run.model_caveat
  end
  for index, remark in ipairs(result.runs[2] and remarks or {}) do
    local seeds = seeds_of[remark]
    remarks[index] = ("%s %s: %s"):format(seeds[2] and "seeds" or "seed", table.concat(seeds, ", "), remark)
  end
  remarks[#remarks + 1] = not_modelled and "no modelled time: " .. not_modelled
  remarks[#remarks + 1] = caveat
  remarks[#remarks + 1] = result.same_as
    and ("it trained exactly as %s did, so its swept values made no difference to the loss or the bytes"):format(
      result.same_as
    )
  for _, name in ipairs(result.best_at_edge or {}) do
    table.insert(remarks, ("the best %s is at the edge of those tried"):format(name))
  end
  return remarks
end

return cells

--- The results in words, for the table on the terminal and the one on the page.
local show = require "ddprt.show"
local text = require "ddprt.report.text"

local cells = {}

cells.NONE = "-"

local NAME_COLUMNS = 80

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
---@param digits integer?
---@return string
function cells.seconds(seconds, digits)
  if seconds < 0.9995 then return cells.number(1e3 * seconds, digits) .. " ms" end
  return seconds < 100 and cells.number(seconds, digits) .. " s" or show.duration(seconds)
end

---@param bits_per_second number
---@return string
function cells.rate(bits_per_second)
  return (show.bytes(bits_per_second):gsub("B$", "bit/s"))
end

---@class ddprt.Column
---@field title string
---@field key string of ddprt.Result
---@field format fun(value: number, digits: integer?): string
---@field format_deviation? fun(value: number): string
---@field higher_is_better boolean?
---@field ratio_words string[]? for less than the first's, and for more

---@param target number?
---@return ddprt.Column[]
function cells.columns(target)
  return {
    {
      title = "test accuracy",
      key = "test_accuracy",
      higher_is_better = true,
      format = function(share)
        return ("%.2f%%"):format(100 * share)
      end,
      format_deviation = function(share)
        return ("%.2f"):format(100 * share)
      end,
    },
    { title = "final loss", key = "loss", format = cells.number },
    { title = "sent", key = "payload_bytes", format = show.bytes, ratio_words = { "less", "more" } },
    {
      title = "mean step",
      key = "mean_step_ms",
      ratio_words = { "faster", "slower" },
      format = function(milliseconds, digits)
        return cells.seconds(milliseconds / 1e3, digits)
      end,
    },
    {
      title = target and ("time to loss %g"):format(target) or "time to target",
      key = "seconds_to_target",
      format = cells.seconds,
      ratio_words = { "faster", "slower" },
    },
  }
end

---@param result ddprt.Result
---@param column ddprt.Column
---@return string value
---@return string? deviation over the seeds
function cells.figure(result, column)
  local value, deviation = result[column.key], result[column.key .. "_sd"]
  if value then
    local is_spread = deviation and deviation > 2e-4 * math.abs(value) -- less is lost in the value's rounding
    return column.format(value), is_spread and (column.format_deviation or column.format)(deviation, 2) or nil
  end
  if result.steps == 0 then return cells.NONE end
  if column.key == "loss" then return "not finite" end
  if column.key ~= "seconds_to_target" then return cells.NONE end
  if not result.seconds then return "not known" end
  return result.reached == 0 and "not reached" or ("%d of %d seeds"):format(result.reached, result.seeds)
end

cells.VERDICT_TITLE = "beats the first"

---@param result ddprt.Result
---@return string
function cells.verdict(result)
  local rate = result.break_even_bits_per_second
  if rate then return result.beats_first .. " " .. cells.rate(rate) end
  return ({ always = "on any link", never = "on no link" })[result.beats_first] or cells.NONE
end

--- What a reader must know before trusting a row.
---@param result ddprt.Result
---@return string[]
function cells.remarks(result)
  local remarks = {}
  for _, run in ipairs(result.runs) do
    local function add(format, ...)
      table.insert(remarks, (#result.runs > 1 and ("seed %d: "):format(run.seed or 0) or "") .. format:format(...))
    end
    if run.state ~= "finished" then
      local when = run.steps > 0 and (" after step %d"):format(run.steps) or ""
      add("%s%s%s", run.state, when, run.error and ": " .. run.error or "")
    elseif (run.skipped_steps or 0) > 0 then
      add("%d of %d steps skipped for inf or NaN", run.skipped_steps, run.steps)
    end
    if run.missing_steps then add("%d of %d steps are missing from the metrics", run.missing_steps, run.steps) end
    if run.reloaded_at then add("--watch changed its code at step %d", run.reloaded_at) end
    if run.apart then add("%s", run.apart) end
    for _, before in ipairs(run.earlier or {}) do
      add("up to step %d it had %s", before.last_step, before.options)
    end
  end
  return remarks
end

--- Plain text, in ASCII but for the names.
---@param report ddprt.Findings
---@return string
function cells.table(report)
  local columns, rows, notes = cells.columns(report.target_loss), { { "run" } }, {}
  for _, column in ipairs(columns) do
    table.insert(rows[1], column.title)
  end
  table.insert(rows[1], cells.VERDICT_TITLE)
  for _, result in ipairs(report.results) do
    local remarks = cells.remarks(result)
    local row = { text.shortened(result.name, NAME_COLUMNS) .. (#remarks > 0 and " *" or "") }
    for _, column in ipairs(columns) do
      local value, deviation = cells.figure(result, column)
      table.insert(row, deviation and value .. " +-" .. deviation or value)
    end
    table.insert(row, cells.verdict(result))
    table.insert(rows, row)
    for _, remark in ipairs(remarks) do
      table.insert(notes, ("\n* %s: %s"):format(result.name, remark))
    end
  end
  return show.table(rows) .. table.concat(notes)
end

return cells

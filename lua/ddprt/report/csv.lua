--- Every result as a row of CSV, under the JSON's names and with all its digits.
local cells = require "ddprt.report.cells"
local sweeps = require "ddprt.report.sweeps"
local text = require "ddprt.report.text"

local FIGURES = {
  "steps",
  "test_accuracy",
  "test_loss",
  "test_perplexity",
  "loss",
  "payload_bytes",
  "link_bytes",
  "seconds",
  "mean_step_ms",
  "steps_to_target",
  "seconds_to_target",
  "link_bytes_to_target",
}

--- What starts a formula, and the same signs at full width.
local FORMULA = { "[=+@-]", "\239\188[\139\141\157\160]" }

--- A spreadsheet runs a cell that starts like a formula, quoted or not, unless an apostrophe comes first. In some
--- languages it also starts a new cell at a semicolon.
---@param value string|number|boolean|nil
---@return string
local function field(value)
  if type(value) ~= "string" then return value == nil and "" or tostring(value) end
  local words = ";" .. text.clean(value)
  for _, sign in ipairs(FORMULA) do
    words = words:gsub(';([ "]*' .. sign .. ")", ";'%1")
  end
  words = words:sub(2)
  return words:find "^[%w_]*$" and words or '"' .. words:gsub('"', '""') .. '"'
end

--- Calls `add` with each column's title and value.
---@param report ddprt.Findings
---@param result ddprt.Result
---@param add fun(title: string, value: any)
local function each_field(report, result, add)
  local function add_figure(figures, key, suffix)
    add(key .. suffix, figures[key])
    add(key .. "_sd" .. suffix, figures[key .. "_sd"])
  end
  add("name", result.name)
  add("family", result.family)
  for _, name in ipairs(sweeps.names(report)) do
    add("swept_" .. name, (result.swept or {})[name])
  end
  for _, key in ipairs { "best", "baseline", "seeds", "reached", "shared_machine" } do
    add(key, result[key])
  end
  for _, key in ipairs(FIGURES) do
    add_figure(result, key, "")
  end
  for _, times in ipairs(result.networks or {}) do
    add_figure(times, "modelled_seconds", " at " .. times.network)
    add_figure(times, "modelled_seconds_to_target", " at " .. times.network)
  end
  add("target_loss", report.target_loss)
  for _, key in ipairs { "beats_first", "break_even_bits_per_second", "no_verdict" } do
    add(key, result[key])
  end
  add("remarks", table.concat(cells.remarks(result), ". "))
end

---@param report ddprt.Findings
---@return string
return function(report)
  local lines = {}
  for index, result in ipairs(report.results) do
    local titles, values = {}, {}
    each_field(report, result, function(title, value)
      titles[#titles + 1], values[#values + 1] = field(title), field(value)
    end)
    lines[1], lines[index + 1] = table.concat(titles, ","), table.concat(values, ",")
  end
  return table.concat(lines, "\r\n") .. "\r\n"
end

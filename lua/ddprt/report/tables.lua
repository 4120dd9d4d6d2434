--- The report's tables as plain words, which the terminal, the page, Markdown and LaTeX each lay out.
local cells = require "ddprt.report.cells"

local tables = {}

---@class ddprt.TableCell
---@field value string
---@field deviation string?
---@field ratio string? to the baseline's, where that is more than noise
---@field is_winner boolean?
---@field is_shared boolean? it rests on times that were taken beside other runs

---@class ddprt.TableRow
---@field name string the user's text
---@field style integer its method's place among those compared
---@field remarks string[] which may hold the user's text
---@field cells ddprt.TableCell[]

---@class ddprt.Table
---@field caption string?
---@field titles string[] of the columns after the name
---@field groups string[] for each of those, a word that it shares with the columns that it belongs beside
---@field rows ddprt.TableRow[]

tables.SHARED = "timed while other runs shared the machine"

local RATIO_WORDS = { bytes = { "less", "more" }, time = { "faster", "slower" } }
local IS_SHOWN_FOR_EVERY_RATE = { test_accuracy = true, test_loss = true, test_perplexity = true, loss = true }

---@param result ddprt.Result
---@param first ddprt.Result
---@param column ddprt.Column
---@return string?
local function against_first(result, first, column)
  local words, is_better = RATIO_WORDS[column.unit], cells.is_better(result, first, column)
  if not (words and (is_better or cells.is_better(first, result, column))) then return nil end
  local is_total = column.unit == "bytes" or column.key == "modelled_seconds"
  if is_total and result.steps ~= first.steps then return nil end
  local mine, theirs = assert(cells.spread(result, column)).mean, assert(cells.spread(first, column)).mean
  local ratio = math.max(mine / theirs, theirs / mine)
  if ratio < 1.05 or ratio == math.huge then return nil end
  return (ratio < 10 and "%.1f× %s" or "%.0f× %s"):format(ratio, words[is_better and 1 or 2])
end

---@param result ddprt.Result
---@param column ddprt.Column
---@return ddprt.TableCell
local function cell_of(result, column)
  local value, deviation = cells.figure(result, column)
  local is_shared = result.shared_machine and column.unit == "time" and cells.spread(result, column) ~= nil
  return { value = value, deviation = deviation, is_shared = is_shared }
end

--- Adds a column, with the cell that `make` gives for each row's result.
---@param into ddprt.Table
---@param results ddprt.Result[]
---@param title string
---@param group string
---@param make fun(result: ddprt.Result): ddprt.TableCell
local function add_column(into, results, title, group, make)
  table.insert(into.titles, title)
  table.insert(into.groups, group)
  for index, result in ipairs(results) do
    table.insert(into.rows[index].cells, make(result))
  end
end

--- Why a method's row may not be at its best learning rate.
---@param report ddprt.Findings
---@param method ddprt.Compared
---@return string?
local function doubt_of(report, method)
  if method.result.best == nil then return nil end
  if not method.result.best then return "no learning rate is best: each diverged or is unfinished" end
  for _, index in ipairs(method.members) do
    local other = report.results[index]
    if other.same_as == method.result.name then return "another learning rate trained exactly alike" end
    for _, run in ipairs(other.runs) do
      if run.state ~= "finished" and run.state ~= "failed" then
        return "some runs of its learning rates are unfinished, so the best may change"
      end
    end
  end
end

---@param report ddprt.Findings
---@return ddprt.Table
local function of_methods(report)
  local made, results, first = { titles = {}, groups = {}, rows = {} }, {}, report.compared[1].result
  for place, method in ipairs(report.compared) do
    local result, remarks = method.result, cells.remarks(method.result)
    remarks[#remarks + 1] = doubt_of(report, method)
    if result.best ~= nil then made.caption = "Each method at its best learning rate" end
    results[place], made.rows[place] = result, { name = result.name, style = place, remarks = remarks, cells = {} }
  end
  for _, column in ipairs(cells.columns(report)) do
    local winner = cells.winner(report, column)
    for _, result in ipairs(results) do
      local is_rival = winner and result ~= winner and cells.spread(result, column)
      if is_rival and not cells.is_better(assert(winner), result, column) then winner = nil end
    end
    local group = column.network and "network " .. column.network or column.unit == "time" and "time" or "outcome"
    add_column(made, results, column.title, group, function(result)
      local cell = cell_of(result, column)
      cell.is_winner, cell.ratio = result == winner, against_first(result, first, column)
      return cell
    end)
    if column.key == "seconds_to_target" and results[2] then
      add_column(made, results, "beats the first", group, function(result)
        local is_shared = result.beats_first and (result.shared_machine or first.shared_machine)
        return { value = cells.verdict(result), is_shared = is_shared }
      end)
    end
  end
  return made
end

---@param report ddprt.Findings
---@return ddprt.Table? table nil if no rate was swept
local function of_rates(report)
  local made, results, method_of = { caption = "Every learning rate", titles = {}, groups = {}, rows = {} }, {}, {}
  for place, method in ipairs(report.compared) do
    for _, index in ipairs(method.members) do
      method_of[index] = place
    end
  end
  for index, result in ipairs(report.results) do
    if result.best ~= nil then
      local is_in_first_table = report.compared[method_of[index]].result == result
      local remarks = is_in_first_table and {} or cells.remarks(result)
      table.insert(results, result)
      table.insert(made.rows, { name = result.name, style = method_of[index], remarks = remarks, cells = {} })
    end
  end
  for _, column in ipairs(cells.columns(report)) do
    if IS_SHOWN_FOR_EVERY_RATE[column.key] then
      add_column(made, results, column.title, "outcome", function(result)
        return cell_of(result, column)
      end)
    end
  end
  add_column(made, results, "chosen", "outcome", function(result)
    return { value = result.best and "best" or cells.NONE }
  end)
  return results[1] and made
end

--- The methods, and then every learning rate if that was swept.
---@param report ddprt.Findings
---@return ddprt.Table[]
function tables.of(report)
  return { of_methods(report), of_rates(report) }
end

--- Sentences to go under the tables.
---@param report ddprt.Findings
---@param has_bold boolean? whether winners are shown
---@return string[]
function tables.notes(report, has_bold)
  local notes, most, least, has_verdict = {}, 1, math.huge, false
  for _, result in ipairs(report.results) do
    most, least = math.max(most, result.seeds), math.min(least, result.seeds)
    has_verdict = has_verdict or result.beats_first ~= nil
  end
  if most > 1 then
    local seeds = least < most and "up to " .. most or most
    table.insert(notes, ("Means over %s seeds, with their standard deviation."):format(seeds))
    notes[#notes + 1] = has_bold and "A bold figure beats all others by more than the noise." or nil
  end
  if has_verdict then
    local latency = report.latency_seconds
    local with = "no latency" .. (latency > 0 and (" and with %g ms"):format(1e3 * latency) or "")
    table.insert(notes, ("Verdicts are modelled, on links with %s."):format(with))
  end
  return notes
end

--- Each remark once, with the names of the rows that have it. It has no names if all of several rows do.
---@param made ddprt.Table
---@return { remark: string, names: string[] }[]
function tables.remarks(made)
  local list, by_remark = {}, {}
  for _, row in ipairs(made.rows) do
    for _, remark in ipairs(row.remarks) do
      if not by_remark[remark] then
        by_remark[remark] = { remark = remark, names = {} }
        table.insert(list, by_remark[remark])
      end
      table.insert(by_remark[remark].names, row.name)
    end
  end
  for _, entry in ipairs(list) do
    if #entry.names > 1 and #entry.names == #made.rows then entry.names = {} end
  end
  return list
end

--- A title in two lines, of which the first is empty unless it names a network.
---@param title string
---@return string
---@return string
function tables.title_lines(title)
  local upper, lower = title:match "^(.*) (at .*)$"
  return upper or "", lower or title
end

---@param made ddprt.Table
---@return boolean
function tables.has_shared(made)
  for _, row in ipairs(made.rows) do
    for _, cell in ipairs(row.cells) do
      if cell.is_shared then return true end
    end
  end
  return false
end

--- Parts the columns into runs that are each at most `room` wide, between groups where it can.
---@param made ddprt.Table
---@param widths number[] of each column
---@param room number
---@return { first: integer, last: integer }[]
function tables.blocks(made, widths, room)
  local blocks, used = {}, math.huge
  for column, width in ipairs(widths) do
    local needed, next_column = width, column + 1
    while made.groups[column] ~= made.groups[column - 1] and made.groups[next_column] == made.groups[column] do
      needed, next_column = needed + widths[next_column], next_column + 1
    end
    if used + needed > room then
      blocks[#blocks + 1], used = { first = column }, 0
    end
    blocks[#blocks].last, used = column, used + width
  end
  return blocks
end

return tables

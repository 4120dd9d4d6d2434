--- report.html: one file, with no script and nothing to fetch.
local cells = require "ddprt.report.cells"
local check = require "ddprt.base.check"
local drawing = require "ddprt.report.drawing"
local show = require "ddprt.show"
local style = require "ddprt.report.style"
local svg = require "ddprt.report.svg"
local tables = require "ddprt.report.tables"
local text = require "ddprt.report.text"

local HEAD = [[
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>%s · ddprt</title>
<style>
%s
</style>
</head>
<body>
<main>]]

local MOST_COLUMNS = 8.5

local GLOSSARY = {
  {
    "Loss",
    "The training loss, as a mean over the last tenth of the steps so far (10 to 1,000 of them). A thin upright line "
      .. "reaches to a single step that strayed, an arrow to one beyond the plot, and a cross marks the first NaN.",
  },
  { "Time", "The sum of rank 0's step times. Starting, testing and measuring the error are left out." },
  { "Sent, on the link", "What rank 0's hooks and policies handed to collectives, and what that put on its link." },
  { "Spread", "A band runs from the lowest seed to the highest, and a bar over one standard deviation each way." },
  {
    "Beats the first",
    "The link speeds at which a run would reach the target loss sooner than the first, by more than the seeds' noise. "
      .. "Like every modelled time, it is worked out from what the runs recorded: <code>--link</code> measures.",
  },
}

---@param given string
---@param most integer characters
---@return string
local function code(given, most)
  return "<code>" .. text.escaped(given, most) .. "</code>"
end

--- Keeps numbers on one line with their units.
---@param figures string
---@return string
local function unbroken(figures)
  return (figures:gsub("(%d) (%a)", "%1&nbsp;%2"))
end

--- The different values that the runs have of something, in order.
---@param report ddprt.Findings
---@param fact fun(run: ddprt.PastRun): string?
---@return string?
local function values_of(report, fact)
  local seen, values = {}, {}
  for _, variant in ipairs(report.variants) do
    for _, run in ipairs(variant.counted) do
      local value = fact(run)
      if value and not seen[value] then
        seen[value], values[#values + 1] = true, value
      end
    end
  end
  return #values > 0 and text.escaped(table.concat(values, " / "), 200) or nil
end

---@param count integer
---@param noun string
---@return string
local function counted(count, noun)
  local digits, rest = show.counted(count, noun):match "^(%d+)(.*)"
  return digits:reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^,", "") .. rest:gsub(" ", "\194\160")
end

---@type (fun(run: ddprt.PastRun): string?)[]
local FACTS = {
  function(run)
    return run.about.ranks
      and counted(run.about.ranks, "rank") .. (run.about.device and " on " .. run.about.device or "")
  end,
  function(run)
    return run.about.link_bits_per_second and "a link of " .. cells.rate(run.about.link_bits_per_second)
  end,
  function(run)
    return run.summary.parameters and counted(run.summary.parameters, "parameter")
  end,
  function(run)
    return run.state == "finished" and counted(run.total.step, "step") or nil
  end,
}

--- Each name that was set or swept, with all its values.
---@param report ddprt.Findings
---@return string?
local function settings_of(report)
  local is_set, settings = {}, {}
  for _, variant in ipairs(report.variants) do
    for _, name in ipairs(check.sorted_keys(variant.about.set or {})) do
      is_set[name] = true
    end
  end
  for index, name in ipairs(check.sorted_keys(is_set)) do
    local values = values_of(report, function(run)
      local value = (run.about.set or {})[name]
      return value ~= nil and tostring(value) or nil
    end)
    settings[index] = ("%s=%s"):format(text.escaped(tostring(name), 80), values or "")
  end
  return settings[1] and table.concat(settings, ", ")
end

--- What can be said beyond the noise.
---@param report ddprt.Findings
---@return string
local function lede(report)
  local sentences, columns = {}, {}
  for _, column in ipairs(cells.columns(report)) do
    columns[column.key] = column
  end
  local function say(column, format)
    local best = column and cells.winner(report, column)
    if not best then return end
    local figure = unbroken(column.format(best[column.key]))
    if column.unit == "time" and best.shared_machine then figure = figure .. " (" .. tables.SHARED .. ")" end
    table.insert(sentences, format:format(code(best.name, 80), figure))
  end
  local target = ("a loss of %g"):format(report.target_loss or 0)
  say(columns.test_loss, "%s had the lowest test loss, %s.")
  say(columns.test_accuracy, "%s had the highest test accuracy, %s.")
  say(columns.seconds_to_target, "%s was first to " .. target .. ", in %s.")
  say(columns.link_bytes, "Of those that reached " .. target .. ", %s put the least on the link, %s.")
  return '<p class="lede">' .. table.concat(sentences, " ") .. "</p>"
end

---@param title string
---@param cell ddprt.TableCell
---@return string
local function cell_of(title, cell)
  local small = { cell.deviation and "±&nbsp;" .. cell.deviation }
  small[#small + 1] = cell.ratio
  local contents = (cell.is_winner and "<b>" .. cell.value .. "</b>" or cell.value) .. (cell.is_shared and "†" or "")
  if small[1] then contents = contents .. "<small>" .. table.concat(small, "<i> · </i>") .. "</small>" end
  local class = contents == cells.NONE and ' class="none"' or ""
  return ('<td data-title="%s"%s>%s</td>'):format((title:gsub("^time (to loss)", "%1")), class, unbroken(contents))
end

---@param made ddprt.Table
---@param first integer column
---@param last integer
---@param is_common table<string, true> the remarks that all rows have, which go under the table
---@return string
local function table_of(made, first, last, is_common)
  local parts = { '<div class="card"><table><thead><tr><th>run</th>' }
  for column = first, last do
    table.insert(parts, "<th>" .. unbroken(made.titles[column]) .. "</th>")
  end
  table.insert(parts, "</tr></thead><tbody>")
  for _, row in ipairs(made.rows) do
    local format = '\n<tr><th scope="row"><div class="name">%s%s</div>'
    table.insert(parts, format:format(svg.swatch(row.style), code(row.name, 300)))
    for _, remark in ipairs(first == 1 and row.remarks or {}) do
      if not is_common[remark] then table.insert(parts, '<p class="remark">' .. text.escaped(remark, 400) .. "</p>") end
    end
    table.insert(parts, "</th>")
    for column = first, last do
      table.insert(parts, cell_of(made.titles[column], row.cells[column]))
    end
    table.insert(parts, "</tr>")
  end
  return table.concat(parts) .. "</tbody></table></div>"
end

---@param report ddprt.Findings
---@return string
local function results_tables(report)
  local parts = {}
  for index, made in ipairs(tables.of(report)) do
    local widths, notes = {}, index == 1 and tables.notes(report, true) or {}
    for column, group in ipairs(made.groups) do
      widths[column] = group == "outcome" and 1 or 1.2
    end
    local is_common = {}
    for _, entry in ipairs(tables.remarks(made)) do
      if not entry.names[1] then
        is_common[entry.remark] = true
        table.insert(notes, '<span class="common">Each: ' .. text.escaped(entry.remark, 400) .. "</span>")
      end
    end
    parts[#parts + 1] = made.caption and "<h2>" .. made.caption .. "</h2>"
    for _, block in ipairs(tables.blocks(made, widths, MOST_COLUMNS)) do
      table.insert(parts, table_of(made, block.first, block.last, is_common))
    end
    if tables.has_shared(made) then table.insert(notes, "†&nbsp;" .. tables.SHARED) end
    parts[#parts + 1] = notes[1] and '<p class="aside">' .. table.concat(notes, " ") .. "</p>"
  end
  return table.concat(parts, "\n")
end

---@param report ddprt.Findings
---@return string
local function legend(report)
  local entries = {}
  for place, method in ipairs(report.compared) do
    local format =
      '<label id="k%d" title="Point to pick it out, click to hide it"><input type="checkbox" checked>%s%s</label>'
    local result = method.result
    if result.steps > 0 then table.insert(entries, format:format(place, svg.swatch(place), code(result.name, 70))) end
  end
  return #entries > 1 and '<div class="legend card">' .. table.concat(entries, "\n") .. "</div>" or ""
end

--- Names the lines of a section whose lines are not the methods of the table.
---@param key { style: integer, name: string }[]
---@return string
local function key_of(key)
  local entries = {}
  for index, line in ipairs(key) do
    entries[index] = "<span>" .. svg.swatch(line.style) .. code(line.name, 70) .. "</span>"
  end
  return '<p class="key">' .. table.concat(entries, "\n") .. "</p>"
end

---@param plots ddprt.Plot[]
---@return string
local function figures(plots)
  local parts = {}
  for index, plot in ipairs(plots) do
    if index == 1 or plots[index - 1].section ~= plot.section then
      local key = plot.key and key_of(plot.key) or ""
      table.insert(parts, ('<h2>%s</h2>%s\n<div class="plots">'):format(text.escaped(plot.section, 80), key))
    end
    local class, note = plot.front and "card wide" or "card", text.escaped(drawing.note(plot), 200)
    local format = '<figure class="%s"><figcaption><h3>%s</h3> <small>%s</small></figcaption>%s</figure>'
    table.insert(parts, format:format(class, text.escaped(plot.title, 80), note, svg.plot(plot)))
    if index == #plots or plots[index + 1].section ~= plot.section then table.insert(parts, "</div>") end
  end
  return table.concat(parts, "\n")
end

---@param report ddprt.Findings
---@param plots ddprt.Plot[]
---@param is_complete boolean
---@return string
local function footnotes(report, plots, is_complete)
  local entries, plotted, parts = { unpack(GLOSSARY) }, {}, {}
  for _, plot in ipairs(plots) do
    plotted[plot.name] = true
  end
  if values_of(report, function(run)
    return run.guesses_link_bytes and "yes" or nil
  end) then
    table.insert(entries, { "Link bytes", "Some runs did not record theirs, so all they sent counts as all-reduced." })
  end
  if not plotted.compression_error then
    table.insert(entries, { "Compression error", "Not measured. Add <code>--measure-error 20</code> to plot it." })
  end
  if not (plotted.period or plotted.stable_ratio) then
    table.insert(entries, { "Period, stable ratio", "No policy of these runs logged them." })
  end
  if not is_complete then table.insert(entries, { "Other metrics", "More were logged than are plotted here." }) end
  for index, entry in ipairs(entries) do
    parts[index] = ("<dt>%s</dt><dd>%s</dd>"):format(entry[1], entry[2])
  end
  return "<h2>How to read this</h2>\n<dl>" .. table.concat(parts, "\n") .. "</dl>"
end

---@param report ddprt.Findings
---@param plots ddprt.Plot[]
---@param is_complete boolean whether all that was logged is plotted
---@return string
return function(report, plots, is_complete)
  local title = values_of(report, function(run)
    return run.about.job
  end) or "Training runs"
  local facts, seeds = {}, 1
  for _, fact in ipairs(FACTS) do
    facts[#facts + 1] = values_of(report, fact)
  end
  facts[#facts + 1] = settings_of(report)
  for _, result in ipairs(report.results) do
    seeds = math.max(seeds, result.seeds)
  end
  facts[#facts + 1] = seeds > 1 and counted(seeds, "seed") or nil
  return table.concat({
    HEAD:format(title, style.page(#report.compared)),
    ('<header><p class="brand">ddprt report</p><h1>%s</h1>'):format(title),
    ('<p class="facts">%s</p></header>'):format(table.concat(facts, " · ")),
    lede(report),
    results_tables(report),
    "<section>",
    legend(report),
    figures(plots),
    "</section>",
    footnotes(report, plots, is_complete),
    "</main>\n</body>\n</html>\n",
  }, "\n")
end

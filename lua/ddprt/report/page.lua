--- report.html: one file, with no script and nothing to fetch.
local cells = require "ddprt.report.cells"
local check = require "ddprt.base.check"
local plots_of = require "ddprt.report.plots"
local show = require "ddprt.show"
local style = require "ddprt.report.style"
local svg = require "ddprt.report.svg"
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

local GLOSSARY = {
  {
    "Loss",
    "The training loss, as a mean over the last tenth of the steps so far (10 to 1,000 of them). A thin upright line "
      .. "reaches to a single step that strayed, an arrow to one beyond the plot, and a cross marks the first NaN.",
  },
  { "Time", "The sum of rank 0's step times. Starting, testing and measuring the error are left out." },
  { "Sent", "What rank 0's hooks and policies handed to collectives." },
  {
    "Beats the first",
    "The link speed at which a run and the first would reach the target loss together, if each took its measured time "
      .. "plus that of its bytes on a rank's link. It is an estimate, with no latency and no overlap: "
      .. "<code>--link</code> measures.",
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
  function(run)
    local settings = {}
    for index, name in ipairs(check.sorted_keys(run.about.set or {})) do
      settings[index] = ("%s=%s"):format(name, tostring(run.about.set[name]))
    end
    return settings[1] and table.concat(settings, ", ")
  end,
}

--- The result that is best in a column. Sending little is no merit in a run that was cut short, or did not learn.
---@param report ddprt.Findings
---@param column ddprt.Column
---@return ddprt.Result?
local function best_of(report, column)
  local best, sign, rivals = nil, column.higher_is_better and -1 or 1, 0
  for index, result in ipairs(report.results) do
    local has_learnt = result.seconds_to_target or column.key ~= "payload_bytes"
    if result[column.key] and has_learnt and report.variants[index].counted[1].state == "finished" then
      rivals = rivals + 1
      if not best or sign * result[column.key] < sign * best[column.key] then best = result end
    end
  end
  return rivals > 1 and best or nil
end

---@param report ddprt.Findings
---@return string
local function lede(report)
  local sentences = {}
  local phrases = {
    seconds_to_target = "%s was first to a loss of " .. ("%g"):format(report.target_loss or 0) .. ", in %s.",
    payload_bytes = "Of those that got there, %s sent the least, %s.",
    test_accuracy = "%s tested best, at %s.",
  }
  for _, column in ipairs(cells.columns(report.target_loss)) do
    local best = phrases[column.key] and best_of(report, column)
    if best then
      table.insert(
        sentences,
        1,
        phrases[column.key]:format(code(best.name, 80), unbroken(column.format(best[column.key])))
      )
    end
  end
  return '<p class="lede">' .. table.concat(sentences, " ") .. "</p>"
end

---@param result ddprt.Result
---@param first ddprt.Result
---@param column ddprt.Column
---@return string?
local function against_first(result, first, column)
  local mine, theirs = result[column.key], first[column.key]
  if not (column.ratio_words and mine and theirs and mine > 0 and theirs > 0) then return nil end
  if column.key == "payload_bytes" and result.steps ~= first.steps then return nil end
  local ratio = math.max(mine / theirs, theirs / mine)
  if ratio < 1.05 then return nil end
  return (ratio < 10 and "%.1f× %s" or "%.0f× %s"):format(ratio, column.ratio_words[mine < theirs and 1 or 2])
end

---@param title string
---@param contents string
---@return string
local function cell(title, contents)
  local class = contents == cells.NONE and ' class="none"' or ""
  return ('<td data-title="%s"%s>%s</td>'):format((title:gsub("^time (to loss)", "%1")), class, unbroken(contents))
end

---@param report ddprt.Findings
---@return string
local function results_table(report)
  local columns, parts = cells.columns(report.target_loss), { '<div class="card"><table><thead><tr><th>run</th>' }
  for _, column in ipairs(columns) do
    table.insert(parts, "<th>" .. column.title .. "</th>")
  end
  table.insert(parts, "<th>" .. cells.VERDICT_TITLE .. "</th></tr></thead><tbody>")
  for index, result in ipairs(report.results) do
    table.insert(
      parts,
      ('\n<tr><th scope="row"><div class="name">%s%s</div>'):format(svg.swatch(index), code(result.name, 300))
    )
    for _, remark in ipairs(cells.remarks(result)) do
      table.insert(parts, '<p class="remark">' .. text.escaped(remark, 400) .. "</p>")
    end
    table.insert(parts, "</th>")
    for _, column in ipairs(columns) do
      local value, deviation = cells.figure(result, column)
      local small = { deviation and "±&nbsp;" .. deviation }
      small[#small + 1] = against_first(result, report.results[1], column)
      value = best_of(report, column) == result and "<b>" .. value .. "</b>" or value
      table.insert(
        parts,
        cell(column.title, value .. (small[1] and "<small>" .. table.concat(small, "<i> · </i>") .. "</small>" or ""))
      )
    end
    table.insert(parts, cell(cells.VERDICT_TITLE, cells.verdict(result)) .. "</tr>")
  end
  return table.concat(parts) .. "</tbody></table></div>"
end

---@param report ddprt.Findings
---@return string
local function legend(report)
  local entries = {}
  for index, result in ipairs(report.results) do
    local format =
      '<label id="k%d" title="Point to pick it out, click to hide it"><input type="checkbox" checked>%s%s</label>'
    if result.steps > 0 then table.insert(entries, format:format(index, svg.swatch(index), code(result.name, 70))) end
  end
  return #entries > 1 and '<div class="legend card">' .. table.concat(entries, "\n") .. "</div>" or ""
end

---@param plots ddprt.Plot[]
---@return string
local function figures(plots)
  local parts = {}
  for index, plot in ipairs(plots) do
    if index == 1 or plots[index - 1].section ~= plot.section then
      table.insert(parts, ('<h2>%s</h2>\n<div class="plots">'):format(plot.section))
    end
    local format = '<figure class="card"><figcaption><h3>%s</h3> <small>%s</small></figcaption>%s</figure>'
    table.insert(parts, format:format(text.escaped(plot.title, 80), svg.note(plot), svg.plot(plot)))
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
---@return string
return function(report)
  local plots, is_complete = plots_of(report)
  local title = values_of(report, function(run)
    return run.about.job
  end) or "Training runs"
  local facts, seeds = {}, 1
  for _, fact in ipairs(FACTS) do
    facts[#facts + 1] = values_of(report, fact)
  end
  for _, result in ipairs(report.results) do
    seeds = math.max(seeds, result.seeds)
  end
  facts[#facts + 1] = seeds > 1 and counted(seeds, "seed") or nil
  local spread = "Figures are means over the seeds that finished, ± their standard deviation. "
    .. "A band runs from the lowest seed to the highest."
  return table.concat({
    HEAD:format(title, style.page(#report.results)),
    ('<header><p class="brand">ddprt report</p><h1>%s</h1>'):format(title),
    ('<p class="facts">%s</p></header>'):format(table.concat(facts, " · ")),
    lede(report),
    results_table(report),
    seeds > 1 and '<p class="aside">' .. spread .. "</p>" or "",
    "<section>",
    legend(report),
    figures(plots),
    "</section>",
    footnotes(report, plots, is_complete),
    "</main>\n</body>\n</html>\n",
  }, "\n")
end

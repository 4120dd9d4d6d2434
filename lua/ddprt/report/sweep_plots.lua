--- The plots of each figure of the table against each swept value.
local axis = require "ddprt.report.axis"
local cells = require "ddprt.report.cells"
local show = require "ddprt.show"
local sweeps = require "ddprt.report.sweeps"
local tables = require "ddprt.report.tables"
local text = require "ddprt.report.text"

--- With more values than this, or closer ones, their labels would collide.
local MOST_LABELLED, LEAST_GAP, LABEL_LENGTH = 8, 0.09, 12

--- Where the values of a swept name lie.
---@class ddprt.SweepAxis
---@field axis ddprt.Axis
---@field x_of table<string, number> by a value's text
---@field label fun(x: number): string

--- Numbers lie on a scale, which is logarithmic if they span a factor of 4. Anything else is in the order given.
---@param lines ddprt.SweepLine[]
---@return ddprt.SweepAxis? axis nil if there is only one value
local function axis_of(lines)
  local values, seen, are_numbers = {}, {}, true
  for _, line in ipairs(lines) do
    for _, stop in ipairs(line.stops) do
      local at = stop.at
      if at and not seen[at.text] then
        seen[at.text], values[#values + 1] = true, at
        are_numbers = are_numbers and type(at.value) == "number" and at.value - at.value == 0
      end
    end
  end
  if #values < 2 then return nil end
  local x_of, labels, ticks = {}, {}, {}
  for index, at in ipairs(values) do
    local x = are_numbers and at.value --[[@as number]] or index
    x_of[at.text], labels[x], ticks[index] = x, text.shortened(at.text, LABEL_LENGTH), x
  end
  table.sort(ticks)
  local low, high = ticks[1], ticks[#ticks]
  local scale = are_numbers and low > 0 and high >= 4 * low and axis.log(low, high, 0.06)
    or axis.linear(low, high, 0.06)
  local fits = #ticks <= MOST_LABELLED
  for index = 2, #ticks do
    fits = fits and scale.place(ticks[index]) - scale.place(ticks[index - 1]) >= LEAST_GAP
  end
  if fits or not are_numbers then scale.ticks = ticks end
  local function label(x)
    return labels[x] or axis.label(x)
  end
  return { axis = scale, x_of = x_of, label = label }
end

---@param line ddprt.SweepLine
---@param column ddprt.Column
---@param x_of table<string, number>
---@return ddprt.Curve? curve nil if it has no such figure
local function curve_of(line, column, x_of)
  local points, has_value = {}, false
  for index, stop in ipairs(line.stops) do
    local spread = stop.has_trained and cells.spread(stop.result, column)
    local point = { x = stop.at and x_of[stop.at.text] or 0 }
    if spread then
      local deviation = spread.deviation or 0
      point.value, point.low, point.high = spread.mean, spread.mean - deviation, spread.mean + deviation
      point.tip, has_value = column.format(spread.mean) .. (stop.at and " at " .. stop.at.text or ""), true
    end
    if stop.at and not stop.has_trained then point.failure = "diverged or unfinished at " .. stop.at.text end
    points[index] = point
  end
  table.sort(points, function(a, b)
    return a.x < b.x
  end)
  local curve = { style = line.style, name = line.name, points = points, spikes = {}, is_level = not line.stops[1].at }
  return has_value and curve or nil
end

---@param plot ddprt.Plot
---@param column ddprt.Column
local function set_y(plot, column)
  local low, high, least = math.huge, -math.huge, math.huge
  for _, curve in ipairs(plot.curves) do
    for _, point in ipairs(curve.points) do
      if point.value then
        low, high, least = math.min(low, point.low), math.max(high, point.high), math.min(least, point.value)
      end
    end
  end
  local is_amount = column.unit == "bytes" or column.unit == "time"
  if least > 0 and high > (is_amount and 8 or 4) * least and column.unit ~= "share" then
    plot.y = axis.log(math.max(low, least / 2), high, 0.06)
  else
    plot.y = axis.linear(is_amount and 0 or low, high, 0.06)
  end
  plot.y_label = ({ share = axis.percent, bytes = show.bytes })[column.unit] or axis.labels_of(plot.y)
end

--- A plot may be printed alone, so it says what its marks mean.
---@param plot ddprt.Plot
---@param column ddprt.Column
---@return string?
local function note_of(plot, column)
  local notes, has_bars, has_crosses = {}, false, false
  for _, curve in ipairs(plot.curves) do
    for _, point in ipairs(curve.points) do
      has_bars = has_bars or not curve.is_level and point.low ~= point.high
      has_crosses = has_crosses or point.failure ~= nil
    end
  end
  notes[#notes + 1] = column.unit == "time" and (column.key == "mean_step_ms" and "ms" or "seconds") or nil
  notes[#notes + 1] = has_bars and "bars: 1 s.d." or nil
  notes[#notes + 1] = has_crosses and "×: diverged or unfinished" or nil
  return notes[1] and table.concat(notes, "; ")
end

---@param report ddprt.Findings
---@param name string
---@param plots ddprt.Plot[] to add to
local function add_plots(report, name, plots)
  local lines = sweeps.lines(report, name)
  local along = axis_of(lines)
  if not along then return end
  local shown = name == "n" and "ranks" or name
  for _, column in ipairs(cells.columns(report)) do
    local suffix = column.network and "-" .. report.networks[column.network].name or ""
    local plot = { name = ("sweep-%s-%s%s"):format(name, column.key, suffix), curves = {}, marks = "all", key = lines }
    plot.section, plot.title = "Against " .. shown, column.title:gsub("^%l", string.upper) .. ", against " .. shown
    plot.x, plot.x_label, plot.x_title = along.axis, along.label, shown .. (along.axis.is_log and ", log scale" or "")
    local has_points = false
    for _, line in ipairs(lines) do
      local curve = curve_of(line, column, along.x_of)
      plot.curves[#plot.curves + 1], has_points = curve, has_points or curve ~= nil and not curve.is_level
      for _, stop in ipairs(line.stops) do
        if column.unit == "time" and stop.result.shared_machine then plot.caveat = tables.SHARED end
      end
    end
    if has_points then
      plot.note = note_of(plot, column)
      set_y(plot, column)
      table.insert(plots, plot)
    end
  end
end

---@param report ddprt.Findings
---@return ddprt.Plot[]
return function(report)
  local plots = {}
  for _, name in ipairs(sweeps.names(report)) do
    add_plots(report, name, plots)
  end
  return plots
end

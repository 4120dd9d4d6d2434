--- Which plots a report has, and their axes.
local axis = require "ddprt.report.axis"
local check = require "ddprt.base.check"
local curve_of = require "ddprt.report.curve"
local pairs = require "ddprt.base.pairs"
local show = require "ddprt.show"

---@class ddprt.Plot
---@field name string
---@field section string
---@field title string
---@field note string? what the values are
---@field metric string
---@field against "step"|"seconds"|"bytes"
---@field from_zero boolean?
---@field is_share boolean?
---@field is_time boolean? so noisy that only means over many steps say anything
---@field curves ddprt.Curve[]
---@field target number?
---@field x ddprt.Axis
---@field y ddprt.Axis
---@field x_title string
---@field x_label fun(value: number): string
---@field y_label fun(value: number): string

--- For a whole page, whose size it bounds; and for one line, which is about one for every other pixel.
local PAGE_POINTS, LINE_POINTS = 60000, 320
local TIME_POINTS, MOST_LOGGED = 40, 24
local SECONDS_IN = { seconds = 1, minutes = 60, hours = 3600 }

local LEARNING, SYNC, OTHER = "Learning", "Synchronisation", "Other metrics"
local KNOWN = {
  { LEARNING, "loss", "Loss against steps", "smoothed", name = "loss-steps" },
  { LEARNING, "loss", "Loss against time", "smoothed", name = "loss-seconds", against = "seconds" },
  { LEARNING, "loss", "Loss against bytes", "smoothed", name = "loss-bytes", against = "bytes" },
  { LEARNING, "test_accuracy", "Test accuracy", is_share = true },
  { SYNC, "compression_error", "Compression error", "relative to the exact mean", from_zero = true },
  { SYNC, "period", "Period", "steps between averagings", from_zero = true },
  { SYNC, "stable_ratio", "Stable ratio", "share of the parameters", from_zero = true, is_share = true },
  { SYNC, "step_ms", "Step time", "ms", from_zero = true, is_time = true },
  {
    SYNC,
    "exposed_sync_ms",
    "Waiting to synchronise",
    "ms a step that backward did not hide",
    from_zero = true,
    is_time = true,
  },
  { OTHER, "test_loss", "Test loss" },
  { OTHER, "lr", "Learning rate", from_zero = true },
}

---@param plot ddprt.Plot
local function set_x(plot)
  local least, least_end, most = math.huge, math.huge, 0
  for _, curve in ipairs(plot.curves) do
    for _, point in ipairs(curve.points) do
      if point[plot.against] > 0 then least = math.min(least, point[plot.against]) end
    end
    local last = curve.points[#curve.points][plot.against]
    most, least_end = math.max(most, last), last > 0 and math.min(least_end, last) or least_end
  end
  if plot.against == "step" then
    plot.x, plot.x_title, plot.x_label = axis.linear(0, 1.015 * most, 0, 1), "step", axis.label
  elseif plot.against == "bytes" then
    plot.x = most > 8 * least_end and axis.log(least, most, 0.015)
      or axis.linear(0, 1.015 * most, 0, math.max(1, most / 4.5))
    plot.x_title, plot.x_label = "sent by rank 0" .. (plot.x.is_log and ", log scale" or ""), show.bytes
  else
    local name = most >= 3 * 3600 and "hours" or most >= 600 and "minutes" or "seconds"
    local unit = SECONDS_IN[name]
    plot.x = axis.linear(0, 1.015 * most, 0)
    plot.x.ticks = axis.linear(0, 1.015 * most / unit, 0).ticks -- round numbers of the unit
    for index, tick in ipairs(plot.x.ticks) do
      plot.x.ticks[index] = tick * unit
    end
    function plot.x_label(seconds)
      return axis.label(seconds / unit)
    end
    plot.x_title = name .. " of training"
  end
end

---@param plot ddprt.Plot
local function set_y(plot)
  local low, high, highest_start, values = math.huge, -math.huge, 0, {}
  for _, curve in ipairs(plot.curves) do
    highest_start = math.max(highest_start, curve.points[1].value or 0)
    for _, point in ipairs(curve.points) do
      if point.value then
        low, high, values[#values + 1] = math.min(low, point.low), math.max(high, point.high), point.value
      end
    end
  end
  if low > high then
    low, high = 0, 1
  end
  local is_loss = plot.metric == "loss" or plot.metric == "test_loss"
  -- A run that diverges, or a step that stalls, leaves through the top, so that the rest can still be read.
  if is_loss and highest_start > 0 then high = math.min(high, 1.5 * highest_start) end
  if plot.is_time and #values > 0 then
    table.sort(values)
    high = math.min(high, math.max(2 * values[math.ceil(0.95 * #values)], 1e-3))
  end
  if plot.target then
    low, high = math.min(low, plot.target), math.max(high, plot.target)
  end
  if low > 0 and high > (is_loss and 4 or 100) * low and not plot.is_share and not plot.is_time then
    plot.y = axis.log(low, high, 0.05)
  else
    plot.y = axis.linear(plot.from_zero and math.min(low, 0) or low, high, 0.05, plot.metric == "period" and 1 or nil)
  end
  function plot.y_label(value)
    return plot.is_share and axis.label(100 * value) .. "%" or axis.label(value)
  end
end

---@param curves ddprt.Curve[]
---@return boolean
local function is_constant(curves)
  local first = curves[1].points[1].value
  for _, curve in ipairs(curves) do
    for _, point in ipairs(curve.points) do
      local is_same = first and point.value and math.abs(point.value - first) <= 1e-9 * math.abs(first)
      if not is_same then return false end
    end
  end
  return true
end

--- The known plots, and then one for each other name that was logged.
---@param variants ddprt.Variant[]
---@return table[]
---@return boolean is_complete
local function wanted_plots(variants)
  local wanted, logged, is_complete = { unpack(KNOWN) }, {}, true
  for _, variant in ipairs(variants) do
    for _, run in ipairs(variant.counted) do
      is_complete = is_complete and not run.has_more_metrics
      for metric in pairs(run.series) do
        logged[metric] = true
      end
    end
  end
  for _, known in ipairs(KNOWN) do
    logged[known[2]] = nil
  end
  for index, metric in ipairs(check.sorted_keys(logged)) do
    if index > MOST_LOGGED then return wanted, false end
    table.insert(wanted, { OTHER, metric, metric })
  end
  return wanted, is_complete
end

---@param report ddprt.Findings
---@return ddprt.Plot[]
---@return boolean is_complete false if more names were logged than are plotted
return function(report)
  local wanted, is_complete = wanted_plots(report.variants)
  local points = math.max(4, math.min(LINE_POINTS, math.floor(PAGE_POINTS / #wanted / #report.variants)))
  local plots = {}
  for _, entry in ipairs(wanted) do
    local section, metric, title, note = unpack(entry)
    local plot = { name = entry.name or metric, section = section, metric = metric, title = title, note = note }
    plot.against, plot.from_zero, plot.is_share = entry.against or "step", entry.from_zero, entry.is_share
    plot.is_time, plot.curves, plot.target = entry.is_time, {}, metric == "loss" and report.target_loss or nil
    for index, variant in ipairs(report.variants) do
      local curve = curve_of(variant, index, metric, plot.is_time and math.min(points, TIME_POINTS) or points)
      if curve and plot.is_time then curve.spikes = {} end
      plot.curves[#plot.curves + 1] = curve
    end
    if #plot.curves > 0 and not (metric == "lr" and is_constant(plot.curves)) then
      set_x(plot)
      set_y(plot)
      table.insert(plots, plot)
    end
  end
  return plots, is_complete
end

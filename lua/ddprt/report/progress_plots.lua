--- The plots of a metric along the runs: against steps, time or bytes.
local axis = require "ddprt.report.axis"
local check = require "ddprt.base.check"
local curve_of = require "ddprt.report.curve"
local modelled = require "ddprt.report.modelled"
local pairs = require "ddprt.base.pairs"
local show = require "ddprt.show"
local tables = require "ddprt.report.tables"

--- For a whole page, whose size it bounds; and for one line, which is about one for every other pixel.
local PAGE_POINTS, LINE_POINTS = 60000, 320
local TIME_POINTS, MODELLED_POINTS, MOST_LOGGED = 40, 80, 24
local SECONDS_IN = { seconds = 1, minutes = 60, hours = 3600 }
local BYTES_TITLES = { bytes = "sent by rank 0", link_bytes = "bytes on a rank's link" }

local LEARNING, MODELLED, SYNC, OTHER = "Learning", "On other networks", "Synchronisation", "Other metrics"
local KNOWN = {
  { LEARNING, "loss", "Loss against steps", "smoothed", name = "loss-steps" },
  { LEARNING, "loss", "Loss against time", "smoothed", name = "loss-seconds", against = "seconds" },
  { LEARNING, "loss", "Loss against bytes", "smoothed", name = "loss-bytes", against = "bytes" },
  { LEARNING, "test_accuracy", "Test accuracy", is_share = true },
  { LEARNING, "test_loss", "Test loss" },
  {
    LEARNING,
    "test_loss",
    "Test loss against bytes so far",
    name = "test-loss-bytes-so-far",
    against = "link_bytes",
    needs_a_line = true,
  },
  { LEARNING, "test_perplexity", "Perplexity", needs_a_line = true },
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
  { OTHER, "lr", "Learning rate", from_zero = true },
}

---@param plot ddprt.Plot
---@param entry table
local function set_x(plot, entry)
  local least, least_end, most, against = math.huge, math.huge, 0, entry.against or "step"
  for _, curve in ipairs(plot.curves) do
    for _, point in ipairs(curve.points) do
      if point.x > 0 then least = math.min(least, point.x) end
    end
    local last = curve.points[#curve.points].x
    most, least_end = math.max(most, last), last > 0 and math.min(least_end, last) or least_end
  end
  if against == "step" then
    plot.x, plot.x_title, plot.x_label = axis.linear(0, 1.015 * most, 0, 1), "step", axis.label
  elseif BYTES_TITLES[against] then
    plot.x = most > 8 * least_end and axis.log(least, most, 0.015)
      or axis.linear(0, 1.015 * most, 0, math.max(1, most / 4.5))
    plot.x_title, plot.x_label = BYTES_TITLES[against] .. (plot.x.is_log and ", log scale" or ""), show.bytes
  elseif entry.network and most > 8 * least_end then
    plot.x, plot.x_title, plot.x_label = axis.log(least, most, 0.015), "modelled seconds, log scale", axis.label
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
    plot.x_title = entry.network and "modelled " .. name or name .. " of training"
  end
end

---@param plot ddprt.Plot
---@param entry table
local function set_y(plot, entry)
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
  local is_loss = entry[2] == "loss" or entry[2] == "test_loss"
  -- A run that diverges, or a step that stalls, leaves through the top, so that the rest can still be read.
  if is_loss and highest_start > 0 then high = math.min(high, 1.5 * highest_start) end
  if entry.is_time and #values > 0 then
    table.sort(values)
    high = math.min(high, math.max(2 * values[math.ceil(0.95 * #values)], 1e-3))
  end
  if plot.target then
    low, high = math.min(low, plot.target), math.max(high, plot.target)
  end
  if low > 0 and high > (is_loss and 4 or 100) * low and not plot.is_share and not entry.is_time then
    plot.y = axis.log(low, high, 0.05)
  else
    plot.y = axis.linear(entry.from_zero and math.min(low, 0) or low, high, 0.05, entry[2] == "period" and 1 or nil)
  end
  plot.y_label = plot.is_share and axis.percent or axis.labels_of(plot.y)
  plot.y_title = entry[2] == "loss" and "training loss" or is_loss and "test loss" or nil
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

---@param curves ddprt.Curve[]
---@return boolean
local function has_a_line(curves)
  for _, curve in ipairs(curves) do
    if curve.points[2] then return true end
  end
  return false
end

---@param wanted table[] to add to
---@param networks ddprt.Network[]
local function add_modelled(wanted, networks)
  for _, net in ipairs(networks) do
    local suffix, note = "-modelled-" .. net.name, "at " .. net.name
    local loss = { MODELLED, "loss", "Loss against modelled time", note, name = "loss" .. suffix }
    local test = { MODELLED, "test_loss", "Test loss against modelled time", note, name = "test-loss" .. suffix }
    for _, entry in ipairs { loss, test } do
      entry.against, entry.network = "seconds", net
      table.insert(wanted, entry)
    end
  end
end

--- The known plots, and then one for each other name that was logged.
---@param report ddprt.Findings
---@return table[]
---@return boolean is_complete
local function wanted_plots(report)
  local wanted, logged, is_complete = {}, {}, true
  for _, method in ipairs(report.compared) do
    for _, run in ipairs(method.variant.counted) do
      is_complete = is_complete and not run.has_more_metrics
      for metric in pairs(run.series) do
        logged[metric] = true
      end
    end
  end
  for index, known in ipairs(KNOWN) do
    if known[1] == SYNC and KNOWN[index - 1][1] ~= SYNC then add_modelled(wanted, report.networks) end
    wanted[#wanted + 1], logged[known[2]] = known, nil
  end
  for index, metric in ipairs(check.sorted_keys(logged)) do
    if index > MOST_LOGGED then return wanted, false end
    table.insert(wanted, { OTHER, metric, metric })
  end
  return wanted, is_complete
end

---@param entry table
---@return ddprt.PlaceOnAxis
local function along_of(entry)
  return function(at, run)
    if entry.network then return (modelled.seconds(run, entry.network, at.step)) end
    return at[entry.against or "step"]
  end
end

---@param report ddprt.Findings
---@return ddprt.Plot[]
---@return boolean is_complete false if more names were logged than are plotted
return function(report)
  local wanted, is_complete = wanted_plots(report)
  local points = math.max(4, math.min(LINE_POINTS, math.floor(PAGE_POINTS / #wanted / #report.compared)))
  local plots = {}
  for _, entry in ipairs(wanted) do
    local section, metric, title, note = unpack(entry)
    local plot = { name = entry.name or metric, section = section, title = title, note = note, curves = {} }
    plot.is_share, plot.target = entry.is_share, metric == "loss" and report.target_loss or nil
    plot.marks = metric == "loss" and "last" or "few"
    local most = math.min(points, entry.is_time and TIME_POINTS or entry.network and MODELLED_POINTS or points)
    for place, method in ipairs(report.compared) do
      local curve = curve_of(method.variant, place, metric, along_of(entry), most)
      if curve and entry.is_time then curve.spikes = {} end
      if curve and method.variant.shared_machine and (entry.is_time or entry.against == "seconds") then
        plot.caveat = tables.SHARED
      end
      plot.curves[#plot.curves + 1] = curve
    end
    local says_nothing = #plot.curves == 0
      or metric == "lr" and is_constant(plot.curves)
      or entry.needs_a_line and not has_a_line(plot.curves)
    if not says_nothing then
      set_x(plot, entry)
      set_y(plot, entry)
      table.insert(plots, plot)
    end
  end
  return plots, is_complete
end

--- The plot of each method's test loss against its bytes, with the front of those that no other beats in both.
local axis = require "ddprt.report.axis"
local cells = require "ddprt.report.cells"
local rates = require "ddprt.report.rates"
local show = require "ddprt.show"

---@param points ddprt.Point[]
---@return ddprt.Point[]
local function front_of(points)
  local sorted, front = { unpack(points) }, {}
  table.sort(sorted, function(a, b)
    return a.x < b.x or a.x == b.x and a.value < b.value
  end)
  for _, point in ipairs(sorted) do
    if not front[1] or point.value < front[#front].value then table.insert(front, point) end
  end
  return front
end

---@param plot ddprt.Plot
---@param points ddprt.Point[]
local function set_axes(plot, points)
  local least, most, low, high = math.huge, 0, math.huge, -math.huge
  for _, point in ipairs(points) do
    least, most = math.min(least, point.x > 0 and point.x or math.huge), math.max(most, point.x)
    low, high = math.min(low, point.low), math.max(high, point.high)
  end
  if most == 0 then
    plot.x = axis.linear(0, 0, 0.1, 1)
  elseif plot.front[1].x == 0 then
    plot.x = axis.log_with_zero(least, most)
  else
    local widening = math.sqrt(math.max(1, 4 * least / most))
    plot.x = axis.log(least / widening, most * widening, 0.1)
  end
  plot.y = low > 0 and high > 4 * low and axis.log(low, high, 0.12) or axis.linear(low, high, 0.12)
  plot.y_label = axis.labels_of(plot.y)
  plot.x_title = plot.x_title .. (plot.x.is_log and ", log scale" or "")
end

---@param report ddprt.Findings
---@return ddprt.Plot? plot nil if no finished run has a test loss
return function(report)
  local key, points, curves, has_bars = "payload_bytes", {}, {}, false -- one rank has no link
  for _, method in ipairs(report.compared) do
    if (method.result.link_bytes or 0) > 0 then key = "link_bytes" end
  end
  for place, method in ipairs(report.compared) do
    local result = method.result
    if result.test_loss and rates.has_trained(method.variant) then
      local loss, deviation = result.test_loss, result.test_loss_sd or 0
      local point = { x = result[key], value = loss, low = loss - deviation, high = loss + deviation }
      point.tip = ("%s after %s"):format(cells.number(loss, 4), show.bytes(point.x))
      has_bars = has_bars or deviation > 0
      table.insert(points, point)
      table.insert(curves, { style = place, name = result.name, points = { point }, spikes = {} })
    end
  end
  if not points[1] then return nil end
  local plot = {
    name = "test-loss-bytes",
    section = "The trade-off",
    title = "Test loss against bytes",
    note = "the dashed line joins the best trade-offs" .. (has_bars and "; bars are one standard deviation" or ""),
    caveat = #points < #report.compared and ("%d left out"):format(#report.compared - #points) or nil,
    curves = curves,
    marks = "all",
    front = front_of(points),
    x_title = key == "link_bytes" and "bytes on a rank's link" or "sent by rank 0",
    y_title = "test loss",
    x_label = show.bytes,
  }
  set_axes(plot, points)
  return plot
end

--- Draws plots for the page. Text and marks are placed in percent and only the lines are stretched, so a plot fits any
--- width with its text the same size. Labels lie outside the plot's own box.
local drawing = require "ddprt.report.drawing"
local labels = require "ddprt.report.labels"
local style = require "ddprt.report.style"
local text = require "ddprt.report.text"

local svg = {}

--- Lines are in whole units of a square this large.
local SIDE = 2000

--- The least size in pixels at which the style sheet shows the names of points.
local LABELLED_WIDTH, LABELLED_HEIGHT = 760, 340

---@param points ddprt.Polyline
---@return string
local function path_through(points)
  local steps, last_x, last_y = {}, 0, 0
  for index, point in ipairs(points) do
    local x = math.floor(SIDE * point[1] + 0.5)
    local y = math.floor(SIDE * (1 - math.max(-1, math.min(2, point[2]))) + 0.5)
    steps[index] = (index == 1 and "M%d %d" or "l%d %d"):format(x - last_x, y - last_y)
    last_x, last_y = x, y
  end
  return table.concat(steps) .. (#points == 1 and "h0" or "")
end

---@param class string
---@param polylines ddprt.Polyline[]
---@return string
local function element(class, polylines)
  local paths = {}
  for index, polyline in ipairs(polylines) do
    paths[index] = path_through(polyline)
  end
  return paths[1] and ('<path class="%s" d="%s"/>'):format(class, table.concat(paths)) or ""
end

---@param curve ddprt.DrawnCurve
---@return string
local function marks_of(curve)
  local marks = {}
  for index, mark in ipairs(curve.marks) do
    local format = '<svg x="%.2f%%" y="%.2f%%"><path class="%s" d="%s"><title>%s</title></path></svg>'
    marks[index] = format:format(100 * mark.x, 100 - 100 * mark.y, mark.kind, mark.path, text.escaped(mark.tip, 100))
  end
  return ('<g class="%s">%s</g>'):format(style.class(curve.style), table.concat(marks))
end

---@param plot ddprt.Plot
---@return string
local function axes_of(plot)
  local parts = {}
  local function add(format, ...)
    table.insert(parts, format:format(...))
  end
  for _, tick in ipairs(plot.y.ticks) do
    local y = 100 - 100 * plot.y.place(tick)
    add('<line class="grid" x2="100%%" y1="%.2f%%" y2="%.2f%%"/>', y, y)
    add('<text class="end" x="-8" y="%.2f%%" dy="4">%s</text>', y, plot.y_label(tick))
  end
  for _, tick in ipairs(plot.x.ticks) do
    local x = 100 * plot.x.place(tick)
    local label = text.escaped(plot.x_label(tick), 20)
    add('<svg x="%.2f%%" y="100%%"><path class="rule" d="M0 0v4"/><text y="18">%s</text></svg>', x, label)
  end
  add '<line class="rule" x2="100%%" y1="100%%" y2="100%%"/>'
  add('<text x="50%%" y="100%%" dy="37">%s</text>', text.escaped(plot.x_title, 60))
  if plot.target then
    local y = 100 - 100 * plot.y.place(plot.target)
    add('<line class="target" x2="100%%" y1="%.2f%%" y2="%.2f%%"/>', y, y)
    add('<text class="start" x="2" y="%.2f%%" dy="-5">target</text>', y)
  end
  return table.concat(parts)
end

---@param plot ddprt.Plot
---@return string
function svg.plot(plot)
  local under, lines, marks = {}, {}, {}
  if plot.front then
    local line, area = drawing.front(plot)
    under[1] = element("beaten", { area }) .. element("front", { line })
    for index, label in ipairs(labels.place(plot, LABELLED_WIDTH, LABELLED_HEIGHT)) do
      local format = '<text class="label %s %s" x="%.2f%%" y="%.2f%%" dx="%d" dy="%d">%s</text>'
      local x, y, name = 100 * label.x, 100 - 100 * label.y, text.escaped(label.text, 80)
      marks[index] = format:format(label.anchor, style.class(label.style), x, y, label.dx, label.dy, name)
    end
  end
  for _, curve in ipairs(drawing.curves(plot)) do
    local class = " " .. style.class(curve.style)
    table.insert(under, element("band" .. class, curve.bands) .. element("spike" .. class, curve.spikes))
    table.insert(under, element("bar" .. class, curve.bars))
    table.insert(lines, element((curve.is_level and "line level" or "line") .. class, curve.lines))
    table.insert(marks, marks_of(curve))
  end
  return table.concat {
    ('<svg class="plot" role="img" aria-label="%s">'):format(text.escaped(plot.title, 80)),
    axes_of(plot),
    ('<svg class="lines" viewBox="0 0 %d %d" preserveAspectRatio="none">'):format(SIDE, SIDE),
    table.concat(under),
    table.concat(lines),
    "</svg>",
    table.concat(marks),
    "</svg>",
  }
end

--- A sample of a variant's line, 34 by 12.
---@param variant integer
---@return string
function svg.swatch(variant)
  local format = '<svg class="swatch" width="34" height="12" aria-hidden="true"><g class="%s">'
    .. '<path class="line" d="M1 6h27"/><path class="mark" transform="translate(28 6)" d="%s"/></g></svg>'
  return format:format(style.class(variant), drawing.shape(variant))
end

return svg

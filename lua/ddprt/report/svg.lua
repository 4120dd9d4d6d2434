--- Draws plots. Text and marks are placed in percent and only the lines are stretched, so a plot fits any width with
--- its text the same size. Labels lie outside the plot's own box.
local cells = require "ddprt.report.cells"
local style = require "ddprt.report.style"
local text = require "ddprt.report.text"

local svg = {}

--- Lines are in whole units of a square this large.
local SIDE = 2000
local MOST_MARKED_POINTS = 16

local SHAPES = {
  "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  "M-3.6-3.6h7.2v7.2h-7.2z",
  "M0-5.2L5.2 0 0 5.2-5.2 0z",
  "M0-5L5 4h-10z",
  "M0 5L5-4h-10z",
  "M-1.8-5h3.6v3.2h3.2v3.6h-3.2v3.2h-3.6v-3.2h-3.2v-3.6h3.2z",
}

---@param share number
---@return number
local function clamped(share)
  return math.max(0, math.min(1, share))
end

---@param x number from 0 to 1
---@param y number from 0 at the bottom to 1
---@param class string
---@param path string
---@param tip string? escaped
---@return string
local function mark(x, y, class, path, tip)
  local format = '<svg x="%.2f%%" y="%.2f%%"><path class="%s" d="%s">%s</path></svg>'
  return format:format(
    100 * clamped(x),
    100 - 100 * clamped(y),
    class,
    path,
    tip and "<title>" .. tip .. "</title>" or ""
  )
end

---@param variant integer
---@return string
local function shape_of(variant)
  return SHAPES[(variant - 1) % #SHAPES + 1]
end

---@param points number[][] pairs of x and y
---@return string
local function path_through(points)
  local steps, last_x, last_y = {}, 0, 0
  for index, point in ipairs(points) do
    local x = math.floor(SIDE * point[1] + 0.5)
    local y = math.floor(SIDE * (1 - math.max(-1, math.min(2, point[2]))) + 0.5)
    steps[index] = (index == 1 and "M%d %d" or "l%d %d"):format(x - last_x, y - last_y)
    last_x, last_y = x, y
  end
  return table.concat(steps)
end

--- The stretches of a curve that can be drawn.
---@param plot ddprt.Plot
---@param curve ddprt.Curve
---@return ddprt.Point[][]
local function stretches_of(plot, curve)
  local stretches, current = {}, nil
  for _, point in ipairs(curve.points) do
    if not point.value or plot.x.place(point[plot.against]) < 0 then
      current = nil
    elseif current then
      table.insert(current, point)
    else
      current = { point }
      table.insert(stretches, current)
    end
  end
  return stretches
end

---@param plot ddprt.Plot
---@param curve ddprt.Curve
---@return string band
---@return string line
local function paths_of(plot, curve)
  local bands, lines, spikes = {}, {}, {}
  for _, stretch in ipairs(stretches_of(plot, curve)) do
    local middle, around, is_spread = {}, {}, false
    for index, point in ipairs(stretch) do
      local x = plot.x.place(point[plot.against])
      middle[index], is_spread = { x, plot.y.place(point.value) }, is_spread or point.low < point.high
      around[index], around[2 * #stretch + 1 - index] = { x, plot.y.place(point.high) }, { x, plot.y.place(point.low) }
    end
    table.insert(lines, path_through(middle) .. (#stretch == 1 and "h0" or ""))
    if is_spread then table.insert(bands, path_through(around) .. "z") end
  end
  for index, spike in ipairs(curve.spikes) do
    local x = plot.x.place(spike.at[plot.against])
    spikes[index] = path_through { { x, plot.y.place(spike.at.value) }, { x, plot.y.place(spike.value) } }
  end
  local function element(class, parts)
    if #parts == 0 then return "" end
    return ('<path class="%s %s" d="%s"/>'):format(class, style.class(curve.variant), table.concat(parts))
  end
  return element("band", bands) .. element("spike", spikes), element("line", lines)
end

---@param plot ddprt.Plot
---@param curve ddprt.Curve
---@return string
local function marks_of(plot, curve)
  local marks, name = {}, text.escaped(curve.name, 40)
  local function add(point, value, class, path, tip)
    local x = plot.x.place(point[plot.against])
    if x >= 0 then table.insert(marks, mark(x, value and plot.y.place(value) or 1, class, path, tip)) end
  end
  local function tip_of(point, value)
    local shown = plot.is_share and ("%.2f%%"):format(100 * value) or cells.number(value)
    return ("%s: %s by step %.0f"):format(name, shown, point.step)
  end
  for index, spike in ipairs(curve.spikes) do
    local leaves = plot.y.place(spike.value) > 1 and plot.y.place(spike.at.value) <= 1
    if index <= 3 and leaves then add(spike.at, nil, "sign", "M-3.5 4L0 0 3.5 4", tip_of(spike.at, spike.value)) end
  end
  local stretches = stretches_of(plot, curve)
  local last = stretches[#stretches]
  for _, stretch in ipairs(stretches) do
    for _, point in ipairs(stretch) do
      local is_marked = #curve.points <= MOST_MARKED_POINTS and plot.metric ~= "loss" or point == last[#last]
      if is_marked and plot.y.place(point.value) <= 1 then
        add(point, point.value, "mark", shape_of(curve.variant), tip_of(point, point.value))
      end
    end
  end
  if curve.broken then
    add(
      curve.broken.at,
      nil,
      "sign",
      "M-4-4l8 8m0-8l-8 8",
      ("%s: NaN or inf at step %d"):format(name, curve.broken.step)
    )
  end
  return ('<g class="%s">%s</g>'):format(style.class(curve.variant), table.concat(marks))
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
    add('<svg x="%.2f%%" y="100%%"><path class="rule" d="M0 0v4"/><text y="18">%s</text></svg>', x, plot.x_label(tick))
  end
  add '<line class="rule" x2="100%%" y1="100%%" y2="100%%"/>'
  add('<text x="50%%" y="100%%" dy="37">%s</text>', plot.x_title)
  if plot.target then
    local y = 100 - 100 * plot.y.place(plot.target)
    add('<line class="target" x2="100%%" y1="%.2f%%" y2="%.2f%%"/>', y, y)
    add('<text class="start" x="2" y="%.2f%%" dy="-5">target</text>', y)
  end
  return table.concat(parts)
end

--- What the values are, and on what scale.
---@param plot ddprt.Plot
---@return string
function svg.note(plot)
  local notes = { plot.note }
  notes[#notes + 1] = plot.y.is_log and "log scale" or nil
  return table.concat(notes, ", ")
end

---@param plot ddprt.Plot
---@param attributes string? of its outermost element
---@return string
function svg.plot(plot, attributes)
  local bands, lines, marks = {}, {}, {}
  for index, curve in ipairs(plot.curves) do
    bands[index], lines[index] = paths_of(plot, curve)
    marks[index] = marks_of(plot, curve)
  end
  return table.concat {
    ('<svg class="plot" role="img" aria-label="%s"%s>'):format(text.escaped(plot.title, 80), attributes or ""),
    axes_of(plot),
    ('<svg class="lines" viewBox="0 0 %d %d" preserveAspectRatio="none">'):format(SIDE, SIDE),
    table.concat(bands),
    table.concat(lines),
    "</svg>",
    table.concat(marks),
    "</svg>",
  }
end

--- A sample of a variant's line, 34 by 12.
---@param variant integer
---@param attributes string?
---@return string
function svg.swatch(variant, attributes)
  local format = '<svg class="swatch" width="34" height="12" aria-hidden="true"%s><g class="%s">'
    .. '<path class="line" d="M1 6h27"/><path class="mark" transform="translate(28 6)" d="%s"/></g></svg>'
  return format:format(attributes or "", style.class(variant), shape_of(variant))
end

--- A file of its own, with a title and a legend, whose colours suit a light and a dark background alike.
---@param plot ddprt.Plot
---@return string
function svg.standalone(plot)
  local width, left, top, height, row = 760, 56, 40, 280, 22
  local below = top + height + 62
  local parts = {
    '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d">',
    "<style>" .. style.standalone() .. "</style>",
    ('<text class="start" x="%d" y="20"><tspan class="title">%s</tspan><tspan dx="10">%s</tspan></text>'):format(
      left,
      text.escaped(plot.title, 50),
      svg.note(plot)
    ),
    svg.plot(plot, (' x="%d" y="%d" width="%d" height="%d"'):format(left, top, width - left - 28, height)),
  }
  for index, curve in ipairs(plot.curves) do
    local x, y = left + (index - 1) % 2 * 345, below + math.floor((index - 1) / 2) * row
    table.insert(parts, svg.swatch(curve.variant, (' x="%d" y="%d"'):format(x, y - 10)))
    local name = text.escaped(curve.name, 44)
    table.insert(parts, ('<text class="start" x="%d" y="%d">%s</text>'):format(x + 42, y, name))
  end
  local whole = below + math.ceil(#plot.curves / 2) * row - 8
  parts[1] = parts[1]:format(width, whole, width, whole)
  return table.concat(parts, "\n") .. "\n</svg>\n"
end

return svg

--- What a plot consists of, for the page and for a file alike. Places run from 0 at the left or bottom to 1.
local cells = require "ddprt.report.cells"
local text = require "ddprt.report.text"

local drawing = {}

local MOST_MARKED_POINTS = 16

local SHAPES = {
  "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  "M-3.6-3.6h7.2v7.2h-7.2z",
  "M0-5.2L5.2 0 0 5.2-5.2 0z",
  "M0-5L5 4h-10z",
  "M0 5L5-4h-10z",
  "M-1.8-5h3.6v3.2h3.2v3.6h-3.2v3.2h-3.6v-3.2h-3.2v-3.6h3.2z",
}
local ARROW, CROSS = "M-3.5 4L0 0 3.5 4", "M-4-4l8 8m0-8l-8 8"

--- Pairs of x and y.
---@alias ddprt.Polyline number[][]

---@class ddprt.PlotMark
---@field x number
---@field y number
---@field kind "mark"|"sign" filled, or a stroke
---@field path string in pixels
---@field tip string

---@class ddprt.DrawnCurve
---@field style integer
---@field is_level boolean?
---@field bands ddprt.Polyline[]
---@field spikes ddprt.Polyline[]
---@field bars ddprt.Polyline[]
---@field lines ddprt.Polyline[]
---@field marks ddprt.PlotMark[]

--- The outline of a mark, in pixels.
---@param style integer
---@return string
function drawing.shape(style)
  return SHAPES[(style - 1) % #SHAPES + 1]
end

--- What the values are, on what scale, and what to beware of.
---@param plot ddprt.Plot
---@return string
function drawing.note(plot)
  local notes = { plot.note }
  notes[#notes + 1] = plot.y.is_log and "log scale" or nil
  notes[#notes + 1] = plot.caveat
  return table.concat(notes, "; ")
end

--- The stretches of a curve that can be drawn.
---@param plot ddprt.Plot
---@param curve ddprt.Curve
---@return ddprt.Point[][]
local function stretches_of(plot, curve)
  local stretches, current = {}, nil
  for _, point in ipairs(curve.points) do
    if not point.value or plot.x.place(point.x) < 0 then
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

---@param drawn ddprt.DrawnCurve
---@param plot ddprt.Plot
---@param curve ddprt.Curve
local function add_lines(drawn, plot, curve)
  local place = plot.y.place
  for _, stretch in ipairs(stretches_of(plot, curve)) do
    local middle, around, is_spread = {}, {}, false
    for index, point in ipairs(stretch) do
      local x = plot.x.place(point.x)
      local top, bottom = { x, place(point.high) }, { x, place(point.low) }
      middle[index], around[index], around[2 * #stretch + 1 - index] = { x, place(point.value) }, top, bottom
      if point.low < point.high and (plot.marks == "all" or #stretch == 1) then
        table.insert(drawn.bars, { top, bottom })
      else
        is_spread = is_spread or point.low < point.high
      end
    end
    table.insert(drawn.lines, middle)
    if is_spread then table.insert(drawn.bands, around) end
  end
  for index, spike in ipairs(curve.spikes) do
    local x = plot.x.place(spike.at.x)
    drawn.spikes[index] = { { x, place(spike.at.value) }, { x, place(spike.value) } }
  end
end

---@param drawn ddprt.DrawnCurve
---@param plot ddprt.Plot
---@param curve ddprt.Curve
local function add_marks(drawn, plot, curve)
  local name = text.shortened(curve.name, 40)
  local function add(point, value, kind, path, tip)
    local x, y = plot.x.place(point.x), value and math.max(0, plot.y.place(value)) or 1
    local mark = { x = math.min(x, 1), y = y, kind = kind, path = path, tip = name .. ": " .. tip }
    if x >= 0 then table.insert(drawn.marks, mark) end
  end
  local function tip_of(point, value)
    local shown = plot.is_share and ("%.2f%%"):format(100 * value) or cells.number(value)
    return point.tip or ("%s by step %.0f"):format(shown, point.step)
  end
  for index, spike in ipairs(curve.spikes) do
    local leaves = plot.y.place(spike.value) > 1 and plot.y.place(spike.at.value) <= 1
    if index <= 3 and leaves then add(spike.at, nil, "sign", ARROW, tip_of(spike.at, spike.value)) end
  end
  local stretches = stretches_of(plot, curve)
  local last = stretches[#stretches]
  local marks_all = plot.marks == "all" or plot.marks == "few" and #curve.points <= MOST_MARKED_POINTS
  for _, stretch in ipairs(stretches) do
    for _, point in ipairs(stretch) do
      if (marks_all or point == last[#last]) and plot.y.place(point.value) <= 1 then
        add(point, point.value, "mark", drawing.shape(curve.style), tip_of(point, point.value))
      end
    end
  end
  for _, point in ipairs(curve.points) do
    if point.failure then add(point, nil, "sign", CROSS, point.failure) end
  end
  if curve.broken then add(curve.broken.at, nil, "sign", CROSS, ("NaN or inf at step %d"):format(curve.broken.step)) end
end

---@param plot ddprt.Plot
---@return ddprt.DrawnCurve[]
function drawing.curves(plot)
  local all = {}
  for index, curve in ipairs(plot.curves) do
    local drawn = { style = curve.style, bands = {}, spikes = {}, bars = {}, lines = {}, marks = {} }
    if curve.is_level then
      local y = plot.y.place(curve.points[1].value)
      drawn.is_level, drawn.lines[1] = true, { { 0, y }, { 1, y } }
    else
      add_lines(drawn, plot, curve)
      add_marks(drawn, plot, curve)
    end
    all[index] = drawn
  end
  return all
end

--- The front as a staircase, since nothing between two methods was measured, and the area that it beats.
---@param plot ddprt.Plot
---@return ddprt.Polyline line
---@return ddprt.Polyline area
function drawing.front(plot)
  local line, y = {}, 1
  for _, point in ipairs(plot.front) do
    local x = plot.x.place(point.x)
    table.insert(line, { x, y })
    y = plot.y.place(point.value)
    table.insert(line, { x, y })
  end
  table.insert(line, { 1, y })
  return line, { { 1, 1 }, unpack(line) }
end

return drawing

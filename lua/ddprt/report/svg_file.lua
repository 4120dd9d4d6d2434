--- Draws a plot as a file of its own, on white. It has only plain shapes and attributes, and no style sheet, so that
--- editors and converters to PDF show what a browser does.
local drawing = require "ddprt.report.drawing"
local labels = require "ddprt.report.labels"
local style = require "ddprt.report.style"
local text = require "ddprt.report.text"

--- In pixels: the whole width, the plot's own box, and a row of the legend.
local WHOLE, LEFT, TOP, WIDTH, HEIGHT, ROW = 720, 72, 62, 620, 320, 21
local SWATCH, MOST_LETTERS = 42, 84
local INK, MUTED, GRID, RULE = "#171b22", "#4b5462", "#e6e8ec", "#9aa3b0"

---@param parts string[]
---@param format string
---@param ... any
local function add(parts, format, ...)
  table.insert(parts, format:format(...))
end

---@param x number
---@param y number
---@return number
---@return number
local function pixels(x, y)
  return LEFT + WIDTH * x, TOP + HEIGHT * (1 - math.max(-1, math.min(2, y)))
end

---@param parts string[]
---@param polylines ddprt.Polyline[]
---@param attributes string
local function add_path(parts, polylines, attributes)
  local steps = {}
  for _, polyline in ipairs(polylines) do
    for index, point in ipairs(polyline) do
      add(steps, index == 1 and "M%.1f %.1f" or "L%.1f %.1f", pixels(point[1], point[2]))
    end
  end
  if steps[1] then add(parts, '<path %s d="%s"/>', attributes, table.concat(steps)) end
end

---@param parts string[]
---@param x number pixels
---@param y number
---@param anchor string
---@param words string
---@param attributes string?
local function add_text(parts, x, y, anchor, words, attributes)
  local format = '<text x="%.1f" y="%.1f" text-anchor="%s" %s>%s</text>'
  add(parts, format, x, y, anchor, attributes or ('fill="%s"'):format(MUTED), text.escaped(words, 110))
end

---@param parts string[]
---@param plot ddprt.Plot
local function add_axes(parts, plot)
  local grid, bottom = {}, TOP + HEIGHT
  for index, tick in ipairs(plot.y.ticks) do
    local y = plot.y.place(tick)
    grid[index] = { { 0, y }, { 1, y } }
    add_text(parts, LEFT - 8, select(2, pixels(0, y)) + 4, "end", plot.y_label(tick))
  end
  add_path(parts, grid, ('stroke="%s"'):format(GRID))
  for _, tick in ipairs(plot.x.ticks) do
    local x = pixels(plot.x.place(tick), 0)
    add(parts, '<path stroke="%s" d="M%.1f %dv5"/>', RULE, x, bottom)
    add_text(parts, x, bottom + 20, "middle", plot.x_label(tick))
  end
  add_path(parts, { { { 0, 0 }, { 1, 0 } } }, ('stroke="%s"'):format(RULE))
  add_text(parts, LEFT + WIDTH / 2, bottom + 42, "middle", plot.x_title, ('fill="%s"'):format(INK))
  if plot.y_title then
    add_text(parts, -TOP - HEIGHT / 2, 22, "middle", plot.y_title, ('fill="%s" transform="rotate(-90)"'):format(INK))
  end
  if plot.target then
    local y = plot.y.place(plot.target)
    add_path(parts, { { { 0, y }, { 1, y } } }, ('stroke="%s" stroke-dasharray="2 4"'):format(MUTED))
    add_text(parts, LEFT + 2, select(2, pixels(0, y)) - 5, "start", "target")
  end
end

---@param curve { style: integer, is_level: boolean? }
---@return string attributes
local function stroke_of(curve)
  local colour, dashes = style.on_white(curve.style)
  local format = 'fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"'
  return format:format(colour, curve.is_level and "6 5" or dashes)
end

---@param parts string[]
---@param x number pixels
---@param y number
---@param path string
---@param attributes string
---@param scale number?
local function add_mark(parts, x, y, path, attributes, scale)
  add(parts, '<path transform="translate(%.1f %.1f) scale(%g)" %s d="%s"/>', x, y, scale or 1, attributes, path)
end

---@param parts string[]
---@param plot ddprt.Plot
local function add_curves(parts, plot)
  local curves = drawing.curves(plot)
  add(parts, '<clipPath id="box"><path d="M%d %dh%dv%dh-%dz"/></clipPath>', LEFT, TOP, WIDTH, HEIGHT, WIDTH)
  add(parts, '<g clip-path="url(#box)">')
  if plot.front then
    local line, area = drawing.front(plot)
    add_path(parts, { area }, ('fill="%s" fill-opacity="0.12"'):format(RULE))
    add_path(parts, { line }, ('fill="none" stroke="%s" stroke-width="1.5" stroke-dasharray="5 5"'):format(RULE))
  end
  for _, curve in ipairs(curves) do
    local colour = style.on_white(curve.style)
    add_path(parts, curve.bands, ('fill="%s" fill-opacity="0.17"'):format(colour))
    add_path(parts, curve.spikes, ('stroke="%s" stroke-opacity="0.6"'):format(colour))
    add_path(parts, curve.bars, ('stroke="%s" stroke-width="1.5"'):format(colour))
  end
  for _, curve in ipairs(curves) do
    add_path(parts, curve.lines, stroke_of(curve))
  end
  add(parts, "</g>")
  for _, curve in ipairs(curves) do
    for _, mark in ipairs(curve.marks) do
      local paint = mark.kind == "mark" and 'fill="%s"' or 'fill="none" stroke="%s" stroke-width="2"'
      local x, y = pixels(mark.x, mark.y)
      add_mark(parts, x, y, mark.path, paint:format(style.on_white(curve.style)), plot.front and 1.4)
    end
  end
end

--- Returns where the legend ends. It has as many columns as its longest name allows.
---@param parts string[]
---@param plot ddprt.Plot
---@param top number
---@return number
local function add_legend(parts, plot, top)
  local width, y = 0, top
  for _, curve in ipairs(plot.curves) do
    width = math.max(width, SWATCH + labels.width_of(text.shortened(curve.name, MOST_LETTERS)) + 12)
  end
  local columns = math.max(1, math.floor((WHOLE - LEFT) / width))
  for index, curve in ipairs(plot.curves) do
    local x, name = LEFT + (index - 1) % columns * width, text.shortened(curve.name, MOST_LETTERS)
    y = top + ROW * math.ceil(index / columns)
    if not plot.front then add(parts, '<path %s d="M%.1f %.1fh34"/>', stroke_of(curve), x, y - 4) end
    if not curve.is_level then
      local paint = ('fill="%s"'):format((style.on_white(curve.style)))
      add_mark(parts, x + (plot.front and 28 or 17), y - 4, drawing.shape(curve.style), paint)
    end
    add_text(parts, x + SWATCH, y, "start", name, ('fill="%s"'):format(INK))
  end
  return y
end

---@param plot ddprt.Plot
---@return string
return function(plot)
  local parts, bottom = { "" }, TOP + HEIGHT + 46
  add(parts, "<title>%s</title>", text.escaped(plot.title, 80))
  add(parts, '<rect width="100%%" height="100%%" rx="6" fill="#fff"/>')
  add_text(parts, LEFT, 28, "start", plot.title, ('fill="%s" font-size="17" font-weight="bold"'):format(INK))
  add_text(parts, LEFT, 47, "start", drawing.note(plot))
  add_axes(parts, plot)
  add_curves(parts, plot)
  local placed = plot.front and labels.place(plot, WIDTH, HEIGHT) or {}
  for _, label in ipairs(placed) do
    local x, y = pixels(label.x, label.y)
    add_text(parts, x + label.dx, y + label.dy, label.anchor, label.text, ('fill="%s"'):format(INK))
  end
  if #placed < #plot.curves then bottom = add_legend(parts, plot, bottom + 4) end
  local format = '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d" '
    .. 'font-family="Helvetica, Arial, sans-serif" font-size="13" stroke-linejoin="round" stroke-linecap="round">'
  parts[1] = format:format(WHOLE, bottom + 14, WHOLE, bottom + 14)
  return table.concat(parts, "\n") .. "\n</svg>\n"
end

--- Puts each point's name beside it, where it covers no other name or point.
local text = require "ddprt.report.text"

local labels = {}

--- In pixels, for a font of 13. A letter's width is on the wide side for sans-serif fonts.
local LETTER, ASCENT, DESCENT, MARK, MOST_LETTERS = 7, 11, 3, 7, 48

--- Where the text's baseline starts or ends, from the point. The front runs up and to the right of its points, so the
--- places below them come first.
local PLACES = {
  { "start", 10, 18 },
  { "end", -10, 18 },
  { "start", 10, -9 },
  { "end", -12, 4 },
  { "start", 12, 4 },
  { "end", -10, -9 },
  { "middle", 0, 24 },
  { "middle", 0, -16 },
}
local SHARE_BEFORE = { start = 0, middle = 0.5, ["end"] = 1 }

---@class ddprt.Label
---@field text string
---@field style integer
---@field x number of its point, from 0 to 1
---@field y number
---@field anchor "start"|"middle"|"end"
---@field dx number pixels
---@field dy number

--- Left, top, right and bottom.
---@alias ddprt.Rectangle number[]

---@param box ddprt.Rectangle
---@param others ddprt.Rectangle[]
---@return boolean
local function covers(box, others)
  for _, other in ipairs(others) do
    if box[1] < other[3] and other[1] < box[3] and box[2] < other[4] and other[2] < box[4] then return true end
  end
  return false
end

--- About how many pixels wide a name is. Letters of three bytes, as in Chinese, are twice as wide.
---@param name string
---@return number
function labels.width_of(name)
  return LETTER * (text.length(name) + #name) / 2
end

--- A name that has no room is left out. Labels that fit a plot of this size also fit any larger one.
---@param plot ddprt.Plot with one point a curve, and a front
---@param width number pixels
---@param height number
---@return ddprt.Label[]
function labels.place(plot, width, height)
  local function pixels(x, value)
    return width * plot.x.place(x), height * (1 - plot.y.place(value))
  end
  local taken, front, placed, above = {}, {}, {}, 0
  for index, curve in ipairs(plot.curves) do
    local point = curve.points[1]
    local x, y = pixels(point.x, point.value)
    taken[2 * index - 1] = { x - MARK, y - MARK, x + MARK, y + MARK }
    taken[2 * index] = { x - 1, select(2, pixels(point.x, point.high)), x + 1, select(2, pixels(point.x, point.low)) }
  end
  for index, point in ipairs(plot.front) do
    local x, y = pixels(point.x, point.value)
    local after = plot.front[index + 1]
    table.insert(front, { x - 1, above, x + 1, y })
    table.insert(front, { x, y - 1, after and (pixels(after.x, after.value)) or width, y + 1 })
    above = y
  end
  for _, curve in ipairs(plot.curves) do
    local point, name = curve.points[1], text.shortened(curve.name, MOST_LETTERS)
    local x, y = pixels(point.x, point.value)
    local length, best, best_box = labels.width_of(name), nil, {}
    for _, place in ipairs(PLACES) do
      local left = x + place[2] - SHARE_BEFORE[place[1]] * length
      local box = { left, y + place[3] - ASCENT, left + length, y + place[3] + DESCENT }
      local fits = box[1] >= 0 and box[2] >= 0 and box[3] <= width and box[4] <= height and not covers(box, taken)
      if fits and (not best or covers(best_box, front) and not covers(box, front)) then
        best, best_box = place, box
      end
    end
    if best then
      local label = { text = name, style = curve.style, x = x / width, y = 1 - y / height }
      label.anchor, label.dx, label.dy = unpack(best)
      table.insert(taken, best_box)
      table.insert(placed, label)
    end
  end
  return placed
end

return labels

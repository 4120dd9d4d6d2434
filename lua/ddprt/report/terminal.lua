--- The tables for a terminal: plain text, in ASCII but for the names. A wide one is printed in parts.
local show = require "ddprt.show"
local tables = require "ddprt.report.tables"
local text = require "ddprt.report.text"

local LINE_COLUMNS, NAME_COLUMNS, LEAST_ROOM = 120, 80, 60

---@param made ddprt.Table
---@return string
local function printed(made)
  local grid, widths, name_width = { { name = "run", unpack(made.titles) } }, {}, 0
  for index, row in ipairs(made.rows) do
    grid[index + 1] = { name = text.shortened(row.name, NAME_COLUMNS) .. (row.remarks[1] and " *" or "") }
    for column, cell in ipairs(row.cells) do
      local spread = cell.deviation and " +-" .. cell.deviation or ""
      grid[index + 1][column] = cell.value .. spread .. (cell.is_shared and " !" or "")
    end
  end
  for _, line in ipairs(grid) do
    name_width = math.max(name_width, text.length(line.name))
    for column, words in ipairs(line) do
      widths[column] = math.max(widths[column] or 0, #words + 2)
    end
  end
  local parts = {}
  for index, block in ipairs(tables.blocks(made, widths, math.max(LINE_COLUMNS - name_width, LEAST_ROOM))) do
    local lines = {}
    for number, line in ipairs(grid) do
      lines[number] = { line.name, unpack(line, block.first, block.last) }
    end
    parts[index] = show.table(lines)
  end
  local lines = { (made.caption and made.caption .. ":\n" or "") .. table.concat(parts, "\n\n") }
  for _, row in ipairs(made.rows) do
    for _, remark in ipairs(row.remarks) do
      table.insert(lines, ("* %s: %s"):format(row.name, remark))
    end
  end
  if tables.has_shared(made) then table.insert(lines, "! " .. tables.SHARED) end
  return table.concat(lines, "\n")
end

---@param report ddprt.Findings
---@return string
return function(report)
  local parts, notes = {}, tables.notes(report)
  for index, made in ipairs(tables.of(report)) do
    parts[index] = printed(made)
  end
  if notes[1] then parts[1] = parts[1] .. "\n" .. table.concat(notes, " ") end
  return table.concat(parts, "\n\n")
end

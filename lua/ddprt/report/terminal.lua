--- The tables for a terminal: plain text, in ASCII but for the names. A wide one is printed in parts.
local show = require "ddprt.show"
local tables = require "ddprt.report.tables"
local text = require "ddprt.report.text"

local LINE_COLUMNS, NAME_COLUMNS, LEAST_ROOM = 120, 80, 60

---@param made ddprt.Table
---@return string
local function printed(made)
  local grid, widths, name_width = { { name = "" }, { name = "run" } }, {}, 0
  for column, title in ipairs(made.titles) do
    grid[1][column], grid[2][column] = tables.title_lines(title)
  end
  for index, row in ipairs(made.rows) do
    grid[index + 2] = { name = text.shortened(row.name, NAME_COLUMNS) .. (row.remarks[1] and " *" or "") }
    for column, cell in ipairs(row.cells) do
      local spread = cell.deviation and " +-" .. cell.deviation or ""
      grid[index + 2][column] = cell.value .. spread .. (cell.is_shared and " !" or "")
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
    parts[index] = show.table(lines):gsub("^\n", "")
  end
  local lines = { (made.caption and made.caption .. ":\n" or "") .. table.concat(parts, "\n\n") }
  for _, entry in ipairs(tables.remarks(made)) do
    local names = entry.names[1] and table.concat(entry.names, "; ") or "each"
    table.insert(lines, ("* %s: %s"):format(names, entry.remark))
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

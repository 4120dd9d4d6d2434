--- The tables as GitHub's Markdown.
local tables = require "ddprt.report.tables"

--- A code span, in which Markdown, HTML, links, mentions and formulas all stay text.
---@param given string one line
---@return string
local function code(given)
  local fence = "`"
  while given:find(fence, 1, true) do
    fence = fence .. "`"
  end
  local space = (given:find "^[` ]" or given:find "[` ]$") and " " or ""
  return fence .. space .. given .. space .. fence
end

---@param words string[]
---@return string
local function line_of(words)
  return "| " .. table.concat(words, " | ") .. " |"
end

---@param made ddprt.Table
---@param parts string[] to add to
local function add_table(made, parts)
  local lines, notes = { line_of { "run", unpack(made.titles) }, "|:--|" .. ("--:|"):rep(#made.titles) }, {}
  for _, row in ipairs(made.rows) do
    local words = { code(row.name):gsub("|", "\\|") .. (row.remarks[1] and " \\*" or "") }
    for _, cell in ipairs(row.cells) do
      local value = cell.is_winner and "**" .. cell.value .. "**" or cell.value
      table.insert(
        words,
        value .. (cell.deviation and " ± " .. cell.deviation or "") .. (cell.is_shared and " †" or "")
      )
    end
    table.insert(lines, line_of(words))
  end
  for index, entry in ipairs(tables.remarks(made)) do
    local names, remark = { "each" }, entry.remark
    for place, name in ipairs(entry.names) do
      names[place] = code(name)
    end
    notes[index] = ("- \\* %s: %s"):format(
      table.concat(names, "; "),
      remark:find "^[%w ,]*$" and remark or code(remark)
    )
  end
  parts[#parts + 1] = made.caption and made.caption .. ":"
  parts[#parts + 1] = table.concat(lines, "\n")
  parts[#parts + 1] = notes[1] and table.concat(notes, "\n")
  parts[#parts + 1] = tables.has_shared(made) and "† " .. tables.SHARED or nil
end

---@param report ddprt.Findings
---@return string
return function(report)
  local parts, notes = {}, tables.notes(report, true)
  for _, made in ipairs(tables.of(report)) do
    add_table(made, parts)
  end
  parts[#parts + 1] = notes[1] and table.concat(notes, " ")
  return table.concat(parts, "\n\n") .. "\n"
end

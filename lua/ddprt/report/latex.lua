--- The tables as LaTeX, for \input. They need no package.
local tables = require "ddprt.report.tables"
local text = require "ddprt.report.text"

--- About what a line of 6.5 inches holds in a small font, in digits. A typewriter's letters are a little wider.
local LINE_DIGITS, LEAST_ROOM, TYPEWRITER, NAME_LENGTH = 110, 30, 1.02, 44

--- Eth, thorn and the two signs are the characters from U+00C0 to U+00FF that LaTeX's default encoding lacks.
local IS_LACKING = { ["Ð"] = true, ["ð"] = true, ["Þ"] = true, ["þ"] = true, ["×"] = true, ["÷"] = true }

--- pdfLaTeX stops at a character that it has no glyph for, so only XeLaTeX and LuaLaTeX get it as it is.
---@param character string of two to four bytes
---@return string
local function wide(character)
  if character:find "^\195" and not IS_LACKING[character] then return character end
  local point = character:byte() % 2 ^ (7 - #character)
  for index = 2, #character do
    point = 64 * point + character:byte(index) % 64
  end
  return ("\\ifdefined\\Umathchar %s\\else[U+%04X]\\fi{}"):format(character, point)
end

--- A typewriter font has all of ASCII in place. A sign is given by its code unless it means nothing to TeX, to babel
--- or to a ligature.
---@param given string
---@return string
local function typed(given)
  local escaped = given:gsub("[^%w =.()/+\128-\255]", function(sign)
    return (sign == "," or sign == "-") and sign .. "{}" or ("\\symbol{%d}"):format(sign:byte())
  end)
  escaped = escaped:gsub("([,-]){}([%w ])", "%1%2"):gsub("[\194-\244][\128-\191]+", wide)
  return "\\texttt{" .. escaped .. "}"
end

--- For ddprt's own words.
---@param words string
---@return string
local function prose(words)
  return (words:gsub("%%", "\\%%"))
end

---@param cell ddprt.TableCell
---@return string
local function cell_of(cell)
  local value = cell.is_winner and "\\textbf{" .. prose(cell.value) .. "}" or prose(cell.value)
  return value
    .. (cell.deviation and "{\\tiny\\,$\\pm$" .. cell.deviation .. "}" or "")
    .. (cell.is_shared and "$^\\dagger$" or "")
end

---@param made ddprt.Table
---@param first integer column
---@param last integer
---@return string
local function tabular(made, first, last)
  local uppers, titles = { "" }, { "run" }
  for column = first, last do
    uppers[#uppers + 1], titles[#titles + 1] = tables.title_lines(made.titles[column])
  end
  local lines = { ("\\noindent\\begin{tabular}{@{}l%s@{}}"):format(("r"):rep(#titles - 1)), "\\hline" }
  if table.concat(uppers) ~= "" then table.insert(lines, table.concat(uppers, " & ") .. " \\\\") end
  table.insert(lines, table.concat(titles, " & ") .. " \\\\\n\\hline")
  for _, row in ipairs(made.rows) do
    local name = text.length(row.name) > NAME_LENGTH and "\\parbox[t]{22em}{\\raggedright%s}" or "%s"
    local words = { name:format(typed(row.name)) .. (row.remarks[1] and "$^*$" or "") }
    for column = first, last do
      table.insert(words, cell_of(row.cells[column]))
    end
    table.insert(lines, table.concat(words, " & ") .. " \\\\")
  end
  return table.concat(lines, "\n") .. "\n\\hline\n\\end{tabular}\\par\\medskip"
end

---@param made ddprt.Table
---@param parts string[] to add to
local function add_table(made, parts)
  local widths, name_width = {}, 0
  for column, title in ipairs(made.titles) do
    local upper, lower = tables.title_lines(title)
    widths[column] = 0.9 * math.max(#upper, #lower) + 2
    for _, row in ipairs(made.rows) do
      local cell = row.cells[column]
      widths[column] = math.max(widths[column], #cell.value + (cell.deviation and 0.8 * #cell.deviation + 1.5 or 0) + 2)
      name_width = math.max(name_width, TYPEWRITER * math.min(text.length(row.name), NAME_LENGTH))
    end
  end
  parts[#parts + 1] = made.caption and ("\\noindent %s:\\par\\nopagebreak\\smallskip"):format(made.caption)
  for _, block in ipairs(tables.blocks(made, widths, math.max(LINE_DIGITS - name_width, LEAST_ROOM))) do
    table.insert(parts, tabular(made, block.first, block.last))
  end
  for _, entry in ipairs(tables.remarks(made)) do
    local names, words = { "each" }, entry.remark:find "^[%w ,:]*$" and entry.remark or typed(entry.remark)
    for place, name in ipairs(entry.names) do
      names[place] = typed(name)
    end
    table.insert(parts, ("\\noindent$^*$%s: %s\\par"):format(table.concat(names, "; "), words))
  end
  if tables.has_shared(made) then table.insert(parts, ("\\noindent$^\\dagger$%s\\par"):format(tables.SHARED)) end
end

---@param report ddprt.Findings
---@return string
return function(report)
  local parts, notes =
    { "\\begingroup\\footnotesize\\raggedright\\setlength{\\tabcolsep}{4pt}" }, tables.notes(report, true)
  for index, made in ipairs(tables.of(report)) do
    if index > 1 then table.insert(parts, "\\bigskip") end
    add_table(made, parts)
  end
  if notes[1] then table.insert(parts, ("\\noindent %s\\par"):format(table.concat(notes, " "))) end
  return table.concat(parts, "\n") .. "\n\\endgroup\n"
end

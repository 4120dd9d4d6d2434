--- Works out from a CSV's first rows what separates its cells, and where its header and its samples begin.
local blame = require "ddprt.base.blame"
local csv = require "ddprt.ffi.csv"
local may_be_headings = require "ddprt.data.csv.headings"

--- In order of preference: a comma or a space is more often part of a cell.
local SEPARATORS = { "\t", ";", "|", ",", " " }
local SAMPLED_ROWS, SAMPLED_NBYTES = 100, 2 ^ 20

---@class ddprt.CsvLayout
---@field names string[]? the header's
---@field start ddprt.CsvPosition of the first sample
---@field width integer

---@param text string?
---@return boolean
local function is_number(text)
  local kind = csv.kind_of(text or "")
  return kind ~= "missing" and kind ~= "text"
end

---@param row ddprt.CsvRow
---@return boolean
local function has_number(row)
  for _, cell in ipairs(row.cells) do
    if is_number(cell) then return true end
  end
  return false
end

--- The most common number of cells; the larger, of two that are as common.
---@param rows ddprt.CsvRow[]
---@return integer
local function usual_width(rows)
  local times, usual = { [0] = 0 }, 0
  for _, row in ipairs(rows) do
    local width = #row.cells
    times[width] = (times[width] or 0) + 1
    if times[width] > times[usual] or times[width] == times[usual] and width > usual then usual = width end
  end
  return usual
end

--- The right separator leaves the most digits in numbers: "1,5;2,5" has fewer if cut at the commas.
---@param rows ddprt.CsvRow[]
---@return integer
local function score_of(rows)
  local in_numbers, has_columns = 0, false
  for _, row in ipairs(rows) do
    if row.count > 1 then
      has_columns = true
      for _, cell in ipairs(row.cells) do
        if is_number(cell) then in_numbers = in_numbers + #cell:gsub("%D", "") end
      end
    end
  end
  return has_columns and in_numbers or -1
end

---@param text ddprt.CsvText
---@param options table
---@return ddprt.CsvRow[]
local function first_rows(text, options)
  local offset, line, separator = 0, 1, options.separator
  while line <= options.skip_first do
    local _, next_offset = text:line_at(offset)
    if next_offset == offset then break end
    offset, line = next_offset, line + 1
  end
  local first_line, after = text:line_at(offset)
  local declared = first_line:match '^"?sep=([%p\t])"?%p*$' -- Excel's way to name it
  if declared then
    offset, line, separator = after, line + 1, separator or declared
  end
  local best, best_score, best_problem = {}, -math.huge, nil
  for _, candidate in ipairs(separator and { separator } or SEPARATORS) do
    local rows, problem =
      text:rows({ offset = offset, line = line, separator = candidate }, SAMPLED_ROWS, SAMPLED_NBYTES)
    local score = score_of(rows)
    if score > best_score then
      best, best_score, best_problem = rows, score, problem
    end
  end
  if best_problem then blame.raise("%s: %s", text.path, best_problem) end
  if #best == 0 then blame.raise("%s has no rows", text.path) end
  if best_score < 0 then
    blame.raise("%s: line %d and those after it have one column: give the separator", text.path, best[1].line)
  end
  return best
end

--- Which columns hold numbers, judging by the later rows, among which there is no title or header.
---@param rows ddprt.CsvRow[]
---@param width integer
---@return integer[]
local function numeric_columns(rows, width)
  local columns = {}
  for column = 1, width do
    local lead = 0
    for index = math.floor(#rows / 2) + 1, #rows do
      local cell = #rows[index].cells >= width and rows[index].cells[column] or ""
      lead = lead + (is_number(cell) and 2 or csv.kind_of(cell) == "text" and -1 or 0)
    end
    if lead > 0 then table.insert(columns, column) end
  end
  return columns
end

---@param row ddprt.CsvRow
---@param columns integer[]
---@return integer numbers
---@return integer words
local function count_kinds(row, columns)
  local numbers, words = 0, 0
  for _, column in ipairs(columns) do
    local cell = row.cells[column] or ""
    numbers, words = numbers + (is_number(cell) and 1 or 0), words + (csv.kind_of(cell) == "text" and 1 or 0)
  end
  return numbers, words
end

--- Whether a row reads 0, 1, 2, ..., which is how pandas names columns that have no names.
---@param row ddprt.CsvRow
---@return boolean
local function counts_up(row)
  local reached = 0
  for _, cell in ipairs(row.cells) do
    if is_number(cell) and cell ~= tostring(reached) then return false end
    reached = reached + (is_number(cell) and 1 or 0)
  end
  return reached >= 2
end

--- numpy.savetxt puts "# " before a header.
---@param row ddprt.CsvRow
---@return string[]
local function names_in(row)
  local names = {}
  for column, cell in ipairs(row.cells) do
    names[column] = column == 1 and cell:gsub("^#%s+", "") or cell
  end
  if names[1] == "#" and row.start.separator == " " then table.remove(names, 1) end
  return names
end

--- A sample may start with a # too, as a colour does.
---@param row ddprt.CsvRow
---@return boolean
local function is_comment(row)
  return (row.cells[1] .. " "):find(has_number(row) and "^#%s" or "^#") ~= nil
end

--- The row, above any sample, that names a column that the options name.
---@param rows ddprt.CsvRow[]
---@param width integer
---@param name string
---@return integer?
local function row_with_name(rows, width, name)
  for index, row in ipairs(rows) do
    if #row.cells >= width then
      local may_be_sample = has_number(row)
      for column, cell in ipairs(names_in(row)) do
        local is_match = cell:lower() == name:lower()
        for later = index + 1, #rows do -- a word that comes again, such as y, is a sample's label
          is_match = is_match and not (may_be_sample and rows[later].cells[column] == cell)
        end
        if is_match then return index end
      end
      if may_be_sample then return nil end
    end
  end
end

--- Raises unless it is plain that a file has no header.
---@param path string
---@param rows ddprt.CsvRow[]
---@param index integer of the first that could be a sample
---@param has_words boolean where the others have numbers
local function expect_no_header(path, rows, index, has_words)
  local row = rows[index]
  if has_words or counts_up(row) or may_be_headings(row, { unpack(rows, index + 1) }) then
    blame.raise("%s: line %d could be a header or a sample: give header = true or false", path, row.line)
  end
end

--- Raises if the row that would be passed over is wide enough to be a header or a sample that lacks a few cells.
---@param path string
---@param above ddprt.CsvRow?
---@param row ddprt.CsvRow the table's first
local function expect_title(path, above, row)
  if above and #above.cells > math.max(1, #row.cells / 2 - 1) and not is_comment(above) then
    local format = "%s: line %d has %d cells and line %d has %d: if the first is a title, leave it out with skip_first"
    blame.raise(format, path, above.line, #above.cells, row.line, #row.cells)
  end
end

--- Titles are narrower than the table. The header has words, and no number, over the columns that hold numbers.
---@param path string
---@param rows ddprt.CsvRow[]
---@param width integer
---@param has_header boolean?
---@return integer? header
---@return integer first of the samples
local function find_header(path, rows, width, has_header)
  local columns, header = numeric_columns(rows, width), nil
  for index, row in ipairs(rows) do
    local numbers, words = count_kinds(row, columns)
    local is_wide = #row.cells >= width
    local is_heading = is_wide and has_header ~= false and (has_header or #columns == 0 or numbers == 0 and words > 0)
    if header and is_heading and not has_header and #columns > 0 then
      local format = "%s: line %d and line %d could both be the header: name the label's column, or give skip_first"
      blame.raise(format, path, rows[header].line, row.line)
    elseif header then
      break
    elseif is_heading then
      if numbers > 0 then expect_title(path, rows[index - 1], row) end
      header = index
    elseif not is_comment(row) and (is_wide or numbers > 0 and words == 0 and is_number(row.cells[1])) then
      if has_header == nil then expect_no_header(path, rows, index, words > 0) end
      local above = rows[index - 1]
      if has_header == nil or above and has_number(above) then expect_title(path, above, row) end
      return nil, index
    end
  end
  return header, (header or #rows) + 1
end

---@param text ddprt.CsvText
---@param options { separator: string?, header: boolean?, skip_first: integer }
---@param name string? of a column that the header must have
---@return ddprt.CsvLayout
return function(text, options, name)
  local rows = first_rows(text, options)
  local table_rows = {}
  for _, row in ipairs(rows) do
    if #row.cells > 1 and has_number(row) then table.insert(table_rows, row) end
  end
  local width = math.max(2, usual_width(#table_rows > 0 and table_rows or rows))
  local header = options.header ~= false and name and row_with_name(rows, width, name) or nil
  local first = header and header + 1
  if not header then
    header, first = find_header(text.path, rows, width, options.header)
  end
  if not rows[first] then blame.raise("%s has no samples after line %d", text.path, rows[#rows].line) end
  local names = header and names_in(rows[header])
  return { names = names, start = rows[first].start, width = names and #names or width }
end

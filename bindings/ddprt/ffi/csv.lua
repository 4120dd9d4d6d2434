--- The text of a CSV file, and the passes that C makes over it. Columns count from 1.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local read_text = require("ddprt.ffi.text").read
local tensor = require "ddprt.ffi.tensor"

local C, try, integer = library.C, library.try, library.integer

local csv = {}

---@alias ddprt.CellKind "missing"|"number"|"point"|"comma"|"point_or_group"|"comma_or_group"|"text"
---@alias ddprt.Cell { text: string, line: integer }
---@alias ddprt.CsvPosition { offset: integer, line: integer, separator: string }

---@class ddprt.CsvRow
---@field cells string[] without the empty ones at the end
---@field count integer with them
---@field line integer
---@field start ddprt.CsvPosition where the row starts

local KINDS = {}
for _, kind in ipairs { "missing", "number", "point", "comma", "point_or_group", "comma_or_group", "text" } do
  KINDS[C["DDPRT_CELL_" .. kind:upper()]] = kind
end

---@param text string
---@return ddprt.CellKind
function csv.kind_of(text)
  return KINDS[C.ddprt_cell_classify(text, #text)]
end

---@param text string
---@param decimal string
---@return number?
function csv.number_of(text, decimal)
  local number = library.new "double[1]"
  return C.ddprt_cell_number(number, text, #text, decimal:byte()) and number[0] or nil
end

---@class ddprt.CsvText
---@field path string
---@field package bytes ddprt.Tensor
---@field package address any of the bytes
---@field package nbytes integer
local Text = {}
Text.__index = Text

local DOS_END_OF_FILE = 26

---@param path string
---@param encoding string of a file with no byte order mark
---@return ddprt.CsvText
function csv.open(path, encoding)
  local bytes = read_text(path, "table", encoding)
  local address, nbytes = bytes:pointer(), bytes:numel()
  if nbytes > 0 and address[nbytes - 1] == DOS_END_OF_FILE then nbytes = nbytes - 1 end
  local self = { path = path, bytes = bytes, address = ffi.cast("const char *", address), nbytes = nbytes }
  return setmetatable(self, Text)
end

---@param self ddprt.CsvText
---@param start ddprt.CsvPosition
---@return any
local function cursor_at(self, start)
  local offset = math.min(start.offset, self.nbytes)
  return library.new("ddprt_csv_cursor", self.address, self.nbytes, offset, start.line, start.separator:byte())
end

---@param self ddprt.CsvText
---@param cell any
---@return ddprt.Cell
local function cell_of(self, cell)
  local text = ffi.string(self.address + cell.offset, cell.nbytes)
  return { text = cell.is_quoted and text:gsub('""', '"'):gsub("\r\n?", "\n") or text, line = integer(cell.line) }
end

--- The line that starts at `offset`, and the offset of the next.
---@param offset integer
---@return string
---@return integer
function Text:line_at(offset)
  local bytes, stop = self.address, offset
  while stop < self.nbytes and bytes[stop] ~= 10 and bytes[stop] ~= 13 do
    stop = stop + 1
  end
  local is_crlf = stop + 1 < self.nbytes and bytes[stop] == 13 and bytes[stop + 1] == 10
  return ffi.string(bytes + offset, stop - offset), math.min(self.nbytes, stop + (is_crlf and 2 or 1))
end

--- Leaves out the last lines, not counting those with nothing but separators.
---@param count integer
function Text:drop_last_lines(count)
  while count > 0 and self.nbytes > 0 do
    local first = self.nbytes - 1
    while first > 0 and self.address[first - 1] ~= 10 and self.address[first - 1] ~= 13 do
      first = first - 1
    end
    if self:line_at(first):find '[^%s,;|"]' then count = count - 1 end
    self.nbytes = first
  end
end

--- The next rows: `most` of them, or fewer if they pass `most_nbytes`, or come to one that cannot be read.
---@param start ddprt.CsvPosition
---@param most integer
---@param most_nbytes integer
---@return ddprt.CsvRow[]
---@return string? problem
function Text:rows(start, most, most_nbytes)
  local rows, cursor, counts = {}, cursor_at(self, start), library.new "size_t[2]"
  while #rows < most and cursor.offset < start.offset + most_nbytes do
    local before = { offset = integer(cursor.offset), line = integer(cursor.line), separator = start.separator }
    if C.ddprt_csv_row(nil, counts, counts + 1, cursor, 0) ~= 0 then return rows, ffi.string(C.ddprt_last_error()) end
    local filled = integer(counts[1])
    if filled == 0 then break end
    local cells, texts = library.new("ddprt_csv_cell[?]", filled), {}
    try(self.path, C.ddprt_csv_row(cells, counts, counts + 1, cursor_at(self, before), filled))
    for column = 1, filled do
      texts[column] = cell_of(self, cells[column - 1]).text
    end
    table.insert(rows, { cells = texts, count = integer(counts[0]), line = integer(cells[0].line), start = before })
  end
  return rows
end

local UNEVEN = "quote cells that hold the separator; skip_first and skip_last leave out lines around the table"

--- The number of rows, and for each column its first cell of each kind.
---@param start ddprt.CsvPosition
---@param width integer
---@return integer
---@return table<ddprt.CellKind, ddprt.Cell>[]
function Text:survey(start, width)
  local columns, rows, found = library.new("ddprt_csv_column[?]", width), library.new "size_t[1]", {}
  if C.ddprt_csv_survey(columns, rows, cursor_at(self, start), width) ~= 0 then
    local problem = ffi.string(C.ddprt_last_error())
    blame.raise("%s: %s%s", self.path, problem, problem:find "columns$" and ": " .. UNEVEN or "")
  end
  for column = 1, width do
    found[column] = {}
    for index = 0, C.DDPRT_CELL_KINDS - 1 do
      local first = columns[column - 1].first[index]
      if first.line > 0 then found[column][KINDS[index]] = cell_of(self, first) end
    end
  end
  return integer(rows[0]), found
end

--- The rows of samples.
---@class ddprt.CsvBody
---@field start ddprt.CsvPosition
---@field width integer
---@field count integer

---@alias ddprt.Rounding { least: number, greatest: number, error: number, is_lossy: boolean }

--- The columns' values as f32, with NaN for what is no number, and what rounding did to each column.
---@param body ddprt.CsvBody
---@param columns integer[]
---@param decimal string
---@param origins table<integer, number>? what to subtract first, by index among `columns`
---@return ddprt.Tensor
---@return ddprt.Rounding[]
function Text:numbers(body, columns, decimal, origins)
  local numbers = tensor.empty({ body.count, #columns }, "f32", "cpu")
  local picks, roundings = library.new("ddprt_csv_pick[?]", #columns), {}
  for index, column in ipairs(columns) do
    picks[index - 1].column, picks[index - 1].origin = column - 1, origins and origins[index] or 0
  end
  try(self.path, C.ddprt_csv_numbers(numbers, picks, cursor_at(self, body.start), body.width, decimal:byte()))
  arrays.expect_unchanged(self.bytes)
  for index = 1, #columns do
    local found = picks[index - 1].rounding
    local is_lossy = C.ddprt_rounding_is_lossy(found)
    roundings[index] = { least = found.least, greatest = found.greatest, error = found.error, is_lossy = is_lossy }
  end
  return numbers, roundings
end

--- A column's distinct cells in order of first appearance, and for each row which of them it has, from 0.
---@param body ddprt.CsvBody
---@param column integer
---@return ddprt.Cell[]
---@return ddprt.Tensor
function Text:codes(body, column)
  local codes, count, found = tensor.empty(body.count, "i32", "cpu"), library.new "size_t[1]", {}
  local storage = tensor.empty(body.count * ffi.sizeof "ddprt_csv_cell", "u8", "cpu") -- mostly untouched
  local distinct = ffi.cast("ddprt_csv_cell *", storage:pointer())
  try(self.path, C.ddprt_csv_codes(codes, distinct, count, cursor_at(self, body.start), body.width, column - 1))
  for index = 1, integer(count[0]) do
    found[index] = cell_of(self, distinct[index - 1])
  end
  storage:close()
  return found, codes
end

return csv

--- One CSV file: its columns by name or number, and their values once they are known to be numbers.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local csv = require "ddprt.ffi.csv"
local find_layout = require "ddprt.data.csv.layout"
local show = require "ddprt.show"

---@class ddprt.Sheet: ddprt.CsvBody
---@field path string
---@field names string[]? the header's
---@field text ddprt.CsvText
---@field kinds table<ddprt.CellKind, ddprt.Cell>[] each column's first cell of each kind
local Sheet = {}
Sheet.__index = Sheet

local sheet = {}

--- A cell's text for a message.
---@param text string
---@return string
function sheet.quote(text)
  return show.plain(check.show(text))
end

---@param column integer
---@return string
function Sheet:describe(column)
  local name = self.names and self.names[column] or ""
  return "column " .. (name == "" and column or sheet.quote(name))
end

--- Raises with the cell's line, column and text, and then the cause.
---@param column integer
---@param cell ddprt.Cell
---@param cause string
---@param ... any
function Sheet:refuse(column, cell, cause, ...)
  local found = cell.text == "" and "nothing" or sheet.quote(cell.text)
  blame.raise("%s: line %d has %s in %s, %s", self.path, cell.line, found, self:describe(column), cause:format(...))
end

--- The columns of that name, or failing that, of that name in another case.
---@param name string
---@return integer[]
function Sheet:named(name)
  local exact, alike = {}, {}
  for column, own in ipairs(self.names or {}) do
    if own:lower() == name:lower() then table.insert(own == name and exact or alike, column) end
  end
  return #exact > 0 and exact or alike
end

--- A column by its name, or its number from 1 or back from -1.
---@param wanted string|integer
---@return integer
function Sheet:find(wanted)
  if type(wanted) == "number" then
    if math.abs(wanted) > self.width then
      blame.raise("%s has %d columns, so none is %d", self.path, self.width, wanted)
    end
    return wanted > 0 and wanted or self.width + 1 + wanted
  end
  ---@cast wanted string
  local found, known, name = self:named(wanted), {}, sheet.quote(wanted)
  if #found == 1 then return found[1] end
  if #found > 1 then
    blame.raise("%s: columns %d and %d are both %s: give a number", self.path, found[1], found[2], name)
  end
  if not self.names then blame.raise("%s has no header, and so no column %s: give its number", self.path, name) end
  for _, own in ipairs(self.names) do
    known[show.plain(own)] = true
  end
  return blame.raise("%s has no column %s; %s", self.path, name, check.suggest(wanted, known):sub(1, 300)) --[[@as any]]
end

--- The earliest cell of a kind among the columns.
---@param columns integer[]
---@param kind ddprt.CellKind
---@return integer? column
---@return ddprt.Cell
function Sheet:earliest(columns, kind)
  local found, cell
  for _, column in ipairs(columns) do
    local first = self.kinds[column][kind]
    if first and not (cell and cell.line <= first.line) then
      found, cell = column, first
    end
  end
  return found, cell
end

--- The decimal mark that the columns' numbers show, or the one given if they agree with it.
---@param columns integer[]
---@param given string?
---@return string
function Sheet:decimal_mark(columns, given)
  local point_column, point = self:earliest(columns, "point")
  local comma_column, comma = self:earliest(columns, "comma")
  local mark = given or point and not (comma and comma.line < point.line) and "." or comma and ","
  local odd_column, odd, other = comma_column, comma, point
  if mark == "," then
    odd_column, odd, other = point_column, point, comma
  end
  if odd_column then
    local reason = given and "as the options say" or ("as in %s on line %d"):format(sheet.quote(other.text), other.line)
    self:refuse(odd_column, odd, "which is no number if the decimal mark is '%s', %s", mark, reason)
  end
  if mark then return mark end
  local column, cell = self:earliest(columns, "comma_or_group")
  if not column and self.start.separator ~= "," then
    column, cell = self:earliest(columns, "point_or_group")
  end
  if column then self:refuse(column, cell, "which could be a fraction or thousands: give decimal = '.' or ','") end
  return "."
end

--- Raises unless the columns hold only numbers, and gaps if those are allowed.
---@param columns integer[]
---@param about_text string what to do about a word
---@param about_gaps string? what to do about a missing value, if that is not allowed
function Sheet:expect_numbers(columns, about_text, about_gaps)
  local column, cell = self:earliest(columns, "text")
  if column then self:refuse(column, cell, "which is not a number: %s", about_text) end
  column, cell = self:earliest(columns, "missing")
  if column and about_gaps then self:refuse(column, cell, "where a number is needed: %s", about_gaps) end
end

---@param path string
---@param options table those of `ddprt.data.csv`
---@param name string? of a column that the header must have
---@return ddprt.Sheet
function sheet.open(path, options, name)
  local text = csv.open(path, options.encoding)
  text:drop_last_lines(options.skip_last)
  local self = setmetatable(find_layout(text, options, name), Sheet) --[[@as ddprt.Sheet]]
  self.path, self.text = path, text
  self.count, self.kinds = text:survey(self.start, self.width)
  return self
end

return sheet

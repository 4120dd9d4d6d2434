--- Tells a header made of numbers, such as years or wavelengths, from a sample.
local csv = require "ddprt.ffi.csv"

local FIRST_YEAR, LAST_YEAR = 1800, 2200
--- This many measurements are in order by chance in only one row of 20,000.
local LONG_RUN = 8
--- How many times the samples' range a number must lie outside it.
local FAR = 10

---@param cell string?
---@return number?
local function number_in(cell)
  return cell and (csv.number_of(cell, ".") or csv.number_of(cell, ","))
end

--- A row's numbers and their columns, if there are several and they only rise or only fall.
---@param row ddprt.CsvRow
---@return number[]?
---@return integer[]
local function ordered_numbers(row)
  local numbers, columns, rises, falls = {}, {}, true, true
  for column, cell in ipairs(row.cells) do
    local number, before = number_in(cell), numbers[#numbers]
    if number then
      rises, falls = rises and number > (before or -math.huge), falls and number < (before or math.huge)
      numbers[#numbers + 1], columns[#columns + 1] = number, column
    end
  end
  return #numbers >= 2 and (rises or falls) and numbers or nil, columns
end

---@param row ddprt.CsvRow
---@return boolean
local function has_years(row)
  local numbers = ordered_numbers(row)
  for _, number in ipairs(numbers or {}) do
    if number % 1 ~= 0 or number < FIRST_YEAR or number > LAST_YEAR then return false end
  end
  return numbers ~= nil
end

---@param number number
---@param column integer
---@param samples ddprt.CsvRow[]
---@return boolean
local function stands_apart(number, column, samples)
  local least, greatest = math.huge, -math.huge
  for _, row in ipairs(samples) do
    local own = number_in(row.cells[column])
    least, greatest = math.min(least, own or least), math.max(greatest, own or greatest)
  end
  return greatest > least and math.max(number - greatest, least - number) > FAR * (greatest - least)
end

--- Whether a row's numbers may be the names of the columns.
---@param row ddprt.CsvRow
---@param samples ddprt.CsvRow[] those after it
---@return boolean
return function(row, samples)
  local numbers, columns = ordered_numbers(row)
  if not numbers or #samples == 0 then return false end
  local is_apart, with_years, in_order = true, 0, 0
  for index, number in ipairs(numbers) do
    is_apart = is_apart and stands_apart(number, columns[index], samples)
  end
  for _, sample in ipairs(samples) do
    with_years, in_order = with_years + (has_years(sample) and 1 or 0), in_order + (ordered_numbers(sample) and 1 or 0)
  end
  return is_apart or has_years(row) and with_years < #samples / 2 or #numbers >= LONG_RUN and in_order == 0
end

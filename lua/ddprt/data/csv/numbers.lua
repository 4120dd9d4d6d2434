--- A CSV's features and targets as f32, and the checks that need their values.
local blame = require "ddprt.base.blame"
local csv = require "ddprt.ffi.csv"

local numbers = {}

--- From this size on, doubles cannot hold every whole number.
local EXACT_BELOW = 2 ^ 53
local SMALLEST_NORMAL = 2 ^ -126

--- How many different cells a column has, without its gaps.
---@param sheet ddprt.Sheet
---@param column integer
---@return integer
local function count_spellings(sheet, column)
  local count = 0
  for _, cell in ipairs((sheet.text:codes(sheet, column))) do
    if csv.kind_of(cell.text) ~= "missing" then count = count + 1 end
  end
  return count
end

---@param sheet ddprt.Sheet
---@param column integer
---@param rounding ddprt.Rounding
local function expect_fits_f32(sheet, column, rounding)
  local least, greatest, where = rounding.least, rounding.greatest, sheet.path .. ": " .. sheet:describe(column)
  local largest = math.max(-least, greatest)
  -- Different numbers this long may be equal even as doubles, so the check compares their text.
  local is_too_long = largest >= EXACT_BELOW and greatest - least < 1000 * largest / EXACT_BELOW
  if is_too_long and count_spellings(sheet, column) > 1 then
    blame.raise(
      "%s has numbers that differ only past their 12th digit: shorten them, or leave it out with ignore",
      where
    )
  end
  if not rounding.is_lossy then return end
  local name = sheet.names and sheet.names[column] or ""
  local key = name:find "^[%a_][%w_]*$" and name or ("[%d]"):format(column)
  local advice = largest < SMALLEST_NORMAL and "save them in a smaller unit"
    or ("give subtract = { %s = %.16g }"):format(key, least)
  local format = "%s runs from %.16g to %.16g, and f32 would round that by up to %.3g: %s, or leave it out with ignore"
  blame.raise(format, where, least, greatest, rounding.error, advice)
end

--- The columns' values, with NaN in the gaps.
---@param sheet ddprt.Sheet
---@param columns integer[]
---@param decimal string
---@param origins table<integer, number> what to subtract, by index among `columns`
---@param is_training boolean a test file may have too few rows to show a column's range
---@return ddprt.Tensor
function numbers.read(sheet, columns, decimal, origins, is_training)
  local matrix, roundings = sheet.text:numbers(sheet, columns, decimal, origins)
  for index, column in ipairs(columns) do
    if is_training then expect_fits_f32(sheet, column, roundings[index]) end
  end
  return matrix
end

--- How many columns of a matrix end in the sum of three or more numbers above.
---@param matrix ddprt.Tensor
---@return integer
local function count_totals(matrix)
  local above, count = matrix:narrow(1, 0, matrix:shape(1) - 1), 0
  local last = matrix:narrow(1, matrix:shape(1) - 1, 1):totable()[1]
  for index, sum in ipairs(above:sum({ dim = 1 }):view(-1):totable()) do
    local is_sum = math.abs(last[index] - sum) < 1e-3 * math.abs(sum) -- a spreadsheet adds the unrounded values
    if is_sum and above:narrow(2, index - 1, 1):norm(0) >= 3 then count = count + 1 end
  end
  return count
end

--- Raises for a last row of totals. Its name may be missing, or in a column that is not read, so this checks the sums.
---@param sheet ddprt.Sheet
---@param matrices ddprt.Tensor[]
function numbers.expect_no_totals(sheet, matrices)
  local totals, width = 0, 0
  for _, matrix in ipairs(matrices) do
    totals, width = totals + count_totals(matrix), width + matrix:shape(2)
  end
  if totals >= math.max(2, width / 2) then
    local format = "%s: in %d columns the last row is the sum of those above: leave a row of totals out with skip_last"
    blame.raise(format, sheet.path, totals)
  end
end

return numbers

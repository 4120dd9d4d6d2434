--- The columns of a CSV that are no part of its data: empty ones, and the row names that pandas and R write.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local tensor = require "ddprt.ffi.tensor"

--- Row numbers count up, and start again where tables were joined. Shuffling or filtering the table leaves them all
--- different, and close together. A constant column passes too, since leaving it out loses nothing.
---@param numbers ddprt.Tensor a vector
---@return boolean
local function are_row_numbers(numbers)
  local count, least, span = numbers:numel(), numbers:min(), numbers:max() - numbers:min()
  if span == 0 then return true end
  if least < 0 or numbers:clone():floor():ne(numbers):max() > 0 then return false end
  local steps = numbers:narrow(1, 1, count - 1):clone():sub(numbers:narrow(1, 0, count - 1))
  if steps:eq(1):mean() >= 0.75 then return true end
  if span > 3 * count then return false end
  local times = tensor.empty(span + 1, "i32", "cpu"):fill(0)
  return times:scatter_add(numbers:clone():sub(least):to "i32", 1):max() == 1
end

---@param sheet ddprt.Sheet
---@param kinds string those of its first column's cells
---@return boolean
local function has_row_names(sheet, kinds)
  if kinds == "text" then return #sheet.text:codes(sheet, 1) == sheet.count end
  local is_numeric = kinds == "number" or kinds == "point" -- as in 1.0
  return is_numeric and are_row_numbers(sheet.text:numbers(sheet, { 1 }, "."):view(-1))
end

--- Whether to leave the column out. It raises for a first column with no name that could hold measurements.
---@param sheet ddprt.Sheet
---@param column integer
---@return boolean
return function(sheet, column)
  local name, first = sheet.names and sheet.names[column] or "", sheet.kinds[column]
  local kinds = table.concat(check.sorted_keys(first), " ")
  if name == "" and kinds == "missing" and first.missing.text == "" then return true end
  if not (sheet.names and column == 1 and (name == "" or name == "Unnamed: 0")) then return false end
  if not has_row_names(sheet, kinds) then
    local advice = "to learn from it, give it a name or list it in features; to leave it out, give ignore = 1"
    blame.raise("%s: column 1 has no name, but does not hold row numbers: %s", sheet.path, advice)
  end
  return true
end

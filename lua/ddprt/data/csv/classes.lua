--- Turns a CSV's column of labels into classes, in one order for all the files of a data set.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local csv = require "ddprt.ffi.csv"
local quote = require("ddprt.data.csv.sheet").quote
local training = require "ddprt.ffi.training"
local values = require "ddprt.ffi.values"

local classes = {}

--- The class of a row that is to be left out, for lack of a label.
classes.NO_LABEL = -1

local MOST_CLASSES = 2 ^ 24
local LIST_THEM = "if it is a class, list them all in classes"

---@class ddprt.LabelColumn
---@field sheet ddprt.Sheet
---@field column integer
---@field decimal string
---@field distinct ddprt.Cell[]
---@field codes ddprt.Tensor each row's entry of `distinct`, from 0

---@class ddprt.Classes
---@field count integer?
---@field names string[]|false false if the labels are the classes' numbers
---@field package index table<string|number, integer|false>? false for a number that is listed in several spellings
---@field package ignores boolean? whether -100 is the label that the loss ignores
---@field package in_training table<string|number, boolean>? the numbers found there, if no option gave the classes

--- 1 and 1.0 are one label, and so are True and TRUE.
---@param text string
---@param decimal string
---@return string|number
local function key_of(text, decimal)
  return csv.number_of(text, decimal) or text
end

--- A label is looked up by its text first, so listing "1.1" and "1.10" keeps them apart.
---@param list (string|number)[]
---@return ddprt.Classes
local function listed(list)
  local names, index, is_listed = {}, {}, {}
  for position, name in ipairs(list) do
    if name ~= name then blame.raise "csv: classes has NaN" end
    local text = type(name) == "number" and ("%.16g"):format(name) or name --[[@as string]]
    local key = type(name) == "string" and key_of(name, ".") or name
    if is_listed[text] then blame.raise("csv: classes has %s twice", check.show(name)) end
    index[key] = index[key] == nil and position - 1
    names[position], index[text], is_listed[text] = text, position - 1, true
  end
  return { count = #names, names = names, index = index }
end

local COMBINED, NOT_ASCII = "%a[\204\205][\128-\191]", "[\194-\244][\128-\191]+"
local UNSEEN = { "\u{A0}", "\u{AD}", "\u{200B}", "\u{202F}", "\u{3000}", "\u{FEFF}" }
local CAPITALS = { { 0xC0, 0xDE }, { 0x391, 0x3A9 }, { 0x410, 0x42F } } -- of Latin-1, Greek and Cyrillic

---@param letter string two bytes of UTF-8
---@return string?
local function to_small(letter)
  local code = letter:byte(1) % 32 * 64 + letter:byte(2) % 64
  for _, range in ipairs(CAPITALS) do
    if code >= range[1] and code <= range[2] then
      return string.char(192 + math.floor((code + 32) / 64), 128 + (code + 32) % 64)
    end
  end
end

--- The ASCII of a full-width character, as East Asian keyboards type them.
---@param high string
---@param low string its last two bytes
---@return string?
local function to_narrow(high, low)
  local code = (high:byte() - 188) * 64 + low:byte() - 96
  return code > 32 and code < 127 and string.char(code) or nil
end

--- An earlier label that differs only in its letters' width or case, how its words are joined, a full stop, or how an
--- accent is encoded.
---@param seen table<string, ddprt.Cell>
---@param cell ddprt.Cell
---@return ddprt.Cell?
local function look_alike(seen, cell)
  local bare =
    cell.text:gsub("\239([\188\189])([\128-\191])", to_narrow):lower():gsub("[\194-\223][\128-\191]", to_small)
  for _, unseen in ipairs(UNSEEN) do
    bare = bare:gsub(unseen, "")
  end
  bare = bare:gsub("%s", ""):gsub("(%S)[-_]+%f[%w]", "%1"):gsub("%.$", "")
  local blurred, combined = bare:gsub(COMBINED, "?")
  blurred = blurred:gsub(NOT_ASCII, "?")
  local own, other = (combined > 0 and "\1" or "\0") .. blurred, (combined > 0 and "\0" or "\1") .. blurred
  local earlier = seen[bare] or seen[other]
  seen[bare], seen[own] = seen[bare] or cell, cell
  return earlier
end

--- Labels that are words, in the order of their bytes. A likely typo is refused, or it would become a class.
---@param labels ddprt.LabelColumn
---@return string[]
local function words_in(labels)
  local sheet, column, words, seen = labels.sheet, labels.column, {}, {}
  for _, cell in ipairs(labels.distinct) do
    local folded, alike = cell.text:lower(), look_alike(seen, cell)
    if alike and alike.text ~= cell.text then
      sheet:refuse(column, cell, "and line %d has %s: %s", alike.line, quote(alike.text), LIST_THEM)
    elseif csv.number_of(cell.text, labels.decimal) then
      local word = sheet.kinds[column].text
      local first, second = word.line < cell.line and word or cell, word.line < cell.line and cell or word
      sheet:refuse(column, second, "but line %d has %s: %s", first.line, quote(first.text), LIST_THEM)
    elseif cell.text ~= "" and csv.kind_of(cell.text) == "missing" and folded ~= "none" then
      sheet:refuse(column, cell, "which may stand for a missing label: %s", LIST_THEM)
    elseif folded:find "^totals?:?$" or folded:find "^grand total" or folded == "sum" then
      sheet:refuse(column, cell, "which may be a row of totals: leave it out with skip_last, or %s", LIST_THEM)
    elseif folded:find "^#%s" then
      sheet:refuse(column, cell, "which may start a comment: remove the line, or %s", LIST_THEM)
    end
    if cell.text ~= "" and not alike then table.insert(words, cell.text) end
  end
  table.sort(words)
  return words
end

--- Raises if the first label may be a header: it is a word that no other row has.
---@param labels ddprt.LabelColumn
local function expect_first_is_sample(labels)
  local sheet, first = labels.sheet, labels.distinct[1]
  if csv.kind_of(first.text) == "text" and #labels.distinct < sheet.count and labels.codes:eq(0):sum() == 1 then
    local cause = "and no other row has, so it could be a header or a sample: give header = true or false"
    sheet:refuse(labels.column, first, cause)
  end
end

--- Raises if a column named `target` or `y` has so many different whole numbers that it may be for a regression.
---@param labels ddprt.LabelColumn
local function expect_no_quantity(labels)
  local sheet, count = labels.sheet, #labels.distinct
  local name = sheet.names[labels.column]:lower()
  if (name == "target" or name == "y") and count > 20 and count > sheet.count / 10 then
    local format = "%s: %s has %d different numbers in %d rows: give it as target for a regression, or as label"
    blame.raise(format, sheet.path, sheet:describe(labels.column), count, sheet.count)
  end
end

--- Labels that are the classes' numbers.
---@param labels ddprt.LabelColumn
---@return ddprt.Classes
local function numbers_in(labels)
  local in_training, in_digits, count, largest = {}, {}, 0, 0
  for _, cell in ipairs(labels.distinct) do
    local key = key_of(cell.text, labels.decimal)
    local earlier = cell.text:find "^%d+$" and in_digits[key]
    if earlier and earlier.text ~= cell.text then
      local cause = "and line %d has %s: list both in classes to keep them apart, or give their number to merge them"
      labels.sheet:refuse(labels.column, cell, cause, earlier.line, quote(earlier.text))
    end
    if cell.text:find "^%d+$" then in_digits[key] = cell end
    if check.whole.test(key) and not in_training[key] then
      count, largest = count + 1, math.max(largest, key --[[@as number]])
    end
    in_training[key] = true
  end
  -- -100 means "ignore" only if the other labels are 0, 1, 2, ... Among labels such as 0 and 100, it may be a class.
  return { names = false, in_training = in_training, ignores = count > 1 and count == largest + 1 }
end

--- The classes as the options give them, or as the training file has them.
---@param options table those of `ddprt.data.csv`
---@param labels ddprt.LabelColumn
---@return ddprt.Classes
function classes.decide(options, labels)
  local given, sheet = options.classes, labels.sheet
  if type(given) == "table" then return listed(given) end
  if given then return { count = given, names = false, ignores = true } end
  if sheet.kinds[labels.column].text then
    local words = words_in(labels)
    if not sheet.names and options.header == nil then expect_first_is_sample(labels) end
    return listed(words)
  end
  if not options.label then expect_no_quantity(labels) end
  return numbers_in(labels)
end

---@param known ddprt.Classes
---@param labels ddprt.LabelColumn
---@param cell ddprt.Cell
---@param may_lack boolean
---@return integer
local function class_of(known, labels, cell, may_lack)
  local sheet, column, key = labels.sheet, labels.column, key_of(cell.text, labels.decimal)
  local position = known.index and (known.index[cell.text] or known.index[key])
  if position then return position end
  if csv.kind_of(cell.text) == "missing" then
    if not may_lack then
      sheet:refuse(column, cell, "where a label is needed: missing = 'skip' leaves out such rows")
    end
    return classes.NO_LABEL
  elseif known.names then
    local shown = table.concat(known.names, ", ", 1, math.min(10, known.count)):gsub("%c", "?")
    sheet:refuse(
      column,
      cell,
      "which is none of the classes (%s%s): %s",
      shown,
      known.count > 10 and ", ..." or "",
      LIST_THEM
    )
  elseif key == training.IGNORE_INDEX then
    if not known.ignores then
      sheet:refuse(column, cell, "which the loss ignores: if that is meant, give the number of classes; %s", LIST_THEM)
    end
  elseif not check.whole_between(0, (known.count or MOST_CLASSES) - 1).test(key) then
    local range = known.count and ("the classes are 0 to %d"):format(known.count - 1) or "classes count from 0"
    sheet:refuse(column, cell, "but %s: list the labels in classes, or for a regression give target", range)
  elseif known.in_training and not known.in_training[key] then
    sheet:refuse(column, cell, "which no training sample has: if it is a class, give their number in classes")
  end
  return key --[[@as integer]]
end

--- Each row's class as i32, which is `NO_LABEL` for a row that may lack a label and does.
---@param known ddprt.Classes
---@param labels ddprt.LabelColumn
---@param may_lack boolean
---@return ddprt.Tensor
function classes.of_rows(known, labels, may_lack)
  local of_code = {}
  for code, cell in ipairs(labels.distinct) do
    of_code[code] = class_of(known, labels, cell, may_lack)
  end
  return values.from_lists(of_code, "i32", "cpu"):gather(labels.codes)
end

return classes

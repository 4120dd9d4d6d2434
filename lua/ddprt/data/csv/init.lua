--- `ddprt.data.csv`: a table of features, with a column of classes or with numbers to predict.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local classes = require "ddprt.data.csv.classes"
local dataset = require "ddprt.data.dataset"
local is_filler = require "ddprt.data.csv.fillers"
local numbers = require "ddprt.data.csv.numbers"
local pairs = require "ddprt.base.pairs"
local sheets = require "ddprt.data.csv.sheet"
local split = require "ddprt.data.split"
local text = require "ddprt.ffi.text"

local USUAL_LABELS = { "label", "class", "target", "y" }

local COLUMN = check.kind("a column's name or number", function(value)
  return type(value) == "string" or check.integer.test(value) and value ~= 0
end)

---@param kind ddprt.Kind
---@return ddprt.Kind
local function one_or_list_of(kind)
  return check.kind(kind.expected .. ", or a list of them", function(value)
    if type(value) ~= "table" then return kind.test(value) end
    for key, entry in pairs(value) do
      if not (check.whole_between(1, #value).test(key) and kind.test(entry)) then return false end
    end
    return #value > 0
  end)
end

local COLUMNS, NAMES = one_or_list_of(COLUMN), one_or_list_of(check.either(check.string, check.number))
local OPTIONS = {
  label = { kind = COLUMN },
  target = { kind = COLUMNS },
  features = { kind = COLUMNS },
  ignore = { kind = COLUMNS },
  classes = {
    kind = check.kind("their number, or a list of their labels", function(value)
      return check.count.test(value) or type(value) == "table" and NAMES.test(value)
    end),
  },
  test = { kind = check.either(split.fraction, check.kind("a file's path", check.string.test)), default = 0 },
  missing = {
    kind = check.kind("a number or 'skip'", function(value)
      return value == "skip" or type(value) == "number" and math.abs(value) < 1e38
    end),
  },
  subtract = {
    kind = check.kind("a number for each of some columns, as in { time = 1700000000 }", function(value)
      if type(value) ~= "table" then return false end
      for column, origin in pairs(value) do
        if not (COLUMN.test(column) and type(origin) == "number" and math.abs(origin) < 1e38) then return false end
      end
      return true
    end),
    default = {},
  },
  separator = {
    kind = check.kind("one character, such as ';' or '\\t'", function(value)
      return type(value) == "string" and value ~= '"' and value:find "^[%p \t]$"
    end),
  },
  decimal = { kind = check.kind("'.' or ','", check.one_of({ ".", "," }).test) },
  encoding = { kind = text.encoding, default = "UTF-8" },
  header = { kind = check.boolean },
  skip_first = { kind = check.whole, default = 0 },
  skip_last = { kind = check.whole, default = 0 },
}

---@param given any
---@return any[]
local function as_list(given)
  return type(given) == "table" and given or { given }
end

---@param sheet ddprt.Sheet
---@param wanted any one column, a list of them, or nil
---@return integer[]
local function find_all(sheet, wanted)
  local columns = {}
  for index, column in ipairs(as_list(wanted)) do
    columns[index] = sheet:find(column)
  end
  return columns
end

--- The label is not taken to be the last column, because as many files have it first.
---@param sheet ddprt.Sheet
---@return integer[]
local function usual_label(sheet)
  local found = {}
  for _, name in ipairs(USUAL_LABELS) do
    -- If there is a column x too, y is more likely to be a coordinate.
    local is_coordinate = name == "y" and #sheet:named "x" > 0
    for _, column in ipairs(sheet:named(name)) do
      if not is_coordinate then table.insert(found, column) end
    end
  end
  if #found ~= 1 then
    blame.raise("%s: say which column to predict, with label (for classes) or target; -1 is the last", sheet.path)
  end
  return found
end

--- The numbers that the `subtract` option takes from the features and from the targets, by index among those.
---@param sheet ddprt.Sheet
---@param roles { features: integer[], answers: integer[] }
---@param options table
---@return table<string, table<integer, number>>
local function origins_in(sheet, roles, options)
  local slots, origins = {}, { features = {}, answers = {} }
  for _, role in ipairs { "features", options.target and "answers" or nil } do
    for index, column in ipairs(roles[role]) do
      slots[column] = { role = role, index = index }
    end
  end
  for _, key in ipairs(check.sorted_keys(options.subtract)) do
    local column = sheet:find(key)
    local slot = slots[column]
    if not slot or origins[slot.role][slot.index] then
      local cause = slot and "twice" or "but it is neither a feature nor a target"
      blame.raise("%s: subtract has %s, %s", sheet.path, sheet:describe(column), cause)
    end
    origins[slot.role][slot.index] = options.subtract[key]
  end
  return origins
end

---@class ddprt.CsvRoles
---@field features integer[]
---@field answers integer[]
---@field origins table<string, table<integer, number>>

---@param sheet ddprt.Sheet
---@param options table
---@return ddprt.CsvRoles
local function roles_in(sheet, options)
  local given = options.label or options.target
  local answers, features = given and find_all(sheet, given) or usual_label(sheet), find_all(sheet, options.features)
  local role_of = {}
  for _, role in ipairs {
    { name = "predicted", columns = answers },
    { name = "ignored", columns = find_all(sheet, options.ignore) },
    { name = "among the features", columns = features },
  } do
    for _, column in ipairs(role.columns) do
      if role_of[column] then
        local also = role_of[column] == role.name and " twice" or ", but is also " .. role_of[column]
        blame.raise("%s: %s is %s%s", sheet.path, sheet:describe(column), role.name, also)
      end
      role_of[column] = role.name
    end
  end
  for column = 1, sheet.width do
    if not (options.features or role_of[column] or is_filler(sheet, column)) then table.insert(features, column) end
  end
  if #features == 0 then blame.raise("%s has no column left to learn from", sheet.path) end
  local roles = { features = features, answers = answers }
  roles.origins = origins_in(sheet, roles, options)
  return roles
end

--- The test file's columns for the training file's: by name, or by position if neither has names.
---@param test ddprt.Sheet
---@param train ddprt.Sheet
---@param roles ddprt.CsvRoles
---@return ddprt.CsvRoles
local function same_roles(test, train, roles)
  if (test.names == nil) ~= (train.names == nil) then
    local named, bare = test.names and test or train, test.names and train or test
    blame.raise("%s has a header and %s has none, so their columns cannot be matched: add one", named.path, bare.path)
  end
  local by_name = test.names and table.concat(test.names, "\n") ~= table.concat(train.names, "\n")
  if not by_name and test.width ~= train.width then
    blame.raise("%s has %d columns, but %s has %d", test.path, test.width, train.path, train.width)
  end
  local found, stands_for = { features = {}, answers = {}, origins = roles.origins }, {}
  for _, role in ipairs { "features", "answers" } do
    for index, column in ipairs(roles[role]) do
      local own = by_name and test:find(train.names[column]) or column
      if (stands_for[own] or column) ~= column then
        local format = "%s: %s could be column %d or column %d of %s: give those different names"
        blame.raise(format, test.path, test:describe(own), stands_for[own], column, train.path)
      end
      found[role][index], stands_for[own] = own, column
    end
  end
  return found
end

--- Whether each row of a matrix is free of NaN.
---@param matrix ddprt.Tensor
---@return ddprt.Tensor
local function is_complete(matrix)
  return matrix:ne(matrix):to("f32"):sum({ dim = 2 }):eq(0):view(-1)
end

---@param sheet ddprt.Sheet
---@param roles ddprt.CsvRoles
---@param options table
---@param is_training boolean
---@param known ddprt.Classes? the training file's
---@return ddprt.Dataset
---@return ddprt.Classes?
local function load(sheet, roles, options, is_training, known)
  local skips, numeric = options.missing == "skip", {}
  local about_gaps = not options.missing and "give missing = 'skip', or a number to put there" or nil
  sheet:expect_numbers(roles.features, "correct it, or leave the column out with ignore", about_gaps)
  if options.target then
    sheet:expect_numbers(roles.answers, "for classes, give label", not skips and "give missing = 'skip'" or nil)
  end
  for _, list in ipairs { roles.features, not sheet:earliest(roles.answers, "text") and roles.answers or nil } do
    for _, column in ipairs(list) do
      table.insert(numeric, column)
    end
  end
  local decimal = sheet:decimal_mark(numeric, options.decimal)
  local labels
  if options.target then
    labels = numbers.read(sheet, roles.answers, decimal, roles.origins.answers, is_training)
  else
    local column = { sheet = sheet, column = roles.answers[1], decimal = decimal }
    column.distinct, column.codes = sheet.text:codes(sheet, column.column)
    known = known or classes.decide(options, column)
    labels = classes.of_rows(known, column, skips)
  end
  local inputs = numbers.read(sheet, roles.features, decimal, roles.origins.features, is_training)
  numbers.expect_no_totals(sheet, { inputs, options.target and labels or nil })
  if skips then
    local kept =
      is_complete(inputs):mul(options.target and is_complete(labels) or labels:ne(classes.NO_LABEL)):nonzero()
    if kept:numel() == 0 then blame.raise("%s has no row without a missing value", sheet.path) end
    inputs, labels = inputs:gather(kept, { dim = 1 }), labels:gather(kept, { dim = 1 })
  elseif options.missing then
    inputs:where(inputs:eq(inputs), options.missing)
  end
  return dataset.new(inputs, labels), known
end

--- Adds what the user needs to build a model and to read its answers.
---@param sets ddprt.Dataset[]
---@param sheet ddprt.Sheet
---@param roles ddprt.CsvRoles
---@param known ddprt.Classes?
local function describe(sets, sheet, roles, known)
  local columns, largest = sheet.names and {} or false, 0
  for index, column in ipairs(roles.features) do
    if columns then columns[index] = sheet.names[column] end
  end
  for _, set in ipairs(sets) do
    if known then largest = math.max(largest, set._labels:max()) end
  end
  for _, set in ipairs(sets) do
    set.columns, set.class_names = columns, known and known.names or false
    set.classes = known and (known.count or largest + 1) or false
  end
end

---@param path string
---@param given table?
---@return ddprt.Datasets
return function(path, given)
  check.value("csv: the path", path, check.string)
  local options = check.options("csv", given, OPTIONS)
  if options.target and (options.label or options.classes) then
    blame.raise "csv: label and classes are for a classification, and target is for a regression: give one or the other"
  end
  if options.features and options.ignore then
    blame.raise "csv: features leaves out all other columns, so ignore would do nothing: give one or the other"
  end
  local answer = as_list(options.label or options.target)[1]
  local name = type(answer) == "string" and answer or nil
  local sheet = sheets.open(path, options, name)
  local roles = roles_in(sheet, options)
  local train, known = load(sheet, roles, options, true)
  local test
  if type(options.test) == "string" then
    local test_sheet = sheets.open(options.test, options, name)
    test = load(test_sheet, same_roles(test_sheet, sheet, roles), options, false, known)
  end
  describe({ train, test }, sheet, roles, known)
  return test and { train = train, test = test } or split.at_random(train, { test = options.test })
end

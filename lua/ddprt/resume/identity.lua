--- What tells one hook, policy or optimizer from another. A built-in is its name and options. A user's function is its
--- file's name, or else its code: so it may be edited or moved, but not both at once.
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local constants_of = require "ddprt.resume.constants"
local generator = require "ddprt.ffi.generator"
local newest = require("ddprt.watch.loads").newest
local recipes = builtin.recipes
local read_file = require "ddprt.read_file"
local settings = require "ddprt.settings"
local storage = require "ddprt.ffi.storage"

local identity = {}

---@class ddprt.Identity
---@field text string such as "warmup(5, <mine.lua>)"
---@field code string a checksum of the users' functions in it, and of the plain values that they refer to
---@field reads string? a checksum of those functions alone, and of what they read by name; version 1 has none

---@class ddprt.Survey
---@field code string[]
---@field sources string[]
---@field is_saved table<any, boolean>
---@field seen table<any, boolean>

local LIBRARY = debug.getinfo(1, "S").source:match "^(.*/)resume/identity%.lua$"

--- A larger table is data, and not a setting.
local MOST_ENTRIES = 100

--- A built-in schedule keeps what it was given in upvalues of these names.
local IS_GIVEN = { options = true, inner = true, rate = true }

---@param value any
---@return string
local function spell_plain(value)
  if type(value) == "string" then return ("%q"):format(value) end
  if type(value) ~= "number" then
    return (type(value) == "boolean" or value == nil) and tostring(value) or type(value)
  end
  local short = ("%.15g"):format(value)
  return tonumber(short) == value and short or ("%.17g"):format(value)
end

--- As much of an upvalue as is cheap to look at.
---@param value any
---@return string
local function glance(value)
  if generator.kind.test(value) then return "generator " .. generator.state(value).draws end
  if type(value) ~= "table" or getmetatable(value) then return spell_plain(value) end
  local parts = {}
  for key, field in pairs(value) do
    if #parts == MOST_ENTRIES then return "table" end
    parts[#parts + 1] = spell_plain(key) .. "=" .. spell_plain(field)
  end
  table.sort(parts)
  return table.concat(parts, ",")
end

--- A function's lines with no comments or spaces.
---@param info debuginfo
---@return string
local function code_of(info)
  local text = info.source:find "^@" and read_file(info.source:sub(2))
  text = text or settings.flags[info.source:match "^=%-%-(%a+)$" or ""] or info.source
  local lines, number = {}, 0
  for line in (text .. "\n"):gmatch "(.-)\n" do
    number = number + 1
    if number > info.lastlinedefined then break end
    if number >= info.linedefined then lines[#lines + 1] = line end
  end
  return (table.concat(lines, "\n"):gsub("%-%-%[(=*)%[.-%]%1%]", ""):gsub("%-%-[^\n]*", ""):gsub("%s", ""))
end

local spell

---@param callee function
---@param survey ddprt.Survey
---@return string
local function spell_function(callee, survey)
  local info = debug.getinfo(callee, "Su")
  local is_ours = info.what == "C" or info.source:sub(1, #LIBRARY) == LIBRARY
  local file = info.source:match "^@.-([^/]*)$" or "an expression"
  if survey.seen[callee] then return is_ours and "<ddprt>" or "<" .. file:gsub("[<>]", "?") .. ">" end
  survey.seen[callee] = true
  if not is_ours then
    table.insert(survey.code, code_of(info))
    table.insert(survey.sources, survey.code[#survey.code])
  end
  for index = 1, info.what == "C" and 0 or info.nups do
    local name, value = debug.getupvalue(callee, index)
    if (not is_ours or IS_GIVEN[name]) and not survey.is_saved[value] then
      local is_code = type(value) == "function" or recipes[value]
      table.insert(survey.code, is_code and spell(value, survey) or glance(value))
    end
  end
  return spell_function(callee, survey)
end

---@param fields table
---@param declared table<string, ddprt.Option> whose defaults are left out
---@param survey ddprt.Survey
---@return string
local function spell_fields(fields, declared, survey)
  local parts = {}
  for place, key in ipairs(check.sorted_keys(fields)) do
    if not (declared[key] and declared[key].default == fields[key]) then
      parts[#parts + 1] = (key == place and "" or tostring(key) .. "=") .. spell(fields[key], survey)
    end
  end
  return #parts > 0 and "{" .. table.concat(parts, ", ") .. "}" or ""
end

---@param recipe ddprt.Recipe
---@param survey ddprt.Survey
---@return string
local function spell_recipe(recipe, survey)
  local declaration, arguments = recipe.declaration, recipe.arguments
  if #arguments == 1 and type(arguments[1]) == "table" then
    return declaration.name .. spell_fields(arguments[1], declaration.options or {}, survey)
  end
  return declaration.name .. spell_fields(arguments, {}, survey):gsub("^{(.*)}$", "(%1)")
end

---@param value any
---@param survey ddprt.Survey
---@return string
function spell(value, survey)
  value = newest[value] or value
  if builtin.declarations[value] then return builtin.declarations[value].name end
  if recipes[value] then return spell_recipe(recipes[value], survey) end
  if type(value) == "function" then return spell_function(value, survey) end
  if type(value) ~= "table" or survey.seen[value] then return spell_plain(value) end
  survey.seen[value] = true
  local text = spell_fields(value, {}, survey)
  survey.seen[value] = nil
  return text == "" and "{}" or text
end

---@param value any
---@param state table? the job's, which functions may refer to and change
---@return ddprt.Identity
function identity.of(value, state)
  local survey = { code = {}, sources = {}, seen = {}, is_saved = { [state or {}] = true } }
  for _, field in pairs(state or {}) do
    if type(field) == "table" then survey.is_saved[field] = true end
  end
  local text = spell(value, survey)
  local reads = storage.checksum(table.concat(survey.sources, "\0") .. constants_of(value, survey.is_saved))
  return { text = text, code = storage.checksum(table.concat(survey.code, "\0")), reads = reads }
end

--- A user's policy may gain or lose functions, but for `on_start`, which makes its state. Returns the text without
--- those, and their files.
---@param text string
---@return string
---@return string
local function without_optional(text)
  local files = {}
  local rest = text:gsub("(on_%a+)=(%b<>),? ?", function(name, file)
    files[file] = true
    return name == "on_start" and name or ""
  end)
  return rest, table.concat(check.sorted_keys(files))
end

---@param a ddprt.Identity the saved one
---@param b ddprt.Identity
---@return "same"|"edited"|"other"
function identity.compare(a, b)
  local is_alike = a.code == b.code and (a.reads or b.reads) == b.reads
  if is_alike and a.text:gsub("%b<>", "<>") == b.text:gsub("%b<>", "<>") then return "same" end
  local a_rest, a_files = without_optional(a.text)
  local b_rest, b_files = without_optional(b.text)
  return a_rest == b_rest and (a_files == b_files or a_files == "" or b_files == "") and "edited" or "other"
end

return identity

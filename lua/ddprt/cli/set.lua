--- `--set`: its values, and the error for one that nothing reads.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local later_code = require "ddprt.cli.later_code"
local settings = require "ddprt.settings"
local texts = require "ddprt.ffi.comm_texts"

local set = {}

--- As text these would be true in Lua, though they may well be meant as false.
local IS_UNCLEAR = { no = true, off = true, none = true }

---@param text string
---@return any
local function value_of(text)
  local word = text:lower()
  if word == "true" or word == "false" then return word == "true" end
  if word == "nil" or word == "null" or text == "None" then return nil end
  return text:find "^[-+.%d]" and tonumber(text) or text
end

---@param text string
---@return boolean
local function is_plain(text)
  return value_of(text) == text and not IS_UNCLEAR[text:lower()]
end

---@param text string NAME=VALUE
---@return { name: string, value: any }?
---@return string? problem
function set.parse(text)
  local name, given = text:match "^([^=]+)=(.*)$"
  if not name then return nil, ("--set needs NAME=VALUE, not %s"):format(check.show(text)) end
  local quoted, value = given:match '^"(.*)"$', value_of(given)
  if quoted and not is_plain(quoted) then return { name = name, value = quoted } end
  if value ~= given or is_plain(given) then return { name = name, value = value } end
  local format = "--set %s would be text, which is true in Lua: write false or nil, or '\"%s\"' for the text"
  return nil, format:format(check.show(text), given)
end

--- Call it before any of the user's code is loaded.
---@param flags table
function set.apply(flags)
  for _, setting in ipairs(flags.set or {}) do
    settings.unread[setting.name] = { value = setting.value }
  end
  if next(settings.unread) then later_code.note_libraries() end
end

--- Raises if no rank has read a name. Every rank calls it.
---@param is_excused fun(name: string): boolean?
local function expect_read(is_excused)
  local flags, marks = settings.flags, {}
  if not (flags.set and flags.set[1]) then return end
  for index, setting in ipairs(flags.set) do
    marks[index] = settings.unread[setting.name] and not is_excused(setting.name) and "-" or "+"
  end
  local is_read, names = {}, {}
  for _, all in ipairs(texts.allgather(comm.world(), "the check of --set", table.concat(marks))) do
    for index in all:gmatch "()%+" do
      is_read[flags.set[index].name] = true
    end
  end
  for _, name in ipairs(flags.optional_set or {}) do
    is_read[name] = true
  end
  for _, setting in ipairs(flags.set) do
    if not is_read[setting.name] then table.insert(names, check.show(setting.name)) end
  end
  if #names == 0 then return end
  local format = "--set %s does nothing, as no script reads that from ddprt.args: check the name, or leave it out"
  blame.raise_at(nil, format, table.concat(names, ", "))
end

--- Raises now, before the work, if no code that is still to run can read a name. Every rank calls it.
---@param ... any all that is still to run, besides the hook and the policy of the command line
function set.expect_readable(...)
  local outlook = next(settings.unread) and later_code.outlook { ... }
  expect_read(function()
    return outlook and outlook.may_read_args or settings.flags.watch
  end)
end

--- Raises if a name has not been read, now that the work is done. Every rank calls it.
---@param source string? of a script that has run
function set.expect_all_read(source)
  -- A resumed run may be past the step that read a name.
  local outlook = settings.started.resumed and next(settings.unread) and later_code.outlook {}
  expect_read(function(name)
    return outlook and (outlook.was_named[name] or (source or ""):find(name, 1, true) ~= nil)
  end)
end

return set

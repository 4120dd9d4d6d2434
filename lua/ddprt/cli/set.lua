--- `--set`: its values, and the error for one that nothing reads.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local reads = require "ddprt.cli.reads"
local say = require "ddprt.say"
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
  if flags.note_reads then reads.note_in(flags.out, flags.swept) end
end

--- Lists the names that no rank has read; nil if there are none. Every rank calls it.
---@param is_mention_enough boolean
---@return string?
local function unread_names(is_mention_enough)
  local flags, signs = settings.flags, {}
  if not (flags.set and flags.set[1]) then return nil end
  for index, setting in ipairs(flags.set) do
    local unread = settings.unread[setting.name]
    signs[index] = unread and not (is_mention_enough and unread.is_mentioned) and "-" or "+"
  end
  local is_read, names = {}, {}
  for _, all in ipairs(texts.allgather(comm.world(), "the check of --set", table.concat(signs))) do
    for index in all:gmatch "()%+" do
      is_read[flags.set[index].name] = true
    end
  end
  for _, optional in ipairs { flags.optional_set or {}, flags.swept or {} } do
    for _, name in ipairs(optional) do
      is_read[name] = true
    end
  end
  for _, setting in ipairs(flags.set) do
    if not is_read[setting.name] then table.insert(names, check.show(setting.name)) end
  end
  return names[1] and table.concat(names, ", ")
end

--- Points out a likely misspelling before the work starts. It cannot be an error yet: a file that is loaded later, or a
--- computed key, may still read the name. Every rank calls it.
function set.warn_of_unmentioned()
  local names = not settings.flags.watch and unread_names(true)
  if names then
    say(settings.spell "warning: no script mentions --set %s so far; if none reads it, the run ends in an error", names)
  end
end

--- Raises after the work if a name has not been read. Every rank calls it.
function set.expect_all_read()
  local names = unread_names(settings.started.resumed) -- a resumed run may be past the step that read a name
  local format = "--set %s does nothing, as no script reads that from ddprt.args: check the name, or leave it out"
  if names then blame.raise_at(nil, settings.spell(format), names) end
end

return set

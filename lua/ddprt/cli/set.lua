--- `--set`: its values, and the error for one that nothing reads.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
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
end

--- Raises if no rank has read a name. Every rank calls it.
---@param is_mention_enough boolean
local function expect_read(is_mention_enough)
  local flags, signs = settings.flags, {}
  if not (flags.set and flags.set[1]) then return end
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
  for _, name in ipairs(flags.optional_set or {}) do
    is_read[name] = true
  end
  for _, setting in ipairs(flags.set) do
    if not is_read[setting.name] then table.insert(names, check.show(setting.name)) end
  end
  if #names == 0 then return end
  local format = "--set %s does nothing, as no script reads that from ddprt.args: check the name, or leave it out%s"
  local advice = is_mention_enough and ". If it is read later in the run, read it at the top of the job too" or ""
  blame.raise_at(nil, format, table.concat(names, ", "), advice)
end

--- Raises before the work starts if a name has been neither read nor mentioned. Every rank calls it.
function set.expect_readable()
  if not settings.flags.watch then expect_read(true) end
end

--- Raises after the work if a name has not been read. Every rank calls it.
function set.expect_all_read()
  expect_read(settings.started.resumed) -- a resumed run may be past the step that read a name
end

return set

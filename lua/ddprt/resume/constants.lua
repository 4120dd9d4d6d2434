--- The plain values that a user's functions can read by name: in upvalues, globals and fields, at any depth. A field
--- that none of them names is left out, so that one table may hold all of a script's settings.
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local graphs = require "ddprt.resume.graph"
local modules = require "ddprt.checkpoint.modules"
local newest = require("ddprt.watch.loads").newest
local reflection = require "ddprt.script.reflection"
local settings = require "ddprt.settings"
local storage = require "ddprt.ffi.storage"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

---@class ddprt.Constants
---@field texts string[] the values, in an order that every run of the script has
---@field names table<string, boolean> the strings in the functions' code
---@field tables table[] whose fields are read by those names
---@field queue any[]
---@field seen table<any, boolean>

---@param self ddprt.Constants
---@param key any
---@param held any
local function add(self, key, held)
  if type(held) == "number" then
    self.texts[#self.texts + 1] = ("%s=%.17g"):format(key, held)
  elseif graphs.is_plain(held) then
    self.texts[#self.texts + 1] = held ~= nil and ("%s=%q"):format(key, held) or nil
  elseif not self.seen[held] then
    self.seen[held], self.queue[#self.queue + 1] = true, held
  end
end

---@param self ddprt.Constants
---@param fields table
---@param is_wanted fun(key: any): boolean
local function add_fields(self, fields, is_wanted)
  for _, key in ipairs(check.sorted_keys(fields)) do
    if graphs.is_plain(key) and is_wanted(key) then add(self, key, fields[key]) end
  end
end

---@param self ddprt.Constants
---@param callee function
local function visit_function(self, callee)
  reflection.add_names(callee, self.names)
  for index = 1, debug.getinfo(callee, "u").nups do
    local _, held = debug.getupvalue(callee, index)
    if type(held) == "string" then self.names[held] = true end -- it may be a key
    add(self, "", held)
  end
end

---@param self ddprt.Constants
---@param fields table
local function visit_table(self, fields)
  local length, has_others = 0, false
  for index, held in ipairs(fields) do
    length = index
    add(self, "", held)
  end
  local function is_other_number(key)
    return type(key) == "number" and not (key >= 1 and key <= length and key % 1 == 0)
  end
  for key in next, fields do
    has_others = has_others or is_other_number(key)
  end
  if has_others then add_fields(self, fields, is_other_number) end
  table.insert(self.tables, fields)
  add(self, "", debug.getmetatable(fields))
end

--- Takes the fields of the names that are new to each table.
---@param self ddprt.Constants
---@param taken table<table, table<string, boolean>>
local function add_named(self, taken)
  for _, fields in ipairs(self.tables) do
    local wanted
    for key in next, fields do
      if self.names[key] and not (taken[fields] and taken[fields][key]) then
        wanted, taken[fields] = wanted or {}, taken[fields] or {}
        wanted[#wanted + 1], taken[fields][key] = key, true
      end
    end
    table.sort(wanted or {})
    for _, key in ipairs(wanted or {}) do
      add(self, key, fields[key])
    end
  end
end

--- A checksum of them.
---@param root any a function, or a table or built-in that holds some
---@param is_skipped table<any, boolean>
---@return string
return function(root, is_skipped)
  local self = { texts = {}, names = { __index = true }, tables = {}, queue = {}, seen = reflection.libraries() }
  local args = {}
  for name, setting in pairs(settings.unread) do
    args[name] = setting.value
  end
  for name, given in next, settings.args do
    args[name] = given
  end
  local function add_root(thing)
    local recipe = builtin.recipes[thing]
    if type(thing) == "function" and not recipe then return add(self, "", thing) end
    local fields = recipe and recipe.arguments or graphs.is_plain_table(thing) and not self.seen[thing] and thing
    self.seen[fields or false] = true
    for _, key in ipairs(fields and check.sorted_keys(fields) or {}) do
      add_root(fields[key])
    end
  end
  add_root(root)
  if #self.queue == 0 then return "" end
  self.tables[1] = _G
  local taken, visited = {}, 0
  repeat
    while visited < #self.queue do
      visited = visited + 1
      local thing = newest[self.queue[visited]] or self.queue[visited]
      if type(thing) == "function" and not reflection.is_built_in(thing) then
        visit_function(self, thing)
      elseif type(thing) == "table" and not (is_skipped[thing] or thing == settings.args) then
        if not (modules.is(thing) or reflection.is_our_object(thing)) then visit_table(self, thing) end
      end
    end
    if args and (self.names.args or self.seen[settings.args]) then
      self.tables[#self.tables + 1], args = args, nil
    end
    add_named(self, taken)
  until visited == #self.queue
  return storage.checksum(table.concat(self.texts, "\0"))
end

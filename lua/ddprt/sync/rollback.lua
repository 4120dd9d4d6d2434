--- Undoes what hooks and `on_gradients` wrote in a step that is then skipped. The runtime's journal keeps a tensor when
--- it is first written. This keeps Lua's side: the tables and upvalues that those functions can reach.
local clear = require "table.clear"
local collective = require "ddprt.ffi.collective"
local declare = require "ddprt.declare"
local generator = require "ddprt.ffi.generator"
local globals = require "ddprt.script.globals"
local journal = require "ddprt.ffi.journal"
local pairs = require "ddprt.base.pairs"
local random = require "ddprt.ffi.random"
local reflection = require "ddprt.script.reflection"
local say = require "ddprt.say"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

local MANY_FIELDS = 10000
local SLOW = "warning: a hook or on_gradients can reach a table of %d entries, which is read in every step in case "
  .. "that is skipped, and so adds to the times. Use bucket:log for records, or declare rollback = false"

local TABLE = {}

--- The log holds triples of an owner, a key and a value: a table's field, or a function's upvalue. After a table's
--- fields comes a triple with the key TABLE. One with no owner only holds a value to visit.
---@class ddprt.Rollback
---@field journal ddprt.Journal
---@field package is_open boolean whether this step may still be undone
---@field package log any[] used again in every step, so that it makes little garbage
---@field package size integer
---@field package seen table<any, boolean>
---@field package is_library table<any, boolean>
---@field package random_state string? of `math.random`, when the first of a user's functions was kept
---@field package has_warned boolean
local Rollback = {}
Rollback.__index = Rollback

---@param callee function a user's
---@return { upvalues: integer, globals: string[], modules: string[] }
local function list_reach(callee)
  local reach, names = { upvalues = debug.getinfo(callee, "u").nups, globals = {}, modules = {} }, {}
  reflection.add_names(callee, names)
  for _, name in ipairs(globals.names()) do
    if names[name] then table.insert(reach.globals, name) end
  end
  for name in pairs(names.require and names or {}) do
    table.insert(reach.modules, name)
  end
  return reach
end

--- For a user's function, its upvalues' count, and the script's globals and the modules that it may name.
--- For any other, false.
---@type table<function, false|{ upvalues: integer, globals: string[], modules: string[] }>
local reach_of = setmetatable({}, {
  __mode = "k",
  __index = function(known, callee)
    known[callee] = not reflection.is_built_in(callee) and list_reach(callee)
    return known[callee]
  end,
})

--- By metatable: whether its objects are ddprt's own, such as buckets, handles and models.
---@type table<any, boolean?>
local is_our_class = setmetatable({}, { __mode = "k" })

---@param fields table
---@return boolean
local function is_users(fields)
  local class = getmetatable(fields)
  if not class then return true end
  if is_our_class[class] == nil then is_our_class[class] = reflection.is_our_object(fields) end
  return not is_our_class[class] or generator.kind.test(fields)
end

---@param self ddprt.Rollback
---@param owner any
---@param key any
---@param value any
local function note(self, owner, key, value)
  local log, size = self.log, self.size
  log[size + 1], log[size + 2], log[size + 3], self.size = owner, key, value, size + 3
end

---@param self ddprt.Rollback
---@param fields table
local function note_fields(self, fields)
  local log, start, size = self.log, self.size, self.size
  for key, value in next, fields do
    log[size + 1], log[size + 2], log[size + 3], size = fields, key, value, size + 3
  end
  self.size = size
  if size - start > 3 * MANY_FIELDS and not self.has_warned then
    self.has_warned = true
    say(SLOW, (size - start) / 3)
  end
end
jit.off(note_fields) -- see base/pairs.lua

---@param self ddprt.Rollback
---@param callee function
local function note_function(self, callee)
  local reach = reach_of[callee]
  if not reach then return end
  self.random_state = self.random_state or random.state()
  for index = 1, reach.upvalues do
    note(self, callee, index, (select(2, debug.getupvalue(callee, index))))
  end
  for _, name in ipairs(reach.globals) do
    note(self, _G, name, rawget(_G, name))
  end
  for _, name in ipairs(reach.modules) do
    note(self, false, false, package.loaded[name])
  end
end

---@param self ddprt.Rollback
---@param value any
local function visit(self, value)
  local kind = type(value)
  if kind ~= "table" and kind ~= "function" and kind ~= "cdata" or self.seen[value] or self.is_library[value] then
    return
  end
  self.seen[value] = true
  if kind == "cdata" then return tensor.is(value) and journal.keep(value) end
  if kind == "function" then return note_function(self, value) end
  local made = declare.made(value)
  if made and made.rollback then
    note(self, false, false, made.arguments)
    note(self, false, false, made.body)
  elseif collective.is_handle(value) then
    note(self, false, false, rawget(value, "_result"))
  elseif not made and is_users(value) then
    if next(value) ~= nil then note_fields(self, value) end
    note(self, value, TABLE, getmetatable(value)) -- a class's fields and methods may change too
  end
end

--- Keeps a value and all that it reaches, unless that has been done in this step.
---@param self ddprt.Rollback
---@param value any
local function keep(self, value)
  if self.seen[value] then return end
  local done = self.size
  visit(self, value)
  while done < self.size do -- the log is also the list of what is left to visit
    done = done + 3
    visit(self, self.log[done])
  end
end

--- Keeps a hook and its state, but not yet the states of the hooks inside it.
---@param node ddprt.StateNode
---@param hook ddprt.Hook
function Rollback:keep_hook(node, hook)
  if not (self.is_open and task.current.is_recording) then return end
  note(self, node, "round", node.round)
  keep(self, node.state)
  keep(self, hook)
end

--- Keeps what `on_gradients` can change for one bucket.
---@param node ddprt.StateNode whose fields `reset` and `defer` replace
---@param state table
---@param policy ddprt.Policy
function Rollback:keep_policy(node, state, policy)
  if not self.is_open then return end
  note(self, node, "inner", node.inner)
  note(self, node, "state", node.state)
  note(self, node, "deferred", node.deferred)
  keep(self, node.state)
  keep(self, state)
  keep(self, policy.on_gradients)
  if declare.made(policy) then keep(self, policy) end
end

--- Keeps nothing more of this step, which will not be undone.
function Rollback:give_up()
  self.is_open = false
  journal.stop_recording(self.journal)
end

--- Ends the step, and lets go of what was kept.
function Rollback:finish()
  journal.finish(self.journal)
  for index = 1, self.size do
    self.log[index] = false
  end
  clear(self.seen)
  self.is_open, self.size, self.random_state = false, 0, nil
end

function Rollback:begin()
  if self.size > 0 then self:finish() end -- an error ended the last step
  journal.begin(self.journal)
  self.is_open = true
end

--- It goes from the log's end, so that where two closures share an upvalue the earlier value counts.
function Rollback:undo()
  if not self.is_open then return end
  journal.undo(self.journal, "recorded")
  if self.random_state then random.restore(self.random_state) end
  for index = self.size - 2, 1, -3 do
    local owner, key, value = unpack(self.log, index, index + 2)
    if type(owner) == "function" then
      debug.setupvalue(owner, key, value)
    elseif rawequal(key, TABLE) then
      for field in pairs(owner) do
        rawset(owner, field, nil)
      end
    elseif owner then
      rawset(owner, key, value)
    end
  end
end

---@return ddprt.Rollback
return function()
  local self = { journal = journal.new(), is_open = false, log = {}, size = 0, seen = {}, has_warned = false }
  self.is_library = reflection.libraries()
  return setmetatable(self, Rollback)
end

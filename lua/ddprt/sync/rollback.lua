--- Undoes what hooks and `on_gradients` wrote in a step that is then skipped. The runtime's journal keeps a tensor when
--- it is first written. This keeps Lua's side: the tables and upvalues that those functions can reach.
local clear = require "table.clear"
local collective = require "ddprt.ffi.collective"
local declare = require "ddprt.declare"
local generator = require "ddprt.ffi.generator"
local globals = require "ddprt.script.globals"
local interpreted_next = require("ddprt.base.next").interpreted
local journal = require "ddprt.ffi.journal"
local next = require("ddprt.base.next").standard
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

--- What `seen` holds for a value that was first reached through a hook's state, which only that hook is given.
local PRIVATE = "private"

--- A step's log, until it is known whether the step is skipped.
---@class ddprt.Postponed
---@field is_visible boolean whether other code could see a change, so that none may run until then
---@field has_state boolean whether there is any hook's state to undo
---@field package log any[]
---@field package size integer
---@field package random_state string?

--- The log holds triples of an owner, a key and a value: a table's field, or a function's upvalue. After a table's
--- fields comes a triple with the key TABLE. One with no owner only holds a value to visit.
---@class ddprt.Rollback
---@field journal ddprt.Journal
---@field package is_open boolean whether this step may still be undone
---@field package log any[] used again in every step, so that it makes little garbage
---@field package size integer
---@field package seen table<any, any>
---@field package mark any what `seen` gets
---@field package private table<integer, integer> by where they start in the log, where a hook's state's triples stop
---@field package is_exposed boolean whether a hook's state can also be reached in another way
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
jit.off(note_fields) -- see base/next.lua

---@param self ddprt.Rollback
---@param callee function
local function note_function(self, callee)
  local reach = reach_of[callee]
  if not reach then return end
  self.is_exposed = self.is_exposed or self.mark == PRIVATE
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
  if kind ~= "table" and kind ~= "function" and kind ~= "cdata" or self.is_library[value] then return end
  local seen = self.seen[value]
  if seen == PRIVATE and self.mark ~= PRIVATE and kind == "table" then self.is_exposed = true end
  if seen then return end
  self.seen[value] = self.mark
  if kind == "cdata" then return tensor.is(value) and journal.keep(value) end
  if kind == "function" then return note_function(self, value) end
  local made = declare.made(value)
  if made and made.rollback then
    note(self, false, false, made.arguments)
    note(self, false, false, made.body)
  elseif collective.is_handle(value) then
    note(self, false, false, rawget(value, "_result"))
  elseif not made and is_users(value) then
    note_fields(self, value)
    note(self, value, TABLE, getmetatable(value)) -- a class's fields and methods may change too
  end
end

--- Keeps a value and all that it reaches, unless that has been done in this step.
---@param self ddprt.Rollback
---@param value any
local function keep(self, value)
  if self.seen[value] == true then return end
  local done = self.size
  visit(self, value)
  while done < self.size do -- the log is also the list of what is left to visit
    done = done + 3
    visit(self, self.log[done])
  end
end
Rollback.keep = keep

--- Keeps a hook, or an optimizer, and its state, but not yet the states of the hooks inside it.
---@param node ddprt.StateNode
---@param hook ddprt.Hook
function Rollback:keep_hook(node, hook)
  if not (self.is_open and task.current.is_recording) then return end
  keep(self, hook)
  local start = self.size
  self.mark = PRIVATE
  note(self, node, "round", node.round)
  keep(self, node.state)
  self.mark, self.private[start] = true, self.size
end

---@param node ddprt.StateNode a policy's
function Rollback:keep_deferred(node)
  note(self, node, "deferred", node.deferred)
  keep(self, node.deferred)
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
  clear(self.private)
  self.mark, self.is_exposed = true, false
  self.is_open, self.size, self.random_state = false, 0, nil
end

function Rollback:begin()
  if self.size > 0 then self:finish() end -- an error ended the last step
  journal.begin(self.journal)
  self.is_open = true
end

--- It goes from the log's end, so that where two closures share an upvalue the earlier value counts.
---@param log any[]
---@param size integer
---@param random_state string?
local function undo(log, size, random_state)
  if random_state then random.restore(random_state) end
  for index = size - 2, 1, -3 do
    local owner, key, value = unpack(log, index, index + 2)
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

function Rollback:undo()
  if not self.is_open then return end
  journal.undo(self.journal, "recorded")
  undo(self.log, self.size, self.random_state)
end

--- Whether a triple no longer holds. `fields` is how many of its owner's came just before it.
---@param owner any
---@param key any
---@param value any
---@param fields integer
---@return boolean
local function has_changed(owner, key, value, fields)
  if rawequal(key, TABLE) then
    for _ in pairs(owner) do
      fields = fields - 1
    end
    return fields ~= 0
  end
  local now
  if type(owner) == "function" then
    now = select(2, debug.getupvalue(owner, key))
  else
    now = rawget(owner, key)
  end
  return not (
    rawequal(now, value) or type(now) == "number" and now ~= now and type(value) == "number" and value ~= value
  )
end

--- Fills `log` with the triples of the hooks' states. The others only hold their values there, since other code may
--- change them before the undoing. Returns false if one of those has changed already.
---@param self ddprt.Rollback
---@param log any[]
---@return boolean
local function copy_private(self, log)
  local start, fields, last_owner = 0, 0, nil
  while start < self.size do
    local stop = self.private[start]
    if stop then
      table.move(self.log, start + 1, stop, start + 1, log)
    else
      local owner, key, value = unpack(self.log, start + 1, start + 3)
      if not rawequal(owner, last_owner) then fields = 0 end
      if owner and has_changed(owner, key, value, fields) then return false end
      fields, last_owner, stop = fields + 1, owner, start + 3
      log[start + 1], log[start + 2], log[start + 3] = false, false, value
    end
    start = stop
  end
  return true
end

--- Ends the step, once its tensors have been left to the device. `settle` does the rest.
---@param may_undo boolean
---@return ddprt.Postponed
function Rollback:postpone(may_undo)
  local postponed = { log = {}, size = 0, is_visible = journal.postpone(self.journal), has_state = false }
  if may_undo and self.is_open then
    local has_drawn = self.random_state and self.random_state ~= random.state()
    postponed.size, postponed.has_state = self.size, interpreted_next(self.private) ~= nil
    if self.is_exposed or has_drawn or not copy_private(self, postponed.log) then
      table.move(self.log, 1, self.size, 1, postponed.log)
      postponed.is_visible, postponed.random_state = true, self.random_state
    end
  end
  self:finish()
  return postponed
end

---@param postponed ddprt.Postponed
---@param is_skipped boolean
function Rollback:settle(postponed, is_skipped)
  journal.settle(self.journal, is_skipped)
  if is_skipped then undo(postponed.log, postponed.size, postponed.random_state) end
end

---@param is_silent boolean? whether it leaves the warning of large tables to another
---@return ddprt.Rollback
return function(is_silent)
  local self = { journal = journal.new(), is_open = false, log = {}, size = 0, seen = {}, mark = true, private = {} }
  self.is_exposed, self.has_warned, self.is_library = false, is_silent == true, reflection.libraries()
  return setmetatable(self, Rollback)
end

--- Undoes what hooks and `on_gradients` wrote in a step that is then skipped. The runtime's journal keeps a tensor when
--- it is first written. This keeps Lua's side: the tables and upvalues that those functions can reach.
local builtin = require "ddprt.builtin"
local clear = require "table.clear"
local collective = require "ddprt.ffi.collective"
local generator = require "ddprt.ffi.generator"
local globals = require "ddprt.script.globals"
local journal = require "ddprt.ffi.journal"
local newest = require("ddprt.watch.loads").newest
local random = require "ddprt.ffi.random"
local reflection = require "ddprt.script.reflection"
local say = require "ddprt.say"
local tensor = require "ddprt.ffi.tensor"

local rollback = {}

local MANY_FIELDS = 10000
local SLOW = "warning: a hook or on_gradients can reach a table of %d entries, which is read in every step in case "
  .. "that is skipped, and so adds to the times. Use bucket:log for records, or declare rollback = false"

local is_open, is_recording, has_warned = false, false, false

--- Of `math.random`, when the first of a user's functions was kept.
---@type string?
local random_state

--- Triples of an owner, a key and a value: a table's field, or a function's upvalue. After a table's fields comes
--- one with the key TABLE; one with no owner only holds a value to visit.
--- The list is used again, so that a step makes little garbage.
local log, size = {}, 0
local TABLE = {}

---@type table<any, boolean>
local seen = {}

---@type table<any, boolean>
local is_library = {}

---@param callee function a user's
---@return { upvalues: integer, globals: string[], modules: string[] }
local function survey(callee)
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
    known[callee] = not reflection.is_built_in(callee) and survey(callee)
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

---@param owner any
---@param key any
---@param value any
local function note(owner, key, value)
  log[size + 1], log[size + 2], log[size + 3], size = owner, key, value, size + 3
end

---@param fields table
local function note_fields(fields)
  for key, value in next, fields do
    log[size + 1], log[size + 2], log[size + 3], size = fields, key, value, size + 3
  end
end
jit.off(note_fields) -- see library.lua on `pairs`

---@param value any
local function note_value(value)
  local kind = type(value)
  if kind ~= "table" and kind ~= "function" and kind ~= "cdata" or seen[value] or is_library[value] then return end
  seen[value] = true
  if kind == "cdata" then return tensor.is(value) and journal.keep(value) end
  local recipe = builtin.recipes[value]
  if recipe and not recipe.has_rollback then return end
  if recipe then note(false, false, recipe.arguments) end
  if kind == "table" then
    if collective.is_handle(value) then return note(false, false, rawget(value, "_result")) end
    if not is_users(value) then return end
    local start = size
    if next(value) ~= nil then note_fields(value) end
    if size - start > 3 * MANY_FIELDS and not has_warned then
      has_warned = true
      say(SLOW, (size - start) / 3)
    end
    note(value, TABLE, getmetatable(value)) -- a class's fields and methods may change too
  elseif newest[value] then
    note(false, false, newest[value])
  elseif reach_of[value] then
    random_state = random_state or random.state()
    for index = 1, reach_of[value].upvalues do
      note(value, index, (select(2, debug.getupvalue(value, index))))
    end
    for _, name in ipairs(reach_of[value].globals) do
      note(_G, name, rawget(_G, name))
    end
    for _, name in ipairs(reach_of[value].modules) do
      note(false, false, package.loaded[name])
    end
  end
end

--- Keeps a value and all that it reaches, unless that has been done in this step.
---@param value any
function rollback.keep(value)
  if not is_recording or seen[value] then return end
  local done = size
  note_value(value)
  while done < size do -- the log is also the list of what is left to visit
    done = done + 3
    note_value(log[done])
  end
end

--- Keeps a hook's memory, but not yet those of the hooks inside it. One that is made in the step goes back to round 0.
---@param memory ddprt.Memory
function rollback.keep_hook(memory)
  if not is_recording then return end
  note(memory, "round", memory.round)
  rollback.keep(memory.state)
end

--- Likewise a policy's for one bucket, whose parts `reset` and `defer` replace.
---@param memory ddprt.Memory
function rollback.keep_policy(memory)
  if not is_recording then return end
  note(memory, "inner", memory.inner)
  note(memory, "state", memory.state)
  note(memory, "deferred", memory.deferred)
  rollback.keep(memory.state)
end

--- Says whether writes are kept from now on. Returns whether they were.
---@param is_wanted boolean
---@return boolean
function rollback.record(is_wanted)
  local was_recording = is_recording
  is_recording = is_wanted and is_open
  if is_recording ~= was_recording then journal.record(is_recording) end
  return was_recording
end

--- Keeps nothing more of this step, which will not be undone.
function rollback.give_up()
  rollback.record(false)
  is_open = false
end

--- Ends the step, and lets go of what was kept.
function rollback.finish()
  rollback.give_up()
  journal.finish()
  for index = 1, size do
    log[index] = false
  end
  clear(seen)
  size, random_state = 0, nil
end

function rollback.begin()
  if is_open then rollback.finish() end -- an error ended the last step
  journal.begin()
  is_open = true
end

--- From the end, so that of two closures' notes of one upvalue the earlier counts.
function rollback.undo()
  rollback.record(false)
  if not is_open then return end
  journal.undo_recorded()
  if random_state then random.restore(random_state) end
  for index = size - 2, 1, -3 do
    local owner, key, value = log[index], log[index + 1], log[index + 2]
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

--- Call it before a run, when its modules are loaded.
function rollback.note_libraries()
  is_library = reflection.libraries()
end

return rollback

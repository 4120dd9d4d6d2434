--- Undoes what hooks and `on_gradients` wrote in a step that is then skipped. The runtime's journal keeps a tensor when
--- it is first written. This keeps Lua's side: the tables and upvalues that those functions can reach.
local blame = require "ddprt.ffi.blame"
local builtin = require "ddprt.builtin"
local generator = require "ddprt.ffi.generator"
local jit_util = require "jit.util"
local journal = require "ddprt.ffi.journal"
local newest = require("ddprt.watch.loads").newest
local random = require "ddprt.ffi.random"
local tensor = require "ddprt.ffi.tensor"

local rollback = {}

local is_open, is_recording = false, false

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

--- The standard libraries and ddprt's modules, from which everything could be reached.
---@type table<any, boolean>
local is_library = { [_G] = true }

---@param callee function
---@return boolean
local function is_ours(callee)
  local info = debug.getinfo(callee, "S")
  return info.what == "C" or blame.is_ours(info.source)
end

--- The strings in a function's code, among which are the names of the globals that it reads.
---@param code any a function, or one that is defined inside it
---@param names string[]
---@return string[] names
local function constants_of(code, names)
  for index = 1, jit_util.funcinfo(code).gcconsts do
    local constant = jit_util.funck(code, -index)
    if type(constant) == "string" and rawget(_G, constant) ~= nil then table.insert(names, constant) end
    if type(constant) == "proto" then constants_of(constant, names) end
  end
  return names
end

--- For a user's function, its upvalues' count and its globals; for any other, false.
---@type table<function, false|{ upvalues: integer, globals: string[] }>
local reach_of = setmetatable({}, {
  __mode = "k",
  __index = function(known, callee)
    local reach = not is_ours(callee) and { upvalues = debug.getinfo(callee, "u").nups }
    if reach then reach.globals = constants_of(callee, {}) end
    known[callee] = reach
    return reach
  end,
})

--- By metatable: whether its objects are ddprt's own, such as buckets, handles and models.
---@type table<any, boolean>
local is_our_class = setmetatable({}, {
  __mode = "k",
  __index = function(known, class)
    known[class] = false
    for _, field in pairs(type(class) == "table" and class or {}) do
      if type(field) == "function" and is_ours(field) and debug.getinfo(field, "S").what ~= "C" then
        known[class] = true
      end
    end
    return known[class]
  end,
})

---@param owner any
---@param key any
---@param value any
local function note(owner, key, value)
  log[size + 1], log[size + 2], log[size + 3], size = owner, key, value, size + 3
end

---@param fields table
local function note_table(fields)
  for key, value in next, fields do
    log[size + 1], log[size + 2], log[size + 3], size = fields, key, value, size + 3
  end
  note(fields, TABLE, false)
end
jit.off(note_table) -- see library.lua on `pairs`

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
    local class = getmetatable(value)
    if not (class and is_our_class[class]) or generator.kind.test(value) then note_table(value) end
  elseif newest[value] then
    note(false, false, newest[value])
  elseif reach_of[value] then
    random_state = random_state or random.state()
    for index = 1, reach_of[value].upvalues do
      note(value, index, (select(2, debug.getupvalue(value, index))))
    end
    for _, name in ipairs(reach_of[value].globals) do
      note(false, false, rawget(_G, name))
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

--- Keeps a hook's or a policy's memory, but not yet those of the hooks inside it.
---@param memory ddprt.Memory
function rollback.keep_memory(memory)
  if not is_recording or seen[memory] then return end
  seen[memory] = true
  note_table(memory)
  note_table(memory.inner)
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
  size, seen, random_state = 0, {}, nil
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

local STANDARD = { "bit", "coroutine", "debug", "ffi", "io", "jit", "math", "os", "package", "string", "table" }

--- Call it before a run, when its modules are loaded.
function rollback.note_libraries()
  for _, name in ipairs(STANDARD) do
    is_library[package.loaded[name]] = true
  end
  for name, module in pairs(package.loaded) do
    if type(module) == "table" and (tostring(name) .. "."):find "^ddprt%." then is_library[module] = true end
  end
end

return rollback

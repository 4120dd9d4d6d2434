--- All that a job's functions can reach through upvalues, fields and globals, and what each thing held at the start.
--- Each has a name, such as hook.cache[1], which it also has when the script runs again.
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local generator = require "ddprt.ffi.generator"
local modules = require "ddprt.checkpoint.modules"
local newest = require("ddprt.watch.loads").newest
local paths = require "ddprt.checkpoint.paths"
local reflection = require "ddprt.script.reflection"
local sharded = require "ddprt.sharded"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local graph = {}

--- A "holder" has fields or upvalues that may change. The contents of "numbers" are filled in place. A "foreign" thing
--- may change in a way that no checkpoint holds. A "fixed" one can only be referred to.
---@alias ddprt.ReachedKind "holder"|"numbers"|"foreign"|"fixed"

---@class ddprt.Reached: ddprt.Place
---@field object any
---@field kind ddprt.ReachedKind
---@field start any a holder's fields, or else a mark of its contents
---@field checksum string? of a read-only tensor
---@field is_globals boolean? if its object is the set of the names that stand for globals
---@field is_nameless boolean? if it lies under a key that has no name itself

---@class ddprt.Graph
---@field list ddprt.Reached[] breadth first
---@field by_object table<any, ddprt.Reached?>
---@field globals ddprt.Reached a holder of those that the functions name

local IS_PLAIN = { ["nil"] = true, string = true, number = true, boolean = true }

---@param thing any
---@return boolean
function graph.is_plain(thing)
  return IS_PLAIN[type(thing)] or false
end

---@param thing any
---@return boolean
function graph.is_plain_table(thing)
  return type(thing) == "table" and not getmetatable(thing)
end

---@param callee function
---@return table<string, any>
local function upvalues_of(callee)
  local upvalues = {}
  for index = 1, debug.getinfo(callee, "u").nups do
    local name, held = debug.getupvalue(callee, index)
    upvalues[name ~= "" and name or tostring(index)] = held
  end
  return upvalues
end

--- What a holder holds now. Only the result for a function or the globals is a copy.
---@param reached ddprt.Reached
---@return table
function graph.fields(reached)
  local object = reached.object
  if type(object) == "function" then return upvalues_of(object) end
  if not reached.is_globals then return object end
  local globals = {}
  for name in pairs(object) do
    globals[name] = rawget(_G, name)
  end
  return globals
end

--- Returns false if a function has no such upvalue.
---@param reached ddprt.Reached a holder
---@param key any
---@param held any
---@return boolean
function graph.set(reached, key, held)
  local object = reached.object
  if type(object) == "table" then
    rawset(reached.is_globals and _G or object, key, held)
    return true
  end
  for index = 1, debug.getinfo(object, "u").nups do
    local name = debug.getupvalue(object, index)
    if (name ~= "" and name or tostring(index)) == key then return debug.setupvalue(object, index, held) ~= nil end
  end
  return false
end

--- A text that changes when the contents of "numbers" or of a "foreign" thing do. nil where there is nothing to watch.
---@param object any
---@param is_saved table<any, boolean> the storages that checkpoints hold anyway
---@return string?
function graph.mark(object, is_saved)
  if value.is(object) then object = object._data end -- false until a parameter is drawn
  if tensor.is(object) then
    local place = storage.placement(object)
    return place and not is_saved[place] and not storage.why_read_only(object) and storage.digest(object) or nil
  elseif generator.kind.test(object) then
    return ("%.17g %d"):format(generator.state(object).key, generator.state(object).draws)
  elseif type(object) == "cdata" then
    return storage.digest_of_array(object)
  elseif io.type(object) == "file" then
    return tostring((object:seek()))
  end
end

--- What one of ddprt's or Lua's own functions and objects holds of the user's: a data set's tensors, a built-in's
--- arguments, or an iterator's file or coroutine. A user's function that lies deeper is listed by its order.
---@param object any
---@param is_passed table<any, boolean> libraries, and what earlier calls have looked through
---@return table
local function insides_of(object, is_passed)
  if dataset.kind.test(object) then
    return { inputs = object._inputs, labels = object._labels, rows = object._rows, transform = object._transform }
  end
  local recipe, insides, count = builtin.recipes[object], {}, 0
  for place, argument in pairs(recipe and recipe.arguments or {}) do
    insides[place] = argument
  end
  local things = { (recipe or type(object) == "function") and object or nil }
  for _, thing in ipairs(things) do -- which grows
    local fields = type(thing) == "function" and upvalues_of(thing) or thing
    for _, key in ipairs(check.sorted_keys(fields)) do
      local held = graph.is_plain(key) and not is_passed[fields[key]] and fields[key]
      local is_function = type(held) == "function"
      local is_iterated = thing == object and (type(held) == "thread" or io.type(held))
      if is_iterated or is_function and not reflection.is_built_in(held) then
        count = count + 1
        insides["#" .. count] = held
      elseif is_function or type(held) == "table" and not getmetatable(held) then
        things[#things + 1], is_passed[held] = held, true
      end
    end
  end
  return insides
end

---@param object any
---@param is_library table<any, boolean>
---@return ddprt.ReachedKind
local function kind_of(object, is_library)
  if tensor.is(object) or value.is(object) or generator.kind.test(object) or sharded.is(object) then
    return "numbers"
  elseif type(object) == "function" then
    return reflection.is_built_in(object) and "fixed" or "holder"
  elseif type(object) ~= "table" then
    return "foreign"
  end
  local is_closed = is_library[object] or builtin.recipes[object] or reflection.is_our_object(object)
  return is_closed and not modules.is(object) and "fixed" or "holder"
end

--- A holder's fields at the start. Under --watch, a policy's table gets the functions of the file that was reloaded.
---@param reached ddprt.Reached
---@param earlier ddprt.Reached?
---@return table
local function start_of(reached, earlier)
  local start, now = {}, graph.fields(reached)
  for key, held in next, earlier and earlier.start or now do
    start[key] = held
  end
  for _, key in ipairs(earlier and { "on_start", "on_gradients", "on_weights", "on_step", "on_finish" } or {}) do
    start[key] = rawget(now, key)
  end
  return start
end

--- The entries whose key has a name, or is the tensor of a parameter that has, in an order that every run has.
---@param entries { parent: ddprt.Reached, key: any, held: any, label: string? }[] whose keys are objects
---@param list ddprt.Reached[]
---@param by_object table<any, ddprt.Reached?>
---@return table[]
local function label_keys(entries, list, by_object)
  local by_memory, labelled = {}, {}
  local function memory_of(t)
    return tensor.is(t) and ("%d %d"):format(select(2, storage.placement(t)))
  end
  for _, reached in ipairs(#entries > 0 and list or {}) do
    if value.is(reached.object) and reached.object._data then by_memory[memory_of(reached.object._data)] = reached end
  end
  for _, entry in ipairs(entries) do
    local named = not entry.label and (by_object[entry.key] or by_memory[memory_of(entry.key)])
    if named and not named.is_nameless then
      entry.label, labelled[#labelled + 1] = paths.of(named), entry
    end
  end
  table.sort(labelled, function(a, b)
    return paths.of(a.parent) .. a.label < paths.of(b.parent) .. b.label
  end)
  return labelled
end

--- Walks from the roots, in their order.
---@param roots { [1]: string, [2]: any }[]
---@param is_saved table<any, boolean> the storages that checkpoints hold anyway
---@param earlier ddprt.Graph? from before a reload, whose things keep their start
---@return ddprt.Graph
function graph.new(roots, is_saved, earlier)
  local list, by_object, is_library, is_passed, top = {}, {}, reflection.libraries(), reflection.libraries(), {}
  local before, names, under_objects, visited = earlier and earlier.by_object or {}, {}, {}, 0
  local function reach(object, parent, key)
    if IS_PLAIN[type(object)] or by_object[object] then return end
    local reached = { object = object, kind = kind_of(object, is_library), parent = parent, key = key }
    reached.is_nameless = parent.is_nameless
    by_object[object], list[#list + 1] = reached, reached
  end
  local function reach_fields(fields, parent)
    local keys = {}
    for key, held in next, fields do
      if not IS_PLAIN[type(key)] then
        table.insert(under_objects, { parent = parent, key = key, held = held })
      elseif not IS_PLAIN[type(held)] then
        keys[key] = true
      end
    end
    for _, key in ipairs(check.sorted_keys(keys)) do
      reach(fields[key], parent, key)
    end
  end
  local function visit(reached)
    local object, old = reached.object, before[reached.object]
    if newest[object] then -- a stand-in for a watched function, which must have the same name without --watch
      return reach(newest[object], reached.parent, reached.key)
    elseif reached.kind == "holder" then
      reached.start = start_of(reached, old)
      reach_fields(reached.start, reached)
      if type(object) == "function" then reflection.add_names(object, names) end
      if type(object) == "table" and not modules.is(object) then
        reach(debug.getmetatable(object), reached, "(metatable)")
      end
    elseif reached.kind == "fixed" then
      reach_fields(insides_of(object, is_passed), reached)
    else
      reached.start = (old or { start = graph.mark(object, is_saved) }).start
    end
  end
  local function visit_the_rest()
    while visited < #list do
      visited = visited + 1
      visit(list[visited])
    end
  end
  local function reach_under_objects()
    local labelled, count = label_keys(under_objects, list, by_object), #list
    for _, entry in ipairs(labelled) do
      reach(entry.key, entry.parent, "key " .. entry.label)
      reach(entry.held, entry.parent, entry.label)
    end
    for _, entry in ipairs(#list == count and under_objects or {}) do
      reach(entry.held, { parent = entry.parent.parent, key = entry.parent.key, is_nameless = true }, "?")
    end
  end
  for _, root in ipairs(roots) do
    reach(root[2], top, root[1])
    visit_the_rest()
  end

  local globals = { object = {}, kind = "holder", parent = top, key = "_G", start = {}, is_globals = true }
  repeat -- a global's functions name further globals
    local count = #list
    for _, name in ipairs(check.sorted_keys(names)) do
      if not globals.object[name] then
        globals.object[name], globals.start[name] = true, rawget(_G, name)
        if earlier and earlier.globals.object[name] then globals.start[name] = earlier.globals.start[name] end
        reach(globals.start[name], globals, name)
      end
    end
    visit_the_rest()
    if #list == count then reach_under_objects() end
  until #list == count
  list[#list + 1] = globals
  return { list = list, by_object = by_object, globals = globals }
end

return graph

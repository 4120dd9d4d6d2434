--- The one walk over users' code: all that some functions reach through upvalues, fields and globals, and what each
--- thing held at the start. Each thing has a name, such as hook.cache[1], which it also has when the script runs again.
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local declare = require "ddprt.declare"
local generator = require "ddprt.ffi.generator"
local modules = require "ddprt.checkpoint.modules"
local next = require("ddprt.base.next").standard
local pairs = require "ddprt.base.pairs"
local paths = require "ddprt.checkpoint.paths"
local reflection = require "ddprt.script.reflection"
local sharded = require "ddprt.sharded"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local graph = {}

--- A "holder" is a user's table or function, whose fields or upvalues may change. "numbers" are tensors and generators,
--- which a resume fills in place. A "foreign" thing, such as a coroutine, may change in a way that no checkpoint holds.
--- A "fixed" thing is ddprt's or Lua's own.
---@alias ddprt.ReachedKind "holder"|"numbers"|"foreign"|"fixed"

---@class ddprt.Reached: ddprt.KeyPath
---@field object any
---@field kind ddprt.ReachedKind
---@field start table the fields that the walk found in a holder, or what a fixed thing holds of the user's
---@field digest string? of the contents of other things, once `graph.note_digests` has taken it
---@field is_globals boolean? whether its object is the set of the globals' names
---@field is_nameless boolean? whether it lies under a key that has no name itself

---@class ddprt.Graph
---@field list ddprt.Reached[] breadth first; the last is `globals`
---@field by_object table<any, ddprt.Reached?>
---@field globals ddprt.Reached its object has every string in the functions' code, since any may name a global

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

--- The values of a function's upvalues, and their indices, by name.
---@param callee function
---@return table<string, any>
---@return table<string, integer>
function graph.upvalues(callee)
  local values, indices = {}, {}
  for index = 1, debug.getinfo(callee, "u").nups do
    local name, held = debug.getupvalue(callee, index)
    name = name ~= "" and name or tostring(index)
    values[name], indices[name] = held, index
  end
  return values, indices
end

--- What a holder holds now. For a table that is the table itself.
---@param reached ddprt.Reached
---@return table
function graph.fields(reached)
  if type(reached.object) == "function" then return (graph.upvalues(reached.object)) end
  if not reached.is_globals then return reached.object end
  local globals = {}
  for name in pairs(reached.object) do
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
  if type(object) == "table" then return rawset(reached.is_globals and _G or object, key, held) ~= nil end
  local index = select(2, graph.upvalues(object))[key]
  return index ~= nil and debug.setupvalue(object, index, held) ~= nil
end

--- A text that changes when the contents of "numbers" or of a "foreign" thing do; nil if they need no watching.
---@param object any
---@param is_saved table<any, boolean> the storages that checkpoints hold anyway
---@return string?
function graph.digest(object, is_saved)
  if value.is(object) then object = object._data end -- false until a parameter is drawn
  if tensor.is(object) then
    local owner = storage.placement(object)
    return owner and not is_saved[owner] and not storage.why_read_only(object) and storage.digest(object) or nil
  elseif generator.kind.test(object) then
    return ("%.17g %d"):format(generator.state(object).key, generator.state(object).draws)
  elseif type(object) == "cdata" then
    return storage.digest_of_array(object)
  elseif io.type(object) == "file" then
    return tostring((object:seek()))
  end
end

--- Reads every tensor, unless an earlier graph has its digest.
---@param self ddprt.Graph
---@param is_saved table<any, boolean> the storages that checkpoints hold anyway
---@param earlier ddprt.Graph?
---@return ddprt.Graph self
function graph.note_digests(self, is_saved, earlier)
  for _, reached in ipairs(self.list) do
    local old = earlier and earlier.by_object[reached.object]
    reached.digest = old and old.digest or not old and graph.digest(reached.object, is_saved) or nil
  end
  return self
end

--- What a fixed thing holds of the user's: a data set's tensors, the arguments of a hook, policy or optimizer, or an
--- iterator's file or coroutine. A user's function that a built-in function has captured is named by its order.
---@param object any
---@param is_visited table<any, boolean> the libraries, and what earlier calls have looked through
---@return table
local function users_parts(object, is_visited)
  if dataset.kind.test(object) then
    if object._windows then return { tokens = object._windows:summary(), rows = object._rows } end
    return { inputs = object._inputs, labels = object._labels, rows = object._rows, transform = object._transform }
  end
  local made, count = declare.made(object), 0
  local parts = made and reflection.arguments_of(made) or {}
  local things = {} -- it grows while the loop runs
  if made and made.role ~= "policy" then
    things[1] = reflection.is_users(made.body) and {} or { made.body }
  elseif made or type(object) == "function" or declare.is_constructor(object) then
    things[1] = object
  end
  for _, thing in ipairs(things) do
    local fields = type(thing) == "function" and graph.upvalues(thing) or thing
    for _, key in ipairs(check.sorted_keys(fields)) do
      local held = graph.is_plain(key) and not is_visited[fields[key]] and fields[key]
      while declare.made(held) and not reflection.stands_for[held] do
        held = held.body
      end
      local is_iterated = thing == object and (type(held) == "thread" or io.type(held))
      if is_iterated or reflection.stands_for[held] or reflection.is_users(held) then
        count = count + 1
        parts["#" .. count] = held
      elseif type(held) == "function" or graph.is_plain_table(held) then
        things[#things + 1], is_visited[held] = held, true
      end
    end
  end
  return parts
end

---@param object any
---@param is_library table<any, boolean>
---@return ddprt.ReachedKind
local function kind_of(object, is_library)
  if tensor.is(object) or value.is(object) or generator.kind.test(object) or sharded.is(object) then
    return "numbers"
  elseif type(object) == "function" then
    return reflection.is_users(object) and "holder" or "fixed"
  elseif type(object) ~= "table" then
    return "foreign"
  end
  return (is_library[object] or reflection.is_our_object(object)) and not modules.is(object) and "fixed" or "holder"
end

--- A copy of a holder's fields at the start. After --watch has refilled a policy's table, its new functions count.
---@param reached ddprt.Reached
---@param earlier ddprt.Reached?
---@return table
local function start_of(reached, earlier)
  local start, now = {}, graph.fields(reached)
  for key, held in next, earlier and earlier.start or now do
    start[key] = held
  end
  if earlier then
    for _, key in ipairs(declare.POLICY_FUNCTIONS) do
      start[key] = rawget(now, key)
    end
  end
  return start
end

--- Returns the entries whose key has a name, or is the tensor of a parameter that has, in an order that every run has.
---@param entries { parent: ddprt.Reached, key: any, held: any, label: string? }[] whose keys are objects
---@param list ddprt.Reached[]
---@param by_object table<any, ddprt.Reached?>
---@return table[]
local function label_keys(entries, list, by_object)
  local by_address, labelled = {}, {}
  local function address_of(t)
    return tensor.is(t) and ("%d %d"):format(select(2, storage.placement(t)))
  end
  for _, reached in ipairs(list) do
    if value.is(reached.object) and reached.object._data then by_address[address_of(reached.object._data)] = reached end
  end
  for _, entry in ipairs(entries) do
    local named = not entry.label and (by_object[entry.key] or by_address[address_of(entry.key)])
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
---@param roots { [1]: string, [2]: any }[] each with its name
---@param earlier ddprt.Graph? whose holders keep their start
---@param left_out table<any, any>? has the things not to visit as its keys
---@return ddprt.Graph
function graph.new(roots, earlier, left_out)
  local list, by_object, is_library, is_visited, top = {}, {}, reflection.libraries(), reflection.libraries(), {}
  local before, names, under_objects, visited = earlier and earlier.by_object or {}, {}, {}, 0
  local function reach(object, parent, key)
    if IS_PLAIN[type(object)] or by_object[object] or left_out and left_out[object] then return end
    local watched = reflection.stands_for[object]
    if watched then -- things have the same names with and without --watch
      reach(watched, parent, key)
      by_object[object] = by_object[watched]
      return
    end
    local reached = { object = object, kind = kind_of(object, is_library), parent = parent, key = key, start = {} }
    reached.is_nameless = parent.is_nameless
    by_object[object], list[#list + 1] = reached, reached
  end
  local function visit(reached)
    local object, keys = reached.object, {}
    if reached.kind == "holder" then reached.start = start_of(reached, before[object]) end
    if reached.kind == "fixed" then reached.start = users_parts(object, is_visited) end
    for key, held in next, reached.start do
      if not IS_PLAIN[type(key)] then
        table.insert(under_objects, { parent = reached, key = key, held = held })
      elseif not IS_PLAIN[type(held)] then
        keys[key] = true
      end
    end
    for _, key in ipairs(check.sorted_keys(keys)) do
      reach(reached.start[key], reached, key)
    end
    if reached.kind ~= "holder" or modules.is(object) then return end
    if type(object) == "function" then return reflection.add_names(object, names) end
    reach(debug.getmetatable(object), reached, "(metatable)")
  end
  local function visit_the_rest()
    while visited < #list do
      visited = visited + 1
      visit(list[visited])
    end
  end
  local function reach_under_objects()
    local count = #list
    for _, entry in ipairs(label_keys(under_objects, list, by_object)) do
      reach(entry.key, entry.parent, "key " .. entry.label)
      reach(entry.held, entry.parent, entry.label)
    end
    if #list > count then return end -- what is new may give further keys a name
    for _, entry in ipairs(under_objects) do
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
    if #list == count and under_objects[1] then reach_under_objects() end
  until #list == count
  list[#list + 1] = globals
  return { list = list, by_object = by_object, globals = globals }
end

return graph

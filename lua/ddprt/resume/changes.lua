--- Finds what differs from a graph's start, and puts it in a form that a checkpoint can hold.
local graphs = require "ddprt.checkpoint.graph"
local kind_of = require("ddprt.checkpoint.tree").kind_of
local lists = require "ddprt.resume.lists"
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

local changes = {}

--- The keys of each field are the graph's names.
---@class ddprt.SavedUpvalues
---@field changed table<string, table> the fields or upvalues of a holder that differ from the start
---@field numbers table<string, any> tensors and generators that were there at the start
---@field known table<string, table> wherever the tree has one of these tables, it stands for the thing of that name

--- The name that stands for nil, and the keys that stand for a table's metatable and for a key that is an object.
local NIL, METATABLE, OBJECT_KEY = "(nil)", "\0metatable", "\0key "
changes.NIL, changes.METATABLE, changes.OBJECT_KEY = NIL, METATABLE, OBJECT_KEY

local UNDER_OBJECT = "something under a key that is an object"
local FOREIGN = { thread = "a coroutine", cdata = "cdata", userdata = "a file that is being read" }

--- A larger tensor that has not changed is not saved for the sake of a view of it.
local MOST_ELEMENTS = 2 ^ 20

local is_plain_table = graphs.is_plain_table

--- The plain tables that lie in `root`, and all that they hold which is no plain value.
---@param root table?
---@return table<any, boolean>
function changes.held_by(root)
  local found, tables = { [root or false] = true }, { root }
  for _, fields in ipairs(tables) do -- the list grows while the loop runs
    for _, held in pairs(fields) do
      if not (graphs.is_plain(held) or found[held]) then
        found[held], tables[#tables + 1] = true, is_plain_table(held) and held or nil
      end
    end
  end
  return found
end

---@param a any
---@param b any
---@return boolean
local function is_same(a, b)
  return rawequal(a, b) or type(a) == "number" and type(b) == "number" and a ~= a and b ~= b
end

--- The keys whose values differ from the start.
---@param start table
---@param now table
---@return any[]
local function changed_keys(start, now)
  local keys = {}
  for key, held in next, now do
    if not is_same(held, start[key]) then keys[#keys + 1] = key end
  end
  for key in next, start do
    if rawget(now, key) == nil then keys[#keys + 1] = key end
  end
  return keys
end

--- Whether a "foreign" thing has changed since the start.
---@param reached ddprt.Reached
---@return boolean
local function has_changed(reached)
  local object = reached.object
  if type(object) == "thread" then return coroutine.status(object) == "dead" or debug.getinfo(object, 0) ~= nil end
  if graphs.digest(object, {}) == reached.digest then return false end
  return type(object) == "cdata" or io.type(object) == "file" and object:read(0) ~= nil -- writing a log changes nothing
end

--- The state of one save.
---@class ddprt.UpvalueWriter
---@field graph ddprt.Graph
---@field is_in_tree table<any, boolean> what the rest of the checkpoint has
---@field saved ddprt.SavedUpvalues
---@field copies table<table, table>
---@field viewed table<any, boolean> storages
---@field shards table<any, boolean> storages, of which a checkpoint can hold no other view
local Writer = {}
Writer.__index = Writer

---@param name string
---@return table
function Writer:stand_in(name)
  self.saved.known[name] = self.saved.known[name] or {}
  return self.saved.known[name]
end

---@param thing any
function Writer:note_shards(thing)
  if not sharded.is(thing) then return end
  for _, shard in ipairs(thing:shards()) do
    self.shards[storage.placement(shard.tensor) or false] = true
  end
end

--- Why a checkpoint cannot hold all of a value; nil if it can.
---@param root any
---@return string?
function Writer:obstacle(root)
  local things, seen = { root }, {}
  for _, thing in ipairs(things) do -- the list grows while the loop runs
    local reached, kind = self.graph.by_object[thing], kind_of(thing)
    if reached and reached.is_nameless then return UNDER_OBJECT end
    if not (reached or graphs.is_plain(thing) or seen[thing] or self.is_in_tree[thing]) then
      seen[thing] = true
      self:note_shards(thing)
      if kind == "tensor" and not storage.placement(thing) then return "a tensor that has been closed" end
      if kind == "tensor" and self.shards[storage.placement(thing)] then return "a view of a sharded tensor" end
      if type(thing) ~= "table" and not kind then
        return "a new " .. (type(thing) == "thread" and "coroutine" or io.type(thing) and "file" or type(thing))
      end
      if value.is(thing) then return "a value of a forward pass; keep its tensor():clone()" end
      if modules.is(thing) or not kind and reflection.is_our_object(thing) then return "a new object of ddprt's" end
      if kind == "table" or not kind then
        things[#things + 1] = debug.getmetatable(thing)
        for key, held in next, thing do
          if not self:key_for(key) then return "a table with a new object as a key" end
          things[#things + 1] = not graphs.is_plain(held) and held or nil
        end
      end
    end
  end
end

--- The key that the checkpoint has for a table's key; nil for an object with no name.
---@param key any
---@return any
function Writer:key_for(key)
  if graphs.is_plain(key) then return key == false and OBJECT_KEY or key end
  local reached = self.graph.by_object[key]
  return reached and not reached.is_nameless and OBJECT_KEY .. paths.of(reached) or nil
end

--- What the tree has in place of a value that has no obstacle.
---@param root any
---@return any
function Writer:encode(root)
  local unfilled = {}
  local function encode(thing)
    if thing == nil then return self:stand_in(NIL) end
    if graphs.is_plain(thing) then return thing end
    local reached = self.graph.by_object[thing]
    if reached then return self:stand_in(paths.of(reached)) end
    if tensor.is(thing) then self.viewed[storage.placement(thing)] = true end
    if self.is_in_tree[thing] or (kind_of(thing) or "table") ~= "table" then return thing end
    if not self.copies[thing] then
      self.copies[thing], unfilled[#unfilled + 1] = {}, thing
    end
    return self.copies[thing]
  end
  local encoded = encode(root)
  for _, fields in ipairs(unfilled) do -- the list grows while the loop runs
    local copy, class = self.copies[fields], debug.getmetatable(fields)
    copy[METATABLE] = class and encode(class)
    for key, held in next, fields do
      copy[self:key_for(key)] = encode(held)
    end
  end
  return encoded
end

---@param reached ddprt.Reached a holder
---@param lost table<string, string> gets why, by name
function Writer:add_changes(reached, lost)
  local now = graphs.fields(reached)
  for _, key in ipairs(changed_keys(reached.start, now)) do
    local held, saved_key = rawget(now, key), not reached.is_nameless and self:key_for(key)
    local why = not saved_key and UNDER_OBJECT or self:obstacle(held)
    if why then
      lost[paths.of(graphs.is_plain(key) and { parent = reached, key = key } or reached)] = why
    else
      local name = paths.of(reached)
      self.saved.changed[name] = self.saved.changed[name] or {}
      self.saved.changed[name][saved_key] = self:encode(held)
    end
  end
end

--- Whether the checkpoint needs these "numbers": they have changed, or something that it holds refers to them.
---@param reached ddprt.Reached
---@param numbers any
---@param digest string?
---@return boolean
function Writer:needs(reached, numbers, digest)
  if digest ~= reached.digest or self.is_in_tree[numbers] or sharded.is(numbers) then return true end
  return tensor.is(numbers) and self.viewed[storage.placement(numbers)] and numbers:numel() <= MOST_ELEMENTS
end

--- Every rank saves the tensors that any rank needs, so that a resume on another rank count can take their mean.
---@param is_saved table<any, boolean>
---@param lost table<string, string> gets why, by name
---@param is_alone boolean? whether this rank saves only what it needs itself
function Writer:add_numbers(is_saved, lost, is_alone)
  local savable, needed = {}, {}
  for _, reached in ipairs(self.graph.list) do
    local numbers = value.is(reached.object) and reached.object._data or reached.object
    local digest = reached.kind == "numbers" and graphs.digest(reached.object, is_saved)
    local is_shard = tensor.is(numbers) and self.shards[storage.placement(numbers)]
    if digest and not is_shard or sharded.is(numbers) and not is_saved[numbers] then
      local name, is_needed = paths.of(reached), self:needs(reached, numbers, digest or nil)
      if reached.is_nameless then
        lost[name] = is_needed and UNDER_OBJECT or nil
      else
        savable[name], needed[#needed + 1] = numbers, is_needed and name or nil
      end
    end
  end
  for _, name in ipairs(is_alone and needed or lists.union(needed)) do
    self.saved.numbers[name] = savable[name]
  end
end

--- Also returns the names of what cannot be saved, each with the reason. Every rank calls it, unless `is_alone`.
---@param graph ddprt.Graph
---@param tree table the rest of the checkpoint
---@param is_saved table<any, boolean> the storages and sharded tensors that checkpoints hold anyway
---@param is_of_state table<any, boolean> the tables that a resume refills whole, if the tree still has them
---@param is_alone boolean?
---@return ddprt.SavedUpvalues
---@return table<string, string> lost
function changes.of(graph, tree, is_saved, is_of_state, is_alone)
  local saved, lost, is_in_tree = { changed = {}, numbers = {}, known = {} }, {}, changes.held_by(tree)
  local fields = { graph = graph, is_in_tree = is_in_tree, saved = saved, copies = {}, viewed = {}, shards = {} }
  local writer = setmetatable(fields, Writer)
  for thing in pairs(is_in_tree) do
    writer:note_shards(thing)
    if tensor.is(thing) then writer.viewed[storage.placement(thing) or false] = true end
  end
  local is_refilled = {}
  for _, reached in ipairs(graph.list) do
    local object = reached.object
    writer:note_shards(object)
    if is_plain_table(object) and is_in_tree[object] then
      is_refilled[reached] = is_of_state[object]
      if not is_of_state[object] then saved.known[paths.of(reached)] = object end -- a hook has put it in its state
    end
  end
  for _, reached in ipairs(graph.list) do
    if reached.kind == "holder" and not is_refilled[reached] then
      writer:add_changes(reached, lost)
    elseif reached.kind == "foreign" and has_changed(reached) then
      lost[paths.of(reached)] = FOREIGN[type(reached.object)]
    end
  end
  writer:add_numbers(is_saved, lost, is_alone)
  return saved, lost
end

--- The names of all that has changed in a graph, but for the upvalues and globals that `is_kept` picks.
---@param graph ddprt.Graph
---@param is_saved table<any, boolean> the storages that checkpoints hold anyway
---@param is_kept fun(reached: ddprt.Reached, key: any): boolean
---@return string[]
function changes.names(graph, is_saved, is_kept)
  local names = {}
  for _, reached in ipairs(graph.list) do
    local digest = reached.kind == "numbers" and graphs.digest(reached.object, is_saved)
    if digest and digest ~= reached.digest or reached.kind == "foreign" and has_changed(reached) then
      names[#names + 1] = paths.of(reached)
    elseif reached.kind == "holder" then
      for _, key in ipairs(changed_keys(reached.start, graphs.fields(reached))) do
        local is_variable = reached.is_globals or type(reached.object) == "function"
        if not is_variable then
          names[#names + 1] = paths.of(reached)
        elseif not is_kept(reached, key) then
          names[#names + 1] = paths.of { parent = reached, key = key }
        end
      end
    end
  end
  return names
end

return changes

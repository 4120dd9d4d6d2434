--- Saves and restores what training has changed outside `state`. Only what differs from the start is saved, so a data
--- set costs nothing, and a setting that the user has edited between two resumes takes its new value.
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"
local generator = require "ddprt.ffi.generator"
local graphs = require "ddprt.resume.graph"
local kind_of = require("ddprt.checkpoint.tree").kind_of
local modules = require "ddprt.checkpoint.modules"
local paths = require "ddprt.checkpoint.paths"
local sharded = require "ddprt.sharded"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local texts = require "ddprt.ffi.comm_texts"
local value = require "ddprt.nn.value"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

--- All by the names of ddprt.Graph.
---@class ddprt.SavedUpvalues
---@field changed table<string, table> the fields or upvalues of a holder that differ from the start
---@field numbers table<string, any> tensors and generators that were there at the start
---@field known table<string, table> wherever the tree has one of these tables, it stands for the thing of that name

--- The name that stands for nil, and the keys that stand for a table's metatable and for a key that is an object.
local NIL, METATABLE, OBJECT_KEY = "(nil)", "\0metatable", "\0key "

local UNDER_OBJECT = "something under a key that is an object"

--- A larger tensor that has not changed is not saved for the sake of a view of it.
local MOST_ELEMENTS = 2 ^ 20

---@class ddprt.Upvalues
---@field package parts ddprt.Parts
---@field package graph ddprt.Graph
---@field package is_saved table<any, boolean> the storages and sharded tensors that checkpoints hold anyway
---@field package is_of_state table<any, boolean> what the job's `state` held at the start; a resume refills its tables
---@field package data_code table<string, function?> the data's functions and transforms
local Upvalues = {}
Upvalues.__index = Upvalues

---@param thing any
---@return boolean
local function is_plain_table(thing)
  return type(thing) == "table" and not getmetatable(thing)
end

--- The plain tables that lie in `root`, and all that they hold which is no plain value.
---@param root table?
---@return table<any, boolean>
local function contents_of(root)
  local found, tables = { [root or false] = true }, { root }
  for _, fields in ipairs(tables) do -- which grows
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

--- Whether a thing that no checkpoint can hold is no longer as it was.
---@param reached ddprt.Reached
---@return boolean
local function has_moved(reached)
  local object = reached.object
  if type(object) == "thread" then return coroutine.status(object) == "dead" or debug.getinfo(object, 0) ~= nil end
  if graphs.mark(object, {}) == reached.start then return false end
  return type(object) == "cdata" or io.type(object) == "file" and object:read(0) ~= nil -- a log is no state
end

--- One save's work.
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

--- Why a checkpoint cannot hold all of a value; nil if it can.
---@param root any
---@return string?
function Writer:obstacle(root)
  local things, seen = { root }, {}
  for _, thing in ipairs(things) do -- which grows
    local reached, kind = self.graph.by_object[thing], kind_of(thing)
    if reached and reached.is_nameless then return UNDER_OBJECT end
    if not (reached or graphs.is_plain(thing) or seen[thing] or self.is_in_tree[thing]) then
      seen[thing] = true
      if kind == "tensor" and not storage.placement(thing) then return "a tensor that has been closed" end
      if kind == "tensor" and self.shards[storage.placement(thing)] then return "a view of a sharded tensor" end
      if type(thing) ~= "table" and not kind then
        return "a new " .. (type(thing) == "thread" and "coroutine" or io.type(thing) and "file" or type(thing))
      end
      if value.is(thing) then return "a value of a forward pass; keep its tensor():clone()" end
      if modules.is(thing) or not kind and graphs.is_our_object(thing) then return "a new object of ddprt's" end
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

--- nil for an object with no name.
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
  for _, fields in ipairs(unfilled) do -- which grows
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

--- Whether the tree must have these "numbers": if they changed, or so that what refers to them still does.
---@param reached ddprt.Reached
---@param numbers any
---@param mark string?
---@return boolean
function Writer:needs(reached, numbers, mark)
  if mark ~= reached.start or self.is_in_tree[numbers] or sharded.is(numbers) then return true end
  return tensor.is(numbers) and self.viewed[storage.placement(numbers)] and numbers:numel() <= MOST_ELEMENTS
end

--- What one rank needs, all save, so that another rank count can take their mean.
---@param is_saved table<any, boolean>
---@param lost table<string, string> gets why, by name
function Writer:add_numbers(is_saved, lost)
  local savable, needed = {}, {}
  for _, reached in ipairs(self.graph.list) do
    local numbers = value.is(reached.object) and reached.object._data or reached.object
    local mark = reached.kind == "numbers" and graphs.mark(reached.object, is_saved)
    local is_shard = tensor.is(numbers) and self.shards[storage.placement(numbers)]
    if mark and not is_shard or sharded.is(numbers) and not is_saved[numbers] then
      local name, is_needed = paths.of(reached), self:needs(reached, numbers, mark or nil)
      if reached.is_nameless then
        lost[name] = is_needed and UNDER_OBJECT or nil
      else
        savable[name], needed[#needed + 1] = numbers, is_needed and name .. "\n" or nil
      end
    end
  end
  local all = texts.allgather(comm.world(), "the run's checkpoints", table.concat(needed))
  for name in table.concat(all):gmatch "(.-)\n" do
    self.saved.numbers[name] = savable[name]
  end
end

--- Returns the changes, and the names of those that cannot be held, each with the reason. Every rank calls it.
---@param tree table the rest of the checkpoint
---@return ddprt.SavedUpvalues
---@return table<string, string> lost
function Upvalues:changes(tree)
  local saved, lost = { changed = {}, numbers = {}, known = {} }, {}
  local is_in_tree = contents_of(tree)
  local fields = { graph = self.graph, is_in_tree = is_in_tree, saved = saved, copies = {}, viewed = {}, shards = {} }
  local writer = setmetatable(fields, Writer)
  for _, things in ipairs { is_in_tree, self.graph.by_object } do
    for thing in pairs(things) do
      for _, shard in ipairs(sharded.is(thing) and thing:shards() or {}) do
        writer.shards[storage.placement(shard.tensor) or false] = true
      end
      if things == is_in_tree and tensor.is(thing) then writer.viewed[storage.placement(thing) or false] = true end
    end
  end
  for _, reached in ipairs(self.graph.list) do
    local object = reached.object
    if is_plain_table(object) and is_in_tree[object] and not self.is_of_state[object] then
      saved.known[paths.of(reached)] = object -- a hook has put it in its state
    end
  end
  for _, reached in ipairs(self.graph.list) do
    if reached.kind == "holder" and not (self.is_of_state[reached.object] and is_plain_table(reached.object)) then
      writer:add_changes(reached, lost)
    elseif reached.kind == "foreign" and has_moved(reached) then
      local kinds = { thread = "a coroutine", cdata = "cdata" }
      lost[paths.of(reached)] = kinds[type(reached.object)] or "a file that is being read"
    end
  end
  writer:add_numbers(self.is_saved, lost)
  return saved, lost
end

---@param self ddprt.Upvalues
---@return table<string, ddprt.Reached?>
local function by_name(self)
  local named = {}
  for _, reached in ipairs(self.graph.list) do
    if not reached.is_nameless then named[paths.of(reached)] = reached end
  end
  return named
end

--- What a load is to fill in place.
---@param names table<string, boolean> those of the saved `numbers`
---@return table<string, any>
function Upvalues:targets(names)
  local targets, named = {}, next(names) and by_name(self) or {}
  local outer = generator.enter { step = 0, name = "resume" } -- drawing a parameter must not use up a script's stream
  for name in pairs(names) do
    local reached = named[name]
    local object = reached and reached.kind == "numbers" and reached.object or nil
    targets[name] = value.is(object) and value.data(object) or object
    if value.is(object) then value.mark_loaded(object) end
  end
  generator.enter(outer)
  return targets
end

--- Puts the things themselves in place of their stand-ins, in all of a loaded tree.
---@param tree table
---@param meanings table<table, { object: any }>
---@param named table<string, ddprt.Reached?>
---@param is_live table<any, any> tables that were not loaded
local function resolve(tree, meanings, named, is_live)
  local tables, seen = { tree }, { [tree] = true }
  for _, fields in ipairs(tables) do -- which grows
    local object_keys = {}
    for key, held in next, fields do
      if meanings[held] then
        fields[key] = meanings[held].object
      elseif is_plain_table(held) and not (seen[held] or is_live[held]) then
        tables[#tables + 1], seen[held] = held, true
      end
      if type(key) == "string" and key:sub(1, #OBJECT_KEY) == OBJECT_KEY then table.insert(object_keys, key) end
    end
    for _, key in ipairs(object_keys) do
      local reached = key == OBJECT_KEY and { object = false } or named[key:sub(#OBJECT_KEY + 1)]
      if reached then fields[reached.object] = fields[key] end
      fields[key] = nil
    end
  end
  for _, fields in ipairs(tables) do
    local class = fields[METATABLE]
    fields[METATABLE] = nil
    setmetatable(fields, class)
  end
end

--- Applies a loaded tree's `upvalues`. Returns the names that this job does not have.
---@param tree table
---@return string[]
function Upvalues:restore(tree)
  local saved = tree.upvalues --[[@as ddprt.SavedUpvalues]]
  if not (next(saved.changed) or next(saved.known) or next(saved.numbers)) then return {} end
  local named, meanings, missing = by_name(self), {}, {}
  local removal = saved.known[NIL]
  for name, stand_in in pairs(saved.known) do
    if name ~= NIL and not named[name] then missing[name] = true end
    meanings[stand_in] = name ~= NIL and (named[name] or not next(stand_in) and {}) or nil
  end
  for name in pairs(saved.numbers) do
    if not (named[name] and named[name].kind == "numbers") then missing[name] = true end
  end
  saved.known = {}
  resolve(tree, meanings, named, self.graph.by_object)
  for name, changes in pairs(saved.changed) do
    local reached = named[name]
    for key, held in pairs(changes) do
      if held == removal then held = nil end
      if not (reached and reached.kind == "holder" and graphs.set(reached, key, held)) then
        missing[graphs.is_plain(key) and paths.of { parent = { path = name }, key = key } or name] = true
      end
    end
  end
  return check.sorted_keys(missing)
end

--- The checksums that the tensors which a root reaches had at the start.
---@param root string
---@return table<string, string> by name
function Upvalues:first_checksums(root)
  local checksums = {}
  for _, reached in ipairs(self.graph.list) do
    local object = reached.object
    if tensor.is(object) and not reached.is_nameless and paths.keys(reached)[1] == root then
      reached.checksum = reached.checksum or reached.start or storage.why_read_only(object) and storage.digest(object)
      checksums[paths.of(reached)] = reached.checksum
    end
  end
  return checksums
end

---@param set any
---@return function?
local function code_of(set)
  return type(set) == "function" and set or set and set._transform or nil
end

--- Takes note of what the job's functions reach. What it knew before keeps its start.
function Upvalues:survey()
  local job, engine = self.parts.job, self.parts.engine
  local data = job.data or {}
  local roots = {
    { "state", job.state },
    { "model", job.model },
    { "data", self.data_code },
    { "loss", job.loss },
    { "lr", job.lr },
    { "optimizer", job.optimizer },
    { "hook", job.hook },
    { "policy", job.policy },
    { "run", engine.run },
    { "buckets", engine.run.buckets },
  }
  self.data_code.train, self.data_code.test = code_of(data.train), code_of(data.test)
  self.graph = graphs.new(roots, self.is_saved, self.graph)
end

--- Call it before anything is restored, and before the policy starts.
---@param parts ddprt.Parts
---@return ddprt.Upvalues
return function(parts)
  local is_saved = {}
  for _, held in pairs(modules.contents(parts.job.model)) do
    is_saved[
      tensor.is(held) and storage.placement(held --[[@as ddprt.Tensor]]) or held
    ] = true
  end
  for _, contents in ipairs(parts.engine.contents) do
    is_saved[storage.placement(contents.buffer) or false] = true
  end
  local fields = { parts = parts, is_saved = is_saved, is_of_state = contents_of(parts.job.state), data_code = {} }
  local self = setmetatable(fields, Upvalues)
  self:survey()
  return self
end

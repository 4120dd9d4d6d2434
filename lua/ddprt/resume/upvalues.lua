--- Saves and restores what training has changed outside `state`. Only what differs from the start is saved, so a data
--- set costs nothing, and a setting that the user has edited between two resumes takes its new value.
local changes = require "ddprt.resume.changes"
local check = require "ddprt.base.check"
local generator = require "ddprt.ffi.generator"
local graphs = require "ddprt.checkpoint.graph"
local identity = require "ddprt.resume.identity"
local modules = require "ddprt.checkpoint.modules"
local next = require("ddprt.base.next").standard
local pairs = require "ddprt.base.pairs"
local paths = require "ddprt.checkpoint.paths"
local reflection = require "ddprt.script.reflection"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local NIL, METATABLE, OBJECT_KEY = changes.NIL, changes.METATABLE, changes.OBJECT_KEY

---@class ddprt.Upvalues
---@field package parts ddprt.Parts
---@field package graph ddprt.Graph
---@field package loop ddprt.Graph? of the first function that a user's loop gave to `trainer:step`
---@field package is_saved table<any, boolean> the storages and sharded tensors that checkpoints hold anyway
---@field package is_of_state table<any, boolean> what the job's `state` held at the start; a resume refills its tables
---@field package read_only table<ddprt.Tensor, string?> the checksums of mapped files, once a save has needed them
---@field package data_code table<string, function?> the data's functions and transforms
local Upvalues = {}
Upvalues.__index = Upvalues

local OF_LOOP = "the loop's own; keep it in the job's `state` if later steps depend on it"

--- Notes what a user's forward function reaches, after its first step. A loop usually makes that function anew in each
--- turn, so what changes in the first one from then on is what lasts from turn to turn. A resume cannot restore that,
--- since the loop has run a part of its turn before it gives the function.
---@param forward function
function Upvalues:note_step(forward)
  if self.loop then return end
  ---@type table<any, any>
  local left_out = setmetatable({}, { __index = self.graph.by_object })
  for _, own in pairs(self.parts.random_state.generators or {}) do
    left_out[own] = true
  end
  self.loop = graphs.note_digests(graphs.new({ { "step", forward } }, nil, left_out), self.is_saved)
end

--- Adds what has changed in the loop's graph, and is not saved through one of the job's functions.
---@param self ddprt.Upvalues
---@param lost table<string, string>
local function add_lost_of_loop(self, lost)
  local is_shared = {}
  for _, reached in ipairs(self.graph.list) do
    for index = 1, reflection.is_users(reached.object) and debug.getinfo(reached.object, "u").nups or 0 do
      is_shared[debug.upvalueid(reached.object, index)] = true
    end
  end
  local function is_kept(reached, name)
    if reached.is_globals then return self.graph.globals.object[name] end
    return is_shared[debug.upvalueid(reached.object, select(2, graphs.upvalues(reached.object))[name])]
  end
  for _, name in ipairs(changes.names(self.loop, self.is_saved, is_kept)) do
    lost[name] = OF_LOOP
  end
end

--- Returns the changes, and the names of those that cannot be held, each with the reason. Every rank calls it.
---@param tree table the rest of the checkpoint
---@param is_alone boolean? whether the other ranks may not be calling it
---@return ddprt.SavedUpvalues
---@return table<string, string> lost
function Upvalues:changes(tree, is_alone)
  local saved, lost = changes.of(self.graph, tree, self.is_saved, self.is_of_state, is_alone)
  if self.loop then add_lost_of_loop(self, lost) end
  return saved, lost
end

--- Identifies one of the job's values, as it was at the start.
---@param of any
---@return ddprt.Identity
function Upvalues:identify(of)
  return identity.of(of, self.graph, self.is_of_state)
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

--- The tensors and generators that a load is to fill in place.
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
  for _, fields in ipairs(tables) do -- the list grows while the loop runs
    local object_keys = {}
    for key, held in next, fields do
      if meanings[held] then
        fields[key] = meanings[held].object
      elseif graphs.is_plain_table(held) and not (seen[held] or is_live[held]) then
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
  for name, fields in pairs(saved.changed) do
    local reached = named[name]
    for key, held in pairs(fields) do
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
      self.read_only[object] = self.read_only[object] or storage.why_read_only(object) and storage.digest(object)
      checksums[paths.of(reached)] = reached.digest or self.read_only[object]
    end
  end
  return checksums
end

--- Walks from the job's functions. After a reload, what the last walk found keeps its start.
function Upvalues:walk()
  local job, engine = self.parts.job, self.parts.engine
  for _, tensors in ipairs(engine.tensors) do -- a host's weights may have had no memory at the last walk
    self.is_saved[storage.placement(tensors.buffer) or false] = true
    self.is_saved[storage.placement(tensors.weights) or false] = true
  end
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
  self.graph = graphs.note_digests(graphs.new(roots, self.graph), self.is_saved, self.graph)
end

--- Call it before anything is restored, and before the policy starts.
---@param parts ddprt.Parts
---@return ddprt.Upvalues
return function(parts)
  local is_saved = {}
  for _, held in pairs(parts.job.model and modules.tensors_of(parts.job.model) or {}) do
    local key = tensor.is(held) and storage.placement(held --[[@as ddprt.Tensor]]) or held
    is_saved[key] = true
  end
  local is_of_state = changes.held_by(parts.job.state)
  local fields = { parts = parts, is_saved = is_saved, is_of_state = is_of_state, read_only = {}, data_code = {} }
  for name, set in pairs(parts.job.data or {}) do
    fields.data_code[name] = type(set) == "function" and set or set._transform or nil
  end
  local self = setmetatable(fields, Upvalues)
  self:walk()
  return self
end

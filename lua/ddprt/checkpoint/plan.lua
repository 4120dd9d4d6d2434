--- Works out the tree that this rank is to get from the saving ranks' indexes, before anything is allocated.
--- On the same rank count that is its own tree again; on another, the ranks' trees are merged.
local paths = require "ddprt.checkpoint.paths"
local show = require "ddprt.show"

local plan = {}

--- A value of the loaded tree. The same slot may lie at several key paths.
---@class ddprt.Slot: ddprt.KeyPath
---@field kind string
---@field nodes ddprt.Node[] what it is made from; of tensors, several means their mean
---@field children table<ddprt.Key, ddprt.Slot|false>? false where one is left out
---@field base ddprt.Slot? of a view
---@field targets any[]? what `into` has for it
---@field value any
---@field view ddprt.Tensor? of its base's value
---@field copies any[]? a view's targets that are other memory
---@field is_dropped any whether a communicator is left out

--- For an entry that cannot be merged: "first" takes that of the first rank which had one, and nil refuses it.
---@alias ddprt.Settle fun(keys: ddprt.Key[], is_absent_on_first: boolean?): "first"|"drop"|nil

---@class ddprt.LoadOptions
---@field into any
---@field subtree ddprt.Key[]? the keys that lead to the only part to load
---@field needed ddprt.Key[]? what the root must have
---@field skip? fun(keys: ddprt.Key[]): boolean? whether to leave out an entry of the top two levels
---@field settle? ddprt.Settle

---@class ddprt.Plan
---@field stored ddprt.Stored
---@field comm ddprt.Comm
---@field options ddprt.LoadOptions
---@field is_resized boolean
---@field slots ddprt.Slot[]
---@field root ddprt.Slot|false
---@field root_path ddprt.KeyPath
local Plan = {}
Plan.__index = Plan

local IS_FLOAT = { f32 = true, f16 = true, bf16 = true, f64 = true }

---@param node ddprt.Node?
---@return ddprt.Node?
local function resolve(node)
  return node and node.kind == "alias" and node.base or node
end

--- A text that is the same for equal tensors, since those are stored once.
---@param node ddprt.Node
---@return string
local function contents_of(node)
  if node.kind == "tensor" then return ("%d:%d"):format(node.file, node.offset) end
  node.contents = node.contents or node.text:match "^%S+ %S+ %S+ %S+ %S+ ?(.*)"
  return node.contents
end

--- Returns the tensors to take the mean of, or nil and what differs.
---@param nodes ddprt.Node[]
---@return ddprt.Node[]?
---@return string?
local function merge_tensors(nodes)
  local first, is_equal, terms, is_counted = nodes[1], true, {}, {}
  for _, node in ipairs(nodes) do
    if node.dtype ~= first.dtype or table.concat(node.shape, " ") ~= table.concat(first.shape, " ") then
      return nil, "had another shape or dtype on some"
    end
    is_equal = is_equal and contents_of(node) == contents_of(first)
    local owner = node.members or node -- all members of a group list the one sharded tensor
    if not is_counted[owner] then table.insert(terms, node) end
    is_counted[owner] = true
  end
  if is_equal then return { first } end
  if IS_FLOAT[first.dtype] then return terms end
  return nil, "is a tensor of integers that differed"
end

--- Returns what a slot is made from, or nil and why the ranks' entries cannot be merged.
---@param nodes ddprt.Node[] of the ranks that have one
---@param ranks integer how many should
---@return ddprt.Node[]?
---@return string?
local function merge(nodes, ranks)
  local first = nodes[1]
  if #nodes < ranks and first.kind ~= "sharded" then return nil, "was there only on some" end
  if #nodes == 1 then return nodes end
  for _, node in ipairs(nodes) do
    if node.kind ~= first.kind then return nil, "differed" end
    if node.slot ~= first.slot then return nil, "was the same object as another entry only on some" end
  end
  if first.kind == "tensor" or first.kind == "sharded" then return merge_tensors(nodes) end
  for _, node in ipairs(nodes) do
    local is_same = node.text == first.text or first.kind == "comm"
    if first.kind == "view" then is_same = node.text:match " .*" == first.text:match " .*" end
    if first.kind == "generator" and first.state.kind == "per_rank" then is_same = node.state.kind == "per_rank" end
    if not is_same then return nil, "differed" end
  end
  return nodes
end

--- Asks the caller what to do with an entry that cannot be merged, and raises if it does not say.
---@param at ddprt.KeyPath
---@param why string
---@return "first"|"drop"
function Plan:settle(at, why)
  local choice = self.options.settle and self.options.settle(paths.keys(at), at.is_absent_on_first)
  if choice then return choice end
  local saved, loading = show.counted(self.stored.manifest.ranks, "rank"), show.counted(self.comm.size, "rank")
  error(("it was saved on %s and cannot be loaded on %s: %s %s"):format(saved, loading, paths.of(at), why), 0)
end

--- Only the top two levels can be skipped, since listing deeper keys would take quadratic time.
---@param at ddprt.KeyPath
---@return boolean
function Plan:skips(at)
  local above = at.parent and at.parent.parent
  return self.options.skip ~= nil and not (above and above.parent) and self.options.skip(paths.keys(at)) or false
end

--- Returns the slot for the ranks' entries at one key path; false if it is left out.
---@param nodes ddprt.Node[]
---@param ranks integer
---@param at ddprt.KeyPath
---@return ddprt.Slot|false
function Plan:add(nodes, ranks, at)
  local merged, why = merge(nodes, ranks)
  if not merged then
    if self:settle(at, assert(why)) == "drop" then return false end
    nodes = { nodes[1] }
  end
  if nodes[1].slot ~= nil then return nodes[1].slot end
  local slot = { parent = at.parent, key = at.key, kind = nodes[1].kind, nodes = merged or nodes }
  if slot.kind == "view" then
    local bases = {}
    for index, node in ipairs(nodes) do
      bases[index] = node.base
    end
    slot.base = self:add(bases, #bases, bases[1].parent and bases[1] or at)
    if not slot.base then return false end
  end
  for _, node in ipairs(nodes) do
    node.slot = slot
  end
  table.insert(self.slots, slot)
  return slot
end

---@param self ddprt.Plan
---@param slot ddprt.Slot a table or a handle
local function add_children(self, slot)
  slot.children = {}
  for _, parent in ipairs(slot.nodes) do
    for _, key in ipairs(parent.keys) do
      if slot.children[key] == nil then
        local at, nodes = { parent = slot, key = key, is_absent_on_first = parent ~= slot.nodes[1] }, {}
        for _, each in ipairs(slot.nodes) do
          nodes[#nodes + 1] = resolve(each.children[key])
        end
        slot.children[key] = not self:skips(at) and self:add(nodes, #slot.nodes, at)
      end
    end
  end
end

--- The entries that the saving ranks from `first` to `last` have at a key path.
---@param self ddprt.Plan
---@param keys ddprt.Key[]
---@param first integer
---@param last integer
---@return ddprt.Node[]
local function nodes_at(self, keys, first, last)
  local nodes = {}
  for rank = first, last do
    local node = self.stored:index(rank)[1] ---@type ddprt.Node?
    for _, key in ipairs(keys) do
      node = resolve(node and node.children and node.children[key])
    end
    nodes[#nodes + 1] = node
  end
  return nodes
end

--- A slot for a sharded tensor that only other ranks had, at a key path where this one wants a part of it.
---@param at ddprt.KeyPath
---@return ddprt.Slot|false
function Plan:borrow(at)
  local nodes = nodes_at(self, paths.keys(at), 0, self.stored.manifest.ranks - 1)
  return #nodes > 0 and nodes[1].kind == "sharded" and self:add(nodes, #nodes, at)
end

---@param stored ddprt.Stored
---@param comm ddprt.Comm
---@param options ddprt.LoadOptions
---@return ddprt.Plan
function plan.new(stored, comm, options)
  local ranks, at = stored.manifest.ranks, paths.at(options.subtree or {})
  local self = setmetatable({ stored = stored, comm = comm, options = options, slots = {} }, Plan)
  self.root_path, self.is_resized = at, ranks ~= comm.size
  local first, last = self.is_resized and 0 or comm.rank, self.is_resized and ranks - 1 or comm.rank
  local nodes = nodes_at(self, options.subtree or {}, first, last)
  if #nodes == 0 then paths.refuse(at, "is not in the checkpoint") end
  self.root = self:add(nodes, last - first + 1, at)
  for _, slot in ipairs(self.slots) do -- the list grows while the loop runs
    if slot.nodes[1].children then add_children(self, slot) end
  end
  return self
end

return plan

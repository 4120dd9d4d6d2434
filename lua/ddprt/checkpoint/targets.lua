--- Matches what `into` holds with a plan's slots, and refuses what does not fit.
local check = require "ddprt.base.check"
local generator = require "ddprt.ffi.generator"
local modules = require "ddprt.checkpoint.modules"
local paths = require "ddprt.checkpoint.paths"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local tree = require "ddprt.checkpoint.tree"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local targets = {}

local HOLDS_ELEMENTS = { tensor = true, view = true, sharded = true }
local NOUNS = {
  value = "a plain value",
  string = "a string",
  table = "a table",
  handle = "a handle",
  tensor = "a tensor",
  view = "a tensor",
  sharded = "a sharded tensor",
  generator = "a generator",
  comm = "a communicator",
}

---@class ddprt.Target: ddprt.KeyPath
---@field parent ddprt.Target|ddprt.KeyPath|nil
---@field value any
---@field slot ddprt.Slot|false|nil nil if this rank's tree has nothing there

--- The slot of the table at a key path, which is made if this rank's tree has none.
---@param plan ddprt.Plan
---@param item ddprt.Target
---@return ddprt.Slot
local function table_at(plan, item)
  if not item.slot then
    item.slot = { parent = item.parent, key = item.key, kind = "table", nodes = {}, children = {} }
    table_at(plan, item.parent --[[@as ddprt.Target]]).children[item.key] = item.slot
    table.insert(plan.slots, item.slot)
  end
  return item.slot --[[@as ddprt.Slot]]
end

---@param item ddprt.Target
---@param slot ddprt.Slot
---@param filled table<string, ddprt.Slot> by the addresses that they fill
local function expect_fit(item, slot, filled)
  local target, node = item.value, slot.nodes[1]
  local wanted = target:dtype() .. " " .. tensor.show_shape(target:shape())
  local held = node.dtype .. " " .. tensor.show_shape(node.shape)
  if wanted ~= held then paths.refuse(item, "is %s in the checkpoint, but %s here", held, wanted) end
  for _, part in ipairs(tensor.is(target) and { { tensor = target } } or target:shards()) do
    local why = storage.why_read_only(part.tensor)
    if why then paths.refuse(item, "cannot be filled: %s", why) end
    local _, first, stop = storage.placement(part.tensor)
    local range = ("%d %d"):format(first, stop)
    if stop > first and slot.kind ~= "view" then
      if (filled[range] or slot) ~= slot then
        paths.refuse(item, "and %s are one tensor here, but two in the checkpoint", paths.of(filled[range]))
      end
      filled[range] = slot
    end
  end
end

---@param plan ddprt.Plan
---@param item ddprt.Target
---@param kind string
---@param filled table<string, ddprt.Slot>
local function attach(plan, item, kind, filled)
  local slot = item.slot
  if not slot then
    if kind == "comm" then return end
    slot = kind == "sharded" and plan:borrow(item)
    if not slot then return paths.refuse(item, "is not in the checkpoint") end
    table_at(plan, item.parent --[[@as ddprt.Target]]).children[item.key] = slot
  end
  if slot.kind ~= kind and not (HOLDS_ELEMENTS[kind] and HOLDS_ELEMENTS[slot.kind]) then
    paths.refuse(item, "is %s in the checkpoint, but %s here", NOUNS[slot.kind], NOUNS[kind])
  end
  if HOLDS_ELEMENTS[kind] then expect_fit(item, slot, filled) end
  if kind == "generator" and generator.state(item.value).kind ~= slot.nodes[1].state.kind then
    paths.refuse(item, "is a %s generator in the checkpoint, but not here", slot.nodes[1].state.kind)
  end
  slot.targets = slot.targets or {}
  if not rawequal(slot.targets[1], item.value) then table.insert(slot.targets, item.value) end
end

--- The fields of a table or module in `into`.
---@param item ddprt.Target
---@return table
local function fields_of(item)
  local slot = item.slot
  if slot and slot.kind ~= "table" and slot.kind ~= "handle" then
    paths.refuse(item, "is %s in the checkpoint, but a table here", NOUNS[slot.kind])
  end
  if not modules.is(item.value) then return item.value end
  local tensors = modules.tensors_of(item.value)
  if not slot then return tensors end
  for _, name in ipairs(check.sorted_keys(slot.children)) do
    if not tensors[name] then
      paths.refuse({ parent = item, key = name }, "is in the checkpoint, but not in this model")
    end
  end
  slot.targets = { item.value }
  return tensors
end

--- Gives the slots their targets: the tensors, sharded tensors, generators, modules and communicators of `into`.
---@param plan ddprt.Plan
---@param into any
function targets.match(plan, into)
  local queue = { { parent = plan.root_path.parent, key = plan.root_path.key, value = into, slot = plan.root } }
  local seen, filled = {}, {}
  for _, item in ipairs(queue) do -- the list grows while the loop runs
    local kind = item.slot ~= false and tree.kind_of(item.value)
    if kind == "table" then
      local met = seen[item.value] or {} -- the slots that this table has been matched with
      local fields = met[item.slot or "none"] and {} or fields_of(item)
      seen[item.value], met[item.slot or "none"] = met, true
      for _, key in ipairs(check.sorted_keys(fields)) do
        local child = { parent = item, key = key, value = fields[key], slot = item.slot and item.slot.children[key] }
        if not (child.slot == nil and plan:skips(child)) then queue[#queue + 1] = child end
      end
    elseif HOLDS_ELEMENTS[kind] or kind == "generator" or kind == "comm" then
      attach(plan, item, kind --[[@as string]], filled)
    elseif kind == nil and type(item.value) == "table" then
      paths.refuse(item, "is a table with a metatable, which cannot be filled")
    end
  end
end

return targets

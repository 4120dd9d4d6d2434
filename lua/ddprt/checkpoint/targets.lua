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

---@class ddprt.Wish: ddprt.Place
---@field parent ddprt.Wish|ddprt.Place|nil
---@field value any
---@field slot ddprt.Slot|false|nil nil if this rank's tree has nothing there

--- The slot of the table at a place, which is made if this rank's tree has none.
---@param plan ddprt.Plan
---@param wish ddprt.Wish
---@return ddprt.Slot
local function table_at(plan, wish)
  if not wish.slot then
    wish.slot = { parent = wish.parent, key = wish.key, kind = "table", nodes = {}, children = {} }
    table_at(plan, wish.parent --[[@as ddprt.Wish]]).children[wish.key] = wish.slot
    table.insert(plan.slots, wish.slot)
  end
  return wish.slot --[[@as ddprt.Slot]]
end

---@param wish ddprt.Wish
---@param slot ddprt.Slot
---@param filled table<string, ddprt.Slot> by the memory that they go to
local function expect_fit(wish, slot, filled)
  local target, node = wish.value, slot.nodes[1]
  local wanted = target:dtype() .. " " .. tensor.show_shape(target:shape())
  local held = node.dtype .. " " .. tensor.show_shape(node.shape)
  if wanted ~= held then paths.refuse(wish, "is %s in the checkpoint, but %s here", held, wanted) end
  for _, part in ipairs(tensor.is(target) and { { tensor = target } } or target:shards()) do
    local why = storage.why_read_only(part.tensor)
    if why then paths.refuse(wish, "cannot be filled: %s", why) end
    local _, first, stop = storage.placement(part.tensor)
    local memory = ("%d %d"):format(first, stop)
    if stop > first and slot.kind ~= "view" then
      if (filled[memory] or slot) ~= slot then
        paths.refuse(wish, "and %s are one tensor here, but two in the checkpoint", paths.of(filled[memory]))
      end
      filled[memory] = slot
    end
  end
end

---@param plan ddprt.Plan
---@param wish ddprt.Wish
---@param kind string
---@param filled table<string, ddprt.Slot>
local function attach(plan, wish, kind, filled)
  local slot = wish.slot
  if not slot then
    if kind == "comm" then return end
    slot = kind == "sharded" and plan:borrow(wish)
    if not slot then return paths.refuse(wish, "is not in the checkpoint") end
    table_at(plan, wish.parent --[[@as ddprt.Wish]]).children[wish.key] = slot
  end
  if slot.kind ~= kind and not (HOLDS_ELEMENTS[kind] and HOLDS_ELEMENTS[slot.kind]) then
    paths.refuse(wish, "is %s in the checkpoint, but %s here", NOUNS[slot.kind], NOUNS[kind])
  end
  if HOLDS_ELEMENTS[kind] then expect_fit(wish, slot, filled) end
  if kind == "generator" and generator.state(wish.value).kind ~= slot.nodes[1].state.kind then
    paths.refuse(wish, "is a %s generator in the checkpoint, but not here", slot.nodes[1].state.kind)
  end
  slot.targets = slot.targets or {}
  if not rawequal(slot.targets[1], wish.value) then table.insert(slot.targets, wish.value) end
end

--- The fields of a table or module in `into`.
---@param wish ddprt.Wish
---@return table
local function fields_of(wish)
  local slot = wish.slot
  if slot and slot.kind ~= "table" and slot.kind ~= "handle" then
    paths.refuse(wish, "is %s in the checkpoint, but a table here", NOUNS[slot.kind])
  end
  if not modules.is(wish.value) then return wish.value end
  local contents = modules.contents(wish.value)
  for _, name in ipairs(check.sorted_keys(slot and slot.children or {})) do
    if not contents[name] then
      paths.refuse({ parent = wish, key = name }, "is in the checkpoint, but not in this model")
    end
  end
  if slot then slot.targets = { wish.value } end
  return contents
end

--- Gives the slots their targets: the tensors, sharded tensors, generators, modules and communicators of `into`.
---@param plan ddprt.Plan
---@param into any
function targets.match(plan, into)
  local wishes = { { parent = plan.place.parent, key = plan.place.key, value = into, slot = plan.root } }
  local seen, filled = {}, {}
  for _, wish in ipairs(wishes) do -- which grows
    local kind = wish.slot ~= false and tree.kind_of(wish.value)
    if kind == "table" then
      local met = seen[wish.value] or {} -- with which slots
      local fields = met[wish.slot or "none"] and {} or fields_of(wish)
      seen[wish.value], met[wish.slot or "none"] = met, true
      for _, key in ipairs(check.sorted_keys(fields)) do
        local child = { parent = wish, key = key, value = fields[key], slot = wish.slot and wish.slot.children[key] }
        if not (child.slot == nil and plan:skips(child)) then wishes[#wishes + 1] = child end
      end
    elseif HOLDS_ELEMENTS[kind] or kind == "generator" or kind == "comm" then
      attach(plan, wish, kind --[[@as string]], filled)
    elseif kind == nil and type(wish.value) == "table" then
      paths.refuse(wish, "is a table with a metatable, which cannot be filled")
    end
  end
end

return targets

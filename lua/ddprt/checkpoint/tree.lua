--- Lists a tree's entries for saving: breadth first and by sorted key, so that equal trees give equal lists.
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local comm = require "ddprt.ffi.comm"
local generator = require "ddprt.ffi.generator"
local modules = require "ddprt.checkpoint.modules"
local paths = require "ddprt.checkpoint.paths"
local sharded = require "ddprt.sharded"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local tree = {}

--- Longer strings are stored as tensors are.
local LONGEST_INLINE = 256

local IS_PLAIN = { string = true, number = true, boolean = true }

local UNSAVEABLE = {
  table = "is a table with a metatable, which would be lost: keep its fields in a plain one",
  ["function"] = "is a function, which a checkpoint cannot hold: keep it in a local variable",
  thread = "is a coroutine, which a checkpoint cannot hold",
}

---@class ddprt.Entry: ddprt.KeyPath
---@field parent ddprt.Entry?
---@field number integer its index in the list
---@field kind string as in the index
---@field value any
---@field base ddprt.Entry? what an alias is, or what a view lies in
---@field offset number? a view's, in elements

--- The kind of a value in a tree; nil if it has none.
---@param value any
---@return string?
function tree.kind_of(value)
  if IS_PLAIN[type(value)] then return type(value) == "string" and #value > LONGEST_INLINE and "string" or "value" end
  if type(value) ~= "table" then return tensor.is(value) and "tensor" or nil end
  return (getmetatable(value) == nil or modules.is(value)) and "table"
    or sharded.is(value) and "sharded"
    or generator.kind.test(value) and "generator"
    or comm.kind.test(value) and "comm"
    or collective.is_handle(value) and "handle"
    or nil
end

--- The walk goes on after a problem, so that this rank still waits for the same handles as the others.
---@param root any
---@param results table<ddprt.Handle, table> of those that have been waited for
---@return ddprt.Entry[] entries
---@return ddprt.Handle[] pending
---@return string? problem
local function walk(root, results)
  local entries, seen, pending, problem = { { number = 1, value = root } }, {}, {}, nil
  local function complain(entry, text)
    problem = problem or paths.of(entry) .. " " .. text
  end
  local function add_fields(entry, fields)
    for _, key in ipairs(check.sorted_keys(fields)) do
      if IS_PLAIN[type(key)] then
        entries[#entries + 1] = { number = #entries + 1, parent = entry, key = key, value = fields[key] }
      else
        complain(entry, ("has %s as a key, but keys must be strings, numbers or booleans"):format(check.show(key)))
      end
    end
  end
  for _, entry in ipairs(entries) do
    local value, kind = entry.value, tree.kind_of(entry.value)
    entry.kind = kind
    if not kind then
      complain(entry, UNSAVEABLE[type(value)] or ("is a %s, which a checkpoint cannot hold"):format(type(value)))
    elseif seen[value] then
      entry.kind, entry.base = "alias", seen[value]
    elseif not IS_PLAIN[type(value)] and kind ~= "comm" then
      seen[value] = entry
      if kind == "table" then add_fields(entry, modules.is(value) and modules.tensors_of(value) or value) end
      if kind == "handle" then add_fields(entry, results[value] or {}) end
      if kind == "handle" and not results[value] then table.insert(pending, value) end
    end
  end
  return entries, pending, problem
end

---@class ddprt.Span
---@field entry ddprt.Entry
---@field tensor ddprt.Tensor
---@field first integer
---@field stop integer

--- Makes views of tensors whose memory overlaps: of one of them if it holds the rest, or else of a new entry that does.
---@param entries ddprt.Entry[]
---@param cluster ddprt.Span[] by their first addresses
---@param stop integer
local function share_base(entries, cluster, stop)
  local first, base = cluster[1].first, nil
  for index, span in ipairs(cluster) do
    if span.entry.kind == "sharded" then
      local other = cluster[index == 1 and 2 or 1].entry
      paths.refuse(other, "shares memory with a shard of %s: keep only the sharded tensor", paths.of(span.entry))
    end
    if not base and span.first == first and span.stop == stop and storage.is_contiguous(span.tensor) then
      base = span.entry
    end
  end
  local element_nbytes = tensor.nbytes(cluster[1].tensor) / cluster[1].tensor:numel()
  if not base then
    base = { number = #entries + 1, kind = "tensor", path = paths.of(cluster[1].entry) .. " (storage)" }
    base.value, entries[base.number] = storage.span(cluster[1].tensor, (stop - first) / element_nbytes), base
  end
  for _, span in ipairs(cluster) do
    if span.entry ~= base then
      span.entry.kind, span.entry.base, span.entry.offset = "view", base, (span.first - first) / element_nbytes
    end
  end
end

---@param entries ddprt.Entry[]
local function find_views(entries)
  local by_storage, lists = {}, {}
  local function add(entry, t)
    local key, first, stop = storage.placement(t)
    if not key then return paths.refuse(entry, "is a tensor that has been closed") end
    if stop == first then return end
    if not by_storage[key] then
      by_storage[key] = {}
      lists[#lists + 1] = by_storage[key]
    end
    table.insert(by_storage[key], { entry = entry, tensor = t, first = first, stop = stop })
  end
  for _, entry in ipairs(entries) do
    if entry.kind == "tensor" then add(entry, entry.value) end
    if entry.kind == "sharded" then
      for _, shard in ipairs(entry.value:shards()) do
        add(entry, shard.tensor)
      end
    end
  end
  local function is_before(a, b)
    return a.first < b.first or (a.first == b.first and a.entry.number < b.entry.number)
  end
  for _, spans in ipairs(lists) do
    table.sort(spans, is_before)
    local cluster, stop = {}, 0
    for index, span in ipairs(spans) do
      cluster[#cluster + 1], stop = span, math.max(stop, span.stop)
      if index == #spans or spans[index + 1].first >= stop then
        if #cluster > 1 then share_base(entries, cluster, stop) end
        cluster = {}
      end
    end
  end
end

--- Waits for the tree's handles, and raises if it holds what cannot be saved.
---@param root any
---@return ddprt.Entry[]
function tree.entries(root)
  local results = {}
  while true do
    local entries, pending, problem = walk(root, results)
    if #pending == 0 then
      if problem then error(problem, 0) end
      find_views(entries)
      return entries
    end
    for _, handle in ipairs(pending) do -- and walk again: completing a reduction changes its hook's state
      results[handle] = { result = handle:wait() }
    end
  end
end

return tree

--- Averages the optimizer's state over the ranks. A rank that has skipped steps may lack a part, which counts as zero.
local agreement = require "ddprt.sync.agreement"
local check = require "ddprt.base.check"
local dkjson = require "dkjson"
local tensor = require "ddprt.ffi.tensor"
local texts = require "ddprt.ffi.comm_texts"

local PURPOSE = "the comparison of the optimizer's state"

--- A number, in text so that it keeps every digit, or a float tensor's layout.
---@alias ddprt.StateLeaf { keys: (string|number)[], number: string?, layout: [integer[], string, string]? }

---@param fields table
---@param keys (string|number)[] that lead to it
---@param leaves ddprt.StateLeaf[]
---@param seen table<table, boolean>
---@return ddprt.StateLeaf[] leaves
local function list_leaves(fields, keys, leaves, seen)
  seen[fields] = true
  for _, key in ipairs(check.sorted_keys(fields)) do
    local path = { unpack(keys) }
    local value = fields[key] ---@type any
    path[#keys + 1] = key
    if type(key) ~= "string" and type(key) ~= "number" then value = false end -- it cannot be named to another rank
    if type(value) == "number" then
      table.insert(leaves, { keys = path, number = ("%.17g"):format(value) })
    elseif tensor.is(value) and tensor.is_float(value) then
      table.insert(leaves, { keys = path, layout = { value:shape(), value:dtype(), value:device() } })
    elseif type(value) == "table" and not getmetatable(value) and not seen[value] then
      list_leaves(value, path, leaves, seen)
    end
  end
  return leaves
end

--- Every rank's leaves, by path and in one order.
---@param world ddprt.Comm
---@param states table[]
---@return ddprt.StateLeaf[][]
local function gather_leaves(world, states)
  local by_path, ordered = {}, {}
  for _, text in ipairs(texts.allgather(world, PURPOSE, dkjson.encode(list_leaves(states, {}, {}, {})))) do
    for _, leaf in ipairs(dkjson.decode(text)) do
      local path = dkjson.encode { leaf.keys, leaf.layout or false }
      if not by_path[path] then
        by_path[path] = {}
        table.insert(ordered, by_path[path])
      end
      table.insert(by_path[path], leaf)
    end
  end
  return ordered
end

--- Counts of steps stay whole, and what the ranks agree on keeps its bits.
---@param leaves ddprt.StateLeaf[]
---@param ranks integer
---@return number
local function mean_number(leaves, ranks)
  local sum, is_whole, is_same = 0, true, #leaves == ranks
  for _, leaf in ipairs(leaves) do
    local number = assert(tonumber(leaf.number))
    sum, is_whole, is_same = sum + number, is_whole and number % 1 == 0, is_same and leaf.number == leaves[1].number
  end
  if is_same then return assert(tonumber(leaves[1].number)) end
  return is_whole and math.floor(sum / ranks + 0.5) or sum / ranks
end

--- The table that holds a leaf, made if need be, and its key there.
---@param states table[]
---@param keys (string|number)[]
---@return table
---@return string|number
local function parent_of(states, keys)
  local fields = states
  for depth = 1, #keys - 1 do
    fields[keys[depth]] = fields[keys[depth]] or {}
    fields = fields[keys[depth]]
  end
  return fields, keys[#keys]
end

--- Every rank calls it.
---@param world ddprt.Comm
---@param states table[] one for each bucket
return function(world, states)
  local tensors = {}
  for _, leaves in ipairs(gather_leaves(world, states)) do
    local layout, fields, key = leaves[1].layout, parent_of(states, leaves[1].keys)
    if layout then
      fields[key] = fields[key] or tensor.empty(unpack(layout)):fill(0)
      table.insert(tensors, fields[key])
    else
      fields[key] = mean_number(leaves, world.size)
    end
  end
  for index, differs in ipairs(agreement.differences(world, tensors, PURPOSE)) do
    if differs then
      local dense = world:allreduce(tensors[index]:clone(), "mean")
      tensors[index]:copy(dense)
      dense:close()
    end
  end
end

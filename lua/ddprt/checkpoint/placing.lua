--- Decides which rank writes each array, and where. Every rank works it out from the same lists, and gets the same.
local format_list = require("ddprt.checkpoint.index").format_list
local groups = require "ddprt.checkpoint.groups"
local header = require "ddprt.safetensors.header"
local paths = require "ddprt.checkpoint.paths"
local storage = require "ddprt.ffi.storage"

local placing = {}

--- A tensor, a shard or a long string, as it goes into a file.
---@class ddprt.Array
---@field name string
---@field dtype string
---@field shape integer[]
---@field contents ddprt.Tensor|string
---@field label string stands for all but its contents
---@field is_unique boolean? no other rank can have it

---@class ddprt.Location
---@field rank integer whose file it is in
---@field offset integer in that file's data
---@field nbytes integer
---@field holders integer[]
---@field order integer

--- What each shard of a sharded tensor is known by. Ranks that disagree about its layout give other labels.
---@param entry ddprt.Entry
---@param members string
---@return string[]
function placing.shard_labels(entry, members)
  local layout, labels = entry.value._layout, {}
  local words = { paths.of(entry), layout.dtype, format_list(layout.shape) }
  for _, block in ipairs(layout.blocks) do
    words[#words + 1] = block.rank .. format_list(block.offsets) .. format_list(block.sizes)
  end
  local whole = storage.digest(table.concat(words, " ") .. (members == "all" and "" or " of a group"))
  for index = 1, #layout.blocks do
    labels[index] = whole .. index
  end
  return labels
end

---@param name string
---@param contents any a tensor or a string
---@param label string?
---@return ddprt.Array
function placing.array_of(name, contents, label)
  local is_text = type(contents) == "string"
  local dtype, shape = is_text and "u8" or contents:dtype(), is_text and { #contents } or contents:shape()
  label = label or storage.digest(("%s %s %s"):format(name, dtype, format_list(shape)))
  return { name = name, dtype = dtype, shape = shape, contents = contents, label = label }
end

--- Lists what this rank holds. Gives each entry the labels of its arrays, and its communicator's members.
---@param entries table[]
---@param comm ddprt.Comm
---@return ddprt.Array[]
function placing.arrays_of(entries, comm)
  local arrays, name_members = {}, groups.namer(comm)
  for _, entry in ipairs(entries) do
    local value = entry.value
    if entry.kind == "tensor" or entry.kind == "string" then
      arrays[#arrays + 1] = placing.array_of(paths.of(entry), value)
      entry.labels = { arrays[#arrays].label }
    elseif entry.kind == "comm" then
      entry.members = name_members(value) or paths.refuse(entry, "is a communicator with ranks that are not saving")
    elseif entry.kind == "sharded" then
      entry.members, entry.ranks = name_members(value._layout.comm)
      if not entry.ranks then paths.refuse(entry, "is sharded over ranks that are not saving") end
      entry.labels = placing.shard_labels(entry, entry.members)
      for position, block in ipairs(value._layout.blocks) do
        if value._tensors[position] then
          local name = ("%s (shard %d at %s)"):format(paths.of(entry), position, format_list(block.offsets))
          arrays[#arrays + 1] = placing.array_of(name, value._tensors[position], entry.labels[position])
          arrays[#arrays].is_unique = entry.members == "all"
        end
      end
    end
  end
  return header.widest_first(arrays, function(array)
    return array.dtype
  end)
end

--- What this rank tells the others about its arrays.
---@param arrays ddprt.Array[]
---@param ranks integer
---@return string
function placing.offer(arrays, ranks)
  local lines = {}
  for index, array in ipairs(arrays) do
    local digest = (ranks == 1 or array.is_unique) and "-" or storage.digest(array.contents)
    lines[index] = ("%s %s %d\n"):format(array.label, digest, header.nbytes_of(array.dtype, array.shape))
  end
  return table.concat(lines)
end

--- Gives each array that several ranks hold to the one with the least to write so far, the largest first.
---@param locations ddprt.Location[] which it sorts
local function choose_writers(locations)
  table.sort(locations, function(a, b)
    if (#a.holders == 1) ~= (#b.holders == 1) then return #a.holders == 1 end
    return a.nbytes > b.nbytes or (a.nbytes == b.nbytes and a.order < b.order)
  end)
  local loads = {}
  for _, location in ipairs(locations) do
    for _, rank in ipairs(location.holders) do
      if (loads[rank] or 0) < (loads[location.rank] or 0) then location.rank = rank end
    end
    loads[location.rank] = (loads[location.rank] or 0) + location.nbytes
  end
end

--- Returns the location of each rank's arrays by label, rank 0's first. A file's arrays are in its rank's order.
---@param offers string[]
---@return table<string, ddprt.Location>[]
function placing.locate(offers)
  local locations, by_contents, by_rank, orders = {}, {}, {}, {}
  for index, offer in ipairs(offers) do
    by_rank[index], orders[index] = {}, {}
    for contents, label, nbytes in offer:gmatch "((%x+) %S+) (%d+)\n" do
      local location = by_contents[contents]
      if not location then
        location = { rank = index - 1, nbytes = tonumber(nbytes), holders = {}, order = #locations + 1 }
        by_contents[contents], locations[location.order] = location, location
      end
      table.insert(location.holders, index - 1)
      table.insert(orders[index], location)
      by_rank[index][label] = location
    end
  end
  choose_writers(locations)
  for index, order in ipairs(orders) do
    local offset = 0
    for _, location in ipairs(order) do
      if location.rank == index - 1 then
        location.offset, offset = offset, offset + location.nbytes
      end
    end
  end
  return by_rank
end

return placing

--- Decides which rank writes each array, and where. Every rank works it out from the same lists, and gets the same.
local format_list = require("ddprt.checkpoint.index").format_list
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

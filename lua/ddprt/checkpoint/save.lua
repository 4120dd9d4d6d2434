--- Saving: the ranks compare digests, write a file each, and rank 0 commits the manifest.
local environment = require "ddprt.checkpoint.environment"
local folders = require "ddprt.ffi.folders"
local header = require "ddprt.safetensors.header"
local index = require "ddprt.checkpoint.index"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local paths = require "ddprt.checkpoint.paths"
local placing = require "ddprt.checkpoint.placing"
local staging = require "ddprt.checkpoint.staging"
local storage = require "ddprt.ffi.storage"
local together = require "ddprt.checkpoint.together"
local tree = require "ddprt.checkpoint.tree"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

--- Small enough to stay in a core's cache between hashing and writing.
local CHUNK_NBYTES = 2 ^ 18

local PURPOSE = "checkpoint.save"

---@param entries table[]
---@param locations table<string, ddprt.Location>[]
---@param rank integer
local function locate_entries(entries, locations, rank)
  for _, entry in ipairs(entries) do
    entry.locations = entry.labels and {}
    for position, label in ipairs(entry.labels or {}) do
      local holder = entry.ranks and entry.ranks[entry.value._layout.blocks[position].rank + 1] or rank
      entry.locations[position] = locations[holder + 1][label]
        or paths.refuse(entry, "is sharded over rank %d too, which has it in another layout or not at all", holder)
    end
  end
end

--- Returns the file's entry in the manifest.
---@param folder string
---@param name string
---@param arrays ddprt.Array[] the last is the index
---@return string
local function write_file(folder, name, arrays)
  local path = folder .. "/" .. name
  local parts = { header.encode(path, arrays) } ---@type any[]
  for position, array in ipairs(arrays) do
    parts[position + 1] = array.contents
  end
  local nbytes, checksums = storage.write_file(path, parts, CHUNK_NBYTES)
  local file = { name = name, nbytes = nbytes, checksums = checksums }
  file.data_offset, file.index_offset = #parts[1], nbytes - #parts[#parts]
  return json.encode(file)
end

--- Returns the arrays that this rank is to write, with its index last.
---@param root any
---@param comm ddprt.Comm
---@return ddprt.Array[]
local function share_out(root, comm)
  local entries, arrays, text
  local locations = placing.locate(together.run(comm, PURPOSE, function()
    entries = tree.entries(root)
    arrays = placing.arrays_of(entries, comm)
    return placing.offer(arrays, comm.size)
  end))
  local first = together.run(comm, PURPOSE, function()
    locate_entries(entries, locations, comm.rank)
    text = index.encode(entries)
    return comm.rank == 0 and text or nil
  end)[1]
  local mine = {}
  for _, array in ipairs(arrays) do
    if locations[comm.rank + 1][array.label].rank == comm.rank then mine[#mine + 1] = array end
  end
  mine[#mine + 1] = placing.array_of("__index__", comm.rank == 0 and text or index.abridge(text, first))
  return mine
end

--- Every rank of `comm` calls it, and all raise if any fails. Rank 0's metadata goes into the manifest as JSON.
---@param folder string
---@param root any
---@param comm ddprt.Comm
---@param metadata table<string, any>?
return function(folder, root, comm, metadata)
  folder = together.folder(comm, PURPOSE, folder)
  local arrays = share_out(root, comm)
  local stage ---@type ddprt.Stage
  local generation, write_to = together
    .on_first(comm, PURPOSE, function()
      stage = staging.open(folder)
      return ("%d %s"):format(stage.generation, stage.write_to)
    end)
    :match "^(%d+) (.*)$"
  local ok, problem = pcall(function()
    local files = together.run(comm, PURPOSE, function()
      if not folders.type_of(write_to) then
        error(("%s is not there, though rank 0 has made it: all ranks must share the folder"):format(write_to), 0)
      end
      return write_file(write_to, staging.file_name(generation, comm.rank), arrays)
    end)
    together.on_first(comm, PURPOSE, function()
      stage:commit {
        ranks = comm.size,
        chunk_nbytes = CHUNK_NBYTES,
        files = json.decode("[" .. table.concat(files, ",") .. "]"),
        environment = environment.describe(),
        metadata = metadata and next(metadata) and metadata or nil,
      }
    end)
  end)
  if ok then return end
  together.on_first(comm, PURPOSE, function()
    pcall(stage.abandon, stage) -- the first failure is the one to report
  end)
  error(problem, 0)
end

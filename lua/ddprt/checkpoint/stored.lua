--- A checkpoint on the disk, as one process reads it. Whatever it returns has been checked against the checksums.
local blocks = require "ddprt.sharded.blocks"
local folders = require "ddprt.ffi.folders"
local header = require "ddprt.safetensors.header"
local index = require "ddprt.checkpoint.index"
local manifest = require "ddprt.checkpoint.manifest"
local pairs = require "ddprt.base.pairs"
local staging = require "ddprt.checkpoint.staging"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local together = require "ddprt.checkpoint.together"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local stored = {}

--- Each open file holds a descriptor and a chunk.
local MOST_OPEN = 128
local MOST_AVERAGED = 2 ^ 19

---@class ddprt.Stored
---@field folder string
---@field manifest ddprt.CheckpointManifest
---@field package sources table<integer, ddprt.CheckedFile>
---@field package open_count integer
---@field package indexes table<integer, ddprt.Node[]>
---@field package first_lines string[]?
local Stored = {}
Stored.__index = Stored

---@param folder string
---@return ddprt.Stored
function stored.open(folder)
  if not staging.examine(folder) then together.damaged("there is no checkpoint in %s", folder) end
  local fields = { folder = folder, manifest = manifest.read(folder), sources = {}, open_count = 0, indexes = {} }
  return setmetatable(fields, Stored)
end

function Stored:close()
  for _, source in pairs(self.sources) do
    source:close()
  end
  self.sources, self.open_count = {}, 0
end

--- The source lasts until the next call.
---@param self ddprt.Stored
---@param rank integer
---@return ddprt.CheckedFile
---@return ddprt.StoredFile
local function open_file(self, rank)
  local file = self.manifest.files[rank + 1]
  if not self.sources[rank] then
    if self.open_count == MOST_OPEN then self:close() end
    local path = self.folder .. "/" .. file.name
    self.sources[rank] = storage.open_source(path, file.nbytes, self.manifest.chunk_nbytes, file.checksums)
    self.open_count = self.open_count + 1
  end
  return self.sources[rank], file
end

--- Checks a file's size, and its header or all of it.
---@param rank integer
---@param is_thorough boolean
function Stored:verify(rank, is_thorough)
  local source, file = open_file(self, rank)
  source:verify(0, is_thorough and file.nbytes or file.data_offset)
end

--- Whether all files are there, and of the right size.
---@return boolean
function Stored:looks_whole()
  for _, file in ipairs(self.manifest.files) do
    if select(2, folders.type_of(self.folder .. "/" .. file.name)) ~= file.nbytes then return false end
  end
  return true
end

---@param self ddprt.Stored
---@param rank integer
---@return string
local function index_text(self, rank)
  local source, file = open_file(self, rank)
  return source:read(file.index_offset, file.nbytes - file.index_offset)
end

--- A saving rank's entries. The first is the root of its tree.
---@param rank integer
---@return ddprt.Node[]
function Stored:index(rank)
  if self.indexes[rank] then return self.indexes[rank] end
  if rank > 0 and not self.first_lines then
    local lines = {}
    for line in index_text(self, 0):gmatch "([^\n]*)\n" do
      lines[#lines + 1] = line
    end
    self.first_lines = lines
  end
  local path = self.folder .. "/" .. self.manifest.files[rank + 1].name
  self.indexes[rank] = index.decode(path, index_text(self, rank), rank > 0 and self.first_lines or {}, self.manifest)
  return self.indexes[rank]
end

---@param node ddprt.Node a long string
---@return string
function Stored:string(node)
  local source, file = open_file(self, node.file)
  return source:read(file.data_offset + node.offset, node.nbytes)
end

--- Fills `target`, which holds `box`, from the part of one stored block that lies in it.
---@param self ddprt.Stored
---@param target ddprt.Tensor
---@param box ddprt.Box
---@param block ddprt.StoredBlock
---@param only_verify boolean
local function fill_from_block(self, target, box, block, only_verify)
  local shared, skipped = blocks.intersection(box, block), 0
  if not shared then return end
  for dim, size in ipairs(block.sizes) do
    skipped = skipped * size + shared.offsets[dim] - block.offsets[dim]
  end
  local source, file = open_file(self, block.file)
  local offset = file.data_offset + block.offset + header.nbytes_of(target:dtype(), { skipped })
  source:fill(blocks.view(target, box.offsets, shared), offset, block.sizes, only_verify)
end

---@param self ddprt.Stored
---@param target ddprt.Tensor
---@param box ddprt.Box
---@param node ddprt.Node a tensor or a sharded one
---@param only_verify boolean
local function fill_from_node(self, target, box, node, only_verify)
  if node.kind == "tensor" then
    local block = blocks.whole(node.shape) --[[@as ddprt.StoredBlock]]
    block.file, block.offset = node.file, node.offset
    return fill_from_block(self, target, box, block, only_verify)
  end
  node.find = node.find or blocks.finder(node.blocks)
  node.find(box, function(position)
    fill_from_block(self, target, box, node.blocks[position], only_verify)
  end)
end

--- Sums in f64, so that an element which was equal on all ranks keeps its bits, and in parts, to bound the memory.
---@param self ddprt.Stored
---@param target ddprt.Tensor
---@param box ddprt.Box
---@param nodes ddprt.Node[]
local function fill_with_mean(self, target, box, nodes)
  if target:numel() > MOST_AVERAGED then
    local dim = 1
    while box.sizes[dim] == 1 do
      dim = dim + 1
    end
    local half = math.floor(box.sizes[dim] / 2)
    for _, cut in ipairs { { 0, half }, { half, box.sizes[dim] - half } } do
      local part = { offsets = { unpack(box.offsets) }, sizes = { unpack(box.sizes) } }
      part.offsets[dim], part.sizes[dim] = box.offsets[dim] + cut[1], cut[2]
      fill_with_mean(self, target:narrow(dim, cut[1], cut[2]), part, nodes)
    end
    return
  end
  local read = tensor.empty(box.sizes, target:dtype(), "cpu")
  local sum, term = tensor.empty(box.sizes, "f64", "cpu"), tensor.empty(box.sizes, "f64", "cpu")
  for position, node in ipairs(nodes) do
    fill_from_node(self, read, box, node, false)
    if position == 1 then
      sum:copy(read)
    else
      storage.accumulate_mean(sum, term:copy(read), position == #nodes and #nodes or 1)
    end
  end
  target:copy(read:copy(sum))
  for _, temporary in ipairs { read, sum, term } do
    temporary:close()
  end
end

--- Fills `target` with `box` of a stored tensor, or of the mean of several. Or it only checks what that would read.
---@param target ddprt.Tensor
---@param box ddprt.Box
---@param nodes ddprt.Node[]
---@param only_verify boolean
function Stored:fill(target, box, nodes, only_verify)
  if #nodes > 1 and not only_verify then return fill_with_mean(self, target, box, nodes) end
  for _, node in ipairs(nodes) do
    fill_from_node(self, target, box, node, only_verify)
  end
end

return stored

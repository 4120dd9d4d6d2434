--- Writes safetensors files, which appear whole or not at all, even if the power fails.
local folders = require "ddprt.ffi.folders"
local header = require "ddprt.safetensors.header"
local job = require "ddprt.ffi.job"
local output = require "ddprt.output"
local values = require "ddprt.ffi.values"

local writer = {}

local PIECE_COUNT = 2 ^ 20

---@alias ddprt.NamedTensor { name: string, tensor: ddprt.Tensor }

--- A file that gets its tensors one at a time, and appears under its name when it is closed.
---@class ddprt.TensorWriter
---@field package path string
---@field package file ddprt.Output
---@field package entries { name: string, tensor: ddprt.Tensor, dtype: string, shape: integer[] }[]
---@field package metadata table<string, string>?
---@field package room integer for the header
---@field package written integer
local Writer = {}
Writer.__index = Writer

--- Writes the next `count` entries, with the values that their tensors hold now.
---@param count integer
function Writer:advance(count)
  for index = self.written + 1, self.written + count do
    local flat = self.entries[index].tensor:view(-1)
    for first = 0, flat:numel() - 1, PIECE_COUNT do
      self.file:write(values.to_bytes(flat:narrow(1, first, math.min(PIECE_COUNT, flat:numel() - first))))
    end
  end
  self.written = self.written + count
end

--- Entries that were never written are left out.
function Writer:close()
  self.file:seek(0)
  local written = table.move(self.entries, 1, self.written, 1, {})
  self.file:write(header.encode(self.path, written, self.metadata, self.room))
  self.file:close()
end

---@param path string
---@param entries ddprt.NamedTensor[] contiguous tensors, in the order of writing; one may come many times
---@param metadata table<string, string>?
---@return ddprt.TensorWriter
function writer.open(path, entries, metadata)
  local described = {}
  for index, entry in ipairs(entries) do
    local t = entry.tensor
    described[index] = { name = entry.name, tensor = t, dtype = t:dtype(), shape = t:shape() }
  end
  local room = #header.encode(path, described, metadata)
  local file = output.open_whole(path)
  file:seek(room)
  local fields = { path = path, file = file, entries = described, metadata = metadata, room = room, written = 0 }
  return setmetatable(fields, Writer)
end

--- Several ranks may write one path at once: it ends up as the whole file of one of them.
---@param path string
---@param entries ddprt.NamedTensor[] contiguous tensors
---@param metadata table<string, string>?
function writer.write(path, entries, metadata)
  local own = job.rank() == 0 and path or ("%s.rank%d"):format(path, job.rank())
  local sorted = header.widest_first(entries, function(entry)
    return entry.tensor:dtype()
  end)
  local file = writer.open(own, sorted, metadata)
  file:advance(#entries)
  file:close()
  if own ~= path then folders.rename(own, path) end
end

return writer

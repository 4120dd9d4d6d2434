--- Writes safetensors: the length of a JSON header in 8 bytes, the header, and the tensors' bytes end to end.
local blame = require "ddprt.ffi.blame"
local json = require "ddprt.json"
local output = require "ddprt.output"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local writer = {}

local PIECE_COUNT, LONGEST_HEADER = 2 ^ 20, 1e8

---@alias ddprt.NamedTensor { name: string, tensor: ddprt.Tensor }

---@param entries ddprt.NamedTensor[]
---@param count integer how many of them
---@param metadata table<string, string>?
---@return string
local function header_of(entries, count, metadata)
  local fields, offset = {}, 0
  for index = 1, count do
    local t = entries[index].tensor
    local stop = offset + tensor.nbytes(t)
    fields[entries[index].name] = { dtype = t:dtype():upper(), shape = t:shape(), data_offsets = { offset, stop } }
    offset = stop
  end
  fields.__metadata__ = metadata
  return json.encode(fields)
end

--- A file that gets its tensors one at a time, and appears under its name when it is closed.
---@class ddprt.TensorWriter
---@field package file ddprt.Output
---@field package entries ddprt.NamedTensor[]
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
  local header = header_of(self.entries, self.written, self.metadata)
  self.file:seek(0)
  self.file:write(
    values.to_bytes(values.from_lists(self.room, "i64", "cpu")) .. header .. (" "):rep(self.room - #header)
  )
  self.file:close()
end

---@param path string
---@param entries ddprt.NamedTensor[] contiguous tensors, in the order of writing; one may come many times
---@param metadata table<string, string>?
---@return ddprt.TensorWriter
function writer.open(path, entries, metadata)
  local room = math.ceil(#header_of(entries, #entries, metadata) / 8) * 8
  if room > LONGEST_HEADER then blame.raise("cannot write %s: %d tensors are too many for one file", path, #entries) end
  local file = output.open_whole(path)
  file:seek(8 + room)
  return setmetatable({ file = file, entries = entries, metadata = metadata, room = room, written = 0 }, Writer)
end

---@param path string
---@param entries ddprt.NamedTensor[] contiguous tensors
---@param metadata table<string, string>?
function writer.write(path, entries, metadata)
  local file = writer.open(path, entries, metadata)
  file:advance(#entries)
  file:close()
end

return writer

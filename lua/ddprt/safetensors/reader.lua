--- Reads safetensors. The header is checked against the file before anything is allocated.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local formats = require "ddprt.ffi.formats"
local header = require "ddprt.safetensors.header"
local tensor = require "ddprt.ffi.tensor"

local PIECE_COUNT = 2 ^ 20

---@class ddprt.TensorReader
---@field path string
---@field entries table<string, ddprt.StoredTensor>
---@field metadata table<string, string>
---@field package file file*
---@field package data_offset integer
local Reader = {}
Reader.__index = Reader

--- Fills a contiguous tensor of any dtype and device with the entry's values.
---@param name string
---@param into ddprt.Tensor
function Reader:read(name, into)
  local entry, flat = self.entries[name], into:view(-1)
  if not header.nbytes_of(entry.dtype, entry.shape) then
    blame.raise_at(self.path, "%s has the dtype '%s', which ddprt cannot read", check.show(name), entry.dtype:upper())
  end
  self.file:seek("set", self.data_offset + entry.first)
  for first = 0, flat:numel() - 1, PIECE_COUNT do
    local piece = tensor.empty(math.min(PIECE_COUNT, flat:numel() - first), entry.dtype, "cpu")
    if not files.fill_from(piece, self.file) then blame.raise_at(self.path, "the file ends inside '%s'", name) end
    flat:narrow(1, first, piece:numel()):copy(piece)
    piece:close()
  end
end

--- Safe to repeat.
function Reader:close()
  if io.type(self.file) == "file" then self.file:close() end
end

---@param path string
---@return ddprt.TensorReader
return function(path)
  local other = formats.explain(formats.start_of(path), "weights")
  local file, problem = io.open(path, "rb")
  if not file then blame.raise_at(nil, "cannot read %s", problem) end
  assert(file)
  other = other or formats.explain(file:read(9), "weights") -- as it is stored, which may be gzipped
  if other then
    file:close()
    blame.raise_at(path, "this is not a safetensors file: %s", other)
  end
  local file_nbytes = file:seek "end" or 0
  file:seek "set"
  local self = setmetatable({ path = path, file = file }, Reader)
  self.entries, self.metadata, self.data_offset = header.read(path, file, file_nbytes)
  return self
end

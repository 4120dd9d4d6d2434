--- Reads safetensors. The header is checked against the file before anything is allocated.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local files = require "ddprt.ffi.files"
local json = require "ddprt.json"
local tensor = require "ddprt.ffi.tensor"

local PIECE_COUNT, LONGEST_HEADER = 2 ^ 20, 1e8
local NBYTES = { F32 = 4, F16 = 2, BF16 = 2, F64 = 8, I32 = 4, I64 = 8, U8 = 1 }

---@class ddprt.StoredTensor
---@field dtype string as ddprt names it
---@field shape integer[]
---@field package first integer its place among the data
---@field package stop integer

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
  self.file:seek("set", self.data_offset + entry.first)
  for first = 0, flat:numel() - 1, PIECE_COUNT do
    local piece = tensor.empty(math.min(PIECE_COUNT, flat:numel() - first), entry.dtype, "cpu")
    if not files.fill_from(piece, self.file) then blame.raise_at(self.path, "the file ends inside '%s'", name) end
    flat:narrow(1, first, piece:numel()):copy(piece)
    piece:close()
  end
end

---@param list any
---@return boolean
local function is_list_of_sizes(list)
  if not json.is_array(list) then return false end
  for _, size in ipairs(list) do
    if not check.whole.test(size) then return false end
  end
  return true
end

---@param path string
---@param name string
---@param field any
---@return ddprt.StoredTensor
local function entry_of(path, name, field)
  local offsets = type(field) == "table" and field.data_offsets or {}
  if not (is_list_of_sizes(offsets) and #offsets == 2 and is_list_of_sizes(field.shape)) then
    blame.raise_at(path, "the header's entry %s needs a shape and two data_offsets", check.show(name))
  end
  if not NBYTES[field.dtype] then
    blame.raise_at(path, "%s has the dtype %s, which ddprt cannot read", check.show(name), check.show(field.dtype))
  end
  if offsets[2] - offsets[1] ~= tensor.count_of(field.shape) * NBYTES[field.dtype] then
    local shape = tensor.show_shape(field.shape)
    blame.raise_at(
      path,
      "%s has %.0f bytes, which do not fit its shape, %s",
      check.show(name),
      offsets[2] - offsets[1],
      shape
    )
  end
  return {
    dtype = field.dtype:lower(),
    shape = { unpack(field.shape, 1, math.min(#field.shape, 64)) },
    first = offsets[1],
    stop = offsets[2],
  }
end

--- The tensors must tile the data exactly.
---@param self ddprt.TensorReader
---@param data_nbytes integer
local function expect_tiling(self, data_nbytes)
  local names, reached = check.sorted_keys(self.entries), 0
  table.sort(names, function(a, b)
    local first, second = self.entries[a], self.entries[b]
    return first.first < second.first or (first.first == second.first and first.stop < second.stop)
  end)
  for _, name in ipairs(names) do
    local entry = self.entries[name]
    if entry.first ~= reached then
      blame.raise_at(self.path, "%s overlaps another tensor, or follows a gap", check.show(name))
    end
    if entry.stop > data_nbytes then
      blame.raise_at(self.path, "the file is cut short: it ends before %s does", check.show(name))
    end
    reached = entry.stop
  end
  if reached < data_nbytes then
    blame.raise_at(self.path, "%.0f bytes follow the last tensor", data_nbytes - reached)
  end
end

---@param path string
---@param file file*
---@param file_nbytes integer
---@return table header
---@return integer data_offset
local function read_header(path, file, file_nbytes)
  local start, length = file:read(8) or "", 0
  for index = #start, 1, -1 do
    length = length * 256 + start:byte(index)
  end
  if #start < 8 or length > math.min(LONGEST_HEADER, file_nbytes - 8) then
    blame.raise_at(path, "this is not a safetensors file, or it is cut short: its header does not fit")
  end
  local header, problem = json.decode(file:read(length) or "")
  if not json.is_object(header) then
    blame.raise_at(path, "its header is not a JSON object: %s", problem or check.show(header))
  end
  return header, 8 + length
end

---@param path string
---@return ddprt.TensorReader
return function(path)
  local file, problem = io.open(path, "rb")
  if not file then blame.raise_at(nil, "cannot read %s", problem) end
  assert(file)
  local file_nbytes = file:seek "end" or 0
  file:seek "set"
  local header, data_offset = read_header(path, file, file_nbytes)
  local self =
    setmetatable({ path = path, file = file, data_offset = data_offset, entries = {}, metadata = {} }, Reader)
  for _, name in ipairs(check.sorted_keys(header)) do
    if name ~= "__metadata__" then self.entries[name] = entry_of(path, name, header[name]) end
  end
  for key, text in pairs(json.is_object(header.__metadata__) and header.__metadata__ or {}) do
    if type(text) ~= "string" then blame.raise_at(path, "the metadata %s must be a string", check.show(key)) end
    self.metadata[key] = text
  end
  expect_tiling(self, file_nbytes - data_offset)
  return self
end

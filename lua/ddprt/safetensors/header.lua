--- The start of a safetensors file: the length of a JSON header in 8 bytes, and the header. The tensors' bytes follow.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"

local header = {}

local LONGEST_HEADER = 1e8
local NBYTES = { F32 = 4, F16 = 2, BF16 = 2, F64 = 8, I32 = 4, I64 = 8, U8 = 1 }

--- A file may also hold these, though a tensor cannot.
local FOREIGN_NBYTES = { I16 = 2, U16 = 2, U32 = 4, U64 = 8, C64 = 8, F4 = 4 / 8, F6_E2M3 = 6 / 8, F6_E3M2 = 6 / 8 }
for dtype in ("BOOL I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ"):gmatch "%S+" do
  FOREIGN_NBYTES[dtype] = 1
end

---@class ddprt.StoredTensor
---@field dtype string as ddprt names it
---@field shape integer[]
---@field first integer its first byte among the data
---@field stop integer

--- How many bytes such a tensor has; nil for a dtype that ddprt lacks.
---@param dtype string
---@param shape integer[]
---@return integer?
function header.nbytes_of(dtype, shape)
  local element_nbytes = NBYTES[dtype:upper()]
  return element_nbytes and element_nbytes * tensor.count_of(shape)
end

--- The list with wider dtypes first, and otherwise in its order. End to end, each tensor is then aligned for its dtype,
--- which a reader that maps the file needs.
---@generic T
---@param list T[]
---@param dtype_of fun(entry: T): string
---@return T[]
function header.widest_first(list, dtype_of)
  local sorted = {}
  for _, nbytes in ipairs { 8, 4, 2, 1 } do
    for _, entry in ipairs(list) do
      if NBYTES[dtype_of(entry):upper()] == nbytes then sorted[#sorted + 1] = entry end
    end
  end
  return sorted
end

--- All that comes before the tensors, which lie end to end in this order.
---@param path string
---@param entries { name: string, dtype: string, shape: integer[] }[]
---@param metadata table<string, string>?
---@param least_nbytes integer? to pad it to
---@return string
function header.encode(path, entries, metadata, least_nbytes)
  local fields, names, offset = {}, {}, 0
  for _, entry in ipairs(entries) do
    local stop = offset + header.nbytes_of(entry.dtype, entry.shape)
    fields[entry.name] = { data_offsets = { offset, stop }, dtype = entry.dtype:upper(), shape = entry.shape }
    names[#names + 1], offset = entry.name, stop
  end
  if metadata and next(metadata) then
    fields.__metadata__ = metadata --[[@as any]]
    table.insert(names, 1, "__metadata__")
  end
  local text = json.encode(fields, names)
  local length, bytes = math.max(math.ceil(#text / 8) * 8, (least_nbytes or 0) - 8), {}
  if length > LONGEST_HEADER then
    error(("cannot write %s: %d tensors are too many for one file"):format(path, #entries), 0)
  end
  for index = 1, 8 do
    bytes[index] = math.floor(length / 256 ^ (index - 1)) % 256
  end
  return string.char(unpack(bytes)) .. text .. (" "):rep(length - #text)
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
  local element_nbytes = NBYTES[field.dtype] or FOREIGN_NBYTES[field.dtype]
  if not element_nbytes then
    blame.raise_at(path, "%s has the dtype %s, which ddprt cannot read", check.show(name), check.show(field.dtype))
  end
  if offsets[2] - offsets[1] ~= tensor.count_of(field.shape) * element_nbytes then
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
---@param path string
---@param entries table<string, ddprt.StoredTensor>
---@param data_nbytes integer
local function expect_tiling(path, entries, data_nbytes)
  local names, reached = check.sorted_keys(entries), 0
  table.sort(names, function(a, b)
    local first, second = entries[a], entries[b]
    return first.first < second.first or (first.first == second.first and first.stop < second.stop)
  end)
  for _, name in ipairs(names) do
    local entry = entries[name]
    if entry.first ~= reached then
      blame.raise_at(path, "%s overlaps another tensor, or follows a gap", check.show(name))
    end
    if entry.stop > data_nbytes then
      blame.raise_at(path, "the file is cut short: it ends before %s does", check.show(name))
    end
    reached = entry.stop
  end
  if reached < data_nbytes then blame.raise_at(path, "%.0f bytes follow the last tensor", data_nbytes - reached) end
end

---@param path string
---@param file file*|ddprt.Reader
---@param file_nbytes integer
---@return table fields
---@return integer data_offset
local function read_fields(path, file, file_nbytes)
  local start, length = file:read(8) or "", 0
  for index = #start, 1, -1 do
    length = length * 256 + start:byte(index)
  end
  if #start < 8 or length > math.min(LONGEST_HEADER, file_nbytes - 8) then
    blame.raise_at(path, "this is not a safetensors file, or it is cut short: its header does not fit")
  end
  local fields, problem = json.decode(file:read(length) or "")
  if not json.is_object(fields) then
    blame.raise_at(path, "its header is not a JSON object: %s", problem or check.show(fields))
  end
  return fields, 8 + length
end

--- Reads the header, and checks it against the file's size.
---@param path string
---@param file file*|ddprt.Reader at its start
---@param file_nbytes integer
---@return table<string, ddprt.StoredTensor> entries
---@return table<string, string> metadata
---@return integer data_offset
function header.read(path, file, file_nbytes)
  local fields, data_offset = read_fields(path, file, file_nbytes)
  local entries, metadata = {}, {}
  for _, name in ipairs(check.sorted_keys(fields)) do
    if name ~= "__metadata__" then entries[name] = entry_of(path, name, fields[name]) end
  end
  if json.is_object(fields.__metadata__) then
    for key, text in pairs(fields.__metadata__) do
      if type(text) ~= "string" then blame.raise_at(path, "the metadata %s must be a string", check.show(key)) end
      metadata[key] = text
    end
  end
  expect_tiling(path, entries, file_nbytes - data_offset)
  return entries, metadata, data_offset
end

return header

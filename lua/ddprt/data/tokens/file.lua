--- Where the tokens of one file lie, and in which form. Only the file's first bytes are read.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local folders = require "ddprt.ffi.folders"
local formats = require "ddprt.ffi.formats"
local llmc = require "ddprt.data.llmc"
local npy_header = require "ddprt.data.npy"
local tensor = require "ddprt.ffi.tensor"

local file = {}

---@class ddprt.TokenFile: ddprt.StoredArray
---@field layout string its format, and the length of any rows; the same for all shards
---@field row integer? the tokens in a row, if each is a sequence

file.dtype = check.one_of { "uint8", "uint16", "uint32", "int32", "int64" }

local START_NBYTES = 8192
--- In fewer bytes than these, tokens can look like text, or like tokens of another width, by chance.
local FEW_FOR_TEXT, FEW_FOR_WIDTH = 256, 32

---@param path string
---@return string start as it is stored, even if gzipped
---@return integer nbytes of the whole file
local function start_of(path)
  local found, nbytes = folders.type_of(path)
  if found == "folder" then blame.raise("%s is a folder: give a file, or a pattern such as %s/*.bin", path, path) end
  if found == "special" then blame.raise("cannot map %s: it is not a file", path) end
  local opened, problem = io.open(path, "rb")
  if not opened then blame.raise("cannot read %s", problem) end
  local start = assert(opened):read(START_NBYTES) or ""
  assert(opened):close()
  return start, nbytes
end

---@param start string
---@return any reader
local function reader_of(start)
  local done = 0
  return {
    read = function(_, nbytes)
      done = done + nbytes
      return start:sub(done - nbytes + 1, done)
    end,
  }
end

--- Pairs of letters are valid tokens of GPT-2, so text would train with no error.
---@param start string
---@return boolean
local function is_text(start)
  if start:find "^\255\254.%z" or start:find "^\254\255%z" then return true end
  if #start < FEW_FOR_TEXT then return not start:gsub("[\194-\244][\128-\191]+", ""):find "[^%g%s]" end
  -- A stray zero does not make tokens of text, so it counts as any control character does.
  return not formats.explain_binary(start:gsub("%z", "\1"), #start)
end

--- The dtype of a bare file whose tokens are wider than 16 bits: in those, every other uint16 is 0 or close to it.
---@param start string
---@return string?
local function wider_dtype(start)
  local greatest, sums = { [0] = 0, 0, 0, 0 }, { [0] = 0, 0, 0, 0 }
  for index = 0, math.floor(#start / 2) - 1 do
    local low, high = start:byte(2 * index + 1, 2 * index + 2)
    local place, half = index % 4, low + 256 * high
    greatest[place], sums[place] = math.max(greatest[place], half), sums[place] + math.min(half, 256)
  end
  local usual_low, highs = sums[0] / (#start / 8), math.max(greatest[1], greatest[3])
  local is_wider = highs == 0 and usual_low > 0 or highs < 16 and usual_low > 64
  if #start < FEW_FOR_WIDTH or not is_wider then return nil end
  return greatest[2] + greatest[3] == 0 and "int64" or "uint32"
end

--- Whether a bare file has a few tokens of one byte each. Were these uint16, most would be over 255, and then about
--- half of the low bytes would be over 127.
---@param start string
---@return boolean
local function is_narrow(start)
  local _, zeros = start:gsub("%z", "")
  return #start >= FEW_FOR_TEXT and zeros < #start / 3 and not start:find "[\128-\255]"
end

---@param path string
---@param start string
---@param nbytes integer
---@param dtype string?
---@return ddprt.StoredArray
local function bare_header(path, start, nbytes, dtype)
  local other = formats.explain(start, "tokens")
    or dtype ~= "uint8" and is_text(start) and "it is text, which ddprt.data.text reads"
  if other then blame.raise("%s is not a token file: %s", path, other) end
  local likely = not dtype and (wider_dtype(start) or is_narrow(start) and "uint8")
  if likely then
    local format = "%s has no header, and looks like %s, not uint16: give dtype = '%s', or 'uint16' if that is right"
    blame.raise(format, path, likely, likely)
  end
  dtype = dtype or "uint16"
  local width = tonumber(dtype:match "%d+") / 8
  if nbytes % width ~= 0 then
    local format = "%s has no header and %d bytes, which is no whole number of %s: it is cut short, or of another dtype"
    blame.raise(format, path, nbytes, dtype)
  end
  return { offset = 0, shape = { nbytes / width }, kind = dtype:find "^u" and "unsigned" or "signed", nbytes = width }
end

---@param path string
---@param header ddprt.StoredArray
---@param nbytes integer
---@param dtype string?
local function expect_tokens(path, header, nbytes, dtype)
  if header.kind ~= "signed" and header.kind ~= "unsigned" then
    blame.raise("%s holds %ss, but tokens are integers: save it with an integer dtype", path, header.kind)
  end
  local own = (header.kind == "signed" and "int" or "uint") .. 8 * header.nbytes
  if dtype and dtype ~= own then blame.raise("the header of %s says %s, not %s: leave out dtype", path, own, dtype) end
  local count, found = tensor.count_of(header.shape), nbytes - header.offset
  if found ~= count * header.nbytes then
    local format = "%s %s: its header counts %.0f tokens of %s, which take %.0f bytes, but %.0f follow it"
    local problem = found < count * header.nbytes and "is cut short" or "is too long"
    blame.raise(format, path, problem, count, own, count * header.nbytes, found)
  end
end

--- The length of a matrix's rows. One row or one column is a plain list.
---@param path string
---@param header ddprt.StoredArray
---@return integer?
local function row_of(path, header)
  local shape = header.shape
  if #shape ~= 1 and #shape ~= 2 then
    blame.raise("%s has shape %s, but tokens are a list, or rows of sequences", path, tensor.show_shape(shape))
  end
  if #shape == 1 or shape[1] == 1 or shape[2] <= 1 then return nil end
  if header.is_fortran then blame.raise("%s is in Fortran order: save numpy.ascontiguousarray of it", path) end
  return shape[2]
end

---@param path string
---@param dtype string? of a file with no header
---@return ddprt.TokenFile
function file.header(path, dtype)
  local start, nbytes = start_of(path)
  local header, layout
  if start:find "^\147NUMPY" then
    header, layout = npy_header(reader_of(start), path), "a .npy list"
  elseif llmc.is_start(start) then
    header, layout = llmc.header(reader_of(start), path), "in llm.c's format"
  else
    header, layout = bare_header(path, start, nbytes, dtype), "a file with no header"
  end
  ---@cast header ddprt.TokenFile
  expect_tokens(path, header, nbytes, dtype)
  header.row = row_of(path, header)
  header.layout = header.row and ("a .npy with rows of %d"):format(header.row) or layout
  return header
end

return file

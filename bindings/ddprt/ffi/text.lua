--- Reads a user's text file, gzipped or not, as a read-only tensor of UTF-8 on the CPU.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local ffi = require "ffi"
local formats = require "ddprt.ffi.formats"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local text = {}

text.encoding = check.kind("an encoding's name, such as 'windows-1252' or 'utf-16le'", function(name)
  return type(name) == "string" and name:find "^%w[%w_.:-]*$" ~= nil
end)

local BOM_NBYTES = 3
local GIVE_ENCODING = "save it as UTF-8, or give its encoding, as in encoding = 'windows-1252' or 'utf-16le'"

--- libddprt_text.so, once a text has been read.
---@type any
local decoder

---@return any
local function load_decoder()
  local module = library.module_path "text"
  if not library.real_path(module) then
    blame.raise("reading text and CSV files needs %s, which pip's ddprt lacks: use a full installation", module)
  end
  return ffi.load(module)
end

---@param path string
---@param encoding string?
---@return ddprt.Tensor
local function decode(path, encoding)
  decoder = decoder or load_decoder()
  local bytes, found = arrays.bytes(path), library.new "ddprt_decoding"
  decoder.ddprt_text_decode(found, nil, 0, bytes:pointer(), bytes:numel(), encoding)
  local bom = found.bom ~= nil and ffi.string(found.bom)
  if not (bom or encoding) then return bytes end
  if not found.is_known then blame.raise("%s: there is no encoding '%s': %s", path, bom or encoding, GIVE_ENCODING) end
  if not found.is_valid then
    local advice = bom and "its byte order mark says that it is, so save it again as UTF-8" or GIVE_ENCODING
    blame.raise("%s is not %s text at byte %d: %s", path, bom or encoding, library.integer(found.read), advice)
  end
  local utf8 = bytes -- UTF-8 is not copied, so that a large file stays mapped
  if not found.is_utf8 then
    utf8 = tensor.empty(library.integer(found.utf8_nbytes), "u8", "cpu")
    decoder.ddprt_text_decode(found, utf8:pointer(), utf8:numel(), bytes:pointer(), bytes:numel(), encoding)
    arrays.expect_unchanged(bytes)
    bytes:close()
    tensor.protect(utf8, arrays.READ_ONLY)
  end
  return bom and utf8:narrow(1, BOM_NBYTES, utf8:numel() - BOM_NBYTES) or utf8
end

--- A byte order mark decides the encoding, and is dropped. It raises for a binary file.
---@param path string
---@param wanted "table"|"text"
---@param encoding string? of a file with no byte order mark; with nil, its bytes stay as they are
---@return ddprt.Tensor
function text.read(path, wanted, encoding)
  local other = formats.explain(formats.start_of(path), wanted)
  if other then blame.raise("%s is not %s: %s", path, wanted == "table" and "a CSV file" or "text", other) end
  local utf8 = decode(path, encoding)
  local binary = formats.explain_binary(utf8:pointer(), utf8:numel())
  if binary then
    local format = "%s is not text: %s. If it is UTF-16 with no byte order mark, give encoding = 'utf-16le' or "
      .. "'utf-16be'. For token ids use ddprt.data.tokens, and for other arrays ddprt.data.dataset"
    blame.raise(format, path, binary)
  end
  return utf8
end

return text

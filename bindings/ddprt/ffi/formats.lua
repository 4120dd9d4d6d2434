--- What a file is, by its first bytes: for the message when a reader is given another format than its own.
local ffi = require "ffi"
local files = require "ddprt.ffi.files"

local formats = {}

--- What a reader is after. A table is text in rows and columns.
---@alias ddprt.WantedContent "array"|"weights"|"table"|"text"|"tokens"

local SAMPLED_NBYTES = 8192
local TO_SAFETENSORS = "load it in Python, and write it with safetensors' save_model or save_file"
local AS_ARRAY = "ddprt.data.read reads it"
local AS_TOKENS = "ddprt.data.tokens reads it"
local TO_NPY = "save the tokens with numpy.save"

--- `advice` is for every reader that has none under its own name, and `false` there means that the reader takes it.
--- Bare tokens may start with any bytes, so a `start` that `is_weak` does not count against them.
local KNOWN = {
  { start = "^$", name = "empty", table = false, text = false },
  { start = "^....%z%z%z%z{", name = "a safetensors file", advice = AS_ARRAY, weights = false, is_weak = true },
  { start = '^....%z%z%z%z{"[^%z]', name = "a safetensors file", tokens = TO_NPY },
  { start = "^\147NUMPY", name = "a .npy file", advice = AS_ARRAY },
  { start = "^%z%z[\8-\14][\1-\8]", name = "an IDX file", advice = AS_ARRAY, is_weak = true },
  { start = "^\136\216\52\1", name = "llm.c's token file", advice = AS_TOKENS },
  { start = "^\161\217\52\1", name = "llm.c's token file", advice = AS_TOKENS },
  { start = "^MMIDIDX%z", name = "Megatron's index", tokens = "give the .bin file beside it" },
  {
    start = "^PK[\3\5][\4\6]",
    name = "a zip archive",
    advice = "unpack it",
    array = "unzip a .npz, and save PyTorch's tensors as safetensors",
    weights = "if torch.save wrote it, " .. TO_SAFETENSORS,
    table = "export a spreadsheet as CSV, and unpack an archive",
    tokens = "unzip a .npz, and save PyTorch's tensors with numpy.save",
  },
  {
    start = "^\128[\2-\5]",
    name = "a Python pickle",
    array = "save the array with numpy.save",
    weights = TO_SAFETENSORS,
    is_weak = true,
  },
  { start = "^\128[\4\5]\149....%z%z%z%z", name = "a Python pickle", tokens = TO_NPY },
  { start = "^\128\2\138\10", name = "a Python pickle", tokens = TO_NPY },
  { start = "^\137HDF", name = "HDF5", array = "save the array with numpy.save", weights = TO_SAFETENSORS },
  { start = "^version https://git%-lfs", name = "a Git LFS pointer", advice = "run git lfs pull" },
  { start = "^%s*<![Dd][Oo][Cc][Tt][Yy][Pp][Ee]", name = "a web page", text = false },
  { start = "^%s*<[Hh][Tt][Mm][Ll]", name = "a web page", text = false },
  { start = "^\31\139\8[%z\1-\31]....[%z\2\4]", name = "gzipped", advice = "unpack it" },
  { start = "^BZh%d1AY", name = "compressed with bzip2", advice = "unpack it" },
  { start = "^\2537zXZ", name = "compressed with xz", advice = "unpack it" },
  { start = "^\40\181\47\253", name = "compressed with Zstandard", advice = "unpack it" },
  { start = "^" .. ("."):rep(257) .. "ustar ? ?%z", name = "a tar archive", advice = "unpack it" },
  { start = "^PAR1\21", name = "Parquet", table = "export it as CSV" },
  { start = "^\208\207\17\224", name = "an Office document", table = "export a spreadsheet as CSV" },
  { start = "^%%PDF%-%d", name = "a PDF" },
  { start = "^\137PNG", name = "an image" },
  { start = "^\255\216\255[\192-\254]", name = "an image" },
}

--- The first bytes of a file's content, gzipped or not. It raises for what is no file, such as a folder.
---@param path string
---@return string
function formats.start_of(path)
  return files.with_reader(path, function(reader)
    return reader:read(SAMPLED_NBYTES)
  end)
end

--- "it is ...", and what to do about it, if the bytes start a format that is known and is not the one wanted.
---@param start string
---@param wanted ddprt.WantedContent
---@return string?
function formats.explain(start, wanted)
  for _, format in ipairs(KNOWN) do
    if not (format.is_weak and wanted == "tokens") and start:find(format.start) then
      local advice = format[wanted] or format.advice
      return format[wanted] ~= false and "it is " .. format.name .. (advice and ": " .. advice or "") or nil
    end
  end
end

--- Text has no zero byte, and few control characters besides white space and a terminal's. Of random bytes, one in 14
--- is such a character.
---@param bytes any a string or their address, after any decoding
---@param nbytes integer
---@return string? cause if they are not text
function formats.explain_binary(bytes, nbytes)
  local address = ffi.cast("const uint8_t *", bytes)
  local sampled, controls = math.min(nbytes, SAMPLED_NBYTES), 0
  for index = 0, sampled - 1 do
    local byte = address[index]
    if byte == 0 then return ("it is binary: byte %d is zero"):format(index) end
    if byte < 7 or byte > 13 and byte < 26 then controls = controls + 1 end
  end
  if controls <= 1 + sampled / 50 then return nil end
  return ("it is binary: %d of its first %d bytes are control characters"):format(controls, sampled)
end

return formats

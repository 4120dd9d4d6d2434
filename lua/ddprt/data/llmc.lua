--- The header of llm.c's token files: 256 little-endian int32, of which the first are a magic number, a version and the
--- count of tokens. Its other files have such a header too. Every magic number is a date.
local blame = require "ddprt.base.blame"

local llmc = {}

local HEADER_NBYTES = 1024
--- GPT-2's tokens, and Llama 3's.
local TOKENS = { [20240520] = { version = 1, nbytes = 2 }, [20240801] = { version = 7, nbytes = 4 } }
local OTHERS = {
  [20240326] = "a model's weights",
  [20240803] = "a model's weights",
  [20240327] = "a model's state for debugging",
  [20240328] = "a tokenizer",
  [20240522] = "an evaluation's questions",
}

---@param bytes string
---@param index integer from 0
---@return integer
local function field(bytes, index)
  local a, b, c, d = bytes:byte(4 * index + 1, 4 * index + 4)
  return d and a + 256 * (b + 256 * (c + 256 * d)) or 0
end

--- Whether a file starts with such a header. A fork's, with another date, shows by the zeros that pad it.
---@param start string
---@return boolean
function llmc.is_start(start)
  local magic = field(start, 0)
  local is_padded = start:sub(HEADER_NBYTES / 2 + 1, HEADER_NBYTES) == ("\0"):rep(HEADER_NBYTES / 2)
  return TOKENS[magic] ~= nil or is_padded and magic >= 20200101 and magic <= 20991231
end

---@param reader ddprt.Reader
---@param path string
---@return ddprt.StoredArray
function llmc.header(reader, path)
  local bytes = reader:read(HEADER_NBYTES)
  if #bytes < HEADER_NBYTES then blame.raise("%s is cut short in its header", path) end
  local magic, version = field(bytes, 0), field(bytes, 1)
  if OTHERS[magic] then blame.raise("%s is llm.c's file of %s, not of tokens", path, OTHERS[magic]) end
  if not TOKENS[magic] or TOKENS[magic].version ~= version then
    local format = "%s has a header like llm.c's, with the magic number %d and the version %d, but ddprt reads only "
      .. "20240520 with 1, and 20240801 with 7"
    blame.raise(format, path, magic, version)
  end
  return { offset = HEADER_NBYTES, shape = { field(bytes, 2) }, kind = "unsigned", nbytes = TOKENS[magic].nbytes }
end

return llmc

--- The runtime's own collectives of strings, which are no payload.
local collective = require "ddprt.ffi.collective"
local communicator = require "ddprt.ffi.communicator"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local texts = {}

--- Returns every rank's text, rank 0's first.
---@param comm ddprt.Comm
---@param purpose string
---@param text string
---@return string[]
function texts.allgather(comm, purpose, text)
  if comm.size == 1 then return { text } end
  local lengths = tensor.empty(comm.size, "i64", "cpu"):fill(0)
  tensor.address(lengths)[comm.rank] = #text
  lengths = communicator.overhead_allreduce(comm, purpose, lengths, "sum"):totable()
  local total, gathered = 0, {}
  for index, length in ipairs(lengths) do
    total, gathered[index] = total + length, ""
  end
  if total == 0 then return gathered end
  local all, mine = tensor.empty(total, "u8", "cpu"), values.from_bytes(text)
  local subject, counts = { text = purpose, is_overhead = true }, library.new("size_t[?]", comm.size, lengths)
  collective.start(purpose, subject, "allgather", comm._plain, all, mine, counts):wait()
  local bytes = tensor.address(all)
  for index, length in ipairs(lengths) do
    gathered[index], bytes = ffi.string(bytes, length), bytes + length
  end
  all:close()
  mine:close()
  return gathered
end

--- Returns rank 0's text.
---@param comm ddprt.Comm
---@param purpose string
---@param text string?
---@return string
function texts.broadcast(comm, purpose, text)
  return texts.allgather(comm, purpose, comm.rank == 0 and text or "")[1]
end

--- The Lua source of a string, a boolean, a list's index, or a table of those.
---@param value any
---@return string
local function source_of(value)
  if type(value) == "string" then return ("%q"):format(value) end
  if type(value) ~= "table" then return tostring(value) end
  local fields = {}
  for key, entry in pairs(value) do
    fields[#fields + 1] = ("[%s]=%s"):format(source_of(key), source_of(entry))
  end
  return "{" .. table.concat(fields, ",") .. "}"
end

--- Returns a copy of rank 0's table of strings, booleans and such tables.
---@param comm ddprt.Comm
---@param purpose string
---@param entries table
---@return table
function texts.broadcast_table(comm, purpose, entries)
  return assert(loadstring("return " .. texts.broadcast(comm, purpose, source_of(entries))))()
end

return texts

--- The runtime's own collectives of strings, which are no payload.
local collective = require "ddprt.ffi.collective"
local communicator = require "ddprt.ffi.communicator"
local dkjson = require "dkjson"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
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

--- Returns a copy of rank 0's table of strings, booleans, and lists and such tables.
---@param comm ddprt.Comm
---@param purpose string
---@param entries table
---@return table
function texts.broadcast_table(comm, purpose, entries)
  return (dkjson.decode(texts.broadcast(comm, purpose, dkjson.encode(entries))))
end

return texts

--- The runtime's own gathering of bytes on rank 0 alone, which is no payload.
local collective = require "ddprt.ffi.collective"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

--- Starts it. The handle gives all ranks' bytes in their order on rank 0, and none elsewhere.
---@param comm ddprt.Comm
---@param purpose string
---@param mine ddprt.Tensor u8, on the CPU
---@param lengths integer[] every rank's
---@return ddprt.Handle
return function(comm, purpose, mine, lengths)
  local sent, received, total = library.new("size_t[?]", comm.size), library.new("size_t[?]", comm.size), 0
  sent[0] = mine:numel()
  if comm.rank == 0 then
    for index, length in ipairs(lengths) do
      received[index - 1], total = length, total + length
    end
  end
  local all, subject = tensor.empty(total, "u8", "cpu"), { text = purpose, is_overhead = true }
  local handle = collective.start(purpose, subject, "alltoall", comm._plain, all, received, mine, sent)
  return collective.deliver(handle, true, all)
end

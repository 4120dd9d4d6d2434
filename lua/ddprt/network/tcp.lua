--- What TCP over Ethernet adds to the bytes that a rank sends.
local tcp = {}

--- A frame holds 1,448 bytes behind 66 of headers. Every second frame is answered by an acknowledgement of 66 more.
local FRAME_PAYLOAD, FRAME_HEADER = 1448, 66

--- How long a host's link is busy with so many bytes, while it receives as many.
---@param net ddprt.Network
---@param nbytes number
---@param messages integer that they make up
---@return number
function tcp.link_seconds(net, nbytes, messages)
  local frames = math.max(nbytes / FRAME_PAYLOAD, messages)
  return 8 * (nbytes + 1.5 * FRAME_HEADER * frames) / net.bits_per_second
end

return tcp

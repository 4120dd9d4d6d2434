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

--- Linux by default keeps at most this much of a connection's data unacknowledged: the last number of tcp_wmem.
local WINDOW_NBYTES = 2 ^ 22

--- The least time until so many bytes have reached each of some peers, at one window a round trip.
---@param net ddprt.Network
---@param nbytes number
---@param peers integer
---@return number
function tcp.window_seconds(net, nbytes, peers)
  local round_trips = math.max(math.ceil(nbytes / WINDOW_NBYTES) - 1, 0)
  local rest = tcp.link_seconds(net, peers * (nbytes - round_trips * WINDOW_NBYTES), peers)
  return (2 * round_trips + 1) * net.latency_seconds + rest
end

--- What a new connection may send in its first round trip.
tcp.FIRST_WINDOW_NBYTES = 10 * FRAME_PAYLOAD

--- Slow start: the window doubles in each round trip, until it fills the link. Returns how long the link stands idle
--- while so many bytes go to each of some peers, and the window after that.
---@param net ddprt.Network
---@param window number
---@param nbytes number
---@param peers integer
---@return number
---@return number
function tcp.slow_start(net, window, nbytes, peers)
  local idle, left = 0, nbytes
  while left > window and window < WINDOW_NBYTES do
    idle = idle + math.max(2 * net.latency_seconds - tcp.link_seconds(net, peers * window, 0), 0)
    left, window = left - window, 2 * window
  end
  return idle, math.max(window, math.min(window + left, 2 * nbytes)) -- it grows only while it is used
end

return tcp

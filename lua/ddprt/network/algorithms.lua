--- How long a collective's data takes between hosts of one rank each, by the algorithms of runtime/comm and
--- runtime/mpi, or NCCL's rings. Every constant is theirs: none comes from a timing.
local tcp = require "ddprt.network.tcp"

local algorithms = {}

local RADIX, SMALL_NBYTES, LEAST_BLOCK_NBYTES = 4, 2 ^ 15, 2 ^ 14
local MOST_GATHERED_NBYTES, MOST_RELAYED_NBYTES, MOST_RELAYED_IN_ALL = 2 ^ 14, 2 ^ 11, 2 ^ 17
local MOST_DIRECT_RANKS, NARROWED_ROUND_NBYTES = 8, 2 ^ 24
local CHECK_NBYTES, UNASKED_NBYTES = 24, 2 ^ 16

--- `lag` later rounds start before one is waited for. Gloo sends a message of over UNASKED_NBYTES only when the
--- receiver has asked for it.
local TRANSPORTS = {
  mpi = { round_nbytes = 2 ^ 20, lag = 4 },
  gloo = { round_nbytes = 2 ^ 21, lag = 2, asks = true },
}

--- For the spec that holds these to the runtime's sources.
algorithms.COPIED = {
  radix = RADIX,
  small_nbytes = SMALL_NBYTES,
  least_block_nbytes = LEAST_BLOCK_NBYTES,
  most_gathered_nbytes = MOST_GATHERED_NBYTES,
  most_relayed_nbytes = MOST_RELAYED_NBYTES,
  most_relayed_in_all = MOST_RELAYED_IN_ALL,
  most_direct_ranks = MOST_DIRECT_RANKS,
  narrowed_round_nbytes = NARROWED_ROUND_NBYTES,
  check_nbytes = CHECK_NBYTES,
  unasked_nbytes = UNASKED_NBYTES,
  mpi = TRANSPORTS.mpi,
  gloo = TRANSPORTS.gloo,
}

---@class ddprt.CollectivePart
---@field seconds number
---@field block number? the bytes that it sends each of the others at a stretch, where that may be many

--- One collective on one network.
---@class ddprt.TimedCall
---@field net ddprt.Network
---@field transport { round_nbytes: integer, lag: integer, asks: boolean? }
---@field size integer
---@field parts ddprt.CollectivePart[]

---@param size integer
---@param radix integer
---@return integer
local function depth(size, radix)
  local hops = 0
  while radix ^ hops < size do
    hops = hops + 1
  end
  return hops
end

---@param call ddprt.TimedCall
---@param seconds number
---@param block number?
local function add(call, seconds, block)
  call.parts[#call.parts + 1] = { seconds = seconds, block = block }
end

--- Sends `nbytes` in all, in so many hops that each wait for the one before.
---@param call ddprt.TimedCall
---@param hops integer
---@param nbytes number
---@param messages integer
local function add_hops(call, hops, nbytes, messages)
  add(call, hops * call.net.latency_seconds + tcp.link_seconds(call.net, nbytes, messages))
end

--- Bruck's algorithm, in which a rank sends to three others a hop.
---@param call ddprt.TimedCall
---@param nbytes number
local function add_relays(call, nbytes)
  local hops = depth(call.size, RADIX)
  add_hops(call, hops, nbytes, math.min(call.size - 1, (RADIX - 1) * hops))
end

--- The check, and f16's scale. Open MPI's is by recursive doubling among a power of two of the ranks; any others take
--- a hop to those, and one back. The first of these hides behind the doubling, unless most of those have such a rank.
---@param call ddprt.TimedCall
local function add_maximum(call)
  if call.transport.asks then return add_relays(call, CHECK_NBYTES * (call.size - 1)) end
  local hops = depth(call.size, 2)
  if call.size < 2 ^ hops and call.size > 0.75 * 2 ^ hops then hops = hops + 1 end
  add_hops(call, hops, hops * CHECK_NBYTES, hops)
end

--- Sends every other rank `block` bytes in each of one or two phases, as ddprt_collective_reduce does: a round's second
--- phase needs its first, and only so many rounds are under way.
---@param call ddprt.TimedCall
---@param block number
---@param rounds integer
---@param phases 1|2
local function add_rounds(call, block, rounds, phases)
  local net, peers, lag = call.net, call.size - 1, math.min(call.transport.lag, rounds - 1)
  local busy, latency = tcp.link_seconds(net, peers * block / rounds, peers), net.latency_seconds
  local asking = call.transport.asks and block / rounds > UNASKED_NBYTES and latency or 0
  local now, link_free, arrivals = 0, 0, { {}, {} }
  for turn = 0, rounds + phases * lag - 1 do
    for phase = 1, phases + 1 do
      local round = turn - (phase - 1) * lag
      if round >= 0 and round < rounds then
        if phase > 1 then now = math.max(now, arrivals[phase - 1][round]) end
        if phase <= phases then
          link_free = math.max(link_free, now + asking) + busy
          arrivals[phase][round] = link_free + latency
        end
      end
    end
  end
  add(call, math.max(now, tcp.window_seconds(net, phases * block, peers)), block)
end

---@param call ddprt.TimedCall
---@param block number
---@return integer
local function rounds_of(call, block)
  return math.max(math.ceil(block / call.transport.round_nbytes), 1)
end

---@param call ddprt.TimedCall
---@param block number
---@return boolean
local function relays_all_to_all(call, block)
  return call.size > RADIX and block <= MOST_RELAYED_NBYTES and block * call.size <= MOST_RELAYED_IN_ALL
end

---@param call ddprt.TimedCall
---@param block number from each rank
local function add_all_gather(call, block)
  if call.size > RADIX and block <= MOST_GATHERED_NBYTES then return add_relays(call, block * (call.size - 1)) end
  add_rounds(call, block, rounds_of(call, block), 1)
end

--- A relayed block makes a hop for each digit of its distance that is not 0.
---@param call ddprt.TimedCall
---@param block number for each rank
local function add_all_to_all(call, block)
  if not relays_all_to_all(call, block) then return add_rounds(call, block, rounds_of(call, block), 1) end
  local hops = 0
  for distance = 1, call.size - 1 do
    for place = 0, depth(call.size, RADIX) - 1 do
      hops = hops + (math.floor(distance / RADIX ^ place) % RADIX > 0 and 1 or 0)
    end
  end
  add_relays(call, hops * block)
end

---@param nbytes number
---@param size integer
---@return boolean
local function takes_all(nbytes, size)
  return size == 2 or nbytes * size <= SMALL_NBYTES
end

---@param call ddprt.TimedCall
---@param nbytes number
---@param phases 1|2 the second hands out the sums
local function add_reduction(call, nbytes, phases)
  local block = nbytes / call.size
  local rounds = math.ceil(block / math.max(call.transport.round_nbytes / call.size, LEAST_BLOCK_NBYTES))
  if rounds > 1 then return add_rounds(call, block, rounds, phases) end
  add_all_to_all(call, block)
  if phases == 2 then add_all_gather(call, block) end
end

--- Each takes the bytes that rank 0 gave and got.
---@type table<string, fun(call: ddprt.TimedCall, sent: number, received: number)>
local ON_HOST = {}

function ON_HOST.allreduce(call, sent)
  if takes_all(sent, call.size) then return add_all_gather(call, sent) end
  add_reduction(call, sent, 2)
end

function ON_HOST.reduce(call, sent)
  add_reduction(call, sent, 2)
end

function ON_HOST.reduce_scatter(call, sent)
  add_reduction(call, sent, 1)
end

function ON_HOST.allgather(call, sent, received)
  add_all_gather(call, math.max(sent, (received - sent) / (call.size - 1)))
end

function ON_HOST.alltoall(call, sent, received)
  if call.size > MOST_DIRECT_RANKS then add_relays(call, CHECK_NBYTES * (call.size - 1)) end
  add_all_to_all(call, math.max(sent, received) / call.size)
end

--- Open MPI's root sends to up to three ranks itself. More get it through a binomial tree, as do Gloo's. Both ask for a
--- long message before it is sent, Open MPI after an offer.
function ON_HOST.broadcast(call, sent)
  local is_linear = call.size <= 4 and not call.transport.asks
  local levels = is_linear and 1 or depth(call.size, 2)
  local copies, asking = is_linear and call.size - 1 or levels, call.transport.asks and 1 or 2
  local hops = levels * (1 + (sent > UNASKED_NBYTES and asking or 0))
  add(call, hops * call.net.latency_seconds + tcp.link_seconds(call.net, copies * sent, copies))
end

--- The receiver reads a header before it asks for the data, and answers the header. The peer is taken to be as far on.
function ON_HOST.sendrecv(call, sent, received)
  local nbytes = math.max(sent, received)
  local latency, hops = call.net.latency_seconds, nbytes > UNASKED_NBYTES and 2 or sent > 0 and 1 or 0
  local seconds = math.max(latency + tcp.link_seconds(call.net, nbytes, 2), tcp.window_seconds(call.net, nbytes, 1))
  add(call, hops * latency + seconds)
end
ON_HOST.send, ON_HOST.recv = ON_HOST.sendrecv, ON_HOST.sendrecv

--- NCCL's own collectives go round a ring, and ddprt's others over its sends and receives.
---@param call ddprt.TimedCall
---@param event ddprt.RecordedEvent
---@param sent number
---@param received number
local function add_over_nccl(call, event, sent, received)
  local size, kind = call.size, event.call
  local others, hops, nbytes = size - 1, 1, math.max(sent, received)
  if kind == "allreduce" or kind == "reduce" then
    hops, nbytes = event.ring and 2 * others or 2, 2 * others / size * sent
  elseif kind == "allgather" then
    hops, nbytes = others, math.max(others * sent, received - sent)
  elseif kind == "broadcast" then
    hops = others
  elseif kind == "reduce_scatter" or kind == "alltoall" then
    nbytes = others / size * nbytes
  end
  if event.wire == "f16" then add_hops(call, 2 * others, 8 * others, 2 * others) end -- the scale
  add_hops(call, hops, nbytes, math.max(hops, others))
end

---@param kind string
---@return boolean
function algorithms.is_known(kind)
  return ON_HOST[kind] ~= nil or kind == "barrier" or kind == "split"
end

---@param name string
---@return boolean
function algorithms.has_transport(name)
  return TRANSPORTS[name] ~= nil
end

--- Whether later collectives may pass it.
---@param kind string
---@return boolean
function algorithms.is_pairwise(kind)
  return ON_HOST[kind] == ON_HOST.sendrecv
end

--- The parts of a collective, in order.
---@param net ddprt.Network
---@param transport string
---@param size integer of its communicator
---@param event ddprt.RecordedEvent its start
---@param sent number
---@param received number
---@return ddprt.CollectivePart[]
function algorithms.parts(net, transport, size, event, sent, received)
  local call = { net = net, transport = TRANSPORTS[transport], size = size, parts = {} }
  local move, is_gloo = ON_HOST[event.call], call.transport.asks
  local is_small = event.call == "allreduce" and takes_all(sent, size) and CHECK_NBYTES + sent <= UNASKED_NBYTES
  if is_gloo and event.checked and is_small and not (event.cuda or event.wire) then
    add_relays(call, (CHECK_NBYTES + sent) * (size - 1)) -- the values travel with the check
    return call.parts
  end
  -- Under `ddprt train`, NCCL's call does not wait for its check.
  if event.checked and (is_gloo or not event.cuda) then add_maximum(call) end
  if not move or sent + received == 0 and move ~= ON_HOST.sendrecv then return call.parts end -- its header still goes
  if event.cuda then
    add_over_nccl(call, event, sent, received)
    return call.parts
  end
  local is_in_place = event.call == "allreduce" or event.call == "reduce" or event.call == "broadcast"
  local rounds = event.wire and is_in_place and math.ceil(sent / NARROWED_ROUND_NBYTES) or 1
  for _ = 1, rounds do
    if event.wire == "f16" and move ~= ON_HOST.sendrecv then add_maximum(call) end
    move(call, sent / rounds, received)
  end
  return call.parts
end

return algorithms

--- Communicators. All of a communicator's ranks make the same calls in the same order, except for sends and receives.
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local communicator = require "ddprt.ffi.communicator"
local flat = require "ddprt.ffi.flat"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"
require "ddprt.ffi.comm_groups"
require "ddprt.ffi.comm_shares"

---@class ddprt.Comm
local Comm = communicator.methods

local C = library.C
local start, deliver = collective.start, collective.deliver
local begin, reduction, route = communicator.begin, communicator.reduction, communicator.route

local comm = { join_flat = flat.join, split_flat = flat.split, overhead_allreduce = communicator.overhead_allreduce }

comm.kind = check.kind("a communicator", function(value)
  return getmetatable(value) == Comm
end)

local RANK = check.whole_between(-2 ^ 31, 2 ^ 31 - 1, "a rank")

---@param handle ffi.cdata*
---@param rank_state ddprt.RankState
---@return ddprt.Comm
local function wrap_root(handle, rank_state)
  local everyone = {}
  for index = 1, C.ddprt_comm_size(handle) do
    everyone[index] = index - 1
  end
  rank_state.rank, rank_state.totals = C.ddprt_comm_rank(handle), C.ddprt_comm_traffic(handle)
  return communicator.wrap(handle, everyone, rank_state)
end

---@type ddprt.Comm?
local world

--- The communicator of all the job's ranks.
---@return ddprt.Comm
function comm.world()
  world = world or wrap_root(job.world(), task.WORLD)
  return world
end

--- Wraps a root communicator that a host has made with `ddprt_comm_new`, and has not used yet.
---@param handle ffi.cdata*
---@param idle? fun() called again and again while a collective is waited for, in place of blocking
---@return ddprt.Comm
function comm.adopt(handle, idle)
  return wrap_root(handle, { idle = idle, payload = 0, link = 0, host = 0, world_collectives = 0 })
end

--- Which ranks of the world it has, in its own order. The list is not a copy.
---@param self ddprt.Comm
---@return integer[]
function comm.members(self)
  return self._members
end

--- The runtime's own broadcast from rank 0, which is no payload.
---@param self ddprt.Comm
---@param purpose string
---@param t ddprt.Tensor
---@return ddprt.Tensor
function comm.overhead_broadcast(self, purpose, t)
  return deliver(start(purpose, { text = purpose, is_overhead = true }, "broadcast", self._plain, t, 0), false, t)
end

--- Whether it is so on any rank. The answer travels as a barrier's flag, and so takes one round trip.
---@param self ddprt.Comm
---@param purpose string
---@param is_so boolean on this rank
---@return boolean
function comm.on_any_rank(self, purpose, is_so)
  local caller, flag = task.current, values.from_lists(is_so and 1 or 0, "i32", "cpu")
  local carried = caller.flag
  caller.flag = flag
  local handle = start(purpose, { text = purpose, is_overhead = true }, "barrier", self._plain)
  caller.flag = carried
  return deliver(handle, false, flag):item() == 1
end

--- Replaces `t` on every rank with the reduction of all ranks'.
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:allreduce(t, op, options)
  local async = begin("allreduce", self, t, options)
  return deliver(start("allreduce", nil, "allreduce", route(self, options), t, reduction("allreduce", op)), async, t)
end

--- Replaces `t` on `root` alone.
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param root integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:reduce(t, op, root, options)
  local async, number = begin("reduce", self, t, options), reduction("reduce", op)
  check.value("reduce: the root", root, RANK)
  return deliver(start("reduce", nil, "reduce", route(self, options), t, number, root), async, t)
end

---@param t ddprt.Tensor
---@param root integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:broadcast(t, root, options)
  local async = begin("broadcast", self, t, options)
  check.value("broadcast: the root", root, RANK)
  return deliver(start("broadcast", nil, "broadcast", route(self, options), t, root), async, t)
end

--- Is done when rank `to` has received it. Where all ranks send first, use `async` or `sendrecv`.
---@param t ddprt.Tensor
---@param to integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:send(t, to, options)
  local async = begin("send", self, t, options)
  check.value("send: the receiver", to, RANK)
  return deliver(start("send", nil, "sendrecv", route(self, options), nil, 0, flat.contiguous(t), to), async, t)
end

--- Fills `t`, which must have the dtype and shape of what is sent; either may be flat.
---@param t ddprt.Tensor
---@param from integer
---@param options ddprt.CollectiveOptions?
---@return any t
function Comm:recv(t, from, options)
  local async = begin("recv", self, t, options)
  check.value("recv: the sender", from, RANK)
  return deliver(start("recv", nil, "sendrecv", route(self, options), t, from, nil, 0), async, t)
end

--- Sends `sent` to rank `to` while it fills `received`, which may be the same tensor, from rank `from`.
---@param sent ddprt.Tensor
---@param to integer
---@param received ddprt.Tensor
---@param from integer
---@param options ddprt.CollectiveOptions?
---@return any received
function Comm:sendrecv(sent, to, received, from, options)
  local async = begin("sendrecv", self, sent, options)
  check.value("sendrecv: the receiver", to, RANK)
  check.value("sendrecv: what it fills", received, tensor.kind)
  check.value("sendrecv: the sender", from, RANK)
  sent = rawequal(sent, received) and sent:clone() or flat.contiguous(sent)
  return deliver(start("sendrecv", nil, "sendrecv", route(self, options), received, from, sent, to), async, received)
end

---@param options ddprt.CollectiveOptions?
---@return any
function Comm:barrier(options)
  local async = check.options("barrier", options, collective.options).async
  return deliver(start("barrier", nil, "barrier", route(self, options)), async)
end

--- Returns a new table of the ranks' mean of each entry, a number or a tensor, for the price of one collective.
---@param entries table<string, number|ddprt.Tensor>
---@param options ddprt.CollectiveOptions?
---@return any
function Comm:reduce_dict(entries, options)
  local async = check.options("reduce_dict", options, collective.options).async
  local names = check.sorted_keys(check.value("reduce_dict: the argument", entries, check.table))
  local parts, is_number, described, dtype, on = {}, {}, {}, "f32", "cpu"
  for index, name in ipairs(names) do
    check.value("reduce_dict: each key", name, check.either(check.string, check.number))
    local entry = check.value("reduce_dict: " .. name, entries[name], check.either(check.number, tensor.kind))
    is_number[index] = type(entry) == "number"
    local part = is_number[index] and values.from_lists(entry, "f64", "cpu") or entry --[[@as ddprt.Tensor]]
    if not tensor.is_float(part) then dtype = "f64" end -- so that counts stay exact
    if part:device() ~= "cpu" then on = part:device() end
    parts[index], described[index] = part, name .. (is_number[index] and "" or " " .. tensor.show_shape(part:shape()))
  end
  local whole, shapes = flat.join(parts, dtype, on)
  local subject = { text = ("reduce_dict of {%s} as %s"):format(table.concat(described, ", "), dtype) }
  local handle = start("reduce_dict", subject, "allreduce", route(self, options), whole, C.DDPRT_MEAN)
  return deliver(handle, async, {}, function(means)
    for index, mean in ipairs(flat.split(whole, shapes)) do
      local part = parts[index]
      means[names[index]] = is_number[index] and mean:item()
        or mean:to { dtype = tensor.is_float(part) and part:dtype() or "f32", device = part:device() }
    end
    return means
  end)
end

return comm

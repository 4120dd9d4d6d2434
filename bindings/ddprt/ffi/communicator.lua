--- The class of communicators, and what its methods share. ddprt.ffi.comm adds the methods.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local library = require "ddprt.ffi.library"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

local C = library.C

---@alias ddprt.Reduction "sum"|"mean"|"product"|"min"|"max"

---@class ddprt.Comm
---@field rank integer from 0
---@field size integer
---@field _handle ffi.cdata*
---@field _plain ddprt.Comm the same ranks, with no 16-bit wire
---@field _rank_state ddprt.RankState
---@field wire "f16"|"bf16"|false what f32 travels as
---@field _members integer[] its ranks in the world
---@field _parts table<string, ddprt.Comm|false>
local Comm = {}
Comm.__index = check.strict("a communicator", Comm)

local communicator = { methods = Comm }

local REDUCTION_NAMES = { "sum", "mean", "product", "min", "max" }
local REDUCTIONS, REDUCTION = library.constants(REDUCTION_NAMES), check.one_of(REDUCTION_NAMES)

---@param handle ffi.cdata*
---@param members integer[]
---@param rank_state ddprt.RankState
---@return ddprt.Comm
function communicator.wrap(handle, members, rank_state)
  local self = { _handle = handle, rank = C.ddprt_comm_rank(handle), size = C.ddprt_comm_size(handle), wire = false }
  self._plain, self._members, self._parts, self._rank_state = self, members, {}, rank_state
  return setmetatable(self, Comm)
end

local wire_slot = library.new "ddprt_comm *[1]"

--- The same ranks, with f32 travelling as `wire`.
---@param wire "f16"|"bf16"
---@return ddprt.Comm
function Comm:with_wire(wire)
  check.value("with_wire: the dtype", wire, check.one_of { "f16", "bf16" })
  local dtype = wire == "f16" and C.DDPRT_F16 or C.DDPRT_BF16
  library.try(wire, C.ddprt_comm_with_wire(wire_slot, self._plain._handle, dtype))
  local narrowed = communicator.wrap(wire_slot[0], self._members, self._rank_state)
  narrowed._plain, narrowed.wire, narrowed._parts = self._plain, wire, self._parts
  return narrowed
end

--- What a call with these options, which have been checked, goes through.
---@param self ddprt.Comm
---@param options ddprt.CollectiveOptions?
---@return ddprt.Comm
function communicator.route(self, options)
  return options and options.exact and self._plain or self
end

local IS_PAIRWISE = { send = true, recv = true, sendrecv = true }

--- Checks what most collectives take, and returns whether the call is asynchronous.
---@param what string
---@param self ddprt.Comm
---@param t any
---@param options any
---@return boolean?
function communicator.begin(what, self, t, options)
  if not tensor.is(t) then blame.raise("%s needs a tensor, not %s", what, check.show(t)) end
  local on_collective = task.current.on_collective
  if on_collective and not IS_PAIRWISE[what] then on_collective(self, t) end
  return options ~= nil and check.options(what, options, collective.options).async
end

---@param what string
---@param op any
---@return integer
function communicator.reduction(what, op)
  return REDUCTIONS[op] or check.value(what .. ": the reduction", op, REDUCTION)
end

--- The runtime's own all-reduce, which is no payload.
---@param self ddprt.Comm
---@param purpose string
---@param t ddprt.Tensor
---@param op ddprt.Reduction
---@param async boolean?
---@return any
function communicator.overhead_allreduce(self, purpose, t, op, async)
  local subject = { text = purpose, is_overhead = true }
  return collective.deliver(collective.start(purpose, subject, "allreduce", self._plain, t, REDUCTIONS[op]), async, t)
end

return communicator

--- The class of communicators, and what its methods share. ddprt.ffi.comm adds the methods.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local collective = require "ddprt.ffi.collective"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C = library.C

---@alias ddprt.Reduction "sum"|"mean"|"product"|"min"|"max"

---@class ddprt.Comm
---@field rank integer from 0
---@field size integer
---@field _handle ffi.cdata*
---@field _plain ffi.cdata* the handle on which nothing is narrowed
---@field wire "f16"|"bf16"|false what f32 travels as
---@field _wire "f16"|"bf16"|false
---@field _members integer[] its ranks in the world
---@field _parts table<string, ddprt.Comm|false>
local Comm = {}
Comm.__index = check.strict("a communicator", Comm)

local communicator = { methods = Comm }

local REDUCTION_NAMES = { "sum", "mean", "product", "min", "max" }
local REDUCTIONS, REDUCTION = library.constants(REDUCTION_NAMES), check.one_of(REDUCTION_NAMES)

---@param handle ffi.cdata*
---@param members integer[]
---@return ddprt.Comm
function communicator.wrap(handle, members)
  local fields = { _handle = handle, rank = C.ddprt_comm_rank(handle), size = C.ddprt_comm_size(handle), _parts = {} }
  fields._plain, fields._wire, fields._members = handle, false, members
  fields.wire = false
  return setmetatable(fields, Comm)
end

local wire_slot = library.new "ddprt_comm *[1]"

--- The same ranks, with f32 travelling as `wire`.
---@param wire "f16"|"bf16"
---@return ddprt.Comm
function Comm:with_wire(wire)
  check.self(self, Comm, "with_wire")
  check.value("with_wire: the dtype", wire, check.one_of { "f16", "bf16" })
  library.try(wire, C.ddprt_comm_with_wire(wire_slot, self._plain, wire == "f16" and C.DDPRT_F16 or C.DDPRT_BF16))
  local narrowed = communicator.wrap(wire_slot[0], self._members)
  narrowed._plain, narrowed._wire, narrowed._parts = self._plain, wire, self._parts
  narrowed.wire = wire
  return narrowed
end

communicator.with_wire = Comm.with_wire

--- What a call with these options, which have been checked, goes through.
---@param self ddprt.Comm
---@param options ddprt.CollectiveOptions?
---@return ffi.cdata*
function communicator.route(self, options)
  return options and options.exact and self._plain or self._handle
end

--- While it is set, it is told of each collective that has a tensor, before that starts.
---@type fun(self: ddprt.Comm, t: ddprt.Tensor)?
communicator.observer = nil

local IS_PAIRWISE = { send = true, recv = true, sendrecv = true }

--- Checks what most collectives take, and returns whether the call is asynchronous.
---@param what string
---@param self any
---@param t any
---@param options any
---@return boolean?
function communicator.begin(what, self, t, options)
  check.self(self, Comm, what)
  if not tensor.is(t) then blame.raise("%s needs a tensor, not %s", what, check.show(t)) end
  if communicator.observer and not IS_PAIRWISE[what] then communicator.observer(self, t) end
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

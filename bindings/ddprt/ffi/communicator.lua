--- The class of communicators, and what its methods share. ddprt.ffi.comm adds the methods.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local collective = require "ddprt.ffi.collective"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C = library.C

---@alias ddprt.Reduction "sum"|"mean"|"product"|"min"|"max"

---@class ddprt.Comm
---@field rank integer from 0
---@field size integer
---@field handle ffi.cdata*
---@field parts table<string, ddprt.Comm|false>
local Comm = {}
Comm.__index = check.strict("a communicator", Comm)

local communicator = { methods = Comm }

local REDUCTION_NAMES = { "sum", "mean", "product", "min", "max" }
local REDUCTIONS, REDUCTION = library.constants(REDUCTION_NAMES), check.one_of(REDUCTION_NAMES)

---@param handle ffi.cdata*
---@return ddprt.Comm
function communicator.wrap(handle)
  local fields = { handle = handle, rank = C.ddprt_comm_rank(handle), size = C.ddprt_comm_size(handle), parts = {} }
  return setmetatable(fields, Comm)
end

--- Checks what most collectives take, and returns whether the call is asynchronous.
---@param what string
---@param self any
---@param t any
---@param options any
---@return boolean?
function communicator.begin(what, self, t, options)
  check.self(self, Comm, what)
  if not tensor.is(t) then blame.raise("%s needs a tensor, not %s", what, check.show(t)) end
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
  return collective.deliver(
    collective.start(purpose, subject, C.ddprt_comm_allreduce, self.handle, t, REDUCTIONS[op]),
    async,
    t
  )
end

return communicator

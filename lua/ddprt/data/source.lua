--- A Lua function as the source of batches.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local generator = require "ddprt.ffi.generator"
local tensor = require "ddprt.ffi.tensor"
local token_batches = require "ddprt.ffi.token_batches"

local source = {}

---@class ddprt.BatchRequest
---@field step? integer
---@field epoch? integer this and `step` are nil in a test
---@field index integer of the batch, from 1 in each epoch and each test
---@field batch_size? integer the job's
---@field state table
---@field rank? integer
---@field ranks? integer
---@field generator? ddprt.Generator

---@alias ddprt.BatchSource fun(request: ddprt.BatchRequest): ddprt.Tensor?, ddprt.Tensor?

---@param given any
---@return string
local function describe(given)
  return tensor.is(given) and "shape " .. tensor.show_shape(given:shape()) or check.show(given)
end

---@param batch ddprt.Tensor
---@return ddprt.Tensor
local function copy_of(batch)
  return token_batches.note_copy(batch:to(device.default), batch)
end

--- Completes the request and calls the function. Returns its batch on the run's device, or nothing if it has run out.
--- The batch is a copy, since the function may fill the same tensors again.
---@param give ddprt.BatchSource
---@param request ddprt.BatchRequest
---@return ddprt.Tensor? inputs
---@return ddprt.Tensor labels
function source.ask(give, request)
  local world, outer, origin = comm.world(), blame.fallback, blame.origin(give)
  local key = generator.key_of(generator.seed, "source", request.epoch or 0, request.index)
  request.rank, request.ranks, request.generator = world.rank, world.size, generator.with_key("per_rank", key)
  blame.fallback = origin or outer
  local inputs, labels = give(request)
  local count = tensor.is(inputs) and assert(inputs):shape()[1]
  if (inputs or labels) and not (count and tensor.is(labels) and assert(labels):shape()[1] == count) then
    local format = "a data function must return inputs and labels with the same first dimension, or nothing, but for "
      .. "batch %d it returned %s and %s"
    blame.raise_at(origin, format, request.index, describe(inputs), describe(labels))
  end
  inputs, labels = inputs and copy_of(inputs), labels and copy_of(labels)
  blame.fallback = outer
  return inputs or nil, labels --[[@as ddprt.Tensor]]
end

return source

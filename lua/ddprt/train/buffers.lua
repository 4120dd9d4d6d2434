--- A model's buffers across ranks. Each rank updates its own in training, as batch norm does its running statistics.
local comm = require "ddprt.ffi.comm"
local journal = require "ddprt.ffi.journal"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"
local values = require "ddprt.ffi.values"

local buffers = {}

local MEAN = "the mean of the model's buffers"

--- Runs a collective on all the buffers of one dtype at once.
---@param list ddprt.NamedParameter[]
---@param dtype string
---@param collective fun(flat: ddprt.Tensor)
local function together(list, dtype, collective)
  local tensors, shapes = {}, {}
  for _, buffer in ipairs(list) do
    local data = value.data(buffer.value)
    if data:dtype() == dtype then
      tensors[#tensors + 1], shapes[#shapes + 1] = data, buffer.shape
    end
  end
  if #tensors == 0 or comm.world().size == 1 then return end
  local flat = comm.join_flat(tensors, dtype, tensors[1]:device())
  collective(flat)
  for index, part in ipairs(comm.split_flat(flat, shapes)) do
    tensors[index]:copy(part)
    part:close()
  end
  flat:close()
end

--- What the ranks must agree on before they call the rest.
---@param list ddprt.NamedParameter[]
---@param facts string[] to add to
function buffers.describe(list, facts)
  for _, buffer in ipairs(list) do
    local dtype, shape = value.data(buffer.value):dtype(), tensor.show_shape(buffer.shape)
    facts[#facts + 1] = ("the %s buffer '%s' of shape %s"):format(dtype, buffer.name, shape)
  end
end

--- Gives every rank those of rank 0.
---@param list ddprt.NamedParameter[]
function buffers.broadcast(list)
  for _, dtype in ipairs { "f32", "i64" } do
    together(list, dtype, function(flat)
      comm.overhead_broadcast(comm.world(), "the broadcast of the model's buffers", flat)
    end)
  end
end

--- Gives every rank the mean of the float ones, weighted by what each rank has seen since the last. What all ranks
--- agree on keeps its bits, since the sums are in f64.
---@param list ddprt.NamedParameter[]
---@param seen number
function buffers.average(list, seen)
  together(list, "f32", function(flat)
    local world, count = comm.world(), flat:numel()
    local total = comm.overhead_allreduce(world, MEAN, values.from_lists(seen, "f64", "cpu"), "sum"):item()
    local wide, share = tensor.empty(count, "f64", "cpu"), total > 0 and seen / total or 1 / world.size
    wide:copy(flat)
    local numbers = tensor.address(wide)
    for index = 0, count - 1 do -- tensors have no arithmetic in f64
      numbers[index] = share > 0 and share * numbers[index] or 0
    end
    flat:copy(comm.overhead_allreduce(world, MEAN, wide, "sum"))
    wide:close()
  end)
end

--- Has a skipped step leave them as they were.
---@param list ddprt.NamedParameter[]
function buffers.journal(list)
  for _, buffer in ipairs(list) do
    journal.always_cover(value.data(buffer.value))
  end
end

--- Returns `action(...)`, which sees the ranks' mean buffers. Then each rank has its own again.
---@generic T
---@param list ddprt.NamedParameter[]
---@param seen number
---@param action fun(...: any): T
---@param ... any
---@return T
function buffers.while_averaged(list, seen, action, ...)
  local own = {}
  for index, buffer in ipairs(list) do
    own[index] = value.data(buffer.value):clone()
  end
  buffers.average(list, seen)
  local result = action(...)
  for index, buffer in ipairs(list) do
    value.data(buffer.value):copy(own[index])
    own[index]:close()
  end
  return result
end

return buffers

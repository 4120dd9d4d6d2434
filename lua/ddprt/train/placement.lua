--- Where a model's parameters are while it trains: in their buckets, or if they are frozen, on their own.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local module = require "ddprt.nn.module"
local selector = require "ddprt.declare.selector"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local placement = {}

local BROADCAST = "the broadcast of the first weights"

---@class ddprt.Placement
---@field all ddprt.NamedParameter[] each list is in model order
---@field trained ddprt.NamedParameter[]
---@field frozen ddprt.NamedParameter[]
---@field values ddprt.Value[] all
---@field bucket_of table<ddprt.Value, integer>

--- For each parameter, the `bucket_of` of the placement that has it.
---@type table<ddprt.Value, table>
local owners = setmetatable({}, { __mode = "kv" })

--- Sorts a job's parameters, and changes nothing yet.
---@param job ddprt.Job
---@param facts string[] gets what the ranks must agree on
---@return ddprt.Placement
function placement.plan(job, facts)
  local self = { all = module.parameters(job.model), trained = {}, frozen = {}, values = {}, bucket_of = {} }
  if #self.all == 0 then blame.raise "the model has no parameters" end
  for index, parameter in ipairs(self.all) do
    local is_frozen = selector.picks("frozen", job.frozen, parameter.name, parameter.shape, parameter.role)
    table.insert(is_frozen and self.frozen or self.trained, parameter)
    self.values[index] = parameter.value
    if is_frozen then
      facts[#facts + 1] = ("the frozen '%s' of shape %s"):format(parameter.name, tensor.show_shape(parameter.shape))
    end
  end
  if #self.trained == 0 then blame.raise "frozen: it picks every parameter, so there is nothing to train" end
  return self
end

--- Moves the parameters, and gives every rank the weights of rank 0.
---@param self ddprt.Placement
---@param buckets ddprt.BucketTensors[]
---@param seed integer
function placement.carry_out(self, buckets, seed)
  local count = 0
  local function move(parameter, name, weights, gradient, neighbours)
    count = count + weights:numel()
    value.move(parameter, weights, name, seed, neighbours)
    parameter._gradient, parameter._is_tracked, owners[parameter] = gradient, gradient ~= false, self.bucket_of
  end
  local by_name = {}
  for _, parameter in ipairs(self.trained) do
    by_name[parameter.name] = parameter.value
  end
  for index, tensors in ipairs(buckets) do
    local neighbours = {}
    for position, name in ipairs(tensors.names) do
      move(by_name[name], name, tensors.parameters[position], tensors.gradients[position], neighbours)
      self.bucket_of[by_name[name]] = index
    end
    comm.overhead_broadcast(comm.world(), BROADCAST, tensors.weights)
  end
  for _, parameter in ipairs(self.frozen) do
    local weights = tensor.empty(parameter.shape, "f32", nil, "a parameter")
    move(parameter.value, parameter.name, weights, false)
    comm.overhead_broadcast(comm.world(), BROADCAST, weights)
  end
  -- This frees the parameters' old storage. It takes milliseconds, which a small model is not worth.
  if count > 2 ^ 16 then collectgarbage() end
end

---@param self ddprt.Placement
function placement.expect_owned(self)
  for _, parameter in ipairs(self.all) do
    if owners[parameter.value] ~= self.bucket_of then
      blame.raise("a later trainer has taken over the parameter '%s', so this one cannot train it", parameter.name)
    end
  end
end

return placement

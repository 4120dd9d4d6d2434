--- Decides which parameters share a bucket, and allocates the buckets.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local training = require "ddprt.ffi.training"

--- Some parameters, end to end in one flat buffer.
---@class ddprt.BucketTensors
---@field names string[]
---@field buffer ddprt.Tensor
---@field gradients ddprt.Tensor[] views of the buffer
---@field parameters ddprt.Tensor[]? the weights, if the buffer is of whole parameters
---@field weights ddprt.Tensor? the same, flat, if they are a whole bucket's
---@field roles table<string, ddprt.ParameterRole>? of the whole model, by name; a part of a bucket has none
---@field selection ddprt.Selection? if a mask packed the buffer

---@alias ddprt.NamedShape { name: string, shape: integer[], role: ddprt.ParameterRole? }

--- Parameters with the same answer share a bucket. Buckets are numbered as backward meets them.
---@param parameters ddprt.NamedShape[]
---@param bucket_of fun(name: string): any
---@return integer[]
local function by_user(parameters, bucket_of)
  local indexes, numbers, count = {}, {}, 0
  for index = #parameters, 1, -1 do
    local key = bucket_of(parameters[index].name)
    if not (check.integer.test(key) or type(key) == "string") then
      local format = "bucket_of must return a whole number or a string, but for '%s' it returned %s"
      blame.raise_at(blame.origin(bucket_of), format, parameters[index].name, check.show(key))
    end
    if not numbers[key] then
      count = count + 1
      numbers[key] = count
    end
    indexes[index] = numbers[key]
  end
  return indexes
end

--- Makes the buckets' tensors, in reduction order. Within a bucket too, the model's last parameter comes first.
---@param parameters ddprt.NamedShape[] in model order
---@param bucket_mb number
---@param bucket_of? fun(name: string): any
---@param allocate? fun(shapes: integer[][]): ddprt.BucketMemory by default on the current device
---@return ddprt.BucketTensors[]
return function(parameters, bucket_mb, bucket_of, allocate)
  local indexes = bucket_of and by_user(parameters, bucket_of) or training.assign_buckets(parameters, bucket_mb)
  local names, shapes, roles, buckets = {}, {}, {}, {}
  for index = #parameters, 1, -1 do
    local bucket = indexes[index]
    names[bucket], shapes[bucket] = names[bucket] or {}, shapes[bucket] or {}
    table.insert(names[bucket], parameters[index].name)
    table.insert(shapes[bucket], parameters[index].shape)
    roles[parameters[index].name] = parameters[index].role
  end
  for index = 1, #names do
    buckets[index] = (allocate or training.new_bucket)(shapes[index]) --[[@as ddprt.BucketTensors]]
    buckets[index].names, buckets[index].roles = names[index], roles
  end
  return buckets
end

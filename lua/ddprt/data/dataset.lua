--- Samples and their labels, along the first dimension of two tensors.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local device = require "ddprt.ffi.device"
local tensor = require "ddprt.ffi.tensor"

local dataset = {}

---@class ddprt.Dataset
---@field count integer
---@field package inputs ddprt.Tensor
---@field package labels ddprt.Tensor
---@field package transform false|fun(inputs: ddprt.Tensor): ddprt.Tensor
local Dataset = {}
Dataset.__index = check.strict("a data set", Dataset)

dataset.kind = check.kind("a data set", function(candidate)
  return getmetatable(candidate) == Dataset
end)

--- `transform` gets each batch of inputs, on the run's device, and returns what the model is to see.
---@param inputs ddprt.Tensor
---@param labels ddprt.Tensor
---@param options? { transform: fun(inputs: ddprt.Tensor): ddprt.Tensor }
---@return ddprt.Dataset
function dataset.new(inputs, labels, options)
  local count = check.value("dataset: the inputs", inputs, tensor.kind):shape()[1]
  if not count or count == 0 or check.value("dataset: the labels", labels, tensor.kind):shape()[1] ~= count then
    local format = "dataset: inputs of shape %s and labels of shape %s must have the same first dimension, of 1 or more"
    blame.raise(
      format,
      tensor.show_shape(inputs:shape()),
      tensor.show_shape(check.value("dataset: the labels", labels, tensor.kind):shape())
    )
  end
  local transform =
    check.options("dataset", options, { transform = { kind = check.callable, default = false } }).transform
  return setmetatable({ count = count, inputs = inputs, labels = labels, transform = transform }, Dataset)
end

---@param all ddprt.Tensor
---@param positions ddprt.Tensor
---@return ddprt.Tensor
local function rows_of(all, positions)
  local beside = positions:device() == all:device() and positions:view() or positions:to(all:device())
  local rows = all:gather(beside, { dim = 1 })
  beside:close()
  return rows:device() == device.default and rows or rows:to(device.default)
end

--- New tensors of the samples at `positions`, on the run's device.
---@param positions ddprt.Tensor
---@return ddprt.Tensor inputs
---@return ddprt.Tensor labels
function Dataset:batch(positions)
  check.self(self, Dataset, "batch")
  local inputs = rows_of(self.inputs, check.value("batch: the positions", positions, tensor.kind))
  local outer = blame.fallback
  blame.fallback = self.transform and blame.origin(self.transform) or outer
  local transformed = self.transform and self.transform(inputs)
  blame.fallback = outer
  if self.transform and not tensor.is(transformed) then
    blame.raise_at(blame.origin(self.transform), "transform must return a tensor, not %s", check.show(transformed))
  end
  if transformed and transformed ~= inputs then inputs:close() end
  return transformed or inputs, rows_of(self.labels, positions)
end

return dataset

--- How many terms a loss is the mean of, and which parameters it depends on. Ranks and micro-batches are weighted by
--- their numbers of terms, so that the result is the mean over all the terms.
local tensor = require "ddprt.ffi.tensor"

local terms = {}

---@class ddprt.Terms
---@field count number|ddprt.Tensor
---@field kind "loss"|"squares"|"mean" `mse_loss` gives squares, which may be a penalty, as a plain `mean()` may
---@field ignore_index integer? the label that it left out

--- The values that the loss was computed from, with itself.
---@param operations ddprt.Operation[]
---@param loss ddprt.Value
---@return table<ddprt.Value, boolean>
function terms.sources(operations, loss)
  local is_source = { [loss] = true }
  for index = #operations, 1, -1 do
    local operation = operations[index]
    if is_source[operation.output] then
      for _, input in ipairs(operation.inputs) do
        is_source[input] = true
      end
    end
  end
  return is_source
end

--- The count for a loss whose means have no terms, but which has another part, such as a penalty. That part then
--- matters only if no rank has terms.
local NEXT_TO_NONE = 2 ^ -40

--- How far each value is from being a penalty on the weights: 0 if it is made of parameters and numbers alone, 1 if
--- also of tensors that have their shape, as a distance from other weights is, and 2 if of anything else.
---@param operations ddprt.Operation[]
---@return table<ddprt.Value, integer>
local function distances_from_penalty(operations)
  local distances = {}
  for _, operation in ipairs(operations) do
    local distance, shape = 0, nil
    for _, input in ipairs(operation.inputs) do
      if input._is_tracked or input._tape then
        distance = math.max(distance, input._parameter and 0 or distances[input] or 2)
        shape = tensor.show_shape(input:shape())
      end
    end
    for _, input in ipairs(operation.inputs) do
      if distance < 2 and not (input._is_tracked or input._tape) and #input:shape() > 0 then
        distance = math.max(distance, tensor.show_shape(input:shape()) == shape and 1 or 2)
      end
    end
    distances[operation.output] = distance
  end
  return distances
end

--- The means that the loss is made of, without those inside a loss function.
---@param operations ddprt.Operation[]
---@param loss ddprt.Value
---@return ddprt.Operation[]
local function outermost_means(operations, loss)
  local is_outside, means = { [loss] = true }, {}
  for index = #operations, 1, -1 do
    local operation = operations[index]
    local of = is_outside[operation.output] and operation.terms
    if of then table.insert(means, operation) end
    if is_outside[operation.output] and not (of and of.kind ~= "mean") then -- a plain mean may be of several losses
      for _, input in ipairs(operation.inputs) do
        is_outside[input] = true
      end
    end
  end
  return means
end

--- Counts the terms of the loss's means. Only those of the highest priority count: loss functions, then plain means,
--- then penalties.
---@param operations ddprt.Operation[]
---@param loss ddprt.Value
---@return number? count
---@return integer? ignore_index
function terms.find(operations, loss)
  local means = outermost_means(operations, loss)
  local distances, best, total, ignored = nil, 0, nil, nil
  for _, mean in ipairs(means) do
    local of, priority = assert(mean.terms), 3
    if of.kind == "mean" or of.kind == "squares" and #means > 1 then
      distances = distances or distances_from_penalty(operations)
      local distance = distances[mean.output]
      priority = distance == 2 and (of.kind == "mean" and 2 or 3) or (distance == 1 or of.kind == "squares") and 1 or -1
    end
    local count = of.count
    if type(count) ~= "number" then count = count:item() end
    if priority >= best then
      best, total, ignored = priority, (priority == best and total or 0) + count, of.ignore_index or ignored
    end
  end
  return total == 0 and not rawequal(means[1].output, loss) and NEXT_TO_NONE or total, ignored
end

return terms

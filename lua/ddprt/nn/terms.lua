--- What a loss is the mean of, and which parameters it depends on. Ranks and micro-batches are weighted by the first,
--- so that the result is the mean over all their terms.
local terms = {}

---@class ddprt.Terms
---@field count number|ddprt.Tensor
---@field is_loss boolean? whether a loss function took the mean, and not a plain `mean()`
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

--- The first plain mean of something that is not made of parameters alone, as a penalty on the weights is.
---@param operations ddprt.Operation[]
---@param is_source table<ddprt.Value, boolean>
---@return ddprt.Terms?
local function first_mean_of_data(operations, is_source)
  local is_of_parameters = {}
  for _, operation in ipairs(operations) do
    local are_all = #operation.inputs > 0 or #operation.output:shape() == 0 -- a number is a constant with no dimension
    for _, input in ipairs(operation.inputs) do
      are_all = are_all and (input._parameter ~= false or is_of_parameters[input] == true)
    end
    is_of_parameters[operation.output] = are_all
    if operation.terms and is_source[operation.output] and not are_all then return operation.terms end
  end
end

--- Those of the first loss function among the sources, or else of the first plain mean.
---@param operations ddprt.Operation[]
---@param is_source table<ddprt.Value, boolean>
---@return number? count
---@return integer? ignore_index
function terms.find(operations, is_source)
  local found
  for _, operation in ipairs(operations) do
    if operation.terms and operation.terms.is_loss and is_source[operation.output] then
      found = operation.terms
      break
    end
  end
  found = found or first_mean_of_data(operations, is_source)
  if not found then return nil end
  local count = found.count
  if type(count) ~= "number" then count = count:item() end
  return count, found.ignore_index
end

return terms

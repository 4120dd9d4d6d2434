--- `ddprt.data.normalize`: inputs of mean 0 and deviation 1, by the training set's statistics alone.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local expect_pair = require "ddprt.data.pair"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local BATCH_ELEMENTS = 2 ^ 20
--- f32 holds every whole number up to this.
local EXACT_UP_TO = 2 ^ 24
--- Under this variance, squares may have underflowed. Scaled up, even f32's smallest number has a square.
local TINY_VARIANCE, SCALE_UP = 2 ^ -90, 2 ^ 90

--- The shape of the statistics: one for each feature of a vector or channel of an image, and otherwise one for all.
---@param batch_shape integer[]
---@return integer[]
local function statistics_shape(batch_shape)
  return #batch_shape == 2 and { batch_shape[2] } or #batch_shape == 4 and { batch_shape[2], 1, 1 } or { 1 }
end

--- The mean of each feature or channel over all samples, after `change` has modified each batch in place.
---@param set ddprt.Dataset
---@param change fun(inputs: ddprt.Tensor, given: ddprt.Tensor) gets a batch as f32, and as the set gave it
---@return number[]
---@return integer[] shape
local function means_of(set, change)
  local batch_size, means, shape = math.ceil(BATCH_ELEMENTS / tensor.count_of(set.shape)), {}, {}
  for first = 0, set.count - 1, batch_size do
    local count = math.min(batch_size, set.count - first)
    local given = dataset.range(set, first, count)
    local inputs = given:to "f32"
    shape = statistics_shape(inputs:shape())
    change(inputs, given)
    given:close()
    local total, over_samples = inputs:numel() / count / shape[1] * set.count, inputs:view(count, -1):sum { dim = 1 }
    for group, sum in ipairs(over_samples:view(shape[1], -1):sum({ dim = 2 }):view(-1):totable()) do
      means[group] = (means[group] or 0) + sum / total
    end
    inputs:close()
  end
  return means, shape
end

--- The mean square of each feature's or channel's distances from its centre, after `change`.
---@param set ddprt.Dataset
---@param centres ddprt.Tensor
---@param scale number? of the distances
---@param change? fun(inputs: ddprt.Tensor, given: ddprt.Tensor)
---@return number[]
local function variances_of(set, centres, scale, change)
  return (
    means_of(set, function(inputs, given)
      if change then change(inputs, given) end
      inputs:sub(centres:expand(inputs:shape()))
      if scale then inputs:mul(scale) end
      inputs:mul(inputs)
    end)
  )
end

---@param train ddprt.Dataset
---@param mean ddprt.Tensor
---@return number[]
local function deviations_of(train, mean)
  local deviations, scaled = {}, nil
  for group, variance in ipairs(variances_of(train, mean)) do
    if variance ~= variance or variance == math.huge then
      local format = "normalize: feature or channel %d of the training set holds NaN, inf or values too large to square"
      blame.raise(format, group)
    end
    if variance < TINY_VARIANCE then scaled = scaled or variances_of(train, mean, SCALE_UP) end
    deviations[group] = variance < TINY_VARIANCE and math.sqrt(assert(scaled)[group]) / SCALE_UP or math.sqrt(variance)
  end
  return deviations
end

--- Replaces `inputs` with the errors of rounding the integers to f32.
---@param inputs ddprt.Tensor
---@param given ddprt.Tensor
local function to_rounding_errors(inputs, given)
  inputs:copy(given:to("i64"):sub(inputs:to "i64"))
end

--- Raises if rounding large integers to f32 loses the differences within a feature, as it does to Unix times.
---@param train ddprt.Dataset
---@param deviations number[]
local function expect_integers_fit(train, deviations)
  local errors, shape = means_of(train, to_rounding_errors)
  for group, variance in ipairs(variances_of(train, values.tensor(errors):view(shape), nil, to_rounding_errors)) do
    -- For values that are spread evenly, the readers' limit on the largest error comes to this.
    if math.sqrt(variance) > deviations[group] / 500 then
      local format = "normalize: feature or channel %d holds integers that are too large and close together for f32: %s"
      blame.raise(format, group, "subtract the least from them first, as a transform can")
    end
  end
end

---@param train ddprt.Dataset
---@return ddprt.Tensor mean
---@return ddprt.Tensor deviation
local function statistics_of(train)
  local has_large_integers = false
  local means, shape = means_of(train, function(_, given)
    local is_wide = given:dtype() == "i32" or given:dtype() == "i64"
    has_large_integers = has_large_integers or is_wide and math.max(-given:min(), given:max()) > EXACT_UP_TO
  end)
  local mean = values.tensor(means):view(shape)
  local deviations, mean_errors = deviations_of(train, mean), nil
  -- A mean is off by a rounding or two. For a feature that is constant or nearly so, that would be its deviation.
  for group, deviation in ipairs(deviations) do
    if deviation > 0 and deviation < 2 ^ -16 * math.abs(means[group]) then
      mean_errors = mean_errors
        or means_of(train, function(inputs)
          inputs:sub(mean:expand(inputs:shape()))
        end)
    end
  end
  if mean_errors then deviations = deviations_of(train, mean:add(values.tensor(mean_errors):view(shape))) end
  if has_large_integers then expect_integers_fit(train, deviations) end
  local deviation = values.tensor(deviations):view(shape)
  return mean, deviation:where(deviation:gt(0), 1)
end

local SETS = { train = { kind = dataset.kind }, test = { kind = dataset.kind } }

---@param data ddprt.Datasets|ddprt.Dataset
---@return ddprt.Datasets
return function(data)
  ---@type table
  local sets = dataset.kind.test(data) and { train = data } or check.options("normalize", data, SETS)
  local train, test = check.value("normalize: train", sets.train, dataset.kind), sets.test
  if train._windows or test and test._windows then blame.raise "normalize: tokens are ids, and cannot be normalised" end
  if train._is_own then blame.raise "normalize before skew, or each rank would have its own statistics" end
  if train.mean or test and test.mean then blame.raise "normalize: the data is normalised already" end
  expect_pair(train, test)
  local mean, deviation = statistics_of(train)
  return {
    train = dataset.with(train, { mean = mean, deviation = deviation }),
    test = test and dataset.with(test, { mean = mean, deviation = deviation }),
  }
end

--- Checks that a training set and a test set that were loaded separately agree on their classes, columns and scaling.
local blame = require "ddprt.base.blame"
local dataset = require "ddprt.data.dataset"
local quote = require("ddprt.data.csv.sheet").quote

local READ_TOGETHER = "read both files in one call, as in csv(path, { test = path })"

---@param train ddprt.Dataset
---@param test ddprt.Dataset
local function expect_same_classes(train, test)
  if not (train.class_names and test.class_names) then return end
  for position, name in ipairs(test.class_names) do
    local own = train.class_names[position]
    if own and own ~= name then
      local format = "class %d is %s in the training set, but %s in the test set: %s"
      blame.raise(format, position - 1, quote(own), quote(name), READ_TOGETHER)
    end
  end
end

--- Different names may be intended, but the same names in another order are a mistake.
---@param train ddprt.Dataset
---@param test ddprt.Dataset
local function expect_same_columns(train, test)
  local positions = {}
  for position, name in ipairs(train.columns or {}) do
    positions[name] = position
  end
  for position, name in ipairs(test.columns or {}) do
    if positions[name] and train.columns[position] ~= name then
      local format = "%s is feature %d of the training set, but feature %d of the test set: %s"
      blame.raise(format, quote(name), positions[name], position, READ_TOGETHER)
    end
  end
end

--- A data function is not checked.
---@param train ddprt.Dataset|ddprt.BatchSource
---@param test ddprt.Dataset|ddprt.BatchSource|nil
return function(train, test)
  if not (dataset.kind.test(train) and dataset.kind.test(test)) then return end
  ---@cast train ddprt.Dataset
  ---@cast test ddprt.Dataset
  expect_same_classes(train, test)
  expect_same_columns(train, test)
  local raw = train.mean and test or train
  -- A transform that only the raw set has may be what normalises it.
  local has_own_transform = raw._transform and train._transform ~= test._transform
  if (train.mean or test.mean) and not (raw.mean or has_own_transform) then
    local format = "the %s set is not normalised, but the other is: give normalize both, as { train = ..., test = ... }"
    blame.raise(format, raw == train and "training" or "test")
  end
end

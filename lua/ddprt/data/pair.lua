--- Checks that a training set and a test set that were made apart mean the same by their numbers.
local blame = require "ddprt.base.blame"
local dataset = require "ddprt.data.dataset"
local quote = require("ddprt.data.csv.sheet").quote

local READ_TOGETHER = "read both files in one call, as in csv(path, { test = path })"

---@param train ddprt.Dataset
---@param test ddprt.Dataset
local function expect_same_classes(train, test)
  for place, name in ipairs(train.class_names and test.class_names or {}) do
    local own = train.class_names[place]
    if own and own ~= name then
      local format = "class %d is %s in the training set, but %s in the test set: %s"
      blame.raise(format, place - 1, quote(own), quote(name), READ_TOGETHER)
    end
  end
end

--- Other names may be meant, but the same names in another order are not.
---@param train ddprt.Dataset
---@param test ddprt.Dataset
local function expect_same_columns(train, test)
  local places = {}
  for place, name in ipairs(train.columns or {}) do
    places[name] = place
  end
  for place, name in ipairs(test.columns or {}) do
    if places[name] and train.columns[place] ~= name then
      local format = "%s is feature %d of the training set, but feature %d of the test set: %s"
      blame.raise(format, quote(name), places[name], place, READ_TOGETHER)
    end
  end
end

--- It passes over a function, of which nothing is known.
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

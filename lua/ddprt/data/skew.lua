--- `ddprt.data.skew`: a part of a data set for each rank, each with a different mix of the classes.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local generator = require "ddprt.ffi.generator"
local share_out = require "ddprt.data.shares"
local tensor = require "ddprt.ffi.tensor"

local MOST_CLASSES = 2 ^ 16
local ALPHA = check.finite("a number from 1e-6 to 1e6", function(value)
  return value >= 1e-6 and value <= 1e6
end)
local OPTIONS = { alpha = { kind = ALPHA }, seed = { kind = check.whole, default = 0 } }

--- The labels as an i32 vector, and how many samples each class has.
---@param set ddprt.Dataset
---@return ddprt.Tensor
---@return integer[]
local function classes_in(set)
  local labels = dataset.labels(set)
  if tensor.is_float(labels) or labels:numel() ~= set.count or labels:min() < 0 or labels:max() >= MOST_CLASSES then
    blame.raise("skew needs one label a sample, a whole number from 0 to %d", MOST_CLASSES - 1)
  end
  labels = labels:to("i32"):view(-1)
  return labels, tensor.empty(set.classes or labels:max() + 1, "i32", "cpu"):fill(0):scatter_add(labels, 1):totable()
end

--- Returns this rank's part. Every rank computes the same split for itself.
---@param set ddprt.Dataset
---@param options { alpha: number, seed: integer? }
---@return ddprt.Dataset
return function(set, options)
  check.value("skew: the first argument", set, dataset.kind)
  local chosen, world = check.options("skew", options, OPTIONS), comm.world()
  check.value("skew: alpha", chosen.alpha, ALPHA)
  if set._windows then blame.raise "skew needs one label a sample, but token files have one for each token" end
  if set._is_own then blame.raise "skew: the data set is a rank's own part already" end
  if set.count < world.size then blame.raise("skew: %d samples are too few for %d ranks", set.count, world.size) end
  local labels, counts = classes_in(set)
  local draws = generator.with_key("shared", generator.key_of(chosen.seed, "skew"))
  local shares = share_out(counts, world.size, chosen.alpha, draws)
  local own, order = shares[world.rank + 1], draws:sample(set.count, nil, { device = "cpu" })
  local shuffled, positions, done =
    labels:gather(order), tensor.empty(math.floor(set.count / world.size), "i32", "cpu"), 0
  for class, count in ipairs(own) do
    local before = 0
    for rank = 1, world.rank do
      before = before + shares[rank][class]
    end
    if count > 0 then
      positions:narrow(1, done, count):copy(shuffled:eq(class - 1):nonzero():narrow(1, before, count))
    end
    done = done + count
  end
  local how = ("skew{alpha=%.15g, seed=%d}"):format(chosen.alpha, chosen.seed)
  local changes = { _is_own = true, _cut = { rows = set._rows, count = set.count, how = how }, class_counts = own }
  return dataset.with(dataset.subset(set, order:gather(positions)), changes)
end

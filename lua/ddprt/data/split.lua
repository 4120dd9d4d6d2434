--- Holding samples back for a test.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local generator = require "ddprt.ffi.generator"
local pairs = require "ddprt.base.pairs"

local split = {}

split.fraction = check.kind("a fraction from 0 to under 1", check.under_one.test)

--- A fraction over 0 leaves neither side empty.
---@param count integer
---@param fraction number
---@return integer
function split.test_count(count, fraction)
  return fraction == 0 and 0 or math.max(1, math.min(count - 1, math.floor(count * fraction + 0.5)))
end

local OPTIONS = { test = { kind = split.fraction, default = 0.2 }, seed = { kind = check.whole, default = 0 } }

--- The choice does not follow the run's seed, so that runs are compared on one test set.
---@param set ddprt.Dataset
---@param options? { test: number?, seed: integer? }
---@return ddprt.Datasets
function split.at_random(set, options)
  local count = check.value("split: the first argument", set, dataset.kind).count
  local chosen = check.options("split", options, OPTIONS)
  local tested = split.test_count(count, chosen.test)
  if tested == 0 then return { train = set } end
  if count < 2 then blame.raise "split: one sample cannot be both trained on and tested" end
  local shuffler = generator.with_key("shared", generator.key_of(chosen.seed, "split"))
  local order = shuffler:sample(count, nil, { device = "cpu" })
  local sets = {
    train = dataset.subset(set, order:narrow(1, tested, count - tested)),
    test = dataset.subset(set, order:narrow(1, 0, tested)),
  }
  local cut = set._cut
  if not cut then return sets end
  for name, part in pairs(sets) do
    local how = ("%s, then split{test=%.15g, seed=%d}.%s"):format(cut.how, chosen.test, chosen.seed, name)
    part._cut = { rows = cut.rows, count = cut.count, how = how }
  end
  return sets
end

return split

--- ZeRO stage 1 (Rajbhandari et al., 2020): each rank keeps the optimizer's state for one block of each bucket, updates
--- that block, and gets the other blocks' weights from their ranks.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local blocks = require "ddprt.sharded.blocks"
local buckets = require "ddprt.sync.bucket"
local optim = require "ddprt.ffi.optim"
local sharded = require "ddprt.sharded"

local shards = {}

local PURPOSE = "the sharded optimizer's comparison of the gradients"

---@param bucket ddprt.Bucket
---@return ddprt.Sharded
function shards.zeros(bucket)
  return sharded.new(bucket:weights():numel(), { comm = bucket:comm() })
end

---@param bucket ddprt.Bucket
---@return ddprt.Block[]
local function blocks_of(bucket)
  return blocks.even({ bucket:weights():numel() }, 1, bucket:comm().size)
end

--- Otherwise each block would learn from one rank's data alone. Where a hook has averaged them, the engine checks
--- its results.
---@param bucket ddprt.Bucket
local function expect_shared_gradients(bucket)
  local shared = buckets.insides(bucket).shared
  local is_reduced, is_declared = shared.is_reduced[bucket:index()], shared.differing_calls > 0
  if is_reduced and not is_declared then return end
  if not agreement.differences(bucket:comm(), { bucket:buffer() }, PURPOSE)[1] then return end
  blame.raise(
    "a sharded optimizer needs the same gradients on every rank, but in step %d %s: leave out `sharded`",
    bucket:step(),
    is_declared and "the hook left them different" or "the policy did not average them over all ranks"
  )
end

--- Narrows the weights and gradients to this rank's block, and returns its offset and count.
---@param bucket ddprt.Bucket
---@param part ddprt.Part
---@return integer
---@return integer
function shards.begin(bucket, part)
  expect_shared_gradients(bucket)
  local block = blocks_of(bucket)[bucket:comm().rank + 1]
  local first, count = block.offsets[1], block.sizes[1]
  part.weights, part.gradients = part.weights:narrow(1, first, count), part.gradients:narrow(1, first, count)
  return first, count
end

--- Gives every rank the blocks that the others have updated.
---@param bucket ddprt.Bucket
---@param part ddprt.Part
function shards.finish(bucket, part)
  local shapes, mine = {}, part.weights:clone()
  for index, block in ipairs(blocks_of(bucket)) do
    shapes[index] = block.sizes
  end
  optim.gather_weights(bucket:comm(), bucket:weights(), mine, shapes)
  mine:close()
  part.weights:close()
  part.gradients:close()
end

return shards

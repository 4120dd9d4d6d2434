--- ZeRO stage 1 (Rajbhandari et al., 2020): each rank keeps the optimizer's state for one block of each bucket, updates
--- that block, and gets the other blocks' weights from their ranks.
local ddprt = require "ddprt"

local shards = {}

local CAUSES = { hook = "the hook left them different", policy = "the policy did not average them over all ranks" }

--- Narrows the weights and gradients to this rank's block, and returns its offset and count.
---@param bucket ddprt.Bucket
---@param part ddprt.Part
---@return integer
---@return integer
function shards.begin(bucket, part)
  local cause = CAUSES[bucket:gradients_differ()]
  if cause then -- each block would learn from one rank's data alone
    local format = "a sharded optimizer needs the same gradients on every rank, but in step %d %s: leave out `sharded`"
    ddprt.check.fail(format:format(bucket:step(), cause))
  end
  -- As in ddprt.sharded and allgather, the first ranks get the extra values.
  local comm, total = bucket:comm(), part.weights:numel()
  local least, extra = math.floor(total / comm.size), total % comm.size
  local first, count = comm.rank * least + math.min(comm.rank, extra), least + (comm.rank < extra and 1 or 0)
  part.weights, part.gradients = part.weights:narrow(1, first, count), part.gradients:narrow(1, first, count)
  return first, count
end

--- Gives every rank the blocks that the others have updated.
---@param bucket ddprt.Bucket
---@param part ddprt.Part
function shards.finish(bucket, part)
  local mine = part.weights:clone()
  bucket:comm():allgather(mine, { out = bucket:weights() })
  mine:close()
  part.weights:close()
  part.gradients:close()
end

return shards

local ddprt = require "ddprt"

---@param bucket ddprt.Bucket
local function allreduce(bucket)
  bucket:sent(bucket:buffer()) -- tells error_feedback, if that is outside, that nothing is dropped
  bucket:comm():allreduce(bucket:buffer(), "mean")
end

return ddprt.hook {
  name = "allreduce",
  help = "the exact mean",
  make = function()
    return allreduce
  end,
}

local builtin = require "ddprt.builtin"
local comm = require "ddprt.ffi.comm"

---@type fun(): ddprt.Hook
return builtin.declare {
  name = "allreduce",
  role = "hook",
  help = "the exact mean",
  make = function()
    return function(bucket)
      bucket:sent(bucket:buffer())
      comm.hook_allreduce(bucket:comm(), bucket:buffer())
    end
  end,
}

--- Hands the inner hook a communicator on which f32 travels as bf16.
local ddprt = require "ddprt"
local check = ddprt.check

return ddprt.hook {
  name = "bf16",
  help = "sends another hook's floats, by default the gradients, as bf16",
  arguments = "([inner])",
  refuses_feedback = "it cannot see what bf16 rounds away: put bf16 outermost",
  make = function(inner)
    if type(inner) == "table" and not (getmetatable(inner) or ddprt.next(inner)) then inner = nil end -- bf16{}
    inner = check.hook("bf16: the inner hook", inner == nil and ddprt.hooks.allreduce or inner)
    return function(bucket)
      if bucket:comm().wire then check.fail "bf16 is inside another fp16 or bf16: keep one of them" end
      bucket:call("inner", inner, { comm = bucket:comm():with_wire "bf16" })
    end
  end,
}

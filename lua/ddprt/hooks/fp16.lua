--- Hands the inner hook a communicator on which f32 travels as f16, scaled so that it cannot overflow.
local ddprt = require "ddprt"
local check = ddprt.check

return ddprt.hook {
  name = "fp16",
  help = "sends another hook's floats, by default the gradients, as scaled f16",
  arguments = "([inner])",
  refuses_feedback = "it cannot see what fp16 rounds away: put fp16 outermost",
  make = function(inner)
    if type(inner) == "table" and not (getmetatable(inner) or ddprt.next(inner)) then inner = nil end -- fp16{}
    inner = check.hook("fp16: the inner hook", inner == nil and ddprt.hooks.allreduce or inner)
    return function(bucket)
      if bucket:comm().wire then check.fail "fp16 is inside another fp16 or bf16: keep one of them" end
      bucket:call("inner", inner, { comm = bucket:comm():with_wire "f16" })
    end
  end,
}

--- Error feedback (Seide et al., 2014) round any hook that says what it sent.
local ddprt = require "ddprt"
local check = ddprt.check

---@param bucket ddprt.Bucket
---@param inner ddprt.Hook
local function reduce(bucket, inner)
  local residual, sender = bucket:residual(), nil
  residual:copy(bucket:buffer():add(residual)) -- a skipped step undoes `copy` more cheaply than `add`
  bucket:call("inner", inner, {
    on_sent = function(sent, state)
      if sender then check.fail "error_feedback: the inner hook called bucket:sent twice in one round" end
      sender = state
      residual:sub(sent)
    end,
  })
  if not sender then
    check.fail "error_feedback: the inner hook never called bucket:sent for all of the buffer"
  elseif sender.residual then
    check.fail "error_feedback: the inner hook has feedback of its own, in state.residual, so errors would count twice"
  end
end

return ddprt.hook {
  name = "error_feedback",
  help = "adds to each gradient what another hook dropped from the last",
  arguments = "(inner)",
  error_feedback = true,
  refuses_feedback = "the inner hook has error feedback of its own already",
  make = function(inner)
    inner = check.hook("error_feedback: the inner hook", inner)
    local reason = type(inner) == "table" and inner.refuses_feedback
    if reason then check.fail("error_feedback: " .. reason) end
    return function(bucket)
      reduce(bucket, inner)
    end
  end,
}

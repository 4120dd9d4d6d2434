--- Error feedback (Seide et al., 2014) around any hook that says what it sent.
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"

---@param bucket ddprt.Bucket
---@param residual ddprt.Tensor
---@param inner ddprt.Hook
local function reduce(bucket, residual, inner)
  residual:copy(bucket:buffer():add(residual)) -- a skipped step can undo a copy for nothing
  local sender
  bucket:call("inner", inner, {
    on_sent = function(sent, state)
      if sender then blame.raise "error_feedback: the inner hook called bucket:sent twice in one round" end
      sender = state
      residual:sub(sent)
    end,
  })
  if not sender then
    blame.raise "error_feedback: the inner hook never called bucket:sent for all of the buffer"
  elseif sender.residual then
    blame.raise "error_feedback: the inner hook has feedback of its own, in state.residual, so errors would count twice"
  end
end

---@type fun(inner: ddprt.Hook): ddprt.Hook
return declare.hook {
  name = "error_feedback",
  help = "adds to each gradient what another hook dropped from the last",
  arguments = "(inner)",
  refuses_feedback = "the inner hook has error feedback of its own already",
  make = function(inner)
    inner = declare.as_hook("error_feedback: the inner hook", inner)
    local reason = (declare.made(inner) or {}).refuses_feedback
    if reason then blame.raise("error_feedback: %s", reason) end
    local function hook(bucket)
      reduce(bucket, bucket:residual(), inner)
    end
    return hook
  end,
}

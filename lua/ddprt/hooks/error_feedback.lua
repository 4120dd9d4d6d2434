--- Error feedback (Seide et al., 2014) around any hook that says what it sent.
local blame = require "ddprt.base.blame"
local builtin = require "ddprt.builtin"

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
return builtin.declare {
  name = "error_feedback",
  role = "hook",
  help = "adds to each gradient what another hook dropped from the last",
  arguments = "(inner)",
  make = function(inner)
    inner = builtin.as_hook("error_feedback: the inner hook", inner)
    if builtin.refuses_feedback[inner] then blame.raise("error_feedback: %s", builtin.refuses_feedback[inner]) end
    local function hook(bucket)
      reduce(bucket, bucket:residual(), inner)
    end
    builtin.refuses_feedback[hook] = "the inner hook has error feedback of its own already"
    return hook
  end,
}

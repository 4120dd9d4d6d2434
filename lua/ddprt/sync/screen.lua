--- Keeps inf and NaN from hooks, policies and the weights: a bucket that holds one is zeroed, and a flag goes up.
---
--- On the CPU that is a whole pass over memory. So where no code of the user's can come first, it is left to a hook
--- that finds out in a pass of its own.
local builtin = require "ddprt.builtin"
local comm = require "ddprt.ffi.comm"
local journal = require "ddprt.ffi.journal"
local training = require "ddprt.ffi.training"
local values = require "ddprt.ffi.values"

local screen = {}

--- "input": the hook calls `screen.if_due` before it trusts the buffer. "result": it spreads inf and NaN to every
--- rank, so `screen.result` is enough. What they did to its state is undone with the step.
---@type table<ddprt.Hook, "input"|"result"|nil>
screen.is_left_to = setmetatable({}, { __mode = "k" })

--- Hooks run one at a time, so one buffer is the most that can be waiting.
---@type { buffer: ddprt.Tensor?, flag: ddprt.Tensor? }
local due = {}

---@param options ddprt.EngineOptions
---@return boolean
local function is_plain(options)
  return builtin.only_reduces(options.policy) and not options.measure_error
end

--- Whether results may be screened in place of gradients. Every rank must, or none: a rank that does so sends its NaN
--- with the flag down.
---@param options ddprt.EngineOptions
---@param is_watched boolean whether the code may change
---@return boolean
function screen.agree_on_results(options, is_watched)
  -- A screened result is all zeros, where screened gradients give the other ranks' share of the mean.
  local would_show = options.policy.on_weights or options.policy.on_step
  local would = screen.is_left_to[options.hook] == "result" and is_plain(options) and not (would_show or is_watched)
  local vote = values.from_lists(would and 1 or 0, "i32", "cpu")
  comm.overhead_allreduce(comm.world(), "the start of the run", vote, "min")
  return vote:item() == 1
end

--- Call it when backward has filled a bucket.
---@param buffer ddprt.Tensor
---@param flag ddprt.Tensor
---@param options ddprt.EngineOptions
---@param may_screen_result boolean
function screen.gradients(buffer, flag, options, may_screen_result)
  local checked = screen.is_left_to[options.hook]
  due.buffer, due.flag = nil, nil
  if not ((checked == "input" or checked and may_screen_result) and is_plain(options) and buffer:device() == "cpu") then
    training.screen(buffer, flag)
  elseif checked == "input" then
    due.buffer, due.flag = buffer, flag
  end
end

--- Screens the buffer that was left to the running hook, unless `witness`, to which any inf or NaN in it has spread, is
--- finite. Returns whether the witness was made from a buffer that is now zeroed.
---@param witness ddprt.Tensor?
---@return boolean
function screen.if_due(witness)
  local buffer, flag = due.buffer, due.flag
  due.buffer, due.flag = nil, nil
  if not (buffer and flag) or witness and witness:norm(math.huge) < math.huge then return false end
  local was_finite = not witness or buffer:norm(math.huge) < math.huge
  training.screen(buffer, flag)
  return not was_finite
end

--- Screens what a hook or a policy has made, since finite values can overflow. It costs nothing where the last kernel
--- to write them could tell that they are finite.
---@param result ddprt.Tensor
---@param flag ddprt.Tensor
function screen.result(result, flag)
  if not journal.is_known_finite(result) then training.screen(result, flag) end
end

return screen

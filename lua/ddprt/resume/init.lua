--- A trainer's checkpoints: resuming, and when to save. Every rank makes every call.
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local loads = require "ddprt.watch.loads"
local outlines = require "ddprt.resume.outline"
local say = require "ddprt.say"
local spans = require "ddprt.ffi.spans"
local state = require "ddprt.resume.state"
local together = require "ddprt.checkpoint.together"

---@class ddprt.Checkpoints
---@field package parts ddprt.Parts
---@field package out ddprt.OutFolder
---@field package folder ddprt.CheckpointFolder
---@field package outline ddprt.Outline
---@field package changed_upvalues? fun(): string[] nil once they have been warned of
---@field package saved_step integer the newest that has a checkpoint
local Checkpoints = {}
Checkpoints.__index = Checkpoints

--- Restores the newest sound checkpoint, if the job asks for that and there is one. Returns the recorder's totals.
---@return ddprt.Totals?
function Checkpoints:resume()
  local job, totals = self.parts.job, nil
  if not job.resume then return self.out:expect_fresh() end
  self.saved_step = self.folder:resume(function(load)
    totals = state.restore(load, self.parts, self.outline)
  end) or 0
  device.synchronize() -- hooks work in another lane
  if not totals then
    self.out:expect_fresh()
    return say("%s has no checkpoint, so the run starts afresh", job.out)
  end
  say("resuming after step %d, from %s", self.saved_step, self.folder:path_of(self.saved_step))
  if self.parts.engine.is_stopped then say "the policy stopped the run there: to go on, give it another length" end
  return totals
end

---@param self ddprt.Checkpoints
local function warn_of_upvalues(self)
  local names = self.changed_upvalues and self.changed_upvalues() or {}
  if #names == 0 then return end
  self.changed_upvalues = nil
  local format = "warning: checkpoints hold no upvalues, but %s changed: a resume loses that. Keep it in `state`"
  say(format, table.concat(names, ", "))
end

--- How many checkpoints may stay. One with weights that are inf or NaN must not take the place of the last good one.
---@param parts ddprt.Parts
---@return integer?
local function most_kept(parts)
  local verdicts = together.run(comm.world(), "the look at the weights", function()
    for _, contents in ipairs(parts.engine.contents) do
      local largest = contents.weights:norm(math.huge)
      if largest ~= largest or largest == math.huge then return "not finite" end
    end
  end)
  if table.concat(verdicts) == "" then return parts.job.keep_checkpoints end
  say("warning: the weights of step %d hold inf or NaN, so the older checkpoints all stay", parts.engine.run.step)
end

--- Saves the last step, unless that has been done. Returns the checkpoint's path.
---@return string
function Checkpoints:save()
  local parts, started = self.parts, spans.now()
  local step, job = parts.engine.run.step, parts.job
  if step == self.saved_step then return self.folder:path_of(step) end
  self.out:expect_held()
  if loads.are_tracked then
    self.outline, self.changed_upvalues = outlines.of(job, parts.engine.contents, parts.feed), nil
  end
  warn_of_upvalues(self)
  local tree = state.tree(parts, self.outline)
  device.synchronize()
  parts.recorder:sync()
  local path = self.folder:save(step, tree, { keep = most_kept(parts), metadata = { step = step } })
  self.saved_step = step
  spans.add("checkpoint", 0, started)
  return path
end

function Checkpoints:save_if_due()
  local every = self.parts.job.checkpoint_every
  if every and math.floor(self.parts.engine.run.step / every) > math.floor(self.saved_step / every) then self:save() end
end

--- So that a run which has ended can be extended.
function Checkpoints:save_last()
  local job = self.parts.job
  if job.checkpoint_every or job.resume then self:save() end
end

---@param parts ddprt.Parts
---@param out ddprt.OutFolder
---@return ddprt.Checkpoints
return function(parts, out)
  local outline, changed_upvalues = outlines.of(parts.job, parts.engine.contents, parts.feed)
  local fields = {
    parts = parts,
    out = out,
    folder = out.checkpoints,
    outline = outline,
    changed_upvalues = changed_upvalues,
    saved_step = 0,
  }
  return setmetatable(fields, Checkpoints)
end

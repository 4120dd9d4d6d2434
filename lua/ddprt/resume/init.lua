--- A trainer's checkpoints: resuming, and when to save. Every rank makes every call.
local comm = require "ddprt.ffi.comm"
local data = require "ddprt.resume.data"
local device = require "ddprt.ffi.device"
local job_record = require "ddprt.resume.job_record"
local lists = require "ddprt.resume.lists"
local new_random_state = require "ddprt.resume.random_state"
local new_upvalues = require "ddprt.resume.upvalues"
local pairs = require "ddprt.base.pairs"
local say = require "ddprt.say"
local settings = require "ddprt.settings"
local spans = require "ddprt.ffi.spans"
local state = require "ddprt.resume.state"
local together = require "ddprt.checkpoint.together"

---@class ddprt.Checkpoints
---@field package parts ddprt.Parts
---@field package out ddprt.OutFolder
---@field package folder ddprt.CheckpointFolder
---@field package record ddprt.JobRecord
---@field package describe_data fun(): ddprt.DataRecord
---@field package told_lost table<string, string> what earlier saves have warned of
---@field package saved_step integer the newest that has a checkpoint
local Checkpoints = {}
Checkpoints.__index = Checkpoints

--- Restores the newest sound checkpoint, if the job asks for that and there is one. Returns the recorder's totals.
---@return ddprt.Totals?
function Checkpoints:resume()
  local job, totals = self.parts.job, nil
  if not job.resume then return self.out:expect_fresh() end
  self.saved_step = self.folder:resume(function(load)
    self.record.data = self.describe_data()
    totals = state.restore(load, self.parts, self.record)
  end) or 0
  device.synchronize() -- hooks run on another stream
  if not totals then
    self.out:expect_fresh()
    return say("%s has no checkpoint, so the run starts afresh", job.out)
  end
  say("resuming after step %d, from %s", self.saved_step, self.folder:path_of(self.saved_step))
  if self.parts.stepper.is_stopped then say "the policy stopped the run there: to go on, give it another length" end
  return totals
end

--- Names what changed and cannot be saved, once. Every rank calls it.
---@param self ddprt.Checkpoints
local function tell_lost(self)
  local news = {}
  for name, why in pairs(self.record.lost) do
    news[name], self.told_lost[name] = not self.told_lost[name] and why or nil, why
  end
  local text = lists.of_lost(news)
  if text then say("warning: a checkpoint cannot hold %s, so a resume may not be the same run", text) end
end

--- How many checkpoints may stay. One with weights that are inf or NaN must not take the place of the last good one.
---@param parts ddprt.Parts
---@return integer?
local function most_kept(parts)
  local verdicts = together.run(comm.world(), "the check of the weights", function()
    for _, tensors in ipairs(parts.engine.tensors) do
      local largest = tensors.weights:norm(math.huge)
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
  local step = parts.engine.run.step
  if step == self.saved_step then return self.folder:path_of(step) end
  self.out:expect_held()
  parts.random_state:begin()
  self.record.data = self.describe_data()
  local tree = state.tree(parts, self.record)
  tell_lost(self)
  device.synchronize()
  parts.recorder:sync()
  local path = self.folder:save(step, tree, { keep = most_kept(parts), metadata = { step = step } })
  self.saved_step = step
  spans.add("checkpoint", 0, started)
  return path
end

--- Call it before every step.
function Checkpoints:save_if_due()
  self.parts.random_state:begin()
  local every = self.parts.job.checkpoint_every
  if every and math.floor(self.parts.engine.run.step / every) > math.floor(self.saved_step / every) then self:save() end
end

--- Call it after each step of a user's own loop.
---@param forward function
function Checkpoints:note_step(forward)
  self.parts.random_state:begin()
  self.parts.upvalues:note_step(forward)
end

--- Saves the last step, so that a run which has ended can be extended.
function Checkpoints:save_last()
  local job = self.parts.job
  self.parts.random_state:begin()
  if job.checkpoint_every or job.resume or settings.flags.max_restarts then self:save() end
end

---@param parts ddprt.Parts
---@param out ddprt.OutFolder
---@return ddprt.Checkpoints
return function(parts, out)
  parts.upvalues, parts.random_state = new_upvalues(parts), new_random_state()
  local fields = {
    parts = parts,
    out = out,
    folder = out.checkpoints,
    record = job_record.of(parts.job, parts.engine.tensors, parts.upvalues),
    describe_data = data.describing(parts.job, parts.upvalues),
    told_lost = {},
    saved_step = 0,
  }
  local self, watcher = setmetatable(fields, Checkpoints), parts.stepper.watcher
  if watcher then
    function watcher.on_reload()
      parts.upvalues:walk()
      self.record = job_record.of(parts.job, parts.engine.tensors, parts.upvalues)
    end
  end
  return self
end

--- A trainer's hold on the run's folder. Every rank makes every call.
local blame = require "ddprt.ffi.blame"
local comm = require "ddprt.ffi.comm"
local ffi_job = require "ddprt.ffi.job"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.checkpoint.folder"
local together = require "ddprt.checkpoint.together"
local weights = require "ddprt.nn.weights"

---@class ddprt.OutFolder
---@field checkpoints ddprt.CheckpointFolder
---@field package job ddprt.Job
local OutFolder = {}
OutFolder.__index = OutFolder

--- By `out`. A trainer that failed or was given up still has its lock, which a later one in this process may take.
---@type table<string, ddprt.OutFolder?>
local held = {}

--- For a run that starts at step 1: raises if that would lose an earlier run.
function OutFolder:expect_fresh()
  local job = self.job
  if not job.resume then
    local newest = self.checkpoints:steps()[1]
    if not newest then return end
    local format = "%s has checkpoints of an earlier run, up to step %d: go on with --resume, give another --out, or "
      .. "remove %s"
    blame.raise_at(nil, format, job.out, newest, self.checkpoints.path)
  end
  local is_finished = together.on_first(comm.world(), "the resuming of the run", function()
    return ffi_job.restarts == 0 and files.exists(job.out .. "/summary.json") and "yes" or nil
  end) ~= ""
  if not is_finished then return end
  local format = "%s holds a finished run that has no checkpoint, and starting afresh would overwrite it: give another "
    .. "--out, or leave out --resume"
  blame.raise_at(nil, format, job.out)
end

--- Raises if this trainer may no longer write in its folder.
function OutFolder:expect_held()
  local out = self.job.out
  if held[out] ~= self then blame.raise("this trainer has finished, or a later one has taken over %s", out) end
end

--- Writes the final weights.
function OutFolder:export()
  if comm.world().rank == 0 then weights.save(self.job.model, self.job.out .. "/model.safetensors") end
end

function OutFolder:close()
  self.checkpoints:close()
  if held[self.job.out] == self then held[self.job.out] = nil end
end

--- Locks the job's `out`.
---@param job ddprt.Job in full
---@return ddprt.OutFolder
return function(job)
  local out = assert(job.out)
  if held[out] then held[out]:close() end
  local is_open, checkpoints = pcall(folders.open, out, comm.world())
  if not is_open then blame.raise_at(nil, "%s", (together.explain(checkpoints))) end
  held[out] = setmetatable({ job = job, checkpoints = checkpoints }, OutFolder)
  if job.checkpoint_every or job.resume then checkpoints:expect_shared() end
  return held[out]
end

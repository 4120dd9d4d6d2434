--- Reads a training run's tree of version 1, which knows its data by 64 samples and has no record of its epochs' sizes.
local comm = require "ddprt.ffi.comm"
local sample_rows = require("ddprt.data.identity").sample_rows
local say = require "ddprt.say"
local settings = require "ddprt.settings"
local storage = require "ddprt.ffi.storage"

local version1 = {}

local SAMPLES = 64

--- The text that version 1 has for a job's training data. A rank's own part is known by the tensors that it lies in.
---@param parts ddprt.Parts
---@return string
function version1.describe_data(parts)
  if not parts.feed then return "the loop's own" end
  local set = parts.job.data.train
  if type(set) == "function" then return "a function" end
  if set._windows then return "token files" end
  local rows, digests = not set._is_own and set._rows and sample_rows(set._rows, SAMPLES), ""
  for _, all in ipairs { set._inputs, set._labels } do
    local sample = rows and all:gather(rows:to(all:device()), { dim = 1 }) or sample_rows(all, SAMPLES)
    digests = digests .. storage.digest(sample)
  end
  local count, checksum = set._is_own and set._inputs:shape(1) or set.count, storage.checksum(digests):sub(1, 8)
  return ("%d samples%s (checksum %s)"):format(count, set._is_own and " in parts" or "", checksum)
end

--- Under version 1, what a script drew before it gave its job followed the seed 0.
function version1.warn_of_early_draws()
  local number = settings.rerun_seed
  if not number or number == 0 then return end
  local format = "warning: when this checkpoint was saved, what the script draws before it gives its job did not "
    .. "follow the job's seed. If that is more than weights, such as data, call ddprt.seed(%d) after drawing it"
  say(format, number)
end

--- Adds what the tree lacks to count in epochs. All steps so far are taken to have had the size of the last.
---@param tree table
---@param saved ddprt.JobRecord
---@param parts ddprt.Parts
function version1.add_epochs(tree, saved, parts)
  if not (parts.feed and parts.feed.steps_per_epoch and tree.data) or tree.data.batches then return end
  local set = parts.job.data.train
  local count = set.count
  if set._is_own and saved.ranks == comm.world().size then
    count = set.count * saved.ranks
  elseif set._is_own then
    count = math.floor(set._cut.count / saved.ranks) * saved.ranks
  end
  local taken = saved.ranks * tonumber(saved.free.batch_size.text) * tonumber(saved.free.accumulate.text)
  local steps_per_epoch = math.max(1, math.floor(count / taken))
  tree.data.segments = { { step = 0, done = 0, steps_per_epoch = steps_per_epoch } }
  tree.run.planned_epochs = tree.run.planned_steps / steps_per_epoch
end

return version1

--- Reads a training run's tree of version 1, which knows its data by 64 samples and has no record of its epochs' sizes.
local spread = require("ddprt.data.identity").spread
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
  local rows, digests = not set._is_own and set._rows and spread(set._rows, SAMPLES), ""
  for _, all in ipairs { set._inputs, set._labels } do
    digests = digests .. storage.digest(rows and all:gather(rows:to(all:device()), { dim = 1 }) or spread(all, SAMPLES))
  end
  local count, checksum = set._is_own and set._inputs:shape(1) or set.count, storage.checksum(digests):sub(1, 8)
  return ("%d samples%s (checksum %s)"):format(count, set._is_own and " in parts" or "", checksum)
end

--- Gives the data's position a segment for the steps so far, all taken to be of the size of the last.
---@param position ddprt.FeedPosition
---@param saved ddprt.Outline
---@param parts ddprt.Parts
function version1.add_segments(position, saved, parts)
  local set, batch_size = parts.job.data.train, tonumber(saved.free.batch_size.text)
  if type(set) == "function" or position.batches or not batch_size then return end
  local count = set._is_own and math.floor(set._cut.count / saved.ranks) * saved.ranks or set.count
  local taken = saved.ranks * batch_size * tonumber(saved.free.accumulate.text)
  position.segments = { { step = 0, done = 0, steps_per_epoch = math.max(1, math.floor(count / taken)) } }
end

return version1

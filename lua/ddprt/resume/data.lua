--- What a checkpoint says of a job's data, and how another job's differs from that.
local check = require "ddprt.base.check"
local data_identity = require "ddprt.data.identity"
local pairs = require "ddprt.base.pairs"

local data = {}

---@class ddprt.SetRecord
---@field source string
---@field aspects? table<string, string>
---@field statistics? number[] that normalising uses
---@field transform? ddprt.Identity

---@class ddprt.DataRecord
---@field train ddprt.SetRecord
---@field test ddprt.SetRecord
---@field tensors table<string, string> the checksums of those that data functions and transforms refer to

local NAMES = { train = "training", test = "test" }

--- Statistics are sums, whose last bits depend on the device.
local TOLERANCE = 1e-5

--- Call it before the first step: it describes all that training can change. The function that it returns adds the
--- rest, since reading a large file takes a while, and is needed only for a save or a resume.
---@param job ddprt.Job in full
---@param upvalues ddprt.Upvalues
---@return fun(): ddprt.DataRecord
function data.describing(job, upvalues)
  local record, finishers = {}, {}
  for name in pairs(NAMES) do
    local set = job.data and job.data[name] ---@type any
    record[name] = { source = not set and "not given" or type(set) == "function" and "a function" or "a data set" }
    if type(set) == "table" then
      finishers[name], record[name].transform = data_identity.begin(set), upvalues:identify(set._transform or nil)
      local mean = set.mean
      record[name].statistics = mean and { set.deviation:norm(), mean:norm(), mean:sum() / mean:numel() } or nil
    end
  end
  return function()
    for name, finish in pairs(finishers) do
      record[name].aspects = record[name].aspects or finish()
    end
    record.tensors = upvalues:first_checksums "data"
    return record
  end
end

---@param saved ddprt.SetRecord
---@param own ddprt.SetRecord
---@return string?
local function set_difference(saved, own)
  if saved.source ~= own.source then return ("it was %s, and is %s"):format(saved.source, own.source) end
  if not own.aspects then return nil end
  for _, aspect in ipairs(data_identity.ASPECTS) do
    local before, now = saved.aspects[aspect], own.aspects[aspect]
    if before ~= now then return ("%s: %s then, and %s now"):format(aspect, before, now) end
  end
  for index, now in ipairs(own.statistics or {}) do
    if math.abs(saved.statistics[index] - now) > TOLERANCE * (own.statistics[1] + own.statistics[2]) then
      return "it is normalised with other statistics"
    end
  end
  local before, now = assert(saved.transform), assert(own.transform)
  if before.source and before.source ~= now.source or (before.text == "nil") ~= (now.text == "nil") then
    return "its transform, or a value that the transform refers to, is another"
  end
end

---@param saved ddprt.DataRecord
---@param own ddprt.DataRecord
---@param is_resized boolean whether the rank count is another, so that a function may have other tensors for each rank
---@param found ddprt.JobDifferences to add to
function data.compare(saved, own, is_resized, found)
  for _, name in ipairs { "train", "test" } do
    local difference, before, now = set_difference(saved[name], own[name]), saved[name].transform, own[name].transform
    if difference then
      table.insert(found.conflicts, ("the %s data has changed (%s)"):format(NAMES[name], difference))
    elseif before and not before.source then
      if before.text ~= "nil" then table.insert(found.unchecked, name .. " transform") end
    elseif before and now and before.values ~= now.values then -- in a field that the transform does not name
      table.insert(found.changes, ("a table that the %s data's transform refers to has changed"):format(NAMES[name]))
    end
  end
  if is_resized then return end
  for _, name in ipairs(check.sorted_keys(own.tensors)) do
    if (saved.tensors[name] or own.tensors[name]) ~= own.tensors[name] then
      return table.insert(found.conflicts, ("the data has changed (the tensor %s has other values)"):format(name))
    end
  end
end

return data

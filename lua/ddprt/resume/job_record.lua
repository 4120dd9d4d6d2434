--- What a checkpoint says of the job that saved it, and how another job differs from that.
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local data = require "ddprt.resume.data"
local declare = require "ddprt.declare"
local identity = require "ddprt.resume.identity"
local modules = require "ddprt.checkpoint.modules"
local optimizers = require "ddprt.declare.optimizers"
local pairs = require "ddprt.base.pairs"
local reflection = require "ddprt.script.reflection"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"

local job_record = {}

--- The version of the tree that a training run saves.
job_record.VERSION = 2

---@class ddprt.JobRecord
---@field version integer
---@field ranks integer
---@field length string
---@field tensors table<string, string> the model's, by name: dtype and shape
---@field buckets string[] each one's names
---@field optimizer_layout? string a checksum of how the optimizer lays out its state
---@field viewed? table<string, boolean> the names in the tree's `memory`
---@field filled? table<string, boolean> the names in the tree's `upvalues.numbers`
---@field lost? table<string, string> what changed and could not be saved: why, by name
---@field data? ddprt.DataRecord
---@field fixed table<string, ddprt.Identity?> a change of these is refused
---@field free table<string, ddprt.Identity> a change of these gets a warning

local FIXED = { "hook", "policy", "seed" }
local FREE = { "lr", "loss", "batch_size", "accumulate", "clip_norm", "precision", "loss_scale" }

---@param job ddprt.Job in full
---@param buckets ddprt.BucketTensors[]
---@param upvalues ddprt.Upvalues
---@return ddprt.JobRecord
function job_record.of(job, buckets, upvalues)
  local self =
    { version = job_record.VERSION, ranks = comm.world().size, tensors = {}, buckets = {}, fixed = {}, free = {} }
  self.length = ("%s steps, %s epochs"):format(job.steps, job.epochs)
  for name, t in pairs(job.model and modules.tensors_of(job.model) or {}) do
    self.tensors[name] = t:dtype() .. " " .. tensor.show_shape(t:shape())
  end
  for index, tensors in ipairs(buckets) do
    self.buckets[index] = table.concat(tensors.names, ", ")
  end
  for _, key in ipairs(FIXED) do
    self.fixed[key] = upvalues:identify(job[key])
  end
  for _, key in ipairs(FREE) do
    self.free[key] = upvalues:identify(job[key])
  end
  if job.data and type(job.data.train) == "function" then self.free.data = upvalues:identify(job.data.train) end
  local made = declare.made(reflection.stands_for[job.optimizer or false] or job.optimizer)
  local optimizer = upvalues:identify(job.optimizer)
  if made and not reflection.is_users(made.constructor.make) then
    local text = optimizers.form(job.optimizer, function(other)
      return upvalues:identify(other).text
    end)
    self.fixed.optimizer, self.free.optimizer = { text = text, source = "", values = "" }, optimizer
  else
    self.fixed.optimizer = optimizer
  end
  local layouts = {}
  for _, each in ipairs(optimizers.all(job.optimizer)) do
    layouts[#layouts + 1] = each.layout and tostring(each.layout) or nil
  end
  self.optimizer_layout = layouts[1] and storage.checksum(table.concat(layouts, "\0"))
  return self
end

--- The names of the tensors whose dtype or shape differs, or that only one of the models has.
---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@return string[]
function job_record.unlike_tensors(saved, own)
  local names = {}
  for _, tensors in ipairs { saved.tensors, own.tensors } do
    for name in pairs(tensors) do
      names[name] = saved.tensors[name] ~= own.tensors[name] or nil
    end
  end
  return check.sorted_keys(names)
end

---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@return string?
local function model_difference(saved, own)
  local names = job_record.unlike_tensors(saved, own)
  if #names > 0 then
    local name, more = names[1], #names > 1 and (" (%d tensors differ)"):format(#names) or ""
    local before, now = saved.tensors[name] or "not there", own.tensors[name] or "not there"
    return ("the model's '%s' was %s, and is %s%s"):format(name, before, now, more)
  end
  for index = 1, math.max(#saved.buckets, #own.buckets) do
    if saved.buckets[index] ~= own.buckets[index] then
      local format = "the bucket layout differs (see bucket_mb, bucket_of and frozen): bucket %d held %s, and holds %s"
      return format:format(index, saved.buckets[index] or "nothing", own.buckets[index] or "nothing")
    end
  end
end

---@class ddprt.JobDifferences
---@field conflicts string[] which a resume refuses
---@field changes string[] which it warns of
---@field unchecked string[] the keys whose code an earlier version recorded in another way

---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@return ddprt.JobDifferences
function job_record.compare(saved, own)
  local conflicts, changes, unchecked = { model_difference(saved, own) }, {}, {}
  for _, part in ipairs { "fixed", "free" } do
    for _, name in ipairs(check.sorted_keys(own[part])) do
      local before, now = saved[part][name], assert(own[part][name])
      local verdict = before and identity.compare(before, now)
      if verdict == "other" then
        local difference = ("the %s was %s, and is %s"):format(name, before.text, now.text)
        table.insert(part == "fixed" and conflicts or changes, difference)
      elseif verdict == "edited" then
        table.insert(changes, ("the code of the %s, or a value that it refers to, has changed"):format(name))
      elseif verdict == "unknown" then
        table.insert(unchecked, name)
      end
    end
  end
  if #conflicts == 0 and saved.optimizer_layout ~= own.optimizer_layout then
    conflicts[1] = "the optimizer groups the parameters in another way, or keeps other shapes for them"
  end
  local found = { conflicts = conflicts, changes = changes, unchecked = unchecked }
  if saved.data then data.compare(saved.data, own.data, saved.ranks ~= own.ranks, found) end
  return found
end

return job_record

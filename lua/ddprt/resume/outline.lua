--- What a checkpoint says of the job that saved it, and how another job differs from that.
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local data = require "ddprt.resume.data"
local identity = require "ddprt.resume.identity"
local modules = require "ddprt.checkpoint.modules"
local recipes = require("ddprt.builtin").recipes
local tensor = require "ddprt.ffi.tensor"

local outline = {}

--- Of the tree that a training run saves.
outline.VERSION = 2

---@class ddprt.Outline
---@field version integer
---@field ranks integer
---@field length string
---@field tensors table<string, string> the model's, by name: dtype and shape
---@field buckets string[] each one's names
---@field viewed? table<string, boolean> the names in the tree's `memory`
---@field filled? table<string, boolean> the names in the tree's `upvalues.numbers`
---@field lost? table<string, string> what changed and could not be saved: why, by name
---@field data? ddprt.DataOutline
---@field fixed table<string, ddprt.Identity?> the saved state fits no other
---@field free table<string, ddprt.Identity> a change of these is only told

--- The job's keys of each kind.
local FIXED = { "hook", "policy", "seed" }
local FREE = { "lr", "loss", "batch_size", "accumulate", "clip_norm", "precision", "loss_scale" }

---@param job ddprt.Job in full
---@param buckets ddprt.Contents[]
---@return ddprt.Outline
function outline.of(job, buckets)
  local self =
    { version = outline.VERSION, ranks = comm.world().size, tensors = {}, buckets = {}, fixed = {}, free = {} }
  self.length = ("%s steps, %s epochs"):format(job.steps, job.epochs)
  for name, t in pairs(modules.contents(job.model)) do
    self.tensors[name] = t:dtype() .. " " .. tensor.show_shape(t:shape())
  end
  for index, contents in ipairs(buckets) do
    self.buckets[index] = table.concat(contents.names, ", ")
  end
  local function add(part, name, value)
    part[name] = identity.of(value, job.state)
  end
  for _, key in ipairs(FIXED) do
    add(self.fixed, key, job[key])
  end
  for _, key in ipairs(FREE) do
    add(self.free, key, job[key])
  end
  if job.data and type(job.data.train) == "function" then add(self.free, "data", job.data.train) end
  local recipe = recipes[job.optimizer]
  if recipe then
    local name = recipe.declaration.name .. (recipe.arguments[1].sharded and "{sharded=true}" or "")
    self.fixed.optimizer = { text = name, code = "" }
  end
  add(recipe and self.free or self.fixed, "optimizer", job.optimizer)
  return self
end

--- The names of the tensors that the two do not have alike.
---@param saved ddprt.Outline
---@param own ddprt.Outline
---@return string[]
function outline.unlike_tensors(saved, own)
  local names = {}
  for _, tensors in ipairs { saved.tensors, own.tensors } do
    for name in pairs(tensors) do
      names[name] = saved.tensors[name] ~= own.tensors[name] or nil
    end
  end
  return check.sorted_keys(names)
end

---@param saved ddprt.Outline
---@param own ddprt.Outline
---@return string?
local function model_difference(saved, own)
  local names = outline.unlike_tensors(saved, own)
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

--- Returns the differences that the saved state cannot go on under, and the others.
---@param saved ddprt.Outline
---@param own ddprt.Outline
---@return string[] conflicts
---@return string[] changes
function outline.compare(saved, own)
  local conflicts, changes = { model_difference(saved, own) }, {}
  for _, part in ipairs { "fixed", "free" } do
    for _, name in ipairs(check.sorted_keys(own[part])) do
      local before, now = saved[part][name], assert(own[part][name])
      local verdict = before and identity.compare(before, now)
      if verdict == "other" then
        local difference = ("the %s was %s, and is %s"):format(name, before.text, now.text)
        table.insert(part == "fixed" and conflicts or changes, difference)
      elseif verdict == "edited" then
        table.insert(changes, ("the code of the %s, or a value that it refers to, has changed"):format(name))
      end
    end
  end
  if saved.data then
    data.compare(saved.data, own.data, saved.ranks ~= own.ranks, conflicts)
    data.note_doubts(saved.data, own.data, changes)
  end
  return conflicts, changes
end

return outline

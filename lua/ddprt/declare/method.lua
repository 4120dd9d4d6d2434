--- Puts a method's parts in place of a job's, and then those of the command line.
local declare = require "ddprt.declare"
local optimizers = require "ddprt.declare.optimizers"
local rate = require "ddprt.declare.rate"
local reflection = require "ddprt.script.reflection"
local say = require "ddprt.say"

local method = {}

method.PARTS = { "hook", "policy", "optimizer" }

---@param value any
---@param otherwise string
---@return string
local function name_of(value, otherwise)
  local made = declare.made(reflection.stands_for[value] or value)
  return made and made.name or otherwise
end

--- The weight decays that an optimizer's groups have, in words; nil if they have none.
---@param optimizer ddprt.Optimizer?
---@return string?
local function decays_of(optimizer)
  local decays, is_listed = {}, { [0] = true }
  for _, made in ipairs(optimizers.all(optimizer)) do
    local decay = made.options.weight_decay or 0
    if not is_listed[decay] then table.insert(decays, tostring(decay)) end
    is_listed[decay] = true
  end
  return decays[1] and table.concat(decays, " and ")
end

--- Returns what the user should know of a change of optimizer.
---@param job table
---@param new ddprt.Optimizer
---@return string[]
local function replace_optimizer(job, new)
  local old, changes = job.optimizer, {}
  job.lr, changes[1] = rate.after_replacing(job.lr, old, new)
  local before, now = decays_of(old), decays_of(new)
  if before and before ~= now then
    local format = now and "the weight decay is %s, not %s" or "the job's weight decay is gone"
    table.insert(changes, format:format(now, before))
  elseif before and optimizers.option(old, "no_decay") and not optimizers.option(new, "no_decay") then
    table.insert(changes, "the job's no_decay is gone")
  end
  if optimizers.option(old, "sharded") and not optimizers.option(new, "sharded") then
    table.insert(changes, "it is not sharded")
  end
  return changes
end

--- Changes `job`, and says on rank 0 what of its own is lost.
---@param job table with any of `hook`, `policy`, `optimizer`, `lr`, `clip_norm` and `method`, all checked
---@param flags ddprt.Method the parts that were given singly
function method.apply(job, flags)
  local chosen, notes = job.method or {}, {}
  local name = name_of(chosen, "the method")
  for _, part in ipairs(method.PARTS) do
    local old, new = job[part], flags[part] or chosen[part]
    if flags[part] and chosen[part] then
      local format = "%s runs with %s in place of its own %s"
      table.insert(notes, format:format(name, name_of(new, "the given one"), part))
    end
    if new and part == "optimizer" then
      local changes = table.concat(replace_optimizer(job, new), "; ")
      local text = ("%s replaces the job's optimizer: %s"):format(
        flags[part] and name_of(new, "a function") or name,
        changes
      )
      if old and changes ~= "" then table.insert(notes, text) end
    elseif new and old and not flags[part] then
      table.insert(notes, ("%s replaces the job's %s"):format(name, part))
    end
    job[part] = new or old
  end
  if chosen.clip_norm ~= nil then
    if job.clip_norm and job.clip_norm ~= chosen.clip_norm then
      local format = chosen.clip_norm and "%s clips to a norm of %s, not the job's"
        or "%s turns off the job's clip_norm"
      table.insert(notes, format:format(name, chosen.clip_norm))
    end
    job.clip_norm = chosen.clip_norm or nil
  end
  job.lr = rate.of(job.lr, job.optimizer)
  for _, note in ipairs(notes) do
    say("%s", note)
  end
end

--- The parts for a host that has no job file. Its optimizer may be nil, and then its rate too.
---@param chosen ddprt.Method?
---@param flags ddprt.Method the parts that were given singly
---@param parameters ddprt.NamedShape[]
---@return table job with `hook`, `policy`, `optimizer`, `lr` and `clip_norm`
function method.alone(chosen, flags, parameters)
  local job = { method = chosen }
  method.apply(job, flags)
  optimizers.check(job.optimizer, parameters)
  return job
end

return method

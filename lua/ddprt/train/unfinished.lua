--- Keeps the trainers of users' own loops that have an `out`, to raise if the script ends without their `finish`.
local blame = require "ddprt.base.blame"

local unfinished = {}

---@type { trainer: any, out: string, site: string? }[]
local watched = {}

--- Forgets those that have finished, which would keep their models alive.
local function prune()
  for index = #watched, 1, -1 do
    if watched[index].trainer._flags.is_finished then table.remove(watched, index) end
  end
end

---@param trainer ddprt.Trainer
---@return ddprt.Trainer
function unfinished.watch(trainer)
  prune()
  if trainer._job.out then table.insert(watched, { trainer = trainer, out = trainer._job.out, site = blame.site() }) end
  return trainer
end

--- The weights go in a checkpoint and not in a model, as the loop may have been cut short.
---@param trainer any
---@return string path
local function save(trainer)
  trainer._out:expect_held()
  local path = trainer._checkpoints:save()
  trainer._stepper:flush()
  return path
end

--- Raises if one has trained and not finished.
---@param can_save boolean whether every rank is making this call, so that they can first keep its work
function unfinished.expect_none(can_save)
  prune()
  local problems = {}
  for _, each in ipairs(watched) do
    if each.trainer.run.step > 0 then
      local is_saved, path = false, nil
      if can_save then
        is_saved, path = pcall(save, each.trainer)
      end
      local format = "%sthe script ended without this trainer's finish(), so %s has no model and no summary: call "
        .. "trainer:finish() after the loop%s"
      local kept = is_saved and (". Its last step is saved in %s"):format(path) or ""
      table.insert(problems, format:format(each.site and each.site .. ": " or "", each.out, kept))
    end
  end
  if problems[1] then blame.raise_at(nil, "%s", table.concat(problems, "\n")) end
end

return unfinished

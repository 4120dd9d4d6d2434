--- The error for an option that has no job to apply to.
local blame = require "ddprt.base.blame"

local unused = {}

local NEED_JOB = { "hook", "policy", "method", "optimizer", "bucket_mb", "measure_error", "watch" }
local NEED_FOLDER = { "out", "overwrite", "resume", "reset_state", "checkpoint_every", "keep_checkpoints" }

---@param flags table
---@param keys string[]
---@return string? option the first of them that was given
local function first_given(flags, keys)
  for _, key in ipairs(keys) do
    if flags[key] then return "--" .. key:gsub("_", "-") end
  end
end

--- For a script that has trained nothing.
---@param flags table
function unused.expect_none_for_job(flags)
  -- Any script may be restarted, and that takes --out.
  local option = first_given(flags, NEED_JOB) or not flags.max_restarts and first_given(flags, NEED_FOLDER)
  if not option then return end
  local format =
    "%s did nothing: it applies to the jobs of ddprt.train and ddprt.trainer, and the script called neither"
  blame.raise_at(nil, format, option)
end

--- For jobs that have no folder.
---@param flags table
function unused.expect_none_for_folder(flags)
  local option = first_given(flags, NEED_FOLDER)
  if option then blame.raise_at(nil, "%s needs --out, the run's folder", option) end
end

return unused

--- Makes a job's `seed` count as `--seed` does, though the script may have drawn random numbers before it.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local generator = require "ddprt.ffi.generator"
local random = require "ddprt.ffi.random"
local rerun = require "ddprt.train.rerun"
local settings = require "ddprt.settings"
local stdin = require "ddprt.ffi.stdin"
local texts = require "ddprt.ffi.comm_texts"
local value = require "ddprt.nn.value"

local seed = {}

local TOO_LATE = "the job's seed is %d, but %s drew random numbers under the seed %d: call ddprt.seed(%d) before that"
local READ_STDIN = ". The script has read stdin, so it cannot be run again with that seed"
local RAN_AGAIN = "\n  The script was running a second time, because it drew random numbers before it gave its job's "
  .. "seed. To run it once, call ddprt.seed(%d) at its top."

--- Where the script is. It is "absent" where Lua has loaded ddprt as a library.
---@type "absent"|"before_jobs"|"in_job"|"between_jobs"
local stage = "absent"

--- Whether the script has seeded `math.random`, which then does not follow the run's seed.
local is_random_users = false

--- The state of `math.random` at the last point where no draw had depended on the seed.
---@type string
local unused_random

local function note_random_use()
  if not is_random_users and random.state() ~= unused_random then
    generator.first_use = generator.first_use or "math.random"
  end
end

local function forget_uses()
  generator.forget_uses()
  unused_random = random.state()
end

---@param number integer
local function change(number)
  generator.set_seed(number)
  if stage ~= "absent" and not is_random_users then
    local rank = comm.world().rank
    random.seed(rank == 0 and number or generator.key_of(number, "math.random", rank))
  end
  unused_random = random.state()
end

--- A script that skips work which is done, or that came through a pipe, may give no job in its second run.
local function expect_job()
  if stage == "before_jobs" then blame.raise_at(nil, "the script ended before it gave its job") end
end

--- Returns `script()`, which loads and runs the user's files. If its first job has a seed that came too late, it starts
--- over with that seed. Every rank calls it.
---@generic T
---@param first integer the seed to start with
---@param script fun(): T
---@param public table the module "ddprt", which the first run may change
---@return T
function seed.run_script(first, script, public)
  rawset(math, "randomseed", function(...)
    note_random_use()
    random.seed(...)
    is_random_users = true
  end)
  local function attempt(number, action)
    stage, is_random_users = "before_jobs", false
    generator.start_over()
    change(number)
    return xpcall(action, blame.explain)
  end
  local undo = rerun.undoing(public)
  local is_sound, result = attempt(first, script)
  if settings.rerun_seed then
    undo()
    local exit = os.exit
    rawset(os, "exit", function(code, ...)
      if code == nil or code == 0 or code == true then expect_job() end
      exit(code == nil and 0 or code, ...)
    end)
    is_sound, result = attempt(settings.rerun_seed, function()
      local returned = script()
      expect_job()
      return returned
    end)
    if not is_sound and stage == "before_jobs" then result = result .. RAN_AGAIN:format(settings.rerun_seed) end
  end
  if not is_sound then error(result, 0) end
  return result
end

--- Ends the script's first run if any rank has drawn under another seed than `wanted`.
---@param wanted integer
---@param use string? what drew on this rank
local function start_over_if_late(wanted, use)
  local flags = (use and "d" or "") .. (stdin.was_read() and "r" or "")
  flags = table.concat(texts.allgather(comm.world(), "the job's seed", flags))
  if not flags:find "d" then return end
  if flags:find "r" then blame.raise(TOO_LATE .. READ_STDIN, wanted, use or "another rank", generator.seed, wanted) end
  settings.rerun_seed = wanted
  rerun.abandon()
end

--- Makes a job's seed the run's, and returns it. Every rank calls it.
---@param wanted integer? by default the run's so far
---@return integer
function seed.settle(wanted)
  local is_first, before = stage == "before_jobs", generator.seed
  wanted = wanted or before
  if is_first and settings.rerun_seed and wanted ~= settings.rerun_seed then
    blame.raise("the job's seed was %d, and is now %d", settings.rerun_seed, wanted)
  end
  note_random_use()
  local use = wanted ~= before and (generator.first_use or is_first and value.early_draws > 0 and "the model")
  if is_first and not settings.rerun_seed then start_over_if_late(wanted, use or nil) end
  if use and stage == "between_jobs" then blame.raise(TOO_LATE, wanted, use, before, wanted) end
  if wanted ~= before then change(wanted) end
  forget_uses()
  if stage ~= "absent" then stage = "in_job" end
  return wanted
end

--- Call it when a job has ended: what is drawn from now on may be for the next job.
function seed.end_run()
  if stage == "in_job" then stage = "between_jobs" end
  forget_uses()
end

--- `ddprt.seed`: all that is drawn from here on follows this seed, or `--seed`, as at the start of a script.
---@param number integer
function seed.set(number)
  check.value("seed: the argument", number, check.whole)
  if stage ~= "before_jobs" then generator.start_over() end
  is_random_users = false
  change(settings.overrides.seed or stage == "before_jobs" and settings.rerun_seed or number)
  generator.first_use, value.early_draws = nil, 0
end

return seed

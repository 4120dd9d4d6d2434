--- Makes a job's `seed` count as `--seed` does, though the script may have drawn random numbers before it.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"
local generator = require "ddprt.ffi.generator"
local random = require "ddprt.ffi.random"
local settings = require "ddprt.settings"
local texts = require "ddprt.ffi.comm_texts"
local value = require "ddprt.nn.value"

local seed = {}

local TOO_LATE = "the job's seed is %d, but %s drew random numbers under the seed %d: call ddprt.seed(%d) before that"
local RAN_AGAIN = "\n  The script was running a second time, because it drew random numbers before it gave its job's "
  .. "seed. To run it once, call ddprt.seed(%d) at its top."

--- Where the script is. It is "absent" where Lua has loaded ddprt as a library.
---@type "absent"|"before_jobs"|"in_job"|"between_jobs"
local stage = "absent"

--- The seed that the script is run again with.
---@type integer?
local found

--- Whether the script has seeded `math.random`, which then does not follow the run's seed.
local is_random_users = false

--- The state of `math.random` when a draw last did not matter.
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

--- Unloads the modules and globals that a first run has added, since they may hold what it drew.
---@return fun()
local function undoing()
  local before = { [_G] = {}, [package.loaded] = {} }
  for names, copy in pairs(before) do
    for name in pairs(names) do
      copy[name] = true
    end
  end
  return function()
    for names, copy in pairs(before) do
      for _, name in ipairs(check.sorted_keys(names)) do
        if not (copy[name] or tostring(name):find "^ddprt%.") then rawset(names, name, nil) end
      end
    end
    collectgarbage()
  end
end

--- Returns `script()`, which loads and runs the user's files. If its first job has a seed that came too late, it starts
--- over with that seed. Every rank calls it.
---@generic T
---@param first integer the seed to start with
---@param script fun(): T
---@return T
function seed.run_script(first, script)
  rawset(math, "randomseed", function(...)
    note_random_use()
    random.seed(...)
    is_random_users = true
  end)
  local function attempt(number)
    stage, is_random_users = "before_jobs", false
    generator.start_over()
    change(number)
    return xpcall(script, blame.explain)
  end
  local undo = undoing()
  local is_sound, result = attempt(first)
  if found then
    undo()
    is_sound, result = attempt(found)
    if not is_sound and stage == "before_jobs" then result = result .. RAN_AGAIN:format(found) end
  end
  if not is_sound then error(result, 0) end
  return result
end

--- Makes a job's seed the run's, and returns it. Every rank calls it.
---@param wanted integer? by default the run's so far
---@return integer
function seed.settle(wanted)
  local is_first, before = stage == "before_jobs", generator.seed
  wanted = is_first and found or wanted or before
  note_random_use()
  local use = wanted ~= before and (generator.first_use or is_first and value.early_draws > 0 and "the model")
  if is_first and not found and table.concat(texts.allgather(comm.world(), "the job's seed", use or "")) ~= "" then
    found, use = wanted, use or "another rank" -- and the error ends the script's first run
  end
  if use and (is_first or stage == "between_jobs") then blame.raise(TOO_LATE, wanted, use, before, wanted) end
  if wanted ~= before then change(wanted) end
  forget_uses()
  if stage ~= "absent" then stage = "in_job" end
  return wanted
end

--- What is drawn from now on may be for the next job.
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
  change(settings.overrides.seed or stage == "before_jobs" and found or number)
  generator.first_use, value.early_draws = nil, 0
end

return seed

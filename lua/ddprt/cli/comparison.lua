--- Plans the runs of `ddprt compare`, and runs them one after another.
local checkpoints = require "ddprt.checkpoint.folder"
local description = require "ddprt.report.description"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local manifest = require "ddprt.report.manifest"
local out_lock = require "ddprt.out_lock"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local process = require "ddprt.ffi.process"
local read_file = require "ddprt.read_file"
local rows = require "ddprt.cli.rows"
local run_files = require "ddprt.train.run_files"
local run_folder = require "ddprt.report.folder"
local storage = require "ddprt.ffi.storage"
local text = require "ddprt.report.text"
local timeline = require "ddprt.timeline"

local comparison = {}

--- The flags that do not go to the runs as they were typed.
local IS_OWN = {
  ["--hook"] = true,
  ["--policy"] = true,
  ["--method"] = true,
  ["--optimizer"] = true,
  ["--out"] = true,
  ["--seed"] = true,
  ["--seeds"] = true,
  ["--target-loss"] = true,
}

--- What can change whether a hook's or policy's file loads.
local AFFECTS_LOADING = { ["-n"] = true, ["--device"] = true, ["--set"] = true, ["--timeout"] = true }

--- What --resume may change. Any other option would leave steps that ran without it under its name.
local MAY_CHANGE = {
  ["--steps"] = true,
  ["--epochs"] = true,
  ["--evaluate-every"] = true,
  ["--timeout"] = true,
  ["--timeline"] = true,
  ["--checkpoint-every"] = true,
  ["--keep-checkpoints"] = true,
  ["--max-restarts"] = true,
  ["--reset-state"] = true,
  ["--resume"] = true,
  ["--overwrite"] = true,
}

--- Raises a message that may hold users' text.
---@param format string
---@param ... any
local function refuse(format, ...)
  error(text.clean(format:format(...)), 0)
end

--- The checksum of the files that a run names itself; an expression counts as empty.
---@param job string
---@param run ddprt.PlannedRun
---@return string
local function checksum_of(job, run)
  local texts = {}
  local paths = { job, run.hook or "", run.policy or "" }
  paths[#paths + 1] = run.method
  paths[#paths + 1] = run.optimizer
  for index, path in ipairs(paths) do
    texts[index] = read_file(path) or ""
  end
  return storage.checksum(table.concat(texts, "\0"))
end

---@param run ddprt.Row
---@return string
local function slug_of(run)
  local words = {}
  for _, part in ipairs(description.PARTS) do
    words[#words + 1] = run[part] and (run[part]:match "([^/]*)%.[Ll][Uu][Aa]$" or run[part])
  end
  local slug = table.concat(words, " "):gsub("[^%w_]+", "-"):sub(1, 48):gsub("^%-", ""):gsub("%-$", "")
  return slug ~= "" and slug or "job"
end

--- One seed of all rows comes before the next, so that a machine that slows down, or a comparison that is cut short,
--- treats all alike.
---@param flags table
---@param typed ddprt.TypedFlag[]
---@return ddprt.PlannedRun[]
local function plan(flags, typed)
  local runs, seeds = {}, flags.seeds or 1
  for round = 1, seeds do
    local seed = flags.seeds and (flags.seed or 0) + round - 1 or flags.seed
    for variant, row in ipairs(rows.of(flags, typed)) do
      local run = row --[[@as ddprt.PlannedRun]]
      run.folder = ("%d-%s%s"):format(variant, slug_of(row), seeds > 1 and ("-seed%d"):format(seed) or "")
      run.variant, run.seed, run.state = variant, seed, "not started"
      runs[#runs + 1] = run
    end
  end
  return runs
end

---@param command string[]
---@param name string
---@param value string?
local function add_flag(command, name, value)
  -- Joined, a value that starts with a dash is not taken for a flag.
  if value and name:find "^%-%-" then return table.insert(command, name .. "=" .. value) end
  table.insert(command, name)
  command[#command + 1] = value
end

--- Adds to `passed` the names of `--set` that a hook or a policy reads, so that the other runs do not refuse them.
---@param executable string
---@param flags table
---@param passed ddprt.TypedFlag[]
---@return integer exit_code
local function check_expressions(executable, flags, passed)
  local script, answer = assert(package.searchpath("ddprt.cli.compare_check", package.path)), os.tmpname()
  local command = { executable, "run", script, answer, (flags.job:gsub("^%-", "./-")) }
  for _, part in ipairs(description.PARTS) do
    for _, given in ipairs(flags[part == "policy" and "policies" or part .. "s"]) do
      table.insert(command, part .. "=" .. given)
    end
  end
  for _, flag in ipairs(passed) do
    if AFFECTS_LOADING[flag.name] then add_flag(command, flag.name, flag.value) end
  end
  local code = process.run(command)
  for index in (read_file(answer) or ""):gmatch "%d+" do
    table.insert(passed, { name = "--optional-set", value = flags.set[tonumber(index)].name })
  end
  os.remove(answer)
  return code
end

--- The names in `out` that an earlier comparison has, or that this one needs.
---@param out string
---@param planned ddprt.Manifest
---@param earlier ddprt.Manifest?
---@return string[]
local function in_the_way(out, planned, earlier)
  local found = {}
  local function look(name)
    if files.exists(out .. "/" .. name) then table.insert(found, name) end
  end
  look "comparison.json"
  look "report.html"
  for _, runs in ipairs { planned.runs, earlier and earlier.runs } do
    for _, run in ipairs(runs) do
      look(run.folder)
    end
  end
  return found
end

--- Whether a run of the earlier comparison is complete at this one's length. Raises if it can neither stay nor go on.
---@param folder string the run's
---@param old ddprt.PlannedRun
---@param planned ddprt.Manifest
---@param is_same_length boolean
---@return boolean
local function can_keep(folder, old, planned, is_same_length)
  local can_go_on = #checkpoints.list(folder .. "/checkpoints") > 0
  -- With no checkpoint a summary is of the only length that the run has had, even if `compare` died before its end.
  local has_ended = old.state == "finished" or (old.state ~= "failed" and not can_go_on)
  if not (has_ended and files.exists(folder .. "/summary.json")) then return false end
  local loaded, now = run_folder.read_description(folder .. "/run.json").code, {}
  for path in pairs(loaded or {}) do
    local source = read_file(path)
    now[path] = source and storage.digest(source) or "gone"
  end
  local outdated = description.code_conflicts(loaded, now)
  local problem = old.checksum ~= checksum_of(planned.job, old)
      and "the job, hook or policy of %s has been edited since it finished"
    or outdated and "%s ran with other code in %s"
    or not (is_same_length or can_go_on) and "%s has no checkpoint to go on from to another length"
  if problem then refuse("--resume: %s: delete that folder to run it again", problem:format(folder, outdated)) end
  return is_same_length
end

--- Marks the runs that need not run again.
---@param out string
---@param planned ddprt.Manifest
---@param earlier ddprt.Manifest
local function keep_finished(out, planned, earlier)
  if earlier.conditions ~= planned.conditions then
    local had = earlier.conditions == "" and "no such options" or earlier.conditions
    local format = "--resume cannot change how the runs train, and %s had %s: give the same, or another --out"
    refuse(format, out, had)
  end
  local by_folder = {}
  for _, run in ipairs(planned.runs) do
    by_folder[run.folder] = run
  end
  for _, old in ipairs(earlier.runs) do
    local new = by_folder[old.folder] or {}
    local is_same_run = new.folder and new.seed == old.seed
    for _, part in ipairs(description.PARTS) do
      is_same_run = is_same_run and new[part] == old[part]
    end
    if not (is_same_run and earlier.job == planned.job) then
      refuse("--resume: %s is a comparison of another job or method, or other hooks, policies or seeds", out)
    end
    new.checksum, new.error = old.checksum, old.error
    if can_keep(out .. "/" .. old.folder, old, planned, earlier.length == planned.length) then
      new.state = "finished"
    end
  end
end

---@param executable string
---@param folder string the run's
---@param job string
---@param run ddprt.PlannedRun
---@param passed ddprt.TypedFlag[]
local function train(executable, folder, job, run, passed)
  local command = { executable, "train", (job:gsub("^%-", "./-")) }
  for _, flag in ipairs(passed) do
    local is_own_file = flag.name == "--timeline"
    add_flag(command, flag.name, is_own_file and folder .. "/" .. assert(flag.value):match "[^/]*$" or flag.value)
  end
  add_flag(command, "--out", folder)
  for _, part in ipairs(description.PARTS) do
    if run[part] then add_flag(command, "--" .. part, run[part]) end
  end
  if run.seed then add_flag(command, "--seed", ("%d"):format(run.seed)) end
  folders.make(folder)
  local code, tail = process.run(command)
  run.error = nil
  if code == 0 then
    run.state = "finished"
  elseif process.signal() then
    run.state = "interrupted"
  else
    run.state = "failed"
    run.error = text.shortened(tail:match ".*ddprt: error: ([^\n]*)" or ("exit code %d"):format(code), 1000)
  end
end

--- Deletes what a run wrote, and its folder if that empties it. Raises if a job is still using it.
---@param folder string
local function remove_run(folder)
  local lock = out_lock.take(folder)
  run_files.clear(folder, false)
  for _, name in ipairs(folders.list(folder)) do
    if timeline.is_one(folder .. "/" .. name) then output.remove(folder .. "/" .. name) end
  end
  output.remove(folder .. "/" .. out_lock.NAME)
  lock:release()
  folders.remove_if_empty(folder)
end

--- Leaves in `out` only what `planned` keeps of an earlier comparison, or raises.
---@param out string
---@param planned ddprt.Manifest
---@param flags table
local function prepare_folder(out, planned, flags)
  local is_sound, earlier = pcall(manifest.read, out)
  if not (is_sound or flags.overwrite) then error(earlier, 0) end
  if flags.resume and earlier then return keep_finished(out, planned, earlier) end
  local existing = in_the_way(out, planned, is_sound and earlier or nil)
  if #existing > 0 and not flags.overwrite then
    local advice = "give another --out, or --overwrite to replace it" .. (earlier and ", or --resume to go on" or "")
    refuse("%s already has %s: %s", out, existing[1], advice)
  end
  -- The list of runs goes last, so that a second try finds them all.
  for index = #existing, 1, -1 do
    local path = out .. "/" .. existing[index]
    if folders.type_of(path) == "folder" then
      remove_run(path)
    else
      output.remove(path)
    end
  end
end

--- Returns no lock if nothing could start.
---@param executable string
---@param flags table
---@param typed ddprt.TypedFlag[]
---@return integer exit_code
---@return ddprt.OutLock? lock of the comparison's folder
function comparison.run(executable, flags, typed)
  local passed, conditions = {}, {}
  for _, flag in ipairs(typed) do
    if not IS_OWN[flag.name] then table.insert(passed, flag) end
    if not (IS_OWN[flag.name] or MAY_CHANGE[flag.name]) then
      table.insert(conditions, flag.name .. (flag.value and " " .. flag.value or ""))
    end
  end
  table.sort(conditions)
  local planned = {
    job = flags.job,
    length = ("%s steps, %s epochs"):format(flags.steps or "the job's", flags.epochs or "the job's"),
    conditions = table.concat(conditions, " "),
    target_loss = flags.target_loss,
    runs = plan(flags, typed),
  }
  local code = check_expressions(executable, flags, passed)
  if code ~= 0 then return code end
  local lock = flags.out and out_lock.take(flags.out) or out_lock.take_unused "runs/compare-"
  prepare_folder(lock.out, planned, flags)
  process.forward_signals(true)
  for index, run in ipairs(planned.runs) do
    if run.state ~= "finished" then run.checksum = checksum_of(flags.job, run) end
    local out = lock:path()
    manifest.write(out, planned)
    if process.signal() then break end
    local folder = out .. "/" .. run.folder
    local has_model = flags.resume and files.exists(folder .. "/" .. run_files.MODEL)
    if run.state ~= "finished" and has_model and #checkpoints.list(folder .. "/checkpoints") == 0 then
      run.state = "failed"
      run.error = run.error or "it has a model, but no checkpoint to go on from"
      io.stderr:write(("ddprt: to run it again, delete %s, which has a model\n"):format(text.clean(folder)))
    elseif run.state ~= "finished" then
      io.stderr:write(("[%d/%d] %s\n"):format(index, #planned.runs, text.clean(folder)))
      train(executable, folder, flags.job, run, passed)
      io.stderr:write "\n"
    end
    if run.state == "failed" then code = 1 end
  end
  manifest.write(lock:path(), planned)
  process.forward_signals(false)
  return process.signal() and 128 + process.signal() or code, lock
end

return comparison

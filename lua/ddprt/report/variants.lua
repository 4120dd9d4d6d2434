--- Finds the runs in the folders given, puts together those of one code that differ only in their seed, and names them.
local description = require "ddprt.report.description"
local document = require "ddprt.report.document"
local files = require "ddprt.ffi.files"
local folder = require "ddprt.report.folder"
local json = require "ddprt.json"
local manifest = require "ddprt.report.manifest"
local pairs = require "ddprt.base.pairs"
local text = require "ddprt.report.text"

---@class ddprt.Variant
---@field name string clean
---@field about ddprt.Description its first run's
---@field folder string the folder that it was found by
---@field runs ddprt.PastRun[]
---@field counted ddprt.PastRun[] those that finished; if none did, the one that got furthest

---@param path string
---@param planned ddprt.PlannedRun
---@param job string?
---@param tolerant boolean?
---@return ddprt.PastRun
local function read_planned(path, planned, job, tolerant)
  local run, state, problem = folder.blank(path), planned.state, planned.error
  -- The metrics of a run that never called its hook would pass for that hook's.
  local is_misnamed = state == "failed" and (problem or ""):find "hook was never called"
  if state == "finished" or (folder.is_run(path) and not is_misnamed) then
    local ok, read = pcall(folder.read, path)
    if not (ok or tolerant) then error(read, 0) end
    if ok then
      run = read
      -- `compare` may have been killed before it could note the end.
      state = (state == "finished" or state == "not started") and run.state or state
    else
      state, problem = "failed", problem or tostring(read)
    end
  end
  local about = run.about
  run.state, run.error = state, problem
  about.job, about.seed = job, about.seed or planned.seed
  for _, part in ipairs(description.PARTS) do
    about[part] = planned[part] or about[part]
  end
  return run
end

--- Runs of one key are seeds of one variant, if their code is the same.
---@param run ddprt.PastRun
---@return string
local function key_of(run)
  local about, set = run.about, {}
  if not (about.job and about.seed) then return run.folder end
  for name, value in pairs(about.set or {}) do
    set[tostring(name)] = tostring(value)
  end
  return json.encode {
    job = about.job,
    hook = about.hook,
    policy = about.policy,
    method = about.method,
    optimizer = about.optimizer,
    set = set,
    bucket_mb = about.bucket_mb,
    link = about.link_bits_per_second,
    ranks = about.ranks,
    device = about.device,
    steps = run.total.step,
    earlier = run.earlier,
  }
end

--- Equal for runs that had the same code at every step, and for those that have no record of it.
---@param run ddprt.PastRun
---@return string
local function code_key_of(run)
  local about, stretches = run.about, {}
  if not about.code then return "" end
  for index, before in ipairs(about.earlier or {}) do
    stretches[index] = { last_step = before.last_step, code = before.code }
  end
  return json.encode { code = about.code, earlier = stretches, reloaded_at = run.reloaded_at }
end

--- Adds to the key of a run whose code is not that of the first with that key, and notes why.
---@param key string
---@param run ddprt.PastRun
---@param firsts table<string, ddprt.PastRun> by key
---@return string
local function with_code(key, run, firsts)
  local first = firsts[key] or run
  firsts[key] = first
  if code_key_of(run) == code_key_of(first) then return key end
  local edited = description.code_conflicts(run.about.code, first.about.code)
  local reason = edited and "the code differs in " .. edited
    or run.about.code and first.about.code and "they did not load the same code"
    or "only one has a record of its code"
  run.apart = ("not a seed of %s: %s"):format(first.folder, reason)
  return key .. "\0" .. code_key_of(run)
end

---@param runs ddprt.PastRun[]
---@return ddprt.PastRun[]
local function counted_of(runs)
  local finished, furthest = {}, runs[1]
  for _, run in ipairs(runs) do
    if run.state == "finished" then table.insert(finished, run) end
    if run.total.step > furthest.total.step then furthest = run end
  end
  return #finished > 0 and finished or { furthest }
end

---@param variants ddprt.Variant[]
local function give_names(variants)
  local uses = {}
  for _, variant in ipairs(variants) do
    local parts = {}
    for _, part in ipairs(description.PARTS) do
      parts[#parts + 1] = variant.about[part]
    end
    variant.name = text.clean(parts[1] and table.concat(parts, " + ") or variant.folder)
    uses[variant.name] = (uses[variant.name] or 0) + 1
  end
  for _, variant in ipairs(variants) do
    if uses[variant.name] > 1 then
      variant.name = text.clean(("%s (%s)"):format(variant.name, variant.runs[1].folder))
    end
  end
end

---@param paths string[] folders of runs, and of comparisons
---@param tolerant boolean? a comparison's run with damaged files counts as failed, and is no error
---@return ddprt.Variant[]
---@return number? target_loss the first comparison's, if it was given one
return function(paths, tolerant)
  local variants, by_key, seen, firsts, target_loss = {}, {}, {}, {}, nil
  local function add(key, run, found_by)
    local seed = key .. "\0" .. tostring(run.about.seed)
    if seen[seed] then key = run.folder end -- the same seed again is another experiment
    if not by_key[key] then
      by_key[key] = { about = run.about, folder = found_by, runs = {} }
      table.insert(variants, by_key[key])
    end
    seen[seed] = true
    table.insert(by_key[key].runs, run)
  end
  for index, path in ipairs(paths) do
    for earlier = 1, index - 1 do
      if files.is_same(paths[earlier], path) then document.refuse(path, nil, "this folder is given twice") end
    end
    local comparison = manifest.read(path)
    if comparison then
      target_loss = target_loss or comparison.target_loss
      for _, planned in ipairs(comparison.runs) do
        local run = read_planned(path .. "/" .. planned.folder, planned, comparison.job, tolerant)
        local key = index .. "\0" .. planned.variant
        -- An unfinished run is in no mean, and may not have loaded all its files yet.
        if run.state == "finished" and run.about.code then key = with_code(key, run, firsts) end
        add(key, run, comparison.job or path)
      end
    elseif folder.is_run(path) then
      local run = folder.read(path)
      add(with_code(key_of(run), run, firsts), run, path)
    else
      local lack = "this is not the folder of a run or a comparison: it has no metrics.jsonl or comparison.json"
      document.refuse(path, nil, files.exists(path) and lack or "there is no such folder")
    end
  end
  for _, variant in ipairs(variants) do
    variant.counted = counted_of(variant.runs)
  end
  give_names(variants)
  return variants, target_loss
end

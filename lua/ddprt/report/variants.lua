--- Finds the runs in the folders given, puts together those of one code that differ only in their seed, and names them.
local description = require "ddprt.report.description"
local document = require "ddprt.report.document"
local files = require "ddprt.ffi.files"
local folder = require "ddprt.report.folder"
local folders = require "ddprt.ffi.folders"
local json = require "ddprt.json"
local manifest = require "ddprt.report.manifest"
local pairs = require "ddprt.base.pairs"
local placeholders = require "ddprt.report.placeholders"
local text = require "ddprt.report.text"

---@class ddprt.Variant
---@field name string clean
---@field family string clean: its name before any value is put in, which those that differ only by swept values share
---@field swept ddprt.SweptValue[] the swept names that it read, in the order of the flags
---@field rates table<string, true> those of the names that are a learning rate
---@field shared_machine boolean whether some of its runs ran beside others
---@field same_as string? the name of an earlier variant of its family, from which its values made no difference
---@field about ddprt.Description its first run's
---@field folder string the folder that it was found by
---@field runs ddprt.PastRun[]
---@field counted ddprt.PastRun[] those that finished; if none did, the one that got furthest

--- An expression with the values in it, for people to read.
---@param expression string
---@param swept ddprt.SweptValue[]
---@return string
local function with_values(expression, swept)
  local texts = {}
  for _, each in ipairs(swept) do
    local needs_quotes = each.value == each.text and each.text ~= "nil"
    texts[each.name] = needs_quotes and ("%q"):format(each.text) or each.text
  end
  return placeholders.replace(expression, function(name)
    return texts[name]
  end)
end

---@param path string
---@param planned ddprt.PlannedRun
---@param comparison ddprt.Manifest
---@param tolerant boolean?
---@return ddprt.PastRun
local function read_planned(path, planned, comparison, tolerant)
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
  -- A resume to another length was stopped before it came to this run.
  if state == "finished" and planned.length and planned.length ~= comparison.length then state = "interrupted" end
  local about = run.about
  run.state, run.error = state, problem
  about.job, about.seed = comparison.job, about.seed or planned.seed
  for _, part in ipairs(description.PARTS) do
    about[part] = planned[part] and with_values(planned[part], planned.swept) or about[part]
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

---@param name string?
---@return boolean
local function is_rate(name)
  local words = "_" .. (name or ""):lower()
  return (words:find "_lr$" or words:find "_learning_rate$") ~= nil
end

--- Gives a variant its `name`, `family`, `swept` and `rates`.
---@param variant ddprt.Variant
---@param planned table its first run's entry in a comparison; empty outside one
local function describe(variant, planned)
  local filled, typed, is_shown, is_given_as_rate = {}, {}, {}, {}
  for _, part in ipairs(description.PARTS) do
    filled[#filled + 1], typed[#typed + 1] = variant.about[part], planned[part] or variant.about[part]
    for _, each in ipairs(placeholders.find(planned[part] or "")) do
      is_shown[each.name], is_given_as_rate[each.name] = true, is_given_as_rate[each.name] or is_rate(each.option)
    end
  end
  local words = { filled[1] and table.concat(filled, " + ") or variant.folder }
  variant.swept, variant.rates = planned.swept or {}, {}
  for _, each in ipairs(variant.swept) do
    if not is_shown[each.name] then table.insert(words, each.name .. "=" .. each.text) end
    variant.rates[each.name] = each.name ~= "n" and (is_rate(each.name) or is_given_as_rate[each.name]) or nil
  end
  variant.name = text.clean(table.concat(words, ", "))
  variant.family = text.clean(typed[1] and table.concat(typed, " + ") or variant.folder)
end

--- Adds a folder to the names that several variants have, and to the families that several comparisons have.
---@param variants ddprt.Variant[]
---@param source_of table<ddprt.Variant, string> the folder that it was found in
local function make_names_unique(variants, source_of)
  local uses, sources, is_mixed = {}, {}, {}
  for _, variant in ipairs(variants) do
    local family = variant.family
    uses[variant.name], sources[family] = (uses[variant.name] or 0) + 1, sources[family] or source_of[variant]
    is_mixed[family] = is_mixed[family] or sources[family] ~= source_of[variant]
  end
  for _, variant in ipairs(variants) do
    if uses[variant.name] > 1 then
      variant.name = text.clean(("%s (%s)"):format(variant.name, variant.runs[1].folder))
    end
    if not variant.swept[1] then
      variant.family = variant.name
    elseif is_mixed[variant.family] then
      variant.family = text.clean(("%s (%s)"):format(variant.family, source_of[variant]))
    end
  end
end

--- Equal for variants that trained alike; nil if that cannot be told.
---@param variant ddprt.Variant
---@return string?
local function outcome_of(variant)
  local outcome = { variant.family, variant.about.ranks or 1 }
  for _, run in ipairs(variant.counted) do
    if run.state ~= "finished" or not run.series.loss.last then return nil end
    table.insert(outcome, { run.about.seed or 0, run.total.link_bytes, run.total.bytes, run.summary.test_loss or 0 })
    for _, bin in ipairs(run.series.loss.bins) do
      table.insert(outcome, bin.sum)
    end
  end
  return json.encode(outcome)
end

--- A job may read a value and then lose it, as when a method replaces the optimizer that got it.
---@param variants ddprt.Variant[]
local function note_repeats(variants)
  local firsts = {}
  for _, variant in ipairs(variants) do
    local outcome = variant.swept[1] and outcome_of(variant)
    if outcome then
      variant.same_as, firsts[outcome] = firsts[outcome], firsts[outcome] or variant.name
    end
  end
end

---@param paths string[] folders of runs, and of comparisons
---@param tolerant boolean? a comparison's run with damaged files counts as failed, and is no error
---@return ddprt.Variant[]
---@return number? target_loss the first comparison's, if it was given one
return function(paths, tolerant)
  local variants, by_key, seen, firsts, target_loss = {}, {}, {}, {}, nil
  local source_of = {}
  local function add(key, run, found_by, source, planned)
    local seed = key .. "\0" .. tostring(run.about.seed)
    if seen[seed] then key = run.folder end -- the same seed again is another experiment
    if not by_key[key] then
      by_key[key] = { about = run.about, folder = found_by, runs = {}, shared_machine = false }
      source_of[by_key[key]] = source
      describe(by_key[key], planned)
      table.insert(variants, by_key[key])
    end
    seen[seed] = true
    by_key[key].shared_machine = by_key[key].shared_machine or run.about.shared_machine == true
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
        local run = read_planned(path .. "/" .. planned.folder, planned, comparison, tolerant)
        local key = index .. "\0" .. planned.variant
        -- An unfinished run is in no mean, and may not have loaded all its files yet.
        if run.state == "finished" and run.about.code then key = with_code(key, run, firsts) end
        add(key, run, comparison.job or path, path, planned)
      end
    elseif folder.is_run(path) then
      local run = folder.read(path)
      add(with_code(key_of(run), run, firsts), run, path, path, {})
    else
      local lack = "this is not the folder of a run or a comparison: it has no metrics.jsonl or comparison.json"
      for _, name in ipairs(folders.list(path)) do
        local inside = path .. "/" .. name
        if folder.is_run(inside) or files.exists(inside .. "/comparison.json") then
          lack = lack .. ". It holds some: name those, or add /* for all"
          break
        end
      end
      document.refuse(path, nil, files.exists(path) and lack or "there is no such folder")
    end
  end
  for _, variant in ipairs(variants) do
    variant.counted = counted_of(variant.runs)
  end
  make_names_unique(variants, source_of)
  note_repeats(variants)
  return variants, target_loss
end

--- Which runs a comparison needs. A run that has not read a name would have been the same with any other value of it,
--- so it stands for all the combinations that agree with it on what it did read. A run may read a name at any step, so
--- the plan is made again whenever one has ended.
local check = require "ddprt.base.check"
local description = require "ddprt.report.description"
local next = require("ddprt.base.next").interpreted
local placeholders = require "ddprt.report.placeholders"
local rows = require "ddprt.cli.rows"
local sweep = require "ddprt.cli.sweep"

local plan = {}

--- One row of the table.
---@class ddprt.PlannedVariant
---@field row ddprt.Row
---@field combination ddprt.Combination the first that it stands for
---@field read string[]
---@field runs table<integer, ddprt.PlannedRun?> by the seed's index: those that have started

--- False is the job's own seed.
---@param flags table
---@return (integer|false)[]
function plan.seeds(flags)
  local seeds = { flags.seed or false } ---@type (integer|false)[]
  for index = 1, flags.seeds or 0 do
    seeds[index] = (flags.seed or 0) + index - 1
  end
  return seeds
end

--- Equal for runs that differ only by swept values.
---@param row ddprt.Row
---@param seed integer|false|nil
---@return string
local function key_of(row, seed)
  local words = { seed and ("%d"):format(seed) or "" }
  for _, part in ipairs(description.PARTS) do
    table.insert(words, row[part] or "")
  end
  return table.concat(words, "\0")
end

--- Whether the command still has a run's row and seed.
---@param study ddprt.Study
---@param run ddprt.PlannedRun
---@return boolean
function plan.has_row_of(study, run)
  for _, row in ipairs(rows.of(study.flags, study.typed)) do
    for _, seed in ipairs(plan.seeds(study.flags)) do
      if key_of(row, seed) == key_of(run, run.seed) then return true end
    end
  end
  return false
end

--- The names in either list, sorted.
---@param first string[]
---@param second string[]
---@return string[]
function plan.union(first, second)
  local names = {}
  for _, list in ipairs { first, second } do
    for _, name in ipairs(list) do
      names[name] = true
    end
  end
  return check.sorted_keys(names)
end

--- The names that a run has read, or is known to be going to, if it stands for a combination.
---@param study ddprt.Study
---@param run ddprt.PlannedRun
---@param combination ddprt.Combination
---@return string[]?
local function stands_for(study, run, combination)
  local given, read = {}, run.read
  for _, each in ipairs(run.values) do
    given[each.name] = each
  end
  if not sweep.agree(given, combination, { "n", unpack(read or {}) }) then return nil end
  if read and run.state == "finished" then return read end
  -- With no record, it may have read any name that its code mentions.
  read = plan.union(read or {}, study.preview:reads(run, combination, not read))
  return sweep.agree(given, combination, read) and read or nil
end

---@param study ddprt.Study
---@param row ddprt.Row
---@param free table<string, ddprt.PlannedRun[]> the started runs that no variant has, by key; it loses those it gives
---@return ddprt.PlannedVariant[]
local function variants_of(study, row, free)
  local variants, seeds = {}, plan.seeds(study.flags)
  for _, combination in ipairs(sweep.combinations(study.flags.sweeps)) do
    local covering
    for _, earlier in ipairs(variants) do
      covering = covering or sweep.agree(earlier.combination, combination, earlier.read) and earlier
    end
    local runs, read = {}, { "n" }
    for round, seed in ipairs(seeds) do
      local started = free[key_of(row, seed)] or {}
      for index, run in ipairs(started) do
        local own = stands_for(study, run, combination)
        -- A variant that has not run yet covers too much, if this run is one that it cannot be.
        if own and not (covering and stands_for(study, run, covering.combination)) then
          runs[round], read = table.remove(started, index), plan.union(read, own)
          break
        end
      end
    end
    if not next(runs) and not covering then read = plan.union(read, study.preview:reads(row, combination)) end
    if next(runs) or not covering then
      table.insert(variants, { row = row, combination = combination, read = read, runs = runs })
    end
  end
  return variants
end

--- A combination's values in the order of the flags.
---@param study ddprt.Study
---@param combination ddprt.Combination
---@param names string[]? by default all
---@return ddprt.SweptValue[]
local function values_of(study, combination, names)
  local values, is_wanted = {}, {}
  for _, name in ipairs(names or check.sorted_keys(combination)) do
    is_wanted[name] = true
  end
  for _, each in ipairs(study.flags.sweeps) do
    if is_wanted[each.name] then table.insert(values, combination[each.name]) end
  end
  return values
end

---@param words string
---@return string
local function slug_of(words)
  return (words:gsub("[^%w_]+", "-"):sub(1, 48):gsub("^%-", ""):gsub("%-$", ""))
end

--- Such as 2-diloco-period-16-lr-0_01.
---@param run ddprt.PlannedRun
---@return string
local function stem_of(run)
  local words, values, texts, is_shown = {}, {}, {}, {}
  for _, each in ipairs(run.swept) do
    texts[each.name] = each.text:gsub("%.", "_")
  end
  for _, part in ipairs(description.PARTS) do
    local filled = run[part]
      and placeholders.replace(run[part], function(name)
        is_shown[name] = true
        return texts[name]
      end)
    words[#words + 1] = filled and (filled:match "([^/]*)%.[Ll][Uu][Aa]$" or filled)
  end
  for _, each in ipairs(run.swept) do
    if not is_shown[each.name] then table.insert(values, each.name .. " " .. texts[each.name]) end
  end
  local name, rest = slug_of(table.concat(words, " ")), slug_of(table.concat(values, " "))
  return ("%d-%s%s"):format(run.variant, name ~= "" and name or "job", rest ~= "" and "-" .. rest or "")
end

--- One seed of all rows comes before the next, so that a machine that slows down, or a comparison that is cut short,
--- treats all alike. A run that has started keeps its folder, wherever its row now is.
---@param study ddprt.Study
---@param started ddprt.PlannedRun[] which the plan uses where it can, and renumbers
---@param is_taken fun(folder: string): boolean
---@return ddprt.PlannedRun[]
function plan.make(study, started, is_taken)
  local free, variants, runs, seeds = {}, {}, {}, plan.seeds(study.flags)
  for _, run in ipairs(started) do
    local key = key_of(run, run.seed)
    free[key] = free[key] or {}
    table.insert(free[key], run)
  end
  for _, row in ipairs(rows.of(study.flags, study.typed)) do
    for _, variant in ipairs(variants_of(study, row, free)) do
      table.insert(variants, variant)
    end
  end
  for round, seed in ipairs(seeds) do
    for number, variant in ipairs(variants) do
      local run = variant.runs[round] or { seed = seed or nil, read = {}, state = "not started" }
      run.variant, run.swept = number, values_of(study, variant.combination, variant.read)
      if not variant.runs[round] then
        for _, part in ipairs(description.PARTS) do
          run[part] = variant.row[part]
        end
        local stem, ending, uses = stem_of(run), #seeds > 1 and ("-seed%d"):format(seed) or "", 1
        run.values, run.folder = values_of(study, variant.combination), stem .. ending
        while is_taken(run.folder) do
          uses = uses + 1
          run.folder = ("%s_%d%s"):format(stem, uses, ending)
        end
      end
      table.insert(runs, run)
    end
  end
  return runs
end

return plan

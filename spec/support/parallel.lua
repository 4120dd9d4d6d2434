--- Runs spec files side by side, each in a busted of its own. It takes busted's arguments, from the repository's root:
---   luajit spec/support/parallel.lua spec/hooks --exclude-tags=emulated
--- DDPRT_SPEC_JOBS is how many files run at once.
local process = require "spec.support.process"

--- The options that mean the same for each file as for all. With any other, such as --list, one busted runs everything.
local FILTERS = { ["-t"] = 1, ["--tags"] = 1, ["--exclude-tags"] = 1, ["--filter"] = 1, ["--filter-out"] = 1 }

--- The longest files start first, so that none is left to run alone at the end.
local LONGEST = {
  "spec/tensor/backends_spec.lua",
  "spec/methods/properties_spec.lua",
  "spec/checkpoint/resume_spec.lua",
  "spec/checkpoint/moving_spec.lua",
  "spec/policies/values_spec.lua",
  "spec/comm/collectives_spec.lua",
  "spec/hooks/properties_spec.lua",
  "spec/train/training_spec.lua",
  "spec/checkpoint/stopping_spec.lua",
  "spec/comm/failures_spec.lua",
  "spec/hooks/rollback_spec.lua",
  "spec/hooks/half_precision_spec.lua",
  "spec/docs_spec.lua",
  "spec/train/optimizers_spec.lua",
  "spec/comm/hosts_spec.lua",
  "spec/comm/stopping_spec.lua",
  "spec/train/replicas_spec.lua",
  "spec/train/evaluate_every_spec.lua",
  "spec/train/weighting_spec.lua",
  "spec/train/step_spec.lua",
}

--- A shell script of a folder, a file's number and its path. It prints the number and busted's exit code.
--- Open MPI cannot know that other jobs share the cores, and would spin while a rank waits for one that has none.
local WORKER = [[export OMPI_MCA_mpi_yield_when_idle=1
luajit spec/support/parallel.lua %s -Xoutput "$0/$1.totals" "$2" >"$0/$1.output" 2>&1
echo "$1 $?"]]

--- Many specs wait for a timeout or for Open MPI, so by default there are more files than cores.
local function job_count()
  local given = os.getenv "DDPRT_SPEC_JOBS"
  if not given then return math.min(2 * process.execute({ "nproc" }).stdout, 8) end
  return given:match "^[1-9]%d*$" or error("DDPRT_SPEC_JOBS must be a whole number of 1 or more, not " .. given, 0)
end

local function quoted(words)
  local parts = {}
  for index, word in ipairs(words) do
    parts[index] = process.quote(word)
  end
  return table.concat(parts, " ")
end

--- Returns the paths and the filters among the arguments, or nothing if there is another option.
local function split(words)
  local paths, filters, is_value = {}, {}, false
  for _, word in ipairs(words) do
    if not is_value and word:find "^%-" and not FILTERS[word:match "^[^=]*"] then return end
    table.insert((is_value or word:find "^%-") and filters or paths, word)
    is_value = not is_value and FILTERS[word]
  end
  return #paths > 0 and paths or { "spec" }, filters
end

--- The spec files at these paths, the longest first. A path that has none stays, for busted to refuse.
local function files_at(paths)
  local files, order = {}, {}
  for _, path in ipairs(paths) do
    local found = process.execute({ "find", "-H", path, "-name", "*_spec*.lua", "!", "-name", ".*" }).stdout
    for file in (found == "" and path or found):gmatch "[^\n]+" do
      table.insert(files, file)
    end
  end
  for index, file in ipairs(LONGEST) do
    order[file] = index
  end
  table.sort(files, function(a, b)
    if order[a] == order[b] then return a < b end
    return (order[a] or math.huge) < (order[b] or math.huge)
  end)
  return files
end

--- Prints each file's output as it ends. Returns, by the file's number, its busted's exit code and closing lines.
local function run_each(files, filters)
  local folder, list, results = process.folder(), {}, {}
  for number, file in ipairs(files) do
    list[number] = number .. "\0" .. file .. "\0"
  end
  local queue = process.write(folder .. "/queue", table.concat(list))
  local xargs = quoted { "xargs", "-0", "-n2", "-P", job_count(), "sh", "-c", WORKER:format(quoted(filters)), folder }
  local pipe = assert(io.popen(xargs .. " <" .. process.quote(queue)))
  for line in pipe:lines() do
    local number, code = line:match "^(%d+) (%d+)$"
    local has_totals, totals = pcall(process.read, ("%s/%s.totals"):format(folder, number))
    results[tonumber(number)] = { code = tonumber(code), totals = has_totals and totals or "" }
    io.stdout:write(process.read(("%s/%s.output"):format(folder, number)))
    io.stdout:flush()
  end
  pipe:close()
  return results
end

--- Prints the totals, and returns whether all passed. A file with no totals, or a stray exit code, is a failure.
local function report(files, results)
  local all_passed, all_failed, all_pending = 0, 0, 0
  for number, file in ipairs(files) do
    local result = results[number] or { code = "unknown", totals = "" }
    local names, passed, failed, pending = result.totals:match "^(.-)(%d+) passed, (%d+) failed, (%d+) pending\n$"
    if not passed or failed == "0" and result.code ~= 0 then
      local when = passed and "after its last spec" or "before its last spec"
      print(("FAILED %s\nbusted ended %s, with exit code %s\n"):format(file, when, result.code))
      failed = 1
    end
    io.write(names or "")
    all_passed, all_failed, all_pending = all_passed + (passed or 0), all_failed + failed, all_pending + (pending or 0)
  end
  print(("%d passed, %d failed, %d pending"):format(all_passed, all_failed, all_pending))
  return all_failed == 0
end

local paths, filters = split(arg)
local files = paths and files_at(paths) or {}
if #files > 1 then os.exit(report(files, run_each(files, filters)) and 0 or 1, true) end
-- The command `busted` may pick a Lua that is not LuaJIT.
table.insert(arg, 1, "--output=spec/support/report.lua")
require "busted.runner" { standalone = false }

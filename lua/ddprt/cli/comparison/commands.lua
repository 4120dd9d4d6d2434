--- The command lines that `ddprt compare` starts, and which of its own options go into them.
local description = require "ddprt.report.description"
local placeholders = require "ddprt.report.placeholders"

local commands = {}

--- The flags that do not go to the runs as they were typed.
local IS_OWN = {
  ["--hook"] = true,
  ["--policy"] = true,
  ["--method"] = true,
  ["--optimizer"] = true,
  ["--out"] = true,
  ["--seed"] = true,
  ["--seeds"] = true,
  ["--jobs"] = true,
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

---@param command string[]
---@param name string
---@param value string?
local function add_flag(command, name, value)
  -- Joined, a value that starts with a dash is not taken for a flag.
  if value and name:find "^%-%-" then return table.insert(command, name .. "=" .. value) end
  table.insert(command, name)
  command[#command + 1] = value
end

--- The options that a resume cannot change, as one text.
---@param typed ddprt.TypedFlag[]
---@return string
function commands.conditions(typed)
  local conditions = {}
  for _, flag in ipairs(typed) do
    if not (IS_OWN[flag.name] or MAY_CHANGE[flag.name]) then
      table.insert(conditions, flag.name .. (flag.value and " " .. flag.value or ""))
    end
  end
  table.sort(conditions)
  return table.concat(conditions, " ")
end

--- Runs cli/compare_check.lua.
---@param request ddprt.Request
---@param arguments string[]
---@param ranks integer? if they are swept
---@return string[]
function commands.check(request, arguments, ranks)
  local script = assert(package.searchpath("ddprt.cli.compare_check", package.path))
  local command = { request.executable, "run", script, unpack(arguments) }
  for _, flag in ipairs(request.typed) do
    if AFFECTS_LOADING[flag.name] then add_flag(command, flag.name, flag.value) end
  end
  if ranks then add_flag(command, "-n", ("%d"):format(ranks)) end
  return command
end

---@param study ddprt.Study
---@param run ddprt.PlannedRun
---@param folder string the run's
---@param slot ddprt.Slot
---@return string[]
function commands.train(study, run, folder, slot)
  local command = { study.executable, "train", (study.flags.job:gsub("^%-", "./-")), "--note-reads" }
  for _, flag in ipairs(study.typed) do
    local own_file = flag.name == "--timeline" and folder .. "/" .. assert(flag.value):match "[^/]*$"
    if not IS_OWN[flag.name] then add_flag(command, flag.name, own_file or flag.value) end
  end
  for _, name in ipairs(study.preview:optional_names()) do
    add_flag(command, "--optional-set", name)
  end
  for _, each in ipairs(run.values) do
    add_flag(command, "--set", each.name .. "=" .. each.text)
    add_flag(command, "--swept", each.name)
    if each.name == "n" then add_flag(command, "-n", ("%d"):format(each.value)) end
  end
  add_flag(command, "--out", folder)
  for _, part in ipairs(description.PARTS) do
    if run[part] then add_flag(command, "--" .. part, placeholders.to_lua(run[part])) end
  end
  if run.seed then add_flag(command, "--seed", ("%d"):format(run.seed)) end
  if slot.threads then add_flag(command, "--threads", ("%d"):format(slot.threads)) end
  if slot.is_shared then add_flag(command, "--shared-machine") end
  return command
end

return commands

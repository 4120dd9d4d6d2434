--- Prints the H100 targets and the table of hooks from what the stages found, and saves the figures:
--- `luajit tools/gpu/hook_table.lua STATE_FOLDER OUT.json`
local dkjson = require "dkjson"

--- A line of the findings. Those with a model have figures for it.
---@class gpu_check.Finding
---@field hook string
---@field is_built_in boolean?
---@field has_failed boolean?
---@field model string?
---@field count integer? of the model's values
---@field ms number?
---@field pytorch_ms number?
---@field passes number?

local MODELS =
  { { key = "resnet18", name = "ResNet-18", count = 11173962 }, { key = "gpt2", name = "GPT-2", count = 124439808 } }
local H100_BYTES_PER_MS = 3e9
local POWERSGD, MOST_MS, LEAST_SPEEDUP, MOST_FLOORS = "powersgd{rank=4}", 0.3, 10, 2

---@param name string
---@return string
local function read(name)
  local file = io.open(arg[1] .. "/" .. name)
  local text = file and file:read "*a" or ""
  if file then file:close() end
  return text
end

local doctor = dkjson.decode(read "doctor.json") or {} --[[@as any]]
local is_emulated = os.getenv "GPU_CHECK_MODE" == "emulated"
local gpu = not is_emulated and doctor.gpus and doctor.gpus.ok and doctor.gpus.devices[1].name or nil

---@type table[], table<string, table>
local rows, by_hook = {}, {}
for line in read("findings"):gmatch "[^\n]+" do
  local found = dkjson.decode(line) or { hook = "?" } --[[@as gpu_check.Finding]]
  local row = by_hook[found.hook] or { hook = found.hook, resnet18 = {}, gpt2 = {} }
  if not by_hook[found.hook] then table.insert(rows, found.hook == "copy" and 1 or #rows + 1, row) end
  by_hook[found.hook] = row
  row.is_built_in, row.has_failed = row.is_built_in or found.is_built_in, row.has_failed or found.has_failed
  row.passes = found.hook == "copy" and 2 or found.passes or row.passes
  local times = not is_emulated and row[found.model]
  if times then
    times.ms, times.pytorch_ms = found.ms or times.ms, found.pytorch_ms or times.pytorch_ms
  end
end

-- The rate is that of the larger copy, of which the cache holds little.
local copy_ms = by_hook.copy and by_hook.copy.gpt2.ms
local bytes_per_ms = copy_ms and 2 * 4 * MODELS[2].count / copy_ms or H100_BYTES_PER_MS
for _, row in ipairs(rows) do
  for _, model in ipairs(MODELS) do
    row[model.key].floor_ms = row.passes and row.passes * 4 * model.count / bytes_per_ms
  end
end

---@type { target: string, outcome: string, detail: string? }[]
local targets = {}

---@param target string
---@param is_met boolean? nil if a figure is missing
---@param detail string?
local function judge(target, is_met, detail)
  local outcome = is_met == nil and "not measured" or is_met and "met" or "MISSED"
  if not (gpu or ""):find "H100" then outcome = "not measured" end
  targets[#targets + 1] = { target = target, outcome = outcome, detail = detail }
end

local powersgd = by_hook[POWERSGD] and by_hook[POWERSGD].resnet18 or {}
local speedup = powersgd.ms and powersgd.pytorch_ms and powersgd.pytorch_ms / powersgd.ms
judge(
  ("PowerSGD rank 4 on ResNet-18 in %g ms"):format(MOST_MS),
  powersgd.ms and powersgd.ms <= MOST_MS,
  powersgd.ms and ("%.3f ms"):format(powersgd.ms)
)
judge(
  ("PowerSGD rank 4 on ResNet-18 %dx as fast as PyTorch's"):format(LEAST_SPEEDUP),
  speedup and speedup >= LEAST_SPEEDUP,
  speedup and ("%.1fx"):format(speedup)
)
for _, model in ipairs(MODELS) do
  local built_in, within, beyond = 0, 0, 0
  for _, row in ipairs(rows) do
    local times = row[model.key]
    built_in = built_in + (row.is_built_in and 1 or 0)
    if row.is_built_in and times.ms and times.floor_ms then
      local is_within = times.ms <= MOST_FLOORS * times.floor_ms
      within, beyond = within + (is_within and 1 or 0), beyond + (is_within and 0 or 1)
    end
  end
  local is_met = nil
  if beyond > 0 or built_in > 0 and within == built_in then is_met = beyond == 0 end
  local detail = ("%d within, %d beyond, %d without a figure"):format(within, beyond, built_in - within - beyond)
  local target = ("every built-in within %dx of its memory floor on %s"):format(MOST_FLOORS, model.name)
  judge(target, is_met, within + beyond > 0 and detail or nil)
end

print(("Targets for an H100; %s"):format(gpu and "this GPU is " .. gpu or "no GPU was timed"))
for _, target in ipairs(targets) do
  print(("  %-12s  %s%s"):format(target.outcome, target.target, target.detail and ": " .. target.detail or ""))
end

---@param format string
---@param value number?
---@return string
local function shown(format, value)
  return value and format:format(value) or "-"
end

local LINE = "%-40s %6s | %7s %7s %6s %8s | %7s %7s %6s %8s"
local lines = {}
for _, row in ipairs(rows) do
  local cells = { row.hook == "copy" and "a device copy" or row.hook:sub(-40), shown("%.1f", row.passes) }
  for _, model in ipairs(MODELS) do
    local times = row[model.key]
    cells[#cells + 1] = not times.ms and row.has_failed and "failed" or shown("%.3f", times.ms)
    cells[#cells + 1] = shown("%.3f", times.floor_ms)
    cells[#cells + 1] = shown("%.1fx", times.ms and times.floor_ms and times.ms / times.floor_ms)
    cells[#cells + 1] = shown("%.3f", times.pytorch_ms)
  end
  if table.concat(cells, "", 2):find "[^-]" then lines[#lines + 1] = LINE:format(unpack(cells)) end
end
if #lines > 0 then
  local rate = copy_ms and "the copy's %.2f TB/s" or "an H100's nominal %g TB/s, by arithmetic"
  print "\nA step on one rank, in ms by CUDA events; - is not measured. A pass moves the gradients' bytes once."
  print(("A floor is the counted passes at %s."):format(rate:format(bytes_per_ms / 1e9)))
  print(("%-47s | %-31s | %s"):format("", MODELS[1].name, MODELS[2].name))
  print(LINE:format("hook", "passes", "ddprt", "floor", "ratio", "PyTorch", "ddprt", "floor", "ratio", "PyTorch"))
  print(table.concat(lines, "\n"))
end

local file = assert(io.open(arg[2], "w"))
local figures = { gpu = gpu or dkjson.null, emulated = is_emulated, targets = targets, hooks = rows }
for _, row in ipairs(rows) do
  for _, model in ipairs(MODELS) do
    setmetatable(row[model.key], { __jsontype = "object" })
  end
end
file:write(dkjson.encode(figures, { indent = true }) .. "\n")
file:close()

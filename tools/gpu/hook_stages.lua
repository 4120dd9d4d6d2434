--- The stages of tools/gpu-check that measure hooks. Each appends its findings to a file as it goes, so that
--- hook_table.lua has them even if the stage is stopped.
local dkjson = require "dkjson"
local process = require "spec.support.process"
local stage = require "tools.gpu.stage"

local EMULATED = stage.EMULATED
local MODELS = { "resnet18", "gpt2" }
local HOOK_SECONDS = EMULATED and 120 or 20
local PYTORCH_HAS =
  { "powersgd{rank=4}", "allreduce", "fp16", "bf16", "powersgd", "batched_powersgd", "powersgd{rank=32}" }

local stages = {}

---@param finding gpu_check.Finding
local function note(finding)
  local file = assert(io.open(stage.STATE .. "/findings", "a"))
  file:write(dkjson.encode(finding) .. "\n")
  file:close()
end

--- Those of --hook, if there are any.
---@return string[]
local function chosen_hooks()
  local hooks = {}
  for hook in (os.getenv "GPU_CHECK_HOOKS" or ""):gmatch "[^\n]+" do
    hooks[#hooks + 1] = hook
  end
  return hooks
end

--- Notes all the hooks, so that the table shows which were left out, and returns those to measure.
---@param executable string
---@return string[]
local function hooks_to_measure(executable)
  local listing, hooks = stage.execute { executable, "run", "tools/gpu/hook_list.lua" }, {}
  if listing.code ~= 0 then stage.fail("the hooks could not be listed: %s", stage.reason(listing)) end
  for kind, hook in listing.stdout:gmatch "([^\t\n]+)\t([^\n]+)" do
    note { hook = hook, is_built_in = kind == "built-in" }
    hooks[#hooks + 1] = hook
  end
  return #chosen_hooks() > 0 and chosen_hooks() or hooks
end

---@param text string
---@return fun(): any
local function objects_in(text)
  local lines = text:gmatch "{[^\n]+"
  return function()
    local line = lines()
    return line and (dkjson.decode(line) or {})
  end
end

--- Each hook has a process of its own, since a kernel's fault lasts as long as its process.
---@param executable string
---@param what "ms"|"passes"
---@param hooks string[]
---@param models string[]
---@param env table?
---@return integer status
---@return string verdict
local function measure(executable, what, hooks, models, env)
  local failed, reasons = {}, {}
  for _, hook in ipairs(hooks) do
    local words = { executable, "run", "--device", "cuda", "tools/gpu/measure_hook.lua", what, hook, unpack(models) }
    local result = stage.execute(words, env, what == "ms" and HOOK_SECONDS or 120)
    for found in objects_in(result.stdout) do
      note { hook = hook, model = found.model, count = found.count, [what] = found[what] }
    end
    if result.code ~= 0 then
      if what == "ms" then note { hook = hook, has_failed = true } end
      failed[#failed + 1], reasons[#reasons + 1] = hook, ("%s: %s"):format(hook, stage.reason(result))
    end
  end
  if #failed == 0 then return stage.PASSED, ("%d of %d ran"):format(#hooks, #hooks) end
  print(table.concat(reasons, "\n"))
  return stage.FAILED, ("%d of %d failed: %s"):format(#failed, #hooks, table.concat(failed, ", "))
end

function stages.bench()
  local hooks = { "copy", unpack(hooks_to_measure(process.executable)) }
  local status, verdict = measure(process.executable, "ms", hooks, EMULATED and { "tiny" } or MODELS)
  return status, "a copy and the hooks, on one rank: " .. verdict .. (EMULATED and "; no time is reported" or "")
end

--- The folder of a build that has the emulation.
---@return string?
local function emulation()
  if pcall(process.read, process.build .. "/emulated/libddprt_cuda.so") then return process.build end
  if os.getenv "GPU_CHECK_BUILT" ~= "" then return nil end
  local folder, settings = process.build .. "-emulated", stage.WORK .. "/unpacked/settings.cmake"
  local command = "cmake -S . -B %s %s -DDDPRT_CUDA=OFF -DDDPRT_TESTS=ON && "
    .. "cmake --build %s --parallel $(nproc) --target ddprt_cuda_emulated ddprt"
  local packed = process.build:find "/packed$" and "-C " .. process.quote(settings) or ""
  if stage.stream(command:format(process.quote(folder), packed, process.quote(folder))) ~= 0 then
    stage.fail "the emulation, which counts the passes, could not be built"
  end
  return folder
end

--- It needs no GPU: the emulation counts the bytes that the same kernels read and write.
function stages.passes()
  local build = emulation()
  if not build then return stage.SKIPPED, "that build has no emulation to count them" end
  local env = { DDPRT_CUDA_MODULE = build .. "/emulated/libddprt_cuda.so", DDPRT_NVRTC = 0 }
  local status, verdict = measure(build .. "/ddprt", "passes", hooks_to_measure(build .. "/ddprt"), { "square" }, env)
  return status, "the hooks' traffic, counted under the emulation: " .. verdict
end

--- Times PyTorch's hooks in one process, which is started again past any that fails. Returns those that did.
---@param hooks string[]
---@param model string
---@return string[]
local function time_pytorchs(hooks, model)
  local failed, next_hook = {}, 1
  while next_hook <= #hooks do
    local device, steps = EMULATED and "cpu" or "cuda", EMULATED and 1 or 15
    local words =
      { "python3", "tools/peer/hook_time.py", "-n", 1, "--device", device, "--steps", steps, "--shapes", model }
    table.move(hooks, next_hook, #hooks, #words + 1, words)
    for timed in objects_in(stage.execute(words).stdout) do
      if timed.hook then
        if not EMULATED then note { hook = timed.hook, model = model, pytorch_ms = timed.sync_ms } end
        next_hook = next_hook + 1
      end
    end
    failed[#failed + 1] = hooks[next_hook] and ("%s on %s"):format(hooks[next_hook], model)
    next_hook = next_hook + 1
  end
  return failed
end

function stages.peer()
  local script = "import torch; assert %s or torch.cuda.is_available(); print(torch.__version__)"
  local found = stage.execute { "python3", "-c", script:format(EMULATED and 1 or 0) }
  if found.code ~= 0 then return stage.SKIPPED, "python3 has no PyTorch" .. (EMULATED and "" or " that finds a GPU") end
  local hooks, chosen, failed = {}, table.concat(chosen_hooks(), "\n"), {}
  for _, hook in ipairs(PYTORCH_HAS) do
    if chosen == "" or ("\n" .. chosen .. "\n"):find("\n" .. hook .. "\n", 1, true) then hooks[#hooks + 1] = hook end
  end
  for _, model in ipairs(EMULATED and { "resnet18" } or MODELS) do
    local more = time_pytorchs(hooks, model)
    table.move(more, 1, #more, #failed + 1, failed)
  end
  local name = "PyTorch " .. found.stdout:match "(%S+)%s*$"
  if #failed > 0 then return stage.FAILED, ("%s failed in %s"):format(name, table.concat(failed, ", ")) end
  return stage.PASSED, ("%s ran %d of its hooks%s"):format(name, #hooks, EMULATED and " on the CPU, untimed" or "")
end

return stages

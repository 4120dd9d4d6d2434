--- The stages of tools/gpu-check that follow the build: `luajit tools/gpu/stages.lua NAME`. It prints the stage's log.
local dkjson = require "dkjson"
local hook_stages = require "tools.gpu.hook_stages"
local process = require "spec.support.process"
local stage = require "tools.gpu.stage"

local EMULATED, WORK, STATE = stage.EMULATED, stage.WORK, stage.STATE
local PASSED, FAILED, SKIPPED, INCOMPLETE = stage.PASSED, stage.FAILED, stage.SKIPPED, stage.INCOMPLETE
local fail, execute, ddprt, summary_of = stage.fail, stage.execute, stage.ddprt, stage.summary_of

io.stdout:setvbuf "no"

--- What `ddprt doctor` found in the device stage.
---@return any
local function machine()
  return (dkjson.decode(process.read(STATE .. "/doctor.json")))
end

---@type table<string, fun(): integer, string>
local stages = { bench = hook_stages.bench, peer = hook_stages.peer, passes = hook_stages.passes }

function stages.device()
  -- The later stages run if this works, whatever else `doctor` finds.
  local first = process.file("first.lua", "assert(ddprt.zeros(3):fill(2):sum() == 6)")
  if execute({ process.executable, "run", "--device", "cuda", first }).code == 0 then
    process.write(STATE .. "/gpu-works", "")
  end
  local report = summary_of { "doctor" }
  if not EMULATED and not report.nccl.ok and not os.getenv "DDPRT_NCCL_LIBRARY" then
    -- On many hosts the only NCCL is PyTorch's.
    local script = "import nvidia.nccl as n; print(list(n.__path__)[0] + '/lib/libnccl.so.2')"
    local path = execute({ "python3", "-c", script }).stdout:match "^/[^\n]+"
    if path then
      report = summary_of({ "doctor" }, { DDPRT_NCCL_LIBRARY = path })
      local environment = WORK .. "/environment"
      process.write(
        environment,
        process.read(environment) .. "export DDPRT_NCCL_LIBRARY=" .. process.quote(path) .. "\n"
      )
    end
  end
  process.write(STATE .. "/doctor.json", dkjson.encode(report))
  for _, need in ipairs {
    { "cuda_module", "no CUDA module" },
    { "driver", report.driver.detail:find "too old" and "too old a driver" or "no driver" },
    { "gpus", "no GPU" },
    { "cublas", "no cuBLAS" },
    { "cuda", "no working GPU" },
  } do
    local finding = report[need[1]]
    if not finding.ok then fail("%s: %s", need[2], finding.remedy or finding.detail) end
  end
  if report.cuda_module.emulated ~= EMULATED then fail "the wrong module: one of the run and the module is emulated" end
  local gpus = report.gpus.devices
  local verdict = "%d x %s; driver: %s; cuBLAS: %s; NCCL: %s"
  return PASSED,
    verdict:format(
      #gpus,
      gpus[1].name,
      report.driver.detail,
      report.cublas.detail,
      report.nccl.ok and report.nccl.detail or "missing"
    )
end

--- Each spec file has a process of its own, so that one which hangs or crashes keeps no other from running.
---@param arguments string
---@param wrapper string?
---@return integer
---@return string
local function busted(arguments, wrapper)
  local command = "DDPRT_SPEC_WRAPPER=%s luajit spec/support/parallel.lua --tags=%s %s"
  local code, output =
    stage.stream(command:format(process.quote(wrapper or ""), EMULATED and "emulated" or "gpu", arguments))
  for name, message in output:gmatch "FAILED ([^\n]*)\n([^\n]*)" do -- again, since the summary shows the log's end
    print(("FAILED %s\n  %s"):format(name, message))
  end
  local totals, passed, failed, pending = output:match "^.*\n((%d+) passed, (%d+) failed, (%d+) pending)\n"
  if not totals then return FAILED, "busted ended early, with status " .. code end
  if code ~= 0 or failed ~= "0" or passed == "0" then return FAILED, totals end
  return pending == "0" and PASSED or INCOMPLETE, totals
end

function stages.specs()
  return busted "spec"
end

---@param tool string
---@param order string the emulation's order of threads, which is all that it has in the tool's place
---@return integer
---@return string
local function sanitize(tool, order)
  local cases = "spec/tensor/backends_spec.lua"
  if EMULATED then
    local status, totals = busted(("%s --filter='in %s order'"):format(cases, order), "env")
    return status,
      ("%s; no compute-sanitizer, but the emulation's checks with threads in %s order"):format(totals, order)
  end
  if execute({ "compute-sanitizer", "--version" }).code ~= 0 then return SKIPPED, "there is no compute-sanitizer" end
  local folder = process.folder()
  -- Some cases run out of memory on purpose, and the runtime reports failed calls itself.
  local wrapper = "compute-sanitizer --tool %s --error-exitcode 1 --report-api-errors no --log-file %s/%%p"
  local status, totals = busted(cases, wrapper:format(tool, folder))
  local found = execute({ "find", folder, "-type", "f", "-exec", "cat", "{}", "+" }).stdout
  if found:find "Device not supported" then return SKIPPED, "compute-sanitizer does not support this device" end
  local summaries, problems = 0, 0
  for count in found:gmatch "SUMMARY: (%d+)" do
    summaries, problems = summaries + 1, problems + tonumber(count)
  end
  if summaries == 0 then return FAILED, totals .. "; compute-sanitizer gave no summary" end
  return problems > 0 and FAILED or status, ("%s; compute-sanitizer found %d problems"):format(totals, problems)
end

function stages.memcheck()
  return sanitize("memcheck", "forward")
end

function stages.racecheck()
  return sanitize("racecheck", "reverse")
end

--- Trains the MLP on CUDA and on the CPU, which must end much alike. Rounding sends them apart over many steps.
---@param flags string[]
---@param env table
---@return string verdict
---@return string weights those of the CUDA run
---@return string stderr
local function train_on_both(flags, env)
  local steps, least_accuracy = 300, 0.7
  if EMULATED then
    steps, least_accuracy, env.DDPRT_FASHION_MNIST = 8, 0.25, process.folder()
    local all = os.getenv "DDPRT_FASHION_MNIST" or "/usr/share/datasets/fashion-mnist"
    process.expect_success(execute { "luajit", "tools/gpu/slice.lua", all, env.DDPRT_FASHION_MNIST, 1024, 200 })
  end
  local out = process.folder()
  local common = { "examples/mlp.lua", "--epochs", 100, "--steps", steps, unpack(flags) }
  local cuda, stderr = summary_of({ "train", "--device", "cuda", "--out", out, unpack(common) }, env)
  local cpu = summary_of({ "train", "--threads", 2, unpack(common) }, env)
  local verdict = ("%d steps: accuracy %.3f, and %.3f on the CPU device"):format(
    steps,
    cuda.test_accuracy,
    cpu.test_accuracy
  )
  local is_alike = math.abs(cuda.test_accuracy - cpu.test_accuracy) <= 0.04 and cuda.test_accuracy >= least_accuracy
  if not (is_alike and cuda.device == "cuda" and cuda.steps == steps and cuda.skipped_steps == 0) then
    fail("%s; %d steps were skipped", verdict, cuda.skipped_steps)
  end
  if not EMULATED then verdict = ("%s; %.3g ms a step"):format(verdict, cuda.step_ms) end
  return verdict, process.read(out .. "/model.safetensors"), stderr
end

function stages.train()
  local verdict, weights = train_on_both({}, {})
  if select(2, train_on_both({}, {})) ~= weights then fail("%s; but a second run gave other weights", verdict) end
  return PASSED, verdict .. "; a second run gave the same bits"
end

function stages.nccl()
  local report = machine()
  if not report.nccl.ok then return SKIPPED, "no NCCL: " .. report.nccl.detail end
  local shared = #report.gpus.devices == 1
  local env = { DDPRT_NCCL = shared and "force" or "1", NCCL_DEBUG = "INFO" }
  local result = ddprt({ "run", "-n", 2, "--device", "cuda", "--timeout", 30, "tools/gpu/collectives.lua" }, env)
  if not (EMULATED or (result.stdout .. result.stderr):find "Init COMPLETE") then fail "NCCL was not used" end
  env.NCCL_DEBUG = "WARN"
  local verdict, _, stderr =
    train_on_both({ "-n", "2", "--timeout", "30", "--hook", "powersgd{rank=2, warmup=4}" }, env)
  local note = (result.stderr .. stderr):match "[^\n]*through host memory[^\n]*"
  if note then fail("NCCL was not used: %s", note) end
  return PASSED,
    ("2 ranks on %s: collectives right; PowerSGD for %s"):format(shared and "one GPU" or "two GPUs", verdict)
end

--- Runs the tests of ddprt.torch with the host's own Python.
function stages.pytorch()
  local function can(script, env)
    return execute({ "python3", "-c", script }, env).code == 0
  end
  if not can("import torch; assert torch.cuda.is_available() or " .. (EMULATED and 1 or 0)) then
    return SKIPPED, "python3 has no PyTorch" .. (EMULATED and "" or " with CUDA")
  end
  local env = { PYTHONPATH = os.getenv "PWD" .. "/bindings/python", PYTHONDONTWRITEBYTECODE = 1 }
  if not can "import pytest" then env.PYTHONPATH = ("%s:%s/unpacked/python"):format(env.PYTHONPATH, WORK) end
  if not can("import pytest", env) then return SKIPPED, "python3 has no pytest: install it, or bring gpu-pack/" end
  local loading = execute({ "python3", "-c", "import ddprt.torch._runtime as r; r.libraries()" }, env)
  if loading.stderr:find "GLIBC[%w_.]*' not found" then
    return SKIPPED, "the pack needs a newer glibc than python3 runs on: pack on a system as old as this one"
  end
  local tests = EMULATED and "spec/python/test_cuda_emulated.py" or "spec/python/test_gpu.py"
  local command = "PYTHONPATH=%s PYTHONDONTWRITEBYTECODE=1 python3 -m pytest -v -rfEs --tb=short %s"
  local code, output = stage.stream(command:format(process.quote(env.PYTHONPATH), tests))
  local totals = output:match "([%w, ]+) in [%d.]+s[^\n]*\n$"
  if not totals then return FAILED, "pytest ended early, with status " .. code end
  totals = totals:gsub("^ ", "")
  return code ~= 0 and FAILED or totals:find "skipped" and INCOMPLETE or PASSED, totals
end

local ok, status, verdict = pcall(stages[arg[1]])
if not ok then
  status, verdict = FAILED, tostring(status)
end
process.write(assert(os.getenv "GPU_CHECK_VERDICT"), verdict .. "\n")
os.exit(status, true)

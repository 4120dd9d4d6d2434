--- What the stages of tools/gpu-check share. All that they print is the stage's log.
local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local process = require "spec.support.process"

local stage = { PASSED = 0, FAILED = 1, SKIPPED = 77, INCOMPLETE = 78 }

stage.EMULATED = os.getenv "GPU_CHECK_MODE" == "emulated"
stage.WORK = assert(os.getenv "GPU_CHECK_WORK", "tools/gpu-check runs this")
stage.STATE = assert(os.getenv "GPU_CHECK_STATE")

local NO_DEADLINE = 86400 -- tools/gpu-check keeps the time
local DEVICE = stage.EMULATED and devices.with(devices.emulated, { env = { DDPRT_EMULATE_GPUS = 1 } }) or devices.gpu

---@alias gpu_check.Result { code: integer, stdout: string, stderr: string }

---@param problem string
---@param ... any
function stage.fail(problem, ...)
  error(problem:format(...), 0)
end

--- Runs a command, and logs it and its output. The emulation's own times stay out of the log.
---@param words any[]
---@param env table?
---@param seconds number? its own deadline, which --patience stretches
---@return gpu_check.Result
function stage.execute(words, env, seconds)
  local deadline = seconds and seconds * os.getenv "GPU_CHECK_PATIENCE" or NO_DEADLINE
  print("$ " .. table.concat(words, " "))
  local ended, result = pcall(process.execute, words, devices.with(DEVICE, { env = env, deadline = deadline }))
  if not ended then result = { code = 124, stdout = "", stderr = ("error: no end within %d s\n"):format(deadline) } end
  if not stage.EMULATED then io.write(result.stdout) end
  if not stage.EMULATED or result.code ~= 0 then io.write(result.stderr) end
  return result
end

--- Runs a line of shell whose output goes straight to the log, which so shows how far it got if it is stopped.
---@param command string
---@return integer code
---@return string output
function stage.stream(command)
  print("$ " .. command)
  local pipe, lines = assert(io.popen(("{ %s; } 2>&1; echo $?"):format(command))), {}
  for line in pipe:lines() do
    print(line)
    lines[#lines + 1] = line
  end
  pipe:close()
  return tonumber(table.remove(lines)) or 1, "\n" .. table.concat(lines, "\n") .. "\n"
end

--- Why a command failed, in a line.
---@param result gpu_check.Result
---@return string
function stage.reason(result)
  return result.stderr:match "[Ee]rror: ([^\n]*)" or ("exit status " .. result.code)
end

---@param words any[]
---@param env table?
---@return gpu_check.Result
function stage.ddprt(words, env)
  local result = stage.execute({ process.executable, unpack(words) }, env)
  if result.code ~= 0 then stage.fail("ddprt %s failed: %s", words[1], stage.reason(result)) end
  return result
end

--- Runs ddprt with --json, and returns that and its stderr.
---@param words any[]
---@param env table?
---@return any
---@return string
function stage.summary_of(words, env)
  local command = { unpack(words) }
  command[#command + 1] = "--json"
  local result = stage.ddprt(command, env)
  return assert(dkjson.decode(result.stdout), "stdout is not JSON"), result.stderr
end

return stage

--- Runs many cases in one process, and reports each as a spec.
--- DDPRT_SPEC_WRAPPER has words to put before the executable, such as "compute-sanitizer --error-exitcode 1".
local assert = require "luassert"
local busted = require "busted"
local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local load_cases = require "spec.tensor.cases"
local process = require "spec.support.process"

local suite = {}

local DEADLINE_SECONDS = 400

--- Returns process.execute's result, with `outcomes` by the cases' names and the `backend` that ran them.
function suite.run(modules, options)
  local command = {}
  for word in (os.getenv "DDPRT_SPEC_WRAPPER" or ""):gmatch "%S+" do
    command[#command + 1] = word
  end
  for _, words in ipairs { { process.executable, "run", "spec/tensor/run.lua" }, modules, options.flags } do
    for _, word in ipairs(words) do
      command[#command + 1] = word
    end
  end
  local result = process.execute(command, devices.with(options, { deadline = DEADLINE_SECONDS }))
  result.outcomes, result.remarks = {}, result.stderr
  for line in result.stdout:gmatch "[^\n]+" do
    local fields = line:find "^{" and dkjson.decode(line) or {}
    result.backend = result.backend or fields.backend
    if fields.name then result.outcomes[fields.name] = fields end
    if not next(fields) then result.remarks = result.remarks .. line .. "\n" end
  end
  return result
end

--- Call it inside a `describe`.
function suite.declare(modules, options)
  local result
  busted.lazy_setup(function()
    result = suite.run(modules, options)
  end)

  busted.it("runs on that backend, and ends cleanly", function()
    assert.are.equal(0, result.code, result.remarks)
    assert.are.equal(options.device, result.backend.device)
    for name, wanted in pairs(options.backend or {}) do
      assert.are.equal(wanted, result.backend[name])
    end
  end)

  for _, case in ipairs(load_cases(modules)) do
    busted.it(case.name, function()
      local outcome = result.outcomes[case.name] or { problem = "the process ended first:\n" .. result.remarks }
      if outcome.problem then error(outcome.problem, 0) end
    end)
  end
end

return suite

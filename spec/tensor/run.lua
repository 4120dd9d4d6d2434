-- Runs the cases of the modules named, from the repository's root, and prints a line of JSON for each:
--   build/ddprt run spec/tensor/run.lua matmul lowrank --device cuda
-- DDPRT_SPEC_CASE names the only case to run.
package.path = "./?.lua;" .. package.path
local device = require "ddprt.ffi.device"
local dkjson = require "dkjson"
local inputs = require "spec.tensor.inputs"
local load_cases = require "spec.tensor.cases"

local function report(fields)
  print(dkjson.encode(fields))
  io.stdout:flush()
end

report { backend = { device = device.default, path = device.cpu_path(), threads = device.threads() } }
for _, case in ipairs(load_cases { ... }) do
  if case.name == (os.getenv "DDPRT_SPEC_CASE" or case.name) then
    math.randomseed(1)
    local passed, problem = xpcall(case.run, debug.traceback)
    local guarded, overrun = pcall(inputs.check_guards)
    report { name = case.name, problem = not passed and problem or not guarded and overrun or nil }
  end
end

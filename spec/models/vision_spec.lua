local device = require "ddprt.ffi.device"
local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local FIXTURE = {}
for key, stored in pairs((jobs.read_tensors(process.root .. "/spec/fixtures/vision.safetensors"))) do
  local case, name = key:match "^(.-)/(.*)$"
  FIXTURE[case] = FIXTURE[case] or {}
  FIXTURE[case][name] = stored.values
end

local function run_cases(options)
  return process.ranks(1, function()
    return require "spec.models.vision_cases"()
  end, options)[1]
end

--- To 1e-4 of each tensor's largest value, but no closer than 1e-5, since some gradients are sums that cancel to 0.
local function agree_with_pytorch(options)
  local results
  lazy_setup(function()
    results = run_cases(options)
  end)
  for _, case in ipairs(require("ddprt.base.check").sorted_keys(FIXTURE)) do
    it(case == "resnet" and "follow PyTorch for ten steps of a ResNet" or "agree with PyTorch: " .. case, function()
      for name, wanted in pairs(FIXTURE[case]) do
        local largest = math.max(math.max(unpack(wanted)), -math.min(unpack(wanted)), 0.1)
        expect.near(wanted, results[case][name], 1e-4 * largest, name)
      end
    end)
  end
end

local function on_cpu(path, threads)
  local env = { DDPRT_CPU_PATH = path, OMP_WAIT_POLICY = "passive" } -- there may be fewer cores than threads
  return devices.with(devices.cpu, { flags = { "--threads", threads }, env = env })
end

devices.describe("the image layers", function(on)
  if on ~= devices.cpu then return agree_with_pytorch(on) end
  local paths = device.cpu_paths()
  for _, path in ipairs(paths) do
    describe(("on the %s path"):format(path), function()
      agree_with_pytorch(on_cpu(path, 1))
    end)
  end
  describe("with three threads", function()
    agree_with_pytorch(on_cpu(paths[#paths], 3))
  end)
end)

local device = require "ddprt.ffi.device"
local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function run_checks()
  local problems = {}
  for name, run in pairs(require "spec.models.sequence.checks") do
    local passed, problem = xpcall(run, debug.traceback)
    problems[name] = not passed and problem
  end
  return problems
end

local function declare(options)
  local problems
  lazy_setup(function()
    problems = process.ranks(1, run_checks, options)[1]
  end)
  for _, name in ipairs(require("ddprt.base.check").sorted_keys(require "spec.models.sequence.checks")) do
    it(name, function()
      assert.is_false(problems[name])
    end)
  end
end

--- Sums of what the kernels make of an input large enough for threads, with no matrix library's product among them.
local function digest(ddprt)
  local sequence, draw = require "ddprt.ffi.sequence", ddprt.generator("shared", 1)
  local x, probe = draw:normal(ddprt.zeros { 5, 70, 3 * 66 }), draw:normal(ddprt.zeros { 5, 70, 3 * 66 })
  local dropout = { rate = 0.25, key = 1, draw = 2 }
  local settings = { heads = 3, scale = 0.2, causal = true, dropout = dropout }
  local y, log_sums = sequence.attend({ x }, settings)
  local keys = draw:normal(ddprt.zeros { 5, 50, 22 })
  local grouped, grouped_log_sums = sequence.attend({ y, keys, keys }, settings)
  local model = ddprt.nn.module { x = ddprt.nn.parameter(x), norm = ddprt.nn.layer_norm(3 * 66), forward = print }
  local gradients, loss = ddprt.nn.gradients(model, function()
    local gated = ddprt.nn.swiglu(model.x, ddprt.nn.rotary(model.x, { head_dim = 66 }))
    return (model.norm(model.x:gelu() + gated) * probe):sum()
  end)
  return {
    loss,
    gradients.x:dot(probe),
    gradients["norm.weight"]:norm(),
    y:norm(),
    sequence.attend_backward(y, { x }, y, log_sums, settings)[1]:dot(probe),
    sequence.attend_backward(y, { y, keys, keys }, grouped, grouped_log_sums, settings)[2]:dot(keys),
    sequence.dropout(ddprt.zeros_like(x), x, dropout):dot(probe),
  }
end

local function digest_on(on, path, threads)
  local env = { DDPRT_CPU_PATH = path, OMP_WAIT_POLICY = "passive" }
  return process.ranks(1, digest, devices.with(on, { flags = { "--threads", threads }, env = env }))[1]
end

devices.describe("the layers of sequences", function(on)
  if on == devices.cpu then
    for _, path in ipairs(device.cpu_paths()) do
      describe(("on the %s path"):format(path), function()
        declare(devices.with(on, { flags = { "--threads", 1 }, env = { DDPRT_CPU_PATH = path } }))
      end)
    end

    it("give the same bits with any number of threads", function()
      assert.are.same(digest_on(on, nil, 1), digest_on(on, nil, 3))
    end)
  else
    declare(on)
  end

  if on == devices.emulated then
    it("give the same answers where only a few heads' scores fit in scratch memory", function()
      local module = process.build .. "/emulated/mutants/few_scores/libddprt_cuda.so"
      local cramped = devices.with(on, { env = { DDPRT_CUDA_MODULE = module } })
      process.ranks(1, function()
        require("spec.models.sequence.checks")["agree with PyTorch in outputs and gradients"]()
      end, cramped)
      expect.near(digest_on(devices.cpu, "scalar", 1), digest_on(cramped, nil, 1), 0.01)
    end)
  end

  it("drop the same values, and find the same sums of many, as the scalar path", function()
    local wanted, got = digest_on(devices.cpu, "scalar", 1), digest_on(on, nil, 1)
    expect.near(wanted, got, 0.01) -- sums of 69,300 terms near 1, each good to 1e-6
  end)
end)

local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train(job, out, steps, ranks)
  return { "train", job, "-n", ranks, "--steps", steps, "--out", out, "--checkpoint-every", 2, "--resume" }
end

local function recorded(out)
  return dkjson.decode(process.read(out .. "/checkpoints/step-2/manifest.json")).environment
end

describe("a manifest's environment", function()
  it("names no change in what an older manifest does not have #cpu", function()
    local old = dkjson.decode(process.read "spec/fixtures/run-v1/checkpoints/step-5/manifest.json").environment
    local changes = process.ranks(2, function(_, _, saved)
      local environment = require "ddprt.checkpoint.environment"
      local now = environment.describe()
      saved.cpu, saved.cpu_path, saved.threads, saved.version = now.cpu, now.cpu_path, now.threads, now.version
      return environment.changes(saved)
    end, { argument = old })[1]
    assert.are.equal(1, #changes)
    expect.mentions(changes[1], "build was " .. old.build)
  end)

  it("has the ranks' placement, and a resume says when that has changed #cpu", function()
    local job, out = jobs.small(), process.folder()
    local words = { "tools/hosts-test", "--hosts", 2, "--slots", 2, "--", process.executable }
    for _, word in ipairs(train(job, out, 2, 4)) do
      table.insert(words, word)
    end
    local result = process.execute(words, { env = { DDPRT_BUILD = process.build } })
    if result.code == 77 then return pending "needs namespaces and a bridge, which this system forbids" end
    process.expect_success(result)
    assert.are.same({ "0-1 | 2-3", "mpi" }, { recorded(out).placement, recorded(out).transport })
    local resumed = process.expect_success(process.ddprt(train(job, out, 4, 4)))
    expect.mentions(resumed.stderr, "placement was 0-1 | 2-3, and is one host")
  end)

  it("has the CUDA module, the libraries and the transport, and a resume names each change #emulated", function()
    local job, out = jobs.small(), process.folder()
    local function resume(steps, env)
      local options = devices.with(devices.emulated, { env = env })
      return process.expect_success(process.ddprt(train(job, out, steps, 2), options)).stderr
    end
    resume(2)
    local facts = recorded(out)
    assert.are.same({ "nccl", "emulated", "unset" }, { facts.transport, facts.cublas, facts.NCCL_ALGO })
    assert.are.equal(process.summary({ "doctor" }, { env = devices.emulated.env }).nccl.version, facts.nccl)
    assert.is_nil(resume(4):find "may not repeat")
    expect.mentions(resume(6, { NCCL_ALGO = "Ring" }), "unbroken one: NCCL_ALGO was unset, and is Ring\n")
    expect.mentions(resume(8, { DDPRT_NCCL = 0 }), "unbroken one: transport was nccl, and is staged\n")
    local rebuilt = process.file("libddprt_cuda.so", process.read(devices.emulated.env.DDPRT_CUDA_MODULE) .. "\0")
    local env = { DDPRT_NCCL = 0, DDPRT_CUDA_MODULE = rebuilt, LD_LIBRARY_PATH = process.build .. "/emulated" }
    expect.mentions(resume(10, env), "unbroken one: cuda_module was " .. facts.cuda_module)
  end)
end)

local device = require "ddprt.ffi.device"
local devices = require "spec.support.devices"
local process = require "spec.support.process"
local suite = require "spec.tensor.suite"

local MODULES = {
  "copies",
  "elementwise",
  "statistics",
  "matmul",
  "selection",
  "topk",
  "tiles",
  "reductions",
  "transforms",
  "lowrank",
  "orthonormalize",
  "decompose",
  "generators",
  "training",
  "codes",
  "fuse",
}

local function on_each_cpu_path()
  local available = {}
  for _, path in ipairs(device.cpu_paths()) do
    available[path] = true
  end
  for _, path in ipairs { "scalar", "portable", "avx2", "avx512" } do
    if not available[path] then pending(("on the %s path, which this CPU lacks"):format(path)) end
    for _, threads in ipairs(available[path] and { 1, 3 } or {}) do
      describe(("on the %s path with --threads %d"):format(path, threads), function()
        local options = devices.with(devices.cpu, {
          flags = { "--threads", threads },
          env = { DDPRT_CPU_PATH = path, OMP_WAIT_POLICY = "passive" }, -- there may be fewer cores than threads
          backend = { path = path, threads = threads },
        })
        suite.declare(MODULES, options)
      end)
    end
  end

  it("refuse a path that does not exist, and list those that do", function()
    local result = process.ddprt({ "run", process.file("a.lua", "ddprt.zeros(1)") }, { env = { DDPRT_CPU_PATH = "x" } })
    assert.are_not.equal(0, result.code)
    assert.matches("DDPRT_CPU_PATH is 'x', but this CPU can run only: scalar, portable", result.stderr, 1, true)
  end)
end

local function in_each_thread_order()
  for _, order in ipairs { "forward", "reverse" } do
    describe(("in %s order"):format(order), function()
      suite.declare(MODULES, devices.with(devices.emulated, { env = { DDPRT_EMULATE_ORDER = order } }))
    end)
  end

  --- What the case says, and then what the emulation says.
  local function problem_of(mutant, module, case)
    local library = ("%s/emulated/mutants/%s/libddprt_cuda.so"):format(process.build, mutant)
    local env = { DDPRT_CUDA_MODULE = library, DDPRT_SPEC_CASE = case }
    local result = suite.run({ module }, devices.with(devices.emulated, { env = env }))
    return assert(assert(result.outcomes[case], result.remarks).problem, "the case passed"), result.remarks
  end

  local function line_of(file, text)
    local source = process.read("kernels/cuda/" .. file)
    return ("%s:%d"):format(file, select(2, source:sub(1, assert(source:find(text, 1, true))):gsub("\n", "")) + 1)
  end

  it("fail on the mutant gemm_sizes", function()
    local problem = problem_of("gemm_sizes", "matmul", "matmul: multiplies in every transposition")
    assert.matches("2 x 3 x 5, way 0: value", problem)
  end)

  it("fail on the mutant that lacks a barrier", function()
    local _, said = problem_of("barrier", "lowrank", "lowrank: makes the passes at rank 1")
    assert.matches("shared memory.* backproject.cu:%d+", said)
  end)

  -- Blocks run one at a time here, so the mutant's results are right, and only the race detector can tell.
  it("fail on the mutant that lacks an atomic, and name the lines of both accesses", function()
    local _, said = problem_of("atomic", "topk", "topk: takes the largest of several long rows")
    local line = line_of("topk.cu", "atomicAdd(&histogram[bin]")
    assert.matches(
      ("a race on global memory: .* read a value at %s.* another block wrote it at %s"):format(line, line),
      said
    )
  end)
end

devices.describe("the kernels", function(on)
  if on == devices.cpu then return on_each_cpu_path() end
  if on == devices.emulated then return in_each_thread_order() end
  suite.declare(MODULES, on)
end)

local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local hosts = require "spec.support.hosts"
local process = require "spec.support.process"

--- Runs hooks on given gradients, and returns by case what they left and the bytes that they sent.
local function try_hooks(ddprt, world)
  local hooks, results = ddprt.hooks, {}
  local function reduce(hook, gradient)
    gradient = gradient:to(ddprt.zeros(0):device())
    local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros_like(gradient)), forward = function() end }
    local trainer = ddprt.trainer { model = model, lr = 1, optimizer = function() end, hook = hook }
    trainer:step(function()
      return (model.w * gradient):sum()
    end)
    return trainer.run.buckets[1]:buffer():to "cpu", trainer:finish().payload_bytes
  end
  local function noise(shape, seed) -- on the CPU, where the reference is worked out: the emulation draws slowly
    return ddprt.generator("shared", seed):normal(ddprt.zeros(shape, { device = "cpu" }))
  end
  local function by_rank(list)
    return ddprt.tensor { list[world.rank + 1] }
  end

  results.past_f16 = reduce(hooks.fp16(), by_rank { 131072, 0, 0, 0 }):item()
  results.small_terms = reduce(hooks.bf16(), by_rank { 1, 256, 1, 1 }):item()
  for _, name in ipairs { "fp16", "bf16" } do
    local found = { errors = {}, sums = {} }
    found.cancelling = reduce(hooks[name](), by_rank { 4096, 1, -4096, 1 }):item()
    for index, scale in ipairs { 1e-30, 1e-12, 1, 1e12, 1e30 } do
      local count, mean = index == 3 and 600001 or 1001, nil
      for rank = 0, world.size - 1 do
        mean = (mean or ddprt.zeros(count, { device = "cpu" })):add(noise(count, rank):mul(scale), 1 / world.size)
      end
      local got, sent = reduce(hooks[name](), noise(count, world.rank):mul(scale))
      found.sums[index], found.bytes_each = got:sum(), sent / count
      found.errors[index] = got:sub(mean):norm() / mean:norm()
    end
    reduce(
      hooks[name](function(bucket)
        -- Long enough for the vector loops: two ties in bf16, which go to the even value, and what is not finite.
        local row = ddprt.tensor { 257, 259, -0.5, math.huge, -math.huge, 0 / 0, 3 }
        local rows = ddprt.zeros({ 3001, 1 }):fill(1):matmul(row:view(1, 7))
        local means = bucket:comm():allreduce(rows, "mean")
        found.special = {}
        for column = 0, 6 do
          local all = means:narrow(2, column, 1)
          found.special[column + 1] = ("%g %g"):format(all:min(), all:max()):gsub("%-nan", "nan")
        end
      end),
      ddprt.zeros(1)
    )
    local matrix = noise({ 40, 1 }, 1):matmul(noise({ 1, 30 }, 2)):mul(1e-6)
    local got, sent = reduce(hooks[name](hooks.powersgd()), matrix)
    found.low_rank = { got:sub(matrix):norm() / matrix:norm(), sent }

    -- 1 + 2^-12 is exact in f32, and 1 in either 16-bit format.
    local odd, seen = 2 ^ 20 * (1 + 2 ^ -12), {}
    reduce(
      hooks[name](function(bucket)
        local comm, rank = bucket:comm(), world.rank
        local function mine(count)
          return ddprt.zeros(count or 1):fill(odd * 2 ^ rank)
        end
        local ring = comm:recv(ddprt.zeros(1), (rank + 3) % 4, { async = true })
        comm:send(mine(), (rank + 1) % 4)
        seen = {
          comm:allreduce(mine(), "sum"):item(),
          comm:allreduce(mine(), "max"):item(),
          comm:allreduce(mine(), "product"):item() / 2 ^ 60,
          comm:broadcast(mine(), 2):item(),
          comm:reduce(mine(), "sum", 1):item(),
          comm:allgather(mine(rank))[4]:sum(),
          comm:reduce_scatter(mine(3), "sum"):sum(),
          comm:alltoall(mine(4)):sum(),
          ring:wait():item(),
          comm:split(rank % 2):allreduce(mine(), "min"):item(),
          comm:allreduce(mine(), "max", { exact = true }):item(),
          comm:allreduce(mine():to "i32", "max"):item(),
        }
      end),
      ddprt.zeros(1)
    )
    for index, value in ipairs(seen) do
      seen[index] = value / 2 ^ 20
    end
    found.collectives = seen
    results[name] = found
  end
  return results
end

local function describe_hooks(options)
  local by_rank
  setup(function()
    by_rank = process.ranks(4, try_hooks, options)
  end)

  it("scale past f16's range, and sum in f32", function()
    for _, results in ipairs(by_rank) do
      assert.are.same(
        { 32768, 65, 0.5, 0.5 },
        { results.past_f16, results.small_terms, results.fp16.cancelling, results.bf16.cancelling }
      )
    end
  end)

  for name, tolerance in pairs { fp16 = 5e-4, bf16 = 4e-3 } do -- two roundings, to 11 and to 8 bits
    it(name .. " keeps magnitudes from 1e-30 to 1e30 in 2 bytes each, the same on all ranks", function()
      for _, results in ipairs(by_rank) do
        expect.near({ 0, 0, 0, 0, 0 }, results[name].errors, tolerance)
        assert.is_true(math.min(unpack(results[name].errors)) > tolerance / 10)
        assert.are.same({ 2, by_rank[1][name].sums }, { results[name].bytes_each, results[name].sums })
      end
    end)

    it(name .. " rounds ties to even, and keeps inf and NaN", function()
      local ties = name == "bf16" and { "256 256", "260 260" } or { "257 257", "259 259" }
      local wanted = { ties[1], ties[2], "-0.5 -0.5", "inf inf", "-inf -inf", "nan nan", "3 3" }
      assert.are.same(wanted, by_rank[1][name].special)
    end)

    it(name .. " wraps PowerSGD, and every collective but an exact one", function()
      local exact = 1 + 2 ^ -12
      for index, results in ipairs(by_rank) do
        local rank = index - 1
        expect.near({ 0, 2 * 70 }, results[name].low_rank, 2 * tolerance)
        local reduced, scattered = rank == 1 and 15 or exact * 2 ^ rank, rank < 3 and 15 or 0
        local wanted =
          { 15, 8, 64, 4, reduced, 24, scattered, 15, 2 ^ ((rank + 3) % 4), 2 ^ (rank % 2), 8 * exact, 8 * exact }
        assert.are.same(wanted, results[name].collectives)
      end
    end)
  end
end

devices.describe("fp16 and bf16", describe_hooks)

describe("fp16 and bf16, staged from emulated CUDA #emulated", function()
  describe_hooks(devices.with(devices.emulated, { env = { DDPRT_NCCL = "0" } }))
end)

describe("fp16 and bf16, on the scalar path and over messages", function()
  describe_hooks { env = { DDPRT_CPU_PATH = "scalar", DDPRT_SHARED_MEMORY = "0" } }
end)

describe("fp16 and bf16", function()
  it("are measured against the exact mean, on two ranks too", function()
    for name, most in pairs { fp16 = 5e-4, bf16 = 4e-3 } do
      local missed =
        process.summary({ "train", "-n", 2, jobs.small(), "--hook", name, "--measure-error", 1 }).compression_error
      assert.is_true(missed > most / 10 and missed < most)
    end
  end)

  it("refuse what cannot be combined, and ranks that differ", function()
    local function train(hook)
      return process.ddprt { "train", "-n", 2, jobs.small(), "--hook", hook }
    end
    expect.failure(train "error_feedback(fp16())", "put fp16 outermost")
    expect.failure(train "fp16(bf16())", "bf16 is inside another")
    expect.failure(
      train "ddprt.world().rank == 0 and fp16() or bf16()",
      "disagree",
      "643 f32 as f16",
      "643 f32 as bf16"
    )
  end)
end)

devices.describe("examples/reduce_bucket.c", function(device)
  -- 1025 is exact in f16, and 1024 in bf16.
  for hook, mean in pairs { ddprt_hook_fp16 = 1025, ddprt_hook_bf16 = 1024 } do
    it("reduces a bucket through the public header alone, with " .. hook, function()
      local program = process.folder() .. "/reduce_bucket"
      local build = { "cc", "-Wall", "-Werror", "examples/reduce_bucket.c", "-Iruntime/include", "-o", program }
      table.insert(build, "-Dddprt_hook_fp16=" .. hook)
      process.expect_success(
        process.execute { "sh", "-c", 'exec "$@" -L"$0" -Wl,-rpath,"$0" -lddprt', process.build, unpack(build) }
      )
      local options = devices.with({ env = hosts.MPIRUN_ENV }, { env = device.env })
      local result = process.execute({ "mpirun", "--oversubscribe", "-n", 3, program, device.device }, options)
      for rank = 0, 2 do
        local line = ("rank %d has the means %d and 131072"):format(rank, mean)
        expect.mentions(process.expect_success(result).stdout, line)
      end
    end)
  end
end)

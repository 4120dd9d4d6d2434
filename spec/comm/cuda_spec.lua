local devices = require "spec.support.devices"
local failing = require "spec.comm.failing"
local process = require "spec.support.process"

local function emulated(env, flags)
  return devices.with(devices.emulated, { env = env, flags = flags })
end

local function mutant(name)
  return emulated { DDPRT_CUDA_MODULE = ("%s/emulated/mutants/%s/libddprt_cuda.so"):format(process.build, name) }
end

local SUMS = [[
for _, comm in ipairs { world, world:split(rank > 0 and 1 or 0), world } do
  assert(comm:allreduce(ddprt.tensor { 2 }, "sum"):item() == 2 * comm.size)
end]]

describe("the choice of a transport for CUDA tensors #emulated", function()
  local function notes(ranks, options, text)
    return process.expect_success(process.ddprt({ "run", "-n", ranks, failing.script(text or SUMS) }, options)).stderr
  end

  it("is NCCL, silently, where each rank has a GPU", function()
    assert.are.equal("", notes(3, devices.emulated))
  end)

  it("is NCCL on a shared GPU if forced", function()
    assert.are.equal("", notes(2, emulated { DDPRT_EMULATE_GPUS = 1, DDPRT_NCCL = "force" }))
  end)

  it("is NCCL where the environment asks it not to block", function()
    assert.are.equal("", notes(2, emulated { NCCL_COMM_BLOCKING = 0 }))
  end)

  it("is NCCL where its own file asks it not to block", function()
    assert.are.equal("", notes(2, emulated { NCCL_CONF_FILE = process.file("nccl.conf", "NCCL_COMM_BLOCKING=0\n") }))
  end)

  it("is NCCL where threads get small stacks, even if the queue's thread connects it", function()
    local script = failing.script [[local handle = world:allreduce(ddprt.tensor { 2 }, "sum", { async = true })
      ffi.C.usleep(1e6)
      assert(handle:wait():item() == 4)]]
    local words = { process.executable, "run", "-n", 2, "--device", "cuda", script }
    local command = { "sh", "-c", 'ulimit -s 2048 && exec "$@"', "sh", unpack(words) }
    assert.are.equal("", process.expect_success(process.execute(command, devices.emulated)).stderr)
  end)

  for reason, env in pairs {
    ["ranks 0 and 2 share a GPU"] = { DDPRT_EMULATE_GPUS = 2 },
    ["ranks 0 and 1 share a GPU"] = { DDPRT_EMULATE_PARTITIONED = 1 },
    ["NCCL did not load"] = { DDPRT_NCCL_LIBRARY = "/missing/libnccl.so.2" },
    ["DDPRT_NCCL is 0"] = { DDPRT_NCCL = 0 },
  } do
    it("is staging, said once, where " .. reason, function()
      assert.matches(
        "^ddprt: note: CUDA tensors go through host memory[^\n]*" .. reason .. "[^\n]*\n$",
        notes(3, emulated(env))
      )
    end)
  end

  it("is the same on all ranks where only one lacks NCCL", function()
    local lose = 'ffi.cdef "int setenv(const char *, const char *, int);"\n'
      .. 'if rank == 1 then ffi.C.setenv("DDPRT_NCCL_LIBRARY", "/missing/libnccl.so.2", 1) end\n'
    assert.matches("on rank 1, NCCL did not load", notes(2, devices.emulated, lose .. SUMS))
  end)
end)

describe("the communication stream #emulated", function()
  it("makes the host neither wait for the device nor allocate", function()
    local counted = process.ranks(3, function(ddprt, world, library)
      local ffi = require "ffi"
      ffi.cdef "int ddprt_emulation_count(const char *name);"
      local count, values = ffi.load(library).ddprt_emulation_count, ddprt.zeros({ 30000 }):fill(1)
      require("ddprt.ffi.task").current.flag = ddprt.zeros({}, { dtype = "i32" })
      local function step()
        world:allreduce(values, "sum"):div(3)
        world:allreduce(values, "mean"):add(1)
        world:reduce_scatter(values, "max"):close()
        world:broadcast(values, 1)
      end
      step()
      local waits, mallocs, calls = count "host_waits", count "mallocs", count "nccl_calls"
      for _ = 1, 5 do
        step()
      end
      return { count "host_waits" - waits, count "mallocs" - mallocs, count "nccl_calls" > calls, values:max() }
    end, devices.with(devices.emulated, { argument = process.build .. "/emulated/libcuda_emulation.so" }))
    assert.are.same({ 0, 0, true, 7 }, counted[1])
  end)

  it("takes its scratch from the allocator's idle blocks when memory is full", function()
    local means = process.ranks(2, function(ddprt, world)
      local values, filling = ddprt.zeros({ 4 }):fill(world.rank), {}
      world:allreduce(values:clone(), "sum")
      repeat
        local fits, block = pcall(require("ddprt.ffi.tensor").empty, { 2 ^ 20 }, "f32", "cuda")
        table.insert(filling, fits and block or nil)
      until not fits
      for _, block in ipairs(filling) do
        block:close()
      end
      return world:with_wire("f16"):allreduce(values, "mean"):totable()
    end, emulated { DDPRT_EMULATE_MEMORY_MB = 200 })
    assert.are.same({ 0.5, 0.5, 0.5, 0.5 }, means[1])
  end)

  it("lets a receive go on while NCCL waits to connect to its sender", function()
    local received = process.ranks(2, function(ddprt, world)
      world:allreduce(ddprt.tensor { 1 }, "sum")
      local message = ddprt.zeros({ 100000 }):fill(world.rank * 7) -- too long for MPI to send unasked
      if world.rank == 0 then
        world:recv(message, 1, { async = true })
      else
        os.execute "sleep 0.3" -- for rank 0 to be inside NCCL
        world:send(message, 0)
      end
      return { world:allreduce(ddprt.tensor { world.rank + 2 }, "max"):item(), message:min() }
    end, emulated({}, { "--no-check", "--timeout", 10 }))
    assert.are.same({ { 3, 7 }, { 3, 7 } }, received)
  end)

  for name, wait in pairs {
    early_collective = "a collective's wait for its stream",
    early_stream = "a stream's wait for a collective",
  } do
    it("gives wrong answers without " .. wait, function()
      assert.error_matches(function()
        process.ranks(2, function()
          require("spec.comm.cases").named.every_dtype_and_reduction()
        end, mutant(name))
      end, "element %d+ is ")
    end)
  end
end)

-- Returns the weights after a few steps of PowerSGD in three buckets.
local function train(ddprt)
  local nn, inputs, labels = ddprt.nn, {}, {}
  for sample = 1, 64 do
    inputs[sample], labels[sample] = {}, sample % 4
    for feature = 1, 24 do
      inputs[sample][feature] = math.sin(sample * feature) + (feature % 4 == sample % 4 and 1 or 0)
    end
  end
  local weights = {}
  ddprt.train {
    model = nn.sequential { nn.linear(24, 32), nn.relu(), nn.linear(32, 32), nn.relu(), nn.linear(32, 4) },
    data = ddprt.data.dataset(ddprt.tensor(inputs), ddprt.tensor(labels, { dtype = "i32" })),
    optimizer = ddprt.optim.sgd { lr = 0.1, momentum = 0.5 },
    hook = ddprt.hooks.powersgd { rank = 2, warmup = 2 },
    policy = {
      on_step = function(run)
        for index, bucket in ipairs(run.buckets) do
          weights[index] = bucket:weights():totable()
        end
      end,
    },
    steps = 6,
    batch_size = 8,
    bucket_mb = 0.0005,
  }
  return weights
end

local function largest_difference(some, others)
  local largest = 0
  for bucket, weights in ipairs(some) do
    for index, weight in ipairs(weights) do
      local difference = math.abs(weight - others[bucket][index])
      largest = difference == difference and math.max(largest, difference) or math.huge
    end
  end
  return largest
end

-- The devices sum in different orders, which is worth a few units of f32's 6e-8 a step. A step moves weights by 1e-2.
local TOLERANCE = 1e-5
local on_cpu

local function difference_from_cpu(options)
  on_cpu = on_cpu or process.ranks(2, train)[1]
  assert.are.equal(3, #on_cpu)
  local weights = process.ranks(2, train, options)
  return math.max(largest_difference(on_cpu, weights[1]), largest_difference(on_cpu, weights[2]))
end

devices.describe("two ranks of PowerSGD", function(device)
  for _, setting in ipairs(device == devices.cpu and {} or { "force", "0" }) do
    it("follow the CPU's run with DDPRT_NCCL=" .. setting, function()
      assert.is_true(difference_from_cpu(devices.with(device, { env = { DDPRT_NCCL = setting } })) < TOLERANCE)
    end)
  end
end)

describe("two ranks of PowerSGD #emulated", function()
  it("leave the CPU's run without the event wait between the streams", function()
    local finished, outcome = pcall(difference_from_cpu, mutant "event_wait")
    -- Memory that is read too early holds NaN or wild offsets, which may also end the run.
    local is_caught = finished and outcome > TOLERANCE or tostring(outcome):find "inf or NaN"
    is_caught = is_caught or tostring(outcome):find "the ranks' weights differ"
    assert(is_caught or tostring(outcome):find "illegal memory access", outcome)
  end)
end)

describe("a failure on CUDA gives one message #emulated", function()
  local CONNECTED = 'world:allreduce(zeros { 4 }, "sum")\n'

  it("when the ranks' tensors are on different devices", function()
    local text = 'world:allreduce(zeros({ 4 }, { device = rank == 0 and "cpu" or "cuda" }), "sum")'
    local parts = { "rank 0: is at allreduce (sum) of 4 f32 at job.lua:2", "4 f32 on cuda at job.lua:2" }
    failing.run(2, text, parts, devices.emulated)
  end)

  it("when counts differ, before NCCL sees them", function()
    local text = CONNECTED .. 'world:allreduce(zeros { 4 + rank }, "sum")'
    failing.run(2, text, { "the ranks disagree", "5 f32 on cuda at job.lua:3" }, devices.emulated)
  end)

  it("when NCCL reports an error later", function()
    local text = CONNECTED .. 'world:allreduce(zeros { 4 + rank }, "sum"):sum()'
    failing.run(2, text, { "f32 on cuda at job.lua:3: NCCL failed", "invalid usage" }, emulated({}, { "--no-check" }))
  end)

  it("when a collective sticks on the device", function()
    local text = CONNECTED .. 'if rank == 0 then world:allreduce(zeros { 5 }, "sum"):sum(); print "went on" end'
    local parts = { "no progress", "rank 0: its GPU has not finished allreduce (sum) of 5 f32 on cuda at job.lua:3" }
    assert.are.equal("", failing.run(2, text, parts, emulated({}, { "--no-check", "--timeout", 1 })).stdout)
  end)

  for _, case in ipairs {
    { "there is no driver", { DDPRT_EMULATE_NO_DRIVER = 1 }, { "cuda: no NVIDIA driver", "--device cpu" } },
    { "there is no GPU", { DDPRT_EMULATE_GPUS = 0 }, { "no GPU", "nvidia-smi" } },
    {
      "the module is missing",
      { DDPRT_CUDA_MODULE = "/missing/module.so" },
      { "cannot load the CUDA module", "/missing/module.so" },
    },
    {
      "NCCL is forced and missing",
      { DDPRT_NCCL = "force", DDPRT_NCCL_LIBRARY = "/missing/nccl.so" },
      { "job.lua:2: NCCL did not load", "libnccl2" },
    },
    { "DDPRT_NCCL is misspelt", { DDPRT_NCCL = "no" }, { "DDPRT_NCCL is 'no', but must be 0, 1 or force" } },
    {
      "device memory runs out",
      { DDPRT_EMULATE_MEMORY_MB = 100 },
      { "job.lua:3", "out of device memory" },
      "zeros { 1e8 }",
    },
    {
      "one call has tensors on two devices",
      {},
      { "job.lua:3", "different devices" },
      'world:sendrecv(zeros { 1 }, 1 - rank, zeros({ 1 }):to "cpu", 1 - rank)',
    },
  } do
    it("when " .. case[1], function()
      local text = CONNECTED .. (case[4] or "") .. '\nprint "went on"'
      assert.are.equal("", failing.run(2, text, case[3], emulated(case[2])).stdout)
    end)
  end
end)

describe("--device cuda with this build's own module", function()
  it("runs on a GPU, or says what is missing", function()
    local script = failing.script "io.write(zeros({ 1 }):device())"
    local result = process.ddprt({ "run", script }, devices.gpu)
    assert.are.equal(result.code == 0 and "cuda" or "", result.stdout)
    if result.code ~= 0 then
      failing.expect(result, script, { result.stderr:match "built without CUDA" or "cuda: " })
    end
  end)
end)

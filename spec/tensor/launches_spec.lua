local devices = require "spec.support.devices"
local process = require "spec.support.process"

--- Trains a model of `layers` weight matrices in one bucket. For each step it returns the emulation's counts from the
--- start of the non-finite check to the end of the hook, and the allocations so far.
local function count_steps(ddprt, _, argument)
  local ffi, training, nn = require "ffi", require "ddprt.ffi.training", ddprt.nn
  ffi.cdef "int ddprt_emulation_count(const char *name);"
  local count = ffi.load(argument.library).ddprt_emulation_count
  local check_finite, powersgd, steps = training.defer_check_finite, ddprt.hooks.powersgd { rank = 2 }, {}
  local launches, host_waits
  function training.defer_check_finite(...)
    launches, host_waits = count "launches", count "host_waits"
    return check_finite(...)
  end
  local layers = { nn.flatten() }
  for index = 1, argument.layers do
    table.insert(layers, nn.linear(12, 12))
    if index == 1 then table.insert(layers, nn.relu()) end
  end
  local function transform(bytes)
    return bytes:to "f32"
  end
  local samples, labels = ddprt.zeros({ 200, 3, 4 }, { dtype = "u8" }):fill(1), ddprt.zeros(200, { dtype = "i32" })
  ddprt.train {
    model = nn.sequential(layers),
    data = ddprt.data.dataset(samples, labels, { transform = transform }),
    optimizer = ddprt.optim.sgd { lr = 0.01, momentum = 0.9 },
    steps = argument.steps,
    batch_size = 4,
    hook = function(bucket, state)
      powersgd(bucket, state)
      table.insert(steps, {
        launches = count "launches" - launches,
        host_waits = count "host_waits" - host_waits,
        mallocs = count "mallocs",
        q_count = state.q:numel(),
      })
    end,
  }
  assert.are.equal(argument.steps, #steps)
  return steps
end

local function steps_of(layers, steps)
  local argument = { library = process.build .. "/emulated/libcuda_emulation.so", layers = layers, steps = steps }
  return process.ranks(1, count_steps, devices.with(devices.emulated, { argument = argument }))[1]
end

describe("scatters on emulated CUDA #emulated", function()
  it("take 2 launches for one value and 3 for many, and sort only where positions must repeat", function()
    local library = process.build .. "/emulated/libcuda_emulation.so"
    local launches = process.ranks(1, function(ddprt, _, path)
      local ffi = require "ffi"
      ffi.cdef "int ddprt_emulation_count(const char *name);"
      local count, x, found = ffi.load(path).ddprt_emulation_count, ddprt.zeros(5000), {}
      local at, values, one = ddprt.generator("shared", 1):sample(5000, 900), ddprt.zeros(900), ddprt.zeros(1)
      for index, call in ipairs {
        { x.scatter, x, at, one },
        { x.scatter, x, at, values },
        { x.scatter_add, x, at, values },
        { x.scatter_add, ddprt.zeros(50), at:clone():div(100), values },
      } do
        local before = count "launches"
        call[1](unpack(call, 2))
        found[index] = count "launches" - before
      end
      return found
    end, devices.with(devices.emulated, { argument = library }))[1]
    assert.are.same({ 2, 3, 3 }, { unpack(launches, 1, 3) })
    assert.is_true(launches[4] > 3)
  end)
end)

describe("training with PowerSGD on emulated CUDA #emulated", function()
  for _, matrices in ipairs { 1, 200 } do
    it(
      ("checks and compresses a bucket of %d matrices in at most 10 launches, with no wait"):format(matrices),
      function()
        local step = steps_of(matrices, 2)[2]
        assert.are.equal(matrices * 12 * 2, step.q_count)
        assert.is_true(step.launches >= 5 and step.launches <= 10, step.launches .. " launches")
        assert.are.equal(0, step.host_waits)
      end
    )
  end

  it("hands a high rank's two projections to cuBLAS, and waits for no pass", function()
    local options = devices.with(devices.emulated, { argument = process.build .. "/emulated/libcuda_emulation.so" })
    local counted = process.ranks(1, function(ddprt, _, library)
      local ffi = require "ffi"
      ffi.cdef "int ddprt_emulation_count(const char *name);"
      local count = ffi.load(library).ddprt_emulation_count
      local plan = ddprt.compress.low_rank { { rows = 40, columns = 50, rank = 16 } }
      local m, residual = ddprt.zeros(2000):fill(1), ddprt.zeros(2000)
      local p, q = ddprt.zeros(plan.p_count), ddprt.zeros(plan.q_count)
      local launches, gemms, waits = count "launches", count "gemms", count "host_waits"
      plan:orthonormalize_p(plan:project(p, m, plan:orthonormalize_q(q), residual))
      plan:reconstruct(m, p, plan:backproject(q, m, p), residual, q)
      return { count "launches" - launches, count "gemms" - gemms, count "host_waits" - waits }
    end, options)[1]
    assert.are.same({ 29, 2, 0 }, counted)
  end)

  it("calls cudaMalloc in no steady step", function()
    local steps = steps_of(3, 40)
    assert.is_true(steps[1].mallocs > 0)
    assert.are.equal(steps[3].mallocs, steps[40].mallocs)
  end)
end)

describe("the cache of emulated CUDA's memory #emulated", function()
  --- Returns how many calls of cudaMalloc each kind of use made.
  local function count_mallocs(_, _, library)
    local ffi, device, tensor = require "ffi", require "ddprt.ffi.device", require "ddprt.ffi.tensor"
    ffi.cdef "int ddprt_emulation_count(const char *name);"
    local count = ffi.load(library).ddprt_emulation_count
    local function mallocs_for(first_mib, last_mib)
      local before = count "mallocs"
      for mib = first_mib, last_mib, 2 do
        tensor.empty(mib * 2 ^ 20, "u8"):close()
      end
      return count "mallocs" - before
    end
    local found = { first = mallocs_for(1, 1), again = mallocs_for(1, 1) }
    device.use_hook_stream(1)
    found.other_stream = mallocs_for(1, 1)
    device.use_hook_stream(nil)
    found.back = mallocs_for(1, 1)
    for _ = 1, 4 do
      found.changing_sizes = mallocs_for(18, 32) -- 200 MiB in all, where the cache may hold 72
    end
    return found
  end

  it("keeps each stream's blocks apart, and lends larger ones when it is full", function()
    local options = devices.with(devices.emulated, { argument = process.build .. "/emulated/libcuda_emulation.so" })
    local expected = { first = 1, again = 0, other_stream = 1, back = 0, changing_sizes = 0 }
    assert.are.same(expected, process.ranks(1, count_mallocs, options)[1])
  end)
end)

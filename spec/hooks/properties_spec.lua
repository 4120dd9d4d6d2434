local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function properties(case)
  case("lose nothing, keep plain states and agree bit for bit, on seeded shapes", function(ddprt, world, kit)
    local hooks, reference = ddprt.hooks, kit.reference
    local generator_class = getmetatable(ddprt.generator "shared")
    local function expect_plain(value)
      if type(value) ~= "table" then
        assert(ddprt.is_tensor(value) or ({ number = 1, string = 1, boolean = 1 })[type(value)], "not plain")
      elseif getmetatable(value) ~= generator_class then
        assert.is_nil(getmetatable(value))
        for _, inner in pairs(value) do
          expect_plain(inner)
        end
      end
    end
    local function check(inner, shapes, bucket_mb, what)
      local hook, states = kit.watched(inner)
      local run = kit.run(hook, shapes, { bucket_mb = bucket_mb })
      local results, means = run:history(3)
      for index, tensors in ipairs(run.engine.tensors) do
        expect_plain(states[index])
        assert.same({ tensors.buffer:numel() }, states[index].residual:shape())
        local owed, offset = world:allreduce(states[index].residual:to "cpu", "mean"):totable(), 0
        for _, name in ipairs(tensors.names) do
          local count = run.counts[name]
          local got = reference.add(reference.mean(results[name]), reference.slice(owed, offset, count), 1 / 3)
          kit.close(reference.mean(means[name]), got, 1e-5, what .. ", " .. name, math.sqrt(count))
          offset = offset + count
        end
      end
    end

    for seed = 1, ddprt.zeros(1):device() == "cpu" and 6 or 1 do
      local roll, shapes = kit.dice(10 * seed + world.size), {}
      for index = 1, roll(2, 5) do
        shapes[index] = { "p" .. index, {} }
        for dim = 1, roll(0, 3) do
          shapes[index][2][dim] = roll(1, dim == 3 and 3 or 24)
        end
      end
      table.insert(shapes, roll(1, #shapes), { "empty", { 0, 3 } })
      table.insert(shapes, roll(1, #shapes), { "matrix", { roll(14, 24), roll(14, 24) } })
      local bucket_mb = ({ 1e-6, 1e-3, 25 })[seed % 3 + 1]
      local function any_rank(name, bucket)
        return kit.dice(#name + bucket:round() + 10 * seed)(1, 8)
      end
      local quantize = hooks.quantize { bits = 2 ^ roll(1, 3), block = roll(1, 70), stochastic = seed % 2 == 1 }
      local mixed = hooks.per_parameter {
        { "[13]", hooks.sign { error_feedback = false } },
        { "m", hooks.powersgd { error_feedback = false } },
      }
      for index, hook in ipairs {
        hooks.powersgd { rank = roll(1, 3) },
        hooks.powersgd { rank = any_rank, warmup = 1 },
        hooks.batched_powersgd { rank = any_rank },
        hooks.topk { ratio = roll(1, 100) / 100 },
        hooks.sign(),
        hooks.error_feedback(quantize),
        hooks.error_feedback(mixed),
        hooks.quantized_allreduce {
          format = ({ "int4", "int8", "mxfp8", "mxfp4" })[seed % 4 + 1],
          error_feedback = true,
        },
        hooks.sparseloco { decay = 1, tile = roll(2, 12), k = roll(1, 9), average = "ranks" },
      } do
        check(hook, shapes, bucket_mb, ("seed %d, hook %d"):format(seed, index))
      end
    end
  end)

  case("agree bit for bit in 16 bits, on seeded shapes, and lose only the rounding", function(ddprt, world, kit)
    local hooks, reference = ddprt.hooks, kit.reference
    for seed = 1, ddprt.zeros(1):device() == "cpu" and 3 or 1 do
      local roll, shapes = kit.dice(20 * seed + world.size), { { "empty", { 0 } }, { "scalar", {} } }
      for index = 1, 3 do
        table.insert(shapes, roll(1, #shapes), { "p" .. index, { roll(1, 24), roll(1, 24) } })
      end
      for _, name in ipairs { "fp16", "bf16" } do
        local tolerance = name == "fp16" and 2e-3 or 2e-2
        for index, inner in ipairs {
          hooks.allreduce,
          hooks.powersgd { rank = roll(1, 3) },
          hooks.batched_powersgd { rank = roll(1, 3) },
          hooks.topk { ratio = roll(1, 100) / 100 },
          hooks.sign,
          hooks.quantized_allreduce { error_feedback = true },
          hooks.error_feedback(hooks.per_parameter { { "[13]", hooks.quantize { bits = 4 } } }),
        } do
          local run = kit.run(hooks[name](inner), shapes, { bucket_mb = ({ 1e-6, 1e-3, 25 })[seed % 3 + 1] })
          local results, means = run:history(3)
          for _, bucket in ipairs(run.engine.run.buckets) do
            local residual = bucket:take_residual "gradients" or ddprt.zeros_like(bucket:buffer())
            local owed, offset = world:allreduce(residual:to "cpu", "mean"):totable(), 0
            for _, parameter in ipairs(bucket:names()) do
              local count, what = run.counts[parameter], ("seed %d, %s, hook %d"):format(seed, name, index)
              local got = reference.add(reference.mean(results[parameter]), reference.slice(owed, offset, count), 1 / 3)
              kit.close(reference.mean(means[parameter]), got, tolerance, what, math.sqrt(count))
              offset = offset + count
            end
          end
        end
      end
    end
  end)

  case("take a bucket of no values, and one of a scalar", function(ddprt, _, kit)
    local hooks = ddprt.hooks
    local wrapped = hooks.error_feedback(hooks.per_parameter { { "", hooks.quantize } })
    local all = { hooks.powersgd, hooks.batched_powersgd, hooks.topk, hooks.sign, hooks.quantize, wrapped }
    for _, hook in ipairs { hooks.quantized_allreduce, hooks.sparseloco, unpack(all) } do
      local run = kit.run(hook, { { "empty", { 0 } }, { "scalar", {} } }, { bucket_mb = 1e-6 })
      assert.equal(2, #run.engine.tensors)
      local results, means = run:history(2)
      kit.close(means.scalar[2], results.scalar[2], 1e-6, "the scalar", 1)
    end
  end)
end

local function resources(case)
  case("hold their residual, its last value and at most a bucket more, step after step", function(ddprt, _, kit)
    local library, hooks = require "ddprt.ffi.library", ddprt.hooks
    local side = ddprt.zeros(1):device() == "cpu" and 256 or 96
    local function in_buckets()
      return tonumber(library.C.ddprt_memory_in_use()) / (4 * side * side)
    end
    local Comm = getmetatable(ddprt.world())
    local allgather, peak = Comm.allgather, 0
    function Comm.allgather(...)
      local gathered = allgather(...)
      peak = math.max(peak, in_buckets())
      return gathered
    end
    local worst = 0
    for index, hook in ipairs { hooks.quantize, hooks.topk, hooks.sign, hooks.powersgd, hooks.batched_powersgd } do
      local run = kit.run(hook, { { "w", { side, side } } })
      collectgarbage()
      collectgarbage()
      collectgarbage "stop"
      local allowed = in_buckets() + (index == 1 and 1 or 3)
      peak = 0
      for _ = 1, 4 do
        run:reduce()
      end
      worst = math.max(worst, peak - allowed, in_buckets() - allowed)
      collectgarbage "restart"
    end
    Comm.allgather = allgather
    assert(worst <= 0, worst .. " buckets too many")
  end)
end

devices.describe("the compressing hooks", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 2, 3, 4, 5 } or { 1, 2, 5 }) do
    together(ranks, device, function(case)
      -- This comes first: on a GPU a hook may be given a larger idle block that an earlier case has left.
      if ranks == 5 then resources(case) end
      properties(case)
    end)
  end
end)

describe("the built-in hooks on emulated CUDA #emulated", function()
  together(2, devices.emulated, function(case)
    case("never make the host wait for the device", function(ddprt, _, kit)
      local ffi, hooks = require "ffi", ddprt.hooks
      ffi.cdef "int ddprt_emulation_count(const char *name);"
      local emulation = ffi.load((os.getenv("DDPRT_CUDA_MODULE"):gsub("libddprt_cuda", "libcuda_emulation")))
      local function waits_of(inner)
        local waits
        local run = kit.run(function(bucket)
          local before = emulation.ddprt_emulation_count "host_waits"
          bucket:call("inner", inner)
          waits = emulation.ddprt_emulation_count "host_waits" - before
        end, { { "a", { 20, 20 } }, { "b", { 9 } }, { "c", { 30 } } })
        run:history(2)
        return waits
      end
      assert.is_true(waits_of(function(bucket)
        bucket:comm():allreduce(bucket:buffer(), "mean"):norm()
      end) > 0)
      local stochastic = hooks.quantize { stochastic = true }
      local wrapped = hooks.error_feedback(hooks.per_parameter { { "[ac]", stochastic } })
      local all = { hooks.powersgd, hooks.batched_powersgd, hooks.topk, hooks.sign, stochastic, wrapped }
      table.insert(all, hooks.demo { k = 5 })
      table.insert(all, hooks.sparseloco { k = 5 })
      table.insert(all, hooks.quantized_allreduce { error_feedback = true })
      for index, hook in ipairs(all) do
        assert.same({ index, 0 }, { index, waits_of(hook) })
      end
    end)
  end)
end)

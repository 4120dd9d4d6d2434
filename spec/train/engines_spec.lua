-- Engines as another host would use them: several in one process, over the specs' own transport, with no MPI.
local expect = require "spec.support.expect"
local process = require "spec.support.process"

-- `together` runs a function for each rank as a coroutine, which yields whenever it waits for a collective.
local PREAMBLE = [[
local ddprt, comm, declare = require "ddprt", require "ddprt.ffi.comm", require "ddprt.declare"
local new_engine, ranks = require "ddprt.sync.engine", require("spec.support.local_transport").ranks

local function together(size, body, after_turn)
  local threads, results, left = {}, {}, size
  for index, handle in ipairs((ranks(size))) do
    threads[index] = coroutine.wrap(function()
      results[index], left = select(2, pcall(body, comm.adopt(handle, coroutine.yield))), left - 1
      while true do coroutine.yield() end
    end)
  end
  while left > 0 do
    for _, resume in ipairs(threads) do resume() end
    if after_turn then after_turn() end
  end
  return results
end

-- Two buckets of one 4 x 4 matrix each, in memory of the host's. Returns a function that takes a step of plain SGD.
local function trainer(world, hook, policy, new_buffer)
  local buckets = {}
  for index = 1, 2 do
    local buffer, weights = (new_buffer or ddprt.zeros)(16), ddprt.zeros(16)
    buckets[index] = { names = { "w" .. index }, buffer = buffer, weights = weights }
    buckets[index].gradients, buckets[index].parameters = { buffer:view { 4, 4 } }, { weights:view { 4, 4 } }
  end
  local engine = new_engine {
    comm = world, device = "cpu", tensors = buckets, checks_replicas = true,
    hook = declare.as_hook("the hook", hook), policy = declare.as_policy("the policy", policy or {}),
  }
  engine:start(1)
  return function(fill)
    engine:begin_step(1, 1)
    for index, bucket in ipairs(buckets) do
      fill(bucket.buffer, index)
      engine:bucket_ready(index)
      engine:advance()
      coroutine.yield()
    end
    for _, index in ipairs(engine:finish_reductions()) do
      buckets[index].weights:sub(buckets[index].buffer)
    end
    engine:after_update()
    return buckets[1].weights:totable(), engine:take_metrics(), engine.run.skipped
  end
end
]]

local function hosted(text)
  local source = PREAMBLE
    .. ("local result = (function()\n%s\nend)()\n"):format(text)
    .. 'assert(not io.open("/proc/self/maps"):read("*a"):find "libmpi", "MPI was loaded")\n'
    .. 'io.write(require("dkjson").encode(result))'
  local path = ("%s/lua/?.lua;%s/lua/?/init.lua;./?.lua;;"):format(process.build, process.build)
  local result = process.execute({ "luajit", process.file("host.lua", source) }, { env = { LUA_PATH = path } })
  return (require("dkjson").decode(process.expect_success(result).stdout))
end

describe("engines in one process #cpu", function()
  it("are the two ranks of a job, with built-in hooks and policies", function()
    local results = hosted [[
      return together(2, function(world)
        local function ramp(buffer)
          buffer:copy(ddprt.tensor { 1, 2, 3, 4, 2, 4, 6, 8, 3, 6, 9, 12, 4, 8, 12, 16 }):mul(1 + 2 * world.rank)
        end
        local exact, metrics = trainer(world, ddprt.hooks.allreduce)(ramp)
        local low_rank = trainer(world, ddprt.hooks.powersgd { rank = 1, min_compression_rate = 1 })(ramp)
        local step = trainer(world, ddprt.hooks.fp16, ddprt.policies.local_sgd { period = 2 })
        local apart, joined = step(ramp), step(ramp)
        return { exact[16], metrics.payload_bytes, low_rank[16], apart[16], joined[16] }
      end)
    ]]
    for index, result in ipairs(results) do
      assert.is_table(result, result)
      expect.near(-32, table.remove(result, 3), 1e-5) -- a matrix of rank 1 comes through whole
      assert.are.same({ -32, 128, index == 1 and -16 or -48, -64 }, result)
    end
    assert.equal(2, #results)
  end)

  it("undo a skipped step each for itself, while another job's step is under way", function()
    local results = hosted [[
      local function counting(bucket, state)
        state.sum = (state.sum or ddprt.zeros(16)):add(bucket:buffer())
        bucket:set_buffer(state.sum)
        bucket:comm():allreduce(bucket:buffer(), "mean")
      end
      local function job(poisoned_step)
        return coroutine.wrap(function()
          local done = together(2, function(world)
            local step, seen = trainer(world, counting), {}
            for number = 1, 3 do
              local weights, _, is_skipped = step(function(buffer, index)
                buffer:fill(number == poisoned_step and index == 2 and world.rank == 1 and 0 / 0 or number)
              end)
              seen[number] = { weights[1], is_skipped }
            end
            return seen
          end, coroutine.yield)
          while true do coroutine.yield(done) end
        end)
      end
      local jobs, results = { job(2), job(0) }, {}
      repeat
        results = { jobs[1](), (jobs[2]()) }
      until results[1] and results[2]
      return results
    ]]
    local skipping = { { -1, false }, { -1, true }, { -5, false } }
    local sound = { { -1, false }, { -4, false }, { -10, false } }
    assert.are.same({ { skipping, skipping }, { sound, sound } }, results)
  end)

  it("make a built-in policy's groups from their own communicator", function()
    local results = hosted [[
      return together(2, function(world)
        local step = trainer(world, ddprt.hooks.allreduce, ddprt.policies.hierarchical { { period = 2, size = 2 } })
        local function fill(buffer) buffer:fill(1 + 2 * world.rank) end
        return { step(fill)[1], step(fill)[1] }
      end)
    ]]
    assert.are.same({ { -1, -4 }, { -3, -4 } }, results)
  end)

  it("take a sound step after one whose backward raised while a hook was suspended", function()
    local results = hosted [[
      return together(2, function(world)
        local function mean_of_copy(bucket)
          bucket:set_buffer(bucket:comm():allreduce(bucket:buffer():clone(), "mean"))
        end
        local found = {}
        for index, policy in ipairs { {}, { on_gradients = function(bucket) bucket:reduce { async = true } end } } do
          local step = trainer(world, mean_of_copy, policy)
          assert(not pcall(step, function(buffer, bucket) buffer:fill(assert(bucket == 1) and 100) end))
          found[index] = step(function(buffer) buffer:fill(1 + 2 * world.rank) end)[1]
        end
        return found
      end)
    ]]
    assert.are.same({ { -2, -2 }, { -2, -2 } }, results)
  end)

  it("find a NaN that the host writes to its own memory after a sound step", function()
    local results = hosted [[
      local ffi, tensor, C = require "ffi", require "ddprt.ffi.tensor", require("ddprt.ffi.library").C
      return together(2, function(world)
        local function hook(bucket)
          assert(bucket:buffer():sum() < math.huge, "the hook got a NaN")
          bucket:comm():allreduce(bucket:buffer(), "mean")
        end
        local memory = {}
        local step = trainer(world, hook, nil, function(count)
          table.insert(memory, ffi.new("float[?]", count))
          local cpu, shape = require("ddprt.ffi.device").open "cpu", tensor.c_shape("wrap", count)
          return tensor.make("wrap", C.ddprt_tensor_wrap, cpu, C.DDPRT_F32, shape, memory[#memory], nil, nil)
        end)
        local skipped = {}
        for number = 1, 2 do
          skipped[number] = select(3, step(function(_, index) memory[index][0] = number == 2 and 0 / 0 or 1 end))
        end
        return skipped
      end)
    ]]
    assert.are.same({ { false, true }, { false, true } }, results)
  end)

  it("raise a mismatch on each rank, with both calls, and the process lives on", function()
    local results = hosted [[
      return together(2, function(world)
        trainer(world, function(bucket)
          bucket:comm():allreduce(bucket:buffer(), world.rank == 0 and "mean" or "max")
        end)(function() end)
      end)
    ]]
    for rank = 0, 1 do
      assert.matches("host%.lua:%d+: .*mean.*host%.lua:%d+.*max", results[rank + 1])
    end
  end)
end)

local process = require "spec.support.process"

--- Runs on each rank. For each hook: the steps that were skipped, how many weights differ from those of a run that
--- never had the bad steps, and whether the weights moved.
local function train_with_faults(ddprt, world)
  -- The matrix is large enough for several rounds of the shared window. The vector is one that PowerSGD sends as it is.
  local nn, rows, columns, extra = ddprt.nn, 1024, 512, 100
  local count = rows * columns + extra
  local faults = { [1] = { 0, math.huge }, [3] = { count - 1, 0 / 0 }, [4] = { 2 ^ 18 + 5, -math.huge } }
  local function train(hook, steps)
    local w, z = nn.parameter(ddprt.zeros { rows, columns }), nn.parameter(ddprt.zeros(extra))
    local model, skipped = nn.module { w = w, z = z, forward = print }, {}
    local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, hook = hook }
    for _, step in ipairs(steps) do
      local g, fault = ddprt.generator("per_rank", step):normal(ddprt.zeros(count)), faults[step]
      if fault and world.rank == step % world.size then g:narrow(1, fault[1], 1):fill(fault[2]) end
      trainer:step(function()
        return (w * g:narrow(1, 0, count - extra):view(rows, columns)):sum()
          + (z * g:narrow(1, count - extra, extra)):sum()
      end)
      if trainer.run.skipped then table.insert(skipped, step) end
    end
    return trainer.run.buckets[1]:weights():clone(), skipped
  end
  local results = {}
  for _, name in ipairs { "allreduce", "fp16", "bf16", "topk", "sign", "quantize", "powersgd", "batched_powersgd" } do
    local weights, skipped = train(ddprt.hooks[name], { 1, 2, 3, 4, 5 })
    table.insert(results, { name, skipped, weights:ne((train(ddprt.hooks[name], { 2, 5 }))):sum(), weights:norm() > 0 })
  end
  return results
end

describe("inf or NaN in one rank's gradient #cpu", function()
  for _, case in ipairs { { 1, "1" }, { 3, "1" }, { 2, "0" } } do
    local ranks, shared = unpack(case)
    it(("skips just that step under each hook, on %d ranks with shared memory %s"):format(ranks, shared), function()
      for _, results in ipairs(process.ranks(ranks, train_with_faults, { env = { DDPRT_SHARED_MEMORY = shared } })) do
        assert.are.equal(8, #results)
        for _, result in ipairs(results) do
          assert.are.same({ result[1], { 1, 3, 4 }, 0, true }, result)
        end
      end
    end)
  end

  -- A large bucket's check waits for the first use of the buffer or the flag, and `project` makes it in its own pass.
  it("is zeroed and skips the step on both ranks, whatever a user's hook does first with a large bucket", function()
    local by_rank = process.ranks(2, function(ddprt, world)
      local kit, side, results = require "spec.hooks.support.kit", 256, {}
      local plan = ddprt.compress.low_rank { { rows = side, columns = side, rank = 1 } }
      local pointer
      local function project(buffer, q, residual)
        return plan:project(ddprt.zeros(side), buffer, ddprt.zeros(side):fill(q), residual):sum() + buffer:sum()
      end
      local firsts = {
        function(buffer)
          return project(buffer, 0)
        end,
        function(buffer)
          return project(buffer, 1, ddprt.zeros_like(buffer):fill(2)) / 4 - side ^ 2
        end,
        function(buffer)
          return buffer:narrow(1, 0, 1):item()
        end,
        function()
          return 0
        end,
        function(buffer)
          pointer = pointer or buffer:pointer()
          return pointer[0]
        end,
        function(buffer)
          return ddprt.compress.scaled_encode(buffer):norm(0) + buffer:sum()
        end,
      }
      for index, first in ipairs(firsts) do
        local run = kit.run(function(bucket)
          local seen = first(bucket:buffer())
          if bucket:step() == 2 and world.rank == 1 then assert.are.same({ index, 0 }, { index, seen }) end
          bucket:comm():allreduce(ddprt.zeros(1), "sum") -- the only collective, and so the flag's only way across
          bucket:buffer():fill(1)
        end, { { "w", { side, side } } })
        results[index] = {}
        for step = 1, 3 do
          run.views.w:fill(1)
          if step == 2 and world.rank == 1 then run.views.w:view(-1):narrow(1, 777, 1):fill(math.huge) end
          run:reduce()
          results[index][step] = run.engine.run.skipped
        end
      end
      return results
    end)
    for _, results in ipairs(by_rank) do
      for index = 1, 6 do
        assert.are.same({ index, { false, true, false } }, { index, results[index] })
      end
    end
  end)

  it("reaches neither a user's hook nor on_step", function()
    local by_rank = process.ranks(2, function(ddprt, world)
      local nn, seen = ddprt.nn, {}
      local model = nn.module { w = nn.parameter(ddprt.zeros(2)), forward = print }
      local trainer = ddprt.trainer {
        model = model,
        optimizer = ddprt.optim.sgd { lr = 1 },
        hook = function(bucket)
          assert(bucket:buffer():norm() < math.huge)
          bucket:comm():allreduce(bucket:buffer(), "mean")
        end,
        policy = {
          on_step = function(run)
            seen = run.buckets[1]:buffer():totable()
          end,
        },
      }
      trainer:step(function()
        return (model.w * ddprt.tensor { 4, world.rank == 0 and 6 or 0 / 0 }):sum()
      end)
      return { trainer.run.skipped, seen }
    end)
    assert.are.same({ { true, { 2, 3 } }, { true, { 2, 3 } } }, by_rank)
  end)
end)

local process = require "spec.support.process"

-- Large enough for several rounds of the shared window, and a short last one.
local COUNT = 2 * 2 ^ 18 + 100

describe("a built-in hook's screen of its result #cpu", function()
  for _, case in ipairs { { 1, "1" }, { 2, "1" }, { 3, "1" }, { 2, "0" } } do
    local ranks, shared = unpack(case)
    it(("skips the steps that the runtime's would, on %d ranks with shared memory %s"):format(ranks, shared), function()
      local by_rank = process.ranks(ranks, function(ddprt, world, count)
        local spoilt = { [2] = { 0, math.huge }, [3] = { count - 1, 0 / 0 }, [5] = { 2 ^ 17 + 5, -math.huge } }
        spoilt[6] = { 2 ^ 19 - 1, 0 / 0 }
        local function train(hook, policy)
          local nn, noise, skipped, largest = ddprt.nn, ddprt.generator("per_rank", 3), {}, {}
          local model = nn.module { w = nn.parameter(ddprt.zeros(count)), forward = print }
          local trainer =
            ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, hook = hook, policy = policy }
          for step = 1, 7 do
            local g, fault = noise:normal(ddprt.zeros(count)), spoilt[step]
            if fault and world.rank == step % world.size then g:narrow(1, fault[1], 1):fill(fault[2]) end
            trainer:step(function()
              return (model.w * g):sum()
            end)
            skipped[step] = trainer.run.skipped
            if skipped[step] then table.insert(largest, trainer.run.buckets[1]:buffer():norm(math.huge)) end
          end
          return model.w:tensor():clone(), skipped, largest
        end
        local screened_first = {
          on_gradients = function(bucket)
            bucket:reduce()
          end,
        }
        local results = {}
        for _, name in ipairs { "allreduce", "fp16", "bf16", "topk", "sign" } do
          local weights, skipped, largest = train(ddprt.hooks[name]())
          local wanted = train(ddprt.hooks[name](), screened_first)
          results[name] = { skipped, largest, weights:ne(wanted):sum(), weights:norm(2) > 0 }
        end
        return results
      end, { argument = COUNT, env = { DDPRT_SHARED_MEMORY = shared } })
      local wanted = { { false, true, true, false, true, true, false }, { 0, 0, 0, 0 }, 0, true }
      for _, results in ipairs(by_rank) do
        assert.are.same({ allreduce = wanted, fp16 = wanted, bf16 = wanted, topk = wanted, sign = wanted }, results)
      end
    end)
  end

  it("is used by no rank if one has a policy or a hook of its own", function()
    local by_rank = process.ranks(2, function(ddprt, world)
      local function own_mean(bucket)
        bucket:comm():allreduce(bucket:buffer(), "mean")
      end
      local nn, seen = ddprt.nn, {}
      for index, own in ipairs { { policy = { on_step = function() end } }, { hook = own_mean } } do
        local job = world.rank == 0 and own or {}
        job.model = nn.module { w = nn.parameter(ddprt.zeros(2)), forward = print }
        job.optimizer = ddprt.optim.sgd { lr = 1 }
        local trainer = ddprt.trainer(job)
        trainer:step(function()
          return (job.model.w * ddprt.tensor { 4, world.rank == 0 and 6 or 0 / 0 }):sum()
        end)
        seen[index] = { trainer.run.skipped, job.model.w:tensor():totable() }
      end
      return seen
    end)
    local skipped = { true, { 0, 0 } }
    assert.are.same({ { skipped, skipped }, { skipped, skipped } }, by_rank)
  end)

  it("is not used where a policy could see the difference", function()
    local by_rank = process.ranks(2, function(ddprt, world)
      local nn, seen = ddprt.nn, nil
      local model = nn.module { w = nn.parameter(ddprt.zeros(2)), forward = print }
      local policy = {
        on_step = function(run)
          seen = run.buckets[1]:buffer():totable()
        end,
      }
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, policy = policy }
      trainer:step(function()
        return (model.w * ddprt.tensor { 4, world.rank == 0 and 6 or 0 / 0 }):sum()
      end)
      return { trainer.run.skipped, seen }
    end)
    assert.are.same({ { true, { 2, 3 } }, { true, { 2, 3 } } }, by_rank)
  end)
end)

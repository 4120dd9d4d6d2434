local devices = require "spec.support.devices"
local process = require "spec.support.process"

local function follow(_, world, cases)
  local reference, simulate = require "spec.policies.reference", require "spec.policies.simulate"
  for _, case in ipairs(cases) do
    local name, options = case[1]:match "^([%w_]+)(.*)$"
    local gradient = simulate.drifting(case.drift or 12)
    local setup = { steps = case.steps, ranks = world.size, count = 200, lr = simulate.LR, gradient = gradient }
    local wanted, sent = (reference[name] or reference.periodic)(
      setup,
      loadstring("return " .. options)(),
      case.topk and reference.topk(setup, case.topk)
    )
    local got = simulate.run {
      policy = case[1],
      steps = case.steps,
      gradient = gradient,
      hook = case.topk and ("topk{ratio=%g}"):format(case.topk),
      shapes = case.topk and { { 200 } },
    }
    local wrong, payload = 0, 0
    for index = 1, 200 do
      local is_right = true
      for step, weights in ipairs(got.weights) do
        local right = wanted[step][world.rank + 1][index]
        is_right = is_right and math.abs(weights[index] - right) <= 1e-3 + 1e-4 * math.abs(right)
      end
      wrong = wrong + (is_right and 0 or 1)
    end
    for _, bytes in ipairs(got.payload) do
      payload = payload + bytes
    end
    -- f32 and f64 may decide differently for a scalar on the edge of the threshold.
    local has_threshold = options:find "threshold"
    assert(wrong <= (has_threshold and 2 or 0), ("%s: %d scalars are wrong"):format(case[1], wrong))
    local is_right = case.topk or math.abs(payload - 4 * sent) <= (has_threshold and 0.01 * payload or 0)
    assert(is_right, ("%s sent %d bytes, not %d"):format(case[1], payload, 4 * sent))
  end
end

devices.describe("the built-in policies", function(device)
  local function on_ranks(count, cases)
    process.ranks(count, follow, devices.with(device, { argument = cases }))
  end

  it("follow the reference on two ranks", function()
    on_ranks(2, {
      { "local_sgd{period=3, warmup=2, outer={lr=0.7, momentum=0.9}}", steps = 13 },
      { "freezing{period=2, threshold=0.3}", steps = 50 },
      { "freezing{period=1, warmup=2, threshold=0.3, tighten_at=0.4, check_every=2}", steps = 50 },
      {
        "adaptive_frequency{period=4, threshold=0.3, tighten_at=0.4, target=0.3, increment=2, max_period=9}",
        steps = 90,
      },
      { "masked_accumulation{period=2, threshold=0.3, switch_below=0.6}", steps = 40 },
      { "masked_accumulation{period=2, threshold=0.6, reset_every=10}", steps = 44, drift = 0 },
      { "local_sgd{period=4}", steps = 20, topk = 0.25 },
      { "freezing{period=2, threshold=0.3}", steps = 40, topk = 0.25 },
    })
  end)

  it("follow the reference on four ranks, in groups too", function()
    on_ranks(4, {
      { "local_sgd{period=4, warmup=3}", steps = 14 },
      { "hierarchical{ {period=2, size=2}, {period=6} }", steps = 13 },
      { "hierarchical{ {period=1, size=2}, {period=3}, warmup=2 }", steps = 10 },
      { "hierarchical{ {period=3}, {period=4, size=2} }", steps = 15 },
    })
  end)

  it("keep the ranks together with every built-in hook", function()
    process.ranks(3, function(ddprt)
      local check, expect = require "ddprt.base.check", require "spec.support.expect"
      local simulate = require "spec.policies.simulate"
      local arguments = {
        warmup = "(1, topk{ratio=0.25})",
        error_feedback = "(quantize{bits=4})",
        per_parameter = "{ {'^[02]', sign}, {'.', topk{ratio=0.25}} }",
        topk = "{ratio=0.25}",
        local_sgd = "{period=2, warmup=2}",
        hierarchical = "{ {period=1, size=1}, {period=2, size='node'}, {period=4} }",
        freezing = "{period=2, threshold=0.6}",
        adaptive_frequency = "{period=2, max_period=2, threshold=0.6, target=1}",
        masked_accumulation = "{period=2, threshold=0.6, switch_below=0.6}",
        phases = "{ {steps=2}, {steps=3, policy=freezing{period=2}}, {policy=local_sgd{period=3}} }",
      }
      local function steady(step, rank, index)
        return index % 3 == 0 and (step % 4 < 2 and 1 or -1) * (step % 2) or 1 + (index + rank) % 4
      end
      local exact = ddprt.tensor(simulate.exact(8, 160, steady))
      for _, policy in ipairs(check.sorted_keys(ddprt.policies)) do
        for _, hook in ipairs(check.sorted_keys(ddprt.hooks)) do
          local case = { steps = 8, finish = true, gradient = steady, shapes = { { 10 }, { 5, 10 }, { 10, 10 } } }
          case.policy, case.hook = policy .. (arguments[policy] or ""), hook .. (arguments[hook] or "")
          local got, name = simulate.run(case), case.policy .. " with " .. case.hook
          assert(simulate.is_shared(got.final), name .. ": the final weights differ")
          local distance = ddprt.tensor(got.final):sub(exact):norm() / exact:norm()
          -- DeMo's result is a sign, which is no estimate of the mean.
          if hook ~= "demo" then expect.near(0, distance, 0.6, name .. ": the distance from exact training") end
        end
      end
    end, device)
  end)
end)

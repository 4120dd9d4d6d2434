local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function cases(case)
  case("follows its definition, and sends the change and one more vector a round", function(_, world, kit)
    local reference, simulate = kit.reference, require "spec.policies.simulate"
    local COUNT, STEPS, EMA = 41, 45, 0.9
    -- A pull on all ranks grows from step 9, so C first falls and then rises.
    local function gradient(step, rank, index)
      return simulate.drifting(0)(step, rank, index) + (index % 20 > 0 and math.max(step - 9, 0) / 2 or 0)
    end
    local policy, lines = simulate.logging(dofile "examples/policies/gift.lua" { period = 3, window = 2, ema = EMA })
    local got = simulate.run {
      steps = STEPS,
      shapes = { { 1 }, { 37 }, { 1, 3, 1, 1 } },
      gradient = gradient,
      finish = true,
      policy = policy,
      keys = { bucket_mb = 1e-6 },
    }

    local anchor, changes, periods = reference.zeros(COUNT), {}, {}
    local period, window, lowest, since, direction, magnitude, rounds_above = 3, 2, math.huge, 0, {}, {}, 0
    for step = 1, STEPS do
      for rank = 1, world.size do
        changes[rank] = reference.list(COUNT, function(i)
          return (since > 0 and changes[rank][i] or 0) - simulate.LR * gradient(step, rank - 1, i)
        end)
      end
      since = since + 1
      local is_round = since == period
      assert.equal(is_round and (period > 1 and 8 or 4) * COUNT or 0, got.payload[step])
      if is_round then
        local mean, c = reference.mean(changes), 0
        anchor, since = reference.add(anchor, mean), 0
        kit.close(anchor, got.weights[step], 1e-6, "step " .. step)
        for i = 1, COUNT do
          local sum = 0
          for _, change in ipairs(changes) do
            sum = sum + math.abs(change[i])
          end
          direction[i] = EMA * (direction[i] or 0) + (1 - EMA) * mean[i]
          magnitude[i] = EMA * (magnitude[i] or 0) + (1 - EMA) * sum / world.size
          c = c + (magnitude[i] > 0 and math.abs(direction[i]) / magnitude[i] / COUNT or 0)
        end
        if period > 1 then kit.close({ c }, { lines[step].consistency }, 1e-6, "C at step " .. step) end
        lowest, rounds_above = math.min(lowest, c), c < lowest and 0 or rounds_above + 1
        if rounds_above == window then
          period, window, lowest, direction, magnitude = math.ceil(period / 2), 2 * window, math.huge, {}, {}
        end
      end
      assert.equal(period, lines[step].period)
      periods[period] = true
    end
    assert.is_true(periods[2] and periods[1])
    kit.close(since > 0 and reference.add(anchor, reference.mean(changes)) or anchor, got.final, 1e-6)
  end)

  case("measures the same at any scale, and 0 without gradients", function(_, _, kit)
    local simulate, found = require "spec.policies.simulate", {}
    for index, scale in ipairs { 1, 2 ^ -100, 2 ^ 100, 0 } do
      local policy, lines = simulate.logging(dofile "examples/policies/gift.lua" { period = 2 })
      local function gradient(...)
        return scale * simulate.drifting(3)(...)
      end
      simulate.run { steps = 4, shapes = { { 23 } }, policy = policy, gradient = gradient }
      found[index] = lines[4].consistency
    end
    assert.is_true(found[1] > 0.1)
    kit.close({ found[1], found[1], found[1], 0 }, found, 1e-6)
  end)
end

devices.describe("the example of GIFT", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 3, 8 } or { 3 }) do
    together(ranks, device, cases)
  end
end)

local devices = require "spec.support.devices"
local together = require "spec.hooks.support.together"

local function exact_cases(case)
  case("allreduce gives the mean of every bucket", function(ddprt, _, kit)
    local run = kit.run(ddprt.hooks.allreduce, kit.SHAPES, { bucket_mb = 0.002 })
    local results, means = run:step()
    for name, mean in pairs(means) do
      kit.close(mean, results[name], 1e-6, name)
    end
    assert.equal(4 * (576 + 16 + 4290 + 1273 + 6 + 100), run:payload_bytes())
  end)

  case("noop sends nothing and changes nothing", function(ddprt, world, kit)
    local run = kit.run(ddprt.hooks.noop, { { "w", { 2 } } })
    run.views.w:fill(world.rank)
    assert.equal(0, run:reduce().payload_bytes)
    assert.same({ world.rank, world.rank }, run.views.w:totable())
  end)

  case("warmup is exact for its rounds, and then starts the inner hook at round 1", function(ddprt, _, kit)
    local hook = ddprt.hooks.warmup(2, function(bucket)
      bucket:buffer():fill(bucket:round())
    end)
    local results, means = kit.run(hook, { { "w", { 2 } } }):history(4)
    kit.close(means.w[1], results.w[1], 1e-6)
    kit.close(means.w[2], results.w[2], 1e-6)
    assert.same({ { 1, 1 }, { 2, 2 } }, { unpack(results.w, 3) })
  end)
end

local function codec_cases(case)
  case("topk follows its definition through ties", function(ddprt, world, kit)
    local reference = kit.reference
    for _, feedback in ipairs { true, false } do
      local run = kit.run(ddprt.hooks.topk { ratio = 0.03125, error_feedback = feedback }, { { "w", { 1000 } } })
      local residuals = {}
      for _ = 1, 6 do
        local results, _, given = run:step(run:drawn_from(kit.whole_noise))
        local sent = reference.list(world.size, function(index)
          local sum = reference.add(given.w[index], residuals[index] or reference.zeros(1000))
          local kept = reference.topk(sum, 31)
          residuals[index] = feedback and reference.add(sum, kept, -1) or nil
          return kept
        end)
        kit.close(reference.mean(sent), results.w, 1e-6)
      end
      assert.equal(6 * 31 * 8, run:payload_bytes())
    end
  end)

  case("topk picks within each bucket, at least one", function(ddprt, _, kit)
    local shapes = { { "m", { 50 } }, { "y", { 500 } }, { "b", { 600 } }, { "z", { 24 } }, { "q", { 1000 } } }
    local run = kit.run(ddprt.hooks.topk, shapes, { bucket_mb = 2 ^ -8 })
    local results, means = run:step(function(_, _, count)
      return kit.noise(count, count)
    end)
    for k, names in pairs { [10] = { "q", "z" }, [11] = { "b", "y" }, [1] = { "m" } } do
      local function joined(by_name)
        local first, second = by_name[names[1]], by_name[names[2]] or {}
        return table.move(second, 1, #second, #first + 1, { unpack(first) })
      end
      kit.close(kit.reference.topk(joined(means), k), joined(results), 1e-6, names[1])
    end
  end)

  case("sign sends a bit a value and a scale a parameter, with feedback", function(ddprt, world, kit)
    local reference, run, residuals = kit.reference, kit.run(ddprt.hooks.sign, kit.SHAPES), {}
    for _ = 1, 3 do
      local results, _, given = run:step()
      for name, count in pairs(run.counts) do
        local sent = reference.list(world.size, function(index)
          local sum = reference.add(given[name][index], residuals[name .. index] or reference.zeros(count))
          local decoded = reference.sign(sum, { count })
          residuals[name .. index] = reference.add(sum, decoded, -1)
          return decoded
        end)
        kit.close(reference.mean(sent), results[name], 1e-6, name)
      end
      assert.equal(4 * (6 + 18 + 1 + 135 + 40 + 1 + 4), run.record.payload_bytes)
    end
  end)

  case("quantize sends packed codes and two floats a block", function(ddprt, world, kit)
    for index, words in ipairs { 4 * 32 + 4, 4 * 64 + 7, 4 * 128 + 13 } do
      local bits = 2 ^ index
      local run = kit.run(ddprt.hooks.quantize { bits = bits }, { { "w", { 21, 100 } } })
      local results, _, given = run:step()
      local sent = kit.reference.list(world.size, function(position)
        return (kit.reference.quantize(given.w[position], bits, 512))
      end)
      kit.close(kit.reference.mean(sent), results.w, 1e-6, bits .. " bits")
      assert.equal(4 * (words + 5 * 2), run:payload_bytes())
    end
  end)

  case("stochastic quantize draws differently on each rank and in each round", function(ddprt, _, kit)
    local run = kit.run(ddprt.hooks.quantize { bits = 2, stochastic = true }, { { "w", { 512 } } })
    local g = kit.reference.list(512, function(i)
      return ({ 0, 3 })[i] or 1.5
    end)
    local first, second = run:step(kit.always(g)).w, run:step(kit.always(g)).w
    assert.are_not.same(first, second)
    -- Ranks that drew alike would be off by 0.5 everywhere; four independent ones are off by 0.25.
    assert.near(0.25, kit.reference.norm(kit.reference.add(first, g, -1)) / math.sqrt(510), 0.04)
  end)

  case("one inf on one rank skips one step everywhere, and leaves the state finite", function(ddprt, _, kit)
    local hooks, g = ddprt.hooks, kit.low_rank(40, 30, 1)
    local spoiled = { unpack(g) }
    spoiled[156] = math.huge
    local all = { hooks.powersgd { rank = 2 }, hooks.batched_powersgd(), hooks.topk(), hooks.sign() }
    for index, inner in ipairs { hooks.error_feedback(hooks.quantize), unpack(all) } do
      local hook, states = kit.watched(inner)
      local run, result = kit.run(hook, { { "w", { 40, 30 } } }), nil
      for step = 1, 4 do
        local before = kit.flat(run.weights.w)
        result = run:step(function(_, rank)
          return step == 2 and rank == 1 and spoiled or g
        end).w
        local moved = kit.reference.norm(kit.reference.add(before, kit.flat(run.weights.w), -1))
        assert.same({ step == 2, step ~= 2 }, { run.record.skips == 4, moved > 0 })
      end
      assert.is_true(states[1].residual:norm() < math.huge)
      if index == 2 then kit.close(g, result, 1e-4) end
    end
  end)

  case("a NaN in one bucket skips the optimizer for all", function(ddprt, _, kit)
    local run = kit.run(
      ddprt.hooks.allreduce,
      { { "a", { 300 } }, { "b", { 300 } }, { "c", { 300 } } },
      { bucket_mb = 0.001 }
    )
    local _, first = run:step()
    run:step(function(name, rank, count)
      local g = kit.noise(count, rank)
      if name == "b" and rank == 1 then g[count] = 0 / 0 end
      return g
    end)
    local _, third = run:step()
    for name, weights in pairs(run.weights) do
      kit.close(kit.reference.add(first[name], third[name]), kit.reference.scaled(weights:totable(), -1), 1e-6, name)
    end
  end)
end

local function wrapper_cases(case)
  case("error_feedback does what the built-ins' own feedback does", function(ddprt, _, kit)
    local hooks, shapes = ddprt.hooks, { { "w", { 20, 30 } }, { "bias", { 20 } } }
    for _, name in ipairs { "powersgd", "batched_powersgd", "topk", "sign" } do
      local warmup = name:find "powersgd" and 1 or nil
      local own, own_states = kit.watched(hooks[name] { warmup = warmup })
      local wrapped, states = kit.watched(hooks.error_feedback(hooks[name] { warmup = warmup, error_feedback = false }))
      local wanted, got = kit.run(own, shapes):history(4), kit.run(wrapped, shapes):history(4)
      kit.close(wanted.w[4], got.w[4], 1e-4, name)
      kit.close(own_states[1].residual:totable(), states[1].residual:totable(), 1e-4, name .. "'s residual")
    end
  end)

  case("error_feedback reaches through warmup and per_parameter", function(ddprt, _, kit)
    local hooks, shapes = ddprt.hooks, { { "1.w", { 90 } }, { "1.b", { 7 } }, { "2.w", { 60 } }, { "2.b", { 0 } } }
    local function rules(feedback)
      return hooks.warmup(1, hooks.per_parameter { { "w$", hooks.topk { ratio = 0.1, error_feedback = feedback } } })
    end
    local wanted = kit.run(rules(true), shapes):history(4)
    assert.same(wanted, (kit.run(hooks.error_feedback(rules(false)), shapes):history(4)))
  end)

  case("per_parameter takes the first match, else the mean", function(ddprt, _, kit)
    local calls = {}
    local function fill_with(value)
      return function(bucket)
        calls[value] = { bucket:names(), bucket:buffer():numel(), bucket:gradients()[1]:shape() }
        bucket:buffer():fill(value)
      end
    end
    local hook = ddprt.hooks.per_parameter { { "^t", fill_with(1) }, { "i", fill_with(2) }, { "none", error } }
    local results, means = kit.run(hook, kit.SHAPES):step()
    assert.same({ { { "tiny", "tall" }, 1279, { 2, 3 } }, { { "wide", "bias" }, 4306, { 33, 130 } } }, calls)
    assert.same({ 1, 1, 2, 2 }, { results.tiny[6], results.tall[1273], results.wide[1], results.bias[16] })
    kit.close(means.row, results.row, 1e-6)
    kit.close(means.conv, results.conv, 1e-6)
  end)

  case("per_parameter copies only parameters that lie apart", function(ddprt, _, kit)
    for _, pattern in ipairs { "[ab]", "[ac]" } do
      local run, seen
      local function probe(bucket)
        bucket:buffer():fill(5)
        seen = run.views.a:max() == 5
      end
      run =
        kit.run(ddprt.hooks.per_parameter { { pattern, probe } }, { { "a", { 1 } }, { "b", { 2 } }, { "c", { 3 } } })
      assert.same({ { 5 }, pattern == "[ab]" }, { run:step().a, seen })
    end
  end)

  case("the compression rate covers several PowerSGDs in one step", function(ddprt, _, kit)
    local hooks = ddprt.hooks
    local hook = hooks.per_parameter { { "a", hooks.powersgd { rank = 1 } }, { "b", hooks.powersgd { rank = 3 } } }
    local record = kit.run(hook, { { "a", { 40, 30 } }, { "b", { 20, 50 } } }):reduce()
    assert.near(2200 / (70 + 210), record.logged.compression_rate, 1e-9)
  end)
end

local function refusal_cases(case)
  case("refuse bad options", function(ddprt, _, kit)
    local hooks, refuses = ddprt.hooks, kit.refuses
    local low_rank = {
      rank = { 0, 1.5, "2" },
      warmup = { -1, 0.5 },
      min_compression_rate = { -1, 0 / 0 },
      error_feedback = { 1 },
      warm_start = { "no" },
      seed = { -1, 2 ^ 33 },
    }
    for name, options in pairs {
      powersgd = low_rank,
      batched_powersgd = low_rank,
      topk = { ratio = { 0, 1.01, -1, 0 / 0, "1%" }, error_feedback = { 0 } },
      sign = { error_feedback = { 0 } },
      quantize = { bits = { 1, 3, 16, "8" }, block = { 0, 2.5, 2 ^ 25 }, stochastic = { 1 } },
      allreduce = {},
      noop = {},
    } do
      for option, bad_values in pairs(options) do
        for _, bad in ipairs(bad_values) do
          refuses(("%s: %s must be"):format(name, option), hooks[name], { [option] = bad })
        end
        refuses(("did you mean '%s'"):format(option), hooks[name], { [option .. "x"] = 1 })
      end
      refuses(name .. ": there is no option 'colour'", hooks[name], { colour = 1 })
      refuses(name .. ": the options must be a table", hooks[name], 4)
    end
  end)

  case("refuse bad arguments to wrappers", function(ddprt, _, kit)
    local hooks, refuses = ddprt.hooks, kit.refuses
    refuses("the number of rounds must be", hooks.warmup, -1, hooks.topk)
    refuses("warmup: the inner hook must be a function", hooks.warmup, 1)
    refuses("error_feedback: the inner hook must be a function", hooks.error_feedback)
    refuses("every_step is a policy", hooks.error_feedback, ddprt.policies.every_step)
    refuses("must be a list of pairs", hooks.per_parameter)
    refuses("must be a list of pairs", hooks.per_parameter, { bias = hooks.noop })
    refuses("rule 1 must be a pair", hooks.per_parameter, { "bias", hooks.noop })
    refuses("rule 2 must be a pair", hooks.per_parameter, { { "a", hooks.noop }, { "b" } })
    refuses("the pattern of rule 1 must be a string", hooks.per_parameter, { { hooks.noop, "a" } })
    refuses("the hook of rule 1 must be a function", hooks.per_parameter, { { "a", "topk" } })
    refuses("'[a' is not a Lua pattern", hooks.per_parameter, { { "[a", hooks.noop } })
  end)

  case("refuse error_feedback around what cannot take it, when it is made", function(ddprt, _, kit)
    local hooks, refuses = ddprt.hooks, kit.refuses
    for _, name in ipairs { "powersgd", "batched_powersgd", "topk", "sign" } do
      refuses(name .. " has error feedback of its own", hooks.error_feedback, hooks[name])
    end
    refuses("noop sends nothing", hooks.error_feedback, hooks.noop)
    refuses("feedback of its own", hooks.error_feedback, hooks.error_feedback(hooks.quantize))
    refuses("topk has error feedback", hooks.error_feedback, hooks.warmup(5, hooks.topk))
    refuses(
      "sign has error feedback",
      hooks.error_feedback,
      hooks.per_parameter { { "a", hooks.quantize }, { "b", hooks.sign } }
    )
  end)

  case("refuse at the first step what only that can show", function(ddprt, _, kit)
    local hooks = ddprt.hooks
    local function refuses(text, hook)
      local run = kit.run(hook, { { "a", { 9, 9 } }, { "b", { 3 } } })
      kit.refuses(text, run.reduce, run)
    end
    local function silent() end
    refuses("never called bucket:sent", hooks.error_feedback(silent))
    refuses("never called bucket:sent", hooks.error_feedback(hooks.per_parameter { { "a", silent } }))
    local function with_residual(bucket, state)
      bucket:sent(bucket:buffer())
      state.residual = ddprt.zeros_like(bucket:buffer())
    end
    refuses("feedback of its own", hooks.error_feedback(with_residual))
    refuses("feedback of its own", hooks.error_feedback(hooks.per_parameter { { "a", with_residual } }))
    local function twice(bucket)
      bucket:sent(bucket:buffer())
      bucket:sent(bucket:buffer())
    end
    refuses("called bucket:sent twice", hooks.error_feedback(twice))
    refuses(
      "rank must return a whole number of 1 or more, but for 'b' it returned nil",
      hooks.powersgd { rank = silent }
    )
    refuses("'a[' is not a Lua pattern", function(bucket)
      bucket:call(1, hooks.per_parameter { { "a[", silent } })
    end)
  end)
end

devices.describe("the built-in hooks", function(device)
  together(4, device, function(case)
    exact_cases(case)
    codec_cases(case)
    wrapper_cases(case)
  end)
  together(1, device, refusal_cases)
end)

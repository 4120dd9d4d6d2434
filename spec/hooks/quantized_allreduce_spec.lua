local devices = require "spec.support.devices"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function on_any_count(case)
  case("follows its definition in each format, and sends its packed bytes", function(ddprt, world, kit)
    local scaled, ranks = require "spec.hooks.support.scaled", world.size
    for index, format in ipairs(scaled.FORMATS) do
      -- The last two have fewer blocks than 3 and 8 ranks, and so empty shards.
      for place, size in ipairs { { 331, 32 }, { 13, 7 }, { 1, 32 } } do
        local count, block, has_feedback = size[1], size[2], (index + place + ranks) % 2 == 0
        -- Thirds of Microscaling values add up to exact ties, which f32 and f64 miss on different sides.
        if ranks == 3 and format:find "^mx" then has_feedback = false end
        local options = { format = format, block = block, error_feedback = has_feedback }
        local run = kit.run(ddprt.hooks.quantized_allreduce(options), { { "w", { count } } })
        local round = scaled.allreduce(format, block, has_feedback)
        for step = 1, has_feedback and 3 or 1 do
          local results, _, given = run:step()
          kit.close(round(given.w), results.w, 1e-6, ("%s of %d, step %d"):format(format, count, step), count ^ 0.5)
        end
        local shard = math.ceil(count / block / ranks) * scaled.row_bytes(format, math.min(block, count))
        assert.same(
          { (ranks + 1) * shard, 2 * (ranks - 1) * shard },
          { run.record.payload_bytes, run.record.link_bytes }
        )
      end
    end
  end)

  case("keeps zeros, tiny and huge values, and a finite residual", function(ddprt, _, kit)
    local scaled = require "spec.hooks.support.scaled"
    for _, format in ipairs { "int4", "mxfp4" } do
      local hook, states = kit.watched(ddprt.hooks.quantized_allreduce { format = format, error_feedback = true })
      local run, values = kit.run(hook, { { "w", { 128 } } }), {}
      for i = 1, 128 do
        values[i] = ({ 0, 2 ^ -126, 1, 2 ^ 127 })[math.ceil(i / 32)] * (i % 32 - 16) / 8.25
      end
      local results = run:step(kit.always(values))
      for i, wanted in ipairs(scaled.rounded(ddprt.tensor(values):totable(), format, 32)) do
        assert(math.abs(results.w[i] - wanted) <= 1e-5 * math.abs(wanted), format .. " at " .. i)
      end
      assert.is_true(states[1].residual:norm(math.huge) < math.huge)
    end
  end)
end

local function on_several(case)
  case("is 4 bits in blocks of 32 with no feedback by default", function(ddprt, _, kit)
    assert.same({ format = "int4", block = 32, error_feedback = false }, ddprt.hooks.quantized_allreduce().options)
    for name, value in pairs { format = "fp4", block = 0, error_feedback = 1 } do
      kit.refuses(name .. " must be", ddprt.hooks.quantized_allreduce, { [name] = value })
    end
    local fed = ddprt.hooks.quantized_allreduce { error_feedback = true }
    kit.refuses("feedback of its own", ddprt.hooks.error_feedback, fed)
  end)

  case("loses nothing inside wrappers, in a group, in 16 bits, or under a mask that moves", function(ddprt, world, kit)
    local hooks, count = ddprt.hooks, 150
    local fed, plain = hooks.quantized_allreduce { error_feedback = true }, hooks.quantized_allreduce { block = 8 }
    local pair = world:split(math.min(world.rank, 1))
    for index, how in ipairs {
      { hook = fed },
      { hook = hooks.error_feedback(plain) },
      { hook = hooks.fp16(hooks.warmup(1, hooks.per_parameter { { "", fed } })) },
      { hook = fed, comm = pair },
      { hook = fed, is_masked = true },
      { hook = fed, dtype = "bf16", tolerance = 1e-2 },
    } do
      local owed, comm = ddprt.zeros(count), how.comm or world
      local policy = { on_gradients = function() end }
      function policy.on_weights(bucket)
        local step = bucket:step()
        local t = ddprt.tensor(kit.noise(count, 10 * step + world.rank)):to(how.dtype or "f32")
        local mask = ddprt.zeros(count, { dtype = "u8" })
        mask:narrow(1, 10 * step, 100):fill(1)
        owed:add(t)
        owed:sub(bucket:reduce(t, { hook = how.hook, comm = comm, mask = how.is_masked and mask or nil }))
      end
      local run = kit.run(hooks.allreduce, { { "w", { count } } }, { policy = policy })
      for _ = 1, 4 do
        run:reduce()
      end
      local residual = comm:allreduce(run.engine.run.buckets[1]:take_residual "deltas", "mean")
      assert.is_true(residual:norm() > 0.3)
      local tolerance = how.tolerance or index == 3 and 1e-3 or 1e-6
      kit.close(comm:allreduce(owed, "mean"):totable(), residual:totable(), tolerance, "case " .. index, count ^ 0.5)
    end
  end)

  case("puts no large residual on small scalars when a mask moves", function(ddprt, world, kit)
    local hook, results = ddprt.hooks.quantized_allreduce { error_feedback = true }, {}
    local policy = { on_gradients = function() end }
    function policy.on_weights(bucket)
      local t, mask = ddprt.tensor(kit.noise(200, world.rank)), ddprt.zeros(200, { dtype = "u8" })
      t:narrow(1, 0, 100):mul(1e6)
      mask:narrow(1, 100 * #results, 100):fill(1)
      table.insert(results, bucket:reduce(t, { hook = hook, mask = mask }):narrow(1, 100, 100):norm(math.huge))
    end
    local run = kit.run(hook, { { "w", { 200 } } }, { policy = policy })
    run:reduce()
    run:reduce()
    assert.is_true(results[2] <= 3)
  end)
end

devices.describe("quantized_allreduce", function(device)
  together(3, device, function(case)
    on_any_count(case)
    on_several(case)
  end)
  if device ~= devices.cpu then return end
  together(1, device, on_any_count)
  together(8, device, function(case)
    on_any_count(case)
    case("puts under a sixth of quantize's bytes on the link, and 30% of those at 4 bits", function(ddprt, _, kit)
      local function link_bytes(hook)
        return kit.run(hook, { { "w", { 8, 512 } } }):reduce().link_bytes
      end
      local hooks = ddprt.hooks
      local got =
        { link_bytes(hooks.quantized_allreduce), link_bytes(hooks.quantize), link_bytes(hooks.quantize { bits = 4 }) }
      assert.same({ 14 * 16 * 20, 7 * 8 * 520, 7 * 8 * 264 }, got)
    end)
  end)
end)

--- Trains in `folder` up to step `last` with SGD at a rate of 1. Only the first two steps have gradients.
local function train(ddprt, world, given)
  local kit, runs = require "spec.hooks.support.kit", require "spec.checkpoint.runs"
  local hook, results = ddprt.hooks.quantized_allreduce { error_feedback = true }, {}
  for _, name in ipairs { "all", "groups" } do
    local w = ddprt.nn.parameter(ddprt.zeros(150))
    local policy = {
      on_gradients = function(bucket)
        local step = bucket:step()
        bucket:buffer():copy(ddprt.tensor(kit.noise(150, 10 * step + world.rank))):mul(step <= 2 and 1 or 0)
        bucket:reduce { comm = name == "groups" and world:split(math.min(world.rank, 1)) or nil }
        if name == "groups" then world:allreduce(bucket:buffer(), "mean") end
      end,
    }
    local job = runs.job { hook = hook, policy = policy, optimizer = ddprt.optim.sgd { lr = 1 }, steps = given.last }
    job.model = ddprt.nn.module { w = w, forward = function() end }
    job.loss = function()
      return w:sum()
    end
    runs.train(job, { out = given.folder .. "/" .. name, resume = true })
    results[name] = w:tensor():totable()
  end
  return results
end

describe("quantized_allreduce's residuals #cpu", function()
  it("are delivered once after a resume on another rank count, also from groups of unlike sizes", function()
    local kit, folder = require "spec.hooks.support.kit", process.folder()
    local wanted = kit.reference.zeros(150)
    for _, seed in ipairs { 10, 11, 12, 20, 21, 22 } do
      wanted = kit.reference.add(wanted, kit.noise(150, seed), -1 / 3)
    end
    local saved = process.ranks(3, train, { argument = { folder = folder, last = 2 } })[1]
    local resumed = process.ranks(2, train, { argument = { folder = folder, last = 10 } })[1]
    for _, name in ipairs { "all", "groups" } do
      assert.is_true(kit.reference.norm(kit.reference.add(wanted, saved[name], -1)) > 0.3)
      kit.close(wanted, resumed[name], 1e-6, name)
    end
  end)
end)

local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Orthonormalising magnifies a rounding of 6e-8 by P's condition number, which is up to a few hundred here.
local F32 = 1e-4

--- The reference is one rank on the mean gradient.
local function against_reference(ddprt, world)
  local dense, simulate, results = require "spec.methods.dense_reference", require "spec.policies.simulate", {}
  local function first_q(columns, length)
    return ddprt.generator("shared", 0):normal(ddprt.zeros { columns, length }):totable()
  end
  local function try(name, shapes, gradient, options, keys)
    local case = { ranks = world.size, steps = 4, shapes = shapes, gradient = gradient, keys = keys or {} }
    local lr, decay = options.lr or 0.01, options.weight_decay or 0.01
    case.matrices = dense.dion(lr, decay, options.fraction or 0.25, options.momentum or 0.95, first_q)
    case.others, case.keys.method = dense.adamw((options.adamw or {}).lr or lr, decay), ddprt.methods.dion(options)
    local run = simulate.run(case)
    local error = dense.error(dense.train(case), run.final, shapes)
    results[name] = { error = error, payload = run.payload, is_shared = simulate.is_shared(run.final) }
  end
  local shapes = { { 13, 7 }, { 5 }, { 1, 1 }, { 1, 7 }, { 7, 1 }, { 1 }, { 5, 2, 3, 3 }, { 6, 6 }, { 33, 37 } }
  try("defaults", shapes, dense.noise, {})
  local options = { fraction = 0.5, momentum = 0.7, lr = 0.1, weight_decay = 0.5, adamw = { lr = 0.02 } }
  try("options", shapes, dense.noise, options, { bucket_mb = 25, loss_scale = 1024 })
  for _, scale in ipairs { 0, 2 ^ -27, 2 ^ 100, 2 ^ 127 } do
    try("a scale of " .. scale, { { 9, 20 } }, function(...)
      return scale * dense.noise(...)
    end, {})
  end
  for _, side in ipairs { 12, 40 } do -- each way of orthonormalising
    try("zeros, and then a gradient of rank 1 and side " .. side, { { side, side } }, function(step, rank, index)
      local entry = dense.noise(0, 1, math.ceil(index / side)) * dense.noise(0, 2, index % side)
      return step <= 2 and 0 or (rank + 1) * entry
    end, {})
  end
  return results
end

devices.describe("dion", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 3, 8 } or { 3 }) do
    it(
      ("on %d ranks agrees with one rank on their mean gradient in f64, and sends only factors"):format(ranks),
      function()
        local results = process.ranks(ranks, against_reference, device)[1]
        for name, result in pairs(results) do
          expect.near(0, result.error, F32, "the error for " .. name)
          assert.is_true(result.is_shared, name)
        end
        local bytes = 4 * (2 * (13 + 7) + 5 + 2 + 8 + 8 + 1 + 2 * (5 + 18) + 2 * (6 + 6) + 9 * (33 + 37))
        assert.are.same({ bytes, bytes, bytes, bytes }, results.defaults.payload)
      end
    )
  end
end)

describe("dion", function()
  it("clips each rank's own gradient, and keeps the replicas equal", function()
    process.ranks(3, function(ddprt, world)
      local dense, simulate = require "spec.methods.dense_reference", require "spec.policies.simulate"
      local function final(clip_norm, scale)
        return simulate.run({
          steps = 3,
          shapes = { { 4, 6 }, { 1 } },
          keys = { method = ddprt.methods.dion, clip_norm = clip_norm },
          gradient = function(step, rank, index) -- 25 values, so the norm is 5 times the scale
            return dense.noise(step, rank, index) < 0 and -scale or scale
          end,
        }).final
      end
      local clipped = final(5, 10 ^ world.rank)
      assert.is_true(simulate.is_shared(clipped))
      assert.are.near(0, dense.error(final(nil, 1), clipped, { { 25 } }), 1e-5)
    end)
  end)

  it("weights the ranks by their terms, and moves only what some rank used", function()
    local function train(ddprt, world)
      local nn, dense, model = ddprt.nn, require "spec.methods.dense_reference", { forward = error }
      for _, name in ipairs { "always", "frozen", "never", "once", "rarely" } do
        model[name] = nn.parameter(ddprt.zeros(name == "rarely" and { 4 } or { 4, 5 }):fill(1))
      end
      local job = { model = nn.module(model), method = ddprt.methods.dion, frozen = "frozen", bucket_mb = 1e-6 }
      local trainer = ddprt.trainer(job)
      for step = 1, 4 do
        trainer:step(function()
          local loss, terms = 0, 0
          for rank = world.size == 1 and 0 or world.rank, world.size == 1 and 2 or world.rank do
            for _, name in ipairs(step == 2 and rank == 1 and { "once", "rarely" } or { "always", "frozen" }) do
              local values = {}
              for index = 1, model[name]:tensor():numel() do
                values[index] = dense.noise(step, rank, index)
              end
              loss = (model[name] * ddprt.tensor(values):view(model[name]:shape())):sum() + loss
            end
            terms = terms + 1 + step * rank
          end
          return nn.mean_of(loss, terms)
        end)
      end
      local weights = {}
      for _, parameter in ipairs(nn.parameters(model)) do
        weights[parameter.name] = parameter.tensor:view(-1):totable()
      end
      return weights
    end
    local one, three = process.ranks(1, train)[1], process.ranks(3, train)
    for name, weights in pairs(one) do
      expect.near(weights, three[1][name], 1e-6, name)
      assert.are.same(three[1][name], three[2][name])
      assert.are.equal(name == "frozen" or name == "never", math.min(unpack(three[1][name])) == 1, name)
    end
  end)

  it("keeps the mean of M on another rank count, and refuses another fraction", function()
    local function train(ddprt, world, keys)
      local dense = require "spec.methods.dense_reference"
      local model = ddprt.nn.sequential { ddprt.nn.linear(7, 9) }
      keys.model, keys.method, keys.fraction = model, ddprt.methods.dion { fraction = keys.fraction }, nil
      local trainer = ddprt.trainer(keys)
      for step in trainer:steps() do
        local values = {}
        for index = 1, 63 do -- the ranks' own parts cancel
          values[index] = dense.noise(step, 0, index) + (2 * world.rank + 1 - world.size) * dense.noise(step, 1, index)
        end
        trainer:step(function()
          return (model[1].weight * ddprt.tensor(values):view(9, 7)):sum()
        end)
      end
      trainer:finish()
      return model[1].weight:tensor():totable()
    end
    local out = process.folder() .. "/run"
    process.ranks(3, train, { argument = { out = out, steps = 3, checkpoint_every = 3 } })
    local changed = { argument = { out = out, steps = 6, resume = true, fraction = 1 } }
    expect.refusal("--reset-state", process.ranks, 1, train, changed)
    local resumed = process.ranks(2, train, { argument = { out = out, steps = 6, resume = true } })[1]
    expect.near(process.ranks(1, train, { argument = { steps = 6 } })[1], resumed, 1e-6)
  end)

  it("refuses a hook, which it would never call, and a pattern that picks nothing", function()
    local job = jobs.small()
    expect.failure(process.ddprt { "train", job, "--method", "dion", "--hook", "topk" }, "was never called")
    for _, name in ipairs { "dion", "muloco" } do
      local refused = process.ddprt { "train", job, "--method", name .. "{hidden={'0.weight', 'blocks'}}" }
      expect.failure(refused, name .. ": hidden", "matches no parameter")
    end
  end)

  it("warns if it has no matrix, and so is only AdamW", function()
    local run = process.ddprt { "train", jobs.small(), "--steps", 1, "--method", "dion{hidden='bias'}" }
    expect.mentions(process.expect_success(run).stderr, "warning: dion has no matrix")
  end)
end)

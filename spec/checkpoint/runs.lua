--- Small training runs that can be cut short and resumed, many in one process.
local assert = require "luassert"
local ddprt = require "ddprt"
local jobs = require "spec.support.jobs"
local kit = require "spec.checkpoint.kit"
local modules = require "ddprt.checkpoint.modules"
local settings = require "ddprt.settings"
local storage = require "ddprt.ffi.storage"

local nn, runs = ddprt.nn, {}

--- With 3 ranks an epoch has 5 steps.
function runs.data(seed)
  local inputs = ddprt.generator("shared", seed or 7):normal(ddprt.zeros({ 64, 12 }, { device = "cpu" }))
  return ddprt.data.dataset(inputs, select(2, inputs:narrow(2, 0, 3):topk(1, { dim = 2 })):view(-1))
end

--- A job of two buckets, with further or replaced keys.
function runs.job(keys)
  local job = {
    model = nn.sequential { nn.linear(12, 16), nn.relu(), nn.linear(16, 3) },
    data = { train = runs.data() },
    optimizer = ddprt.optim.sgd { lr = 0.1, momentum = 0.9 },
    steps = 12,
    batch_size = 4,
    seed = 1,
    bucket_mb = 0.0001,
  }
  for key, value in pairs(keys or {}) do
    job[key] = value or nil
  end
  return job
end

--- Every bit of a model.
function runs.bits(model)
  local digests = {}
  for name, t in pairs(modules.tensors_of(model)) do
    digests[name] = storage.digest(t)
  end
  return digests
end

--- Returns `action(...)`, and what ddprt said meanwhile on this rank.
function runs.quietly(action, ...)
  local stderr, said = io.stderr, {}
  rawset(io, "stderr", {
    write = function(_, ...)
      said[#said + 1] = table.concat { ... }
    end,
  })
  local is_sound, result = pcall(action, ...)
  rawset(io, "stderr", stderr)
  settings.overrides, settings.finished_in = {}, {}
  if not is_sound then error(result, 0) end
  return result, table.concat(said)
end

--- Trains as if the command line had these options. Returns the summary, and what ddprt said.
function runs.train(job, options)
  settings.overrides = options or {}
  return runs.quietly(ddprt.train, job)
end

--- A checkpoint's tree, with no trainer.
function runs.saved(out, step)
  return ddprt.checkpoint.load(("%s/checkpoints/step-%d"):format(out, step))
end

--- A run that is ended after each of `stops` and resumed, and saves in between too, has the bits, the losses and the
--- totals of one that never saved. `make` gives the job's keys.
function runs.expect_exact(make, folder, stops)
  local unbroken, resumed, got = runs.job(make()), nil, nil
  local wanted = runs.train(unbroken, { out = folder .. "/unbroken" })
  for index = 1, #stops + 1 do
    resumed = runs.job(make())
    got = runs.train(resumed, { out = folder .. "/resumed", steps = stops[index], resume = true, checkpoint_every = 9 })
  end
  assert.are.same(runs.bits(unbroken.model), runs.bits(resumed.model))
  for _, name in ipairs { "steps", "loss", "skipped_steps", "payload_bytes", "test_loss" } do
    assert.are.equal(wanted[name], got[name], name)
  end
  for _, name in ipairs(ddprt.world().rank == 0 and { "step", "epoch", "lr", "loss", "loss_scale" } or {}) do
    local metrics = jobs.metrics(folder .. "/resumed")
    assert.are.same(jobs.column(jobs.metrics(folder .. "/unbroken"), name), jobs.column(metrics, name))
  end
  assert.is_truthy(kit.manifest(("%s/resumed/checkpoints/step-%d"):format(folder, got.steps)))
  return wanted
end

return runs

local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local reference = require "spec.methods.dense_reference"

--- Five Newton-Schulz steps multiply a rounding of 6e-8 by up to 3.4445^5, which is 485.
local F32 = 5e-5

local function on_fixture(ddprt, _, given)
  local finals = {}
  for number, options in ipairs(given.cases) do
    finals[number] = require("spec.policies.simulate").run({
      steps = given.gradients.shape[1],
      shapes = given.shapes,
      keys = { optimizer = ddprt.optim.muon(options) },
      gradient = function(step, _, index)
        return given.gradients.values[(step - 1) * given.gradients.shape[2] + index]
      end,
    }).final
  end
  return finals
end

local function against_reference(ddprt, world)
  local dense, simulate, errors = require "spec.methods.dense_reference", require "spec.policies.simulate", {}
  local function try(name, shapes, gradient)
    local keys =
      { optimizer = ddprt.optim.muon { lr = 0.1 }, bucket_mb = 25, precision = name == "bf16" and name or nil }
    local case = { ranks = world.size, steps = 3, shapes = shapes, gradient = gradient, keys = keys }
    case.matrices = dense.muon(0.1, 0.1)
    errors[name] = dense.error(dense.train(case), simulate.run(case).final, shapes)
  end
  -- The last three are one batch.
  local shapes = { { 1, 1 }, { 1, 7 }, { 7, 1 }, { 13, 5 }, { 5, 5 }, { 3, 2, 3, 3 }, { 3, 18 }, { 3, 9, 2 } }
  try("shapes", shapes, dense.noise)
  try("bf16", shapes, dense.noise)
  for _, scale in ipairs { 0, 2 ^ -60, 2 ^ -22, 2 ^ 100, 2 ^ 126 } do
    try("a scale of " .. scale, { { 9, 40 }, { 2, 2 } }, function(...)
      return scale * dense.noise(...)
    end)
  end
  -- Singular values that fall by a factor of 3 each, from 1 to under what f32 resolves.
  try("an ill-conditioned gradient", { { 18, 40 } }, function(_, _, index)
    local sum = 0
    for k = 0, 17 do
      sum = sum + 3 ^ -k * dense.noise(k, 1, math.ceil(index / 40)) * dense.noise(k, 2, index % 40)
    end
    return ddprt.tensor(sum, { device = "cpu" }):item()
  end)
  return errors
end

devices.describe("muon", function(device)
  it("follows torch.optim.Muon", function()
    local tensors, metadata = jobs.read_tensors "spec/fixtures/muon.safetensors"
    local given = dkjson.decode(metadata.setup)
    given.gradients = tensors.gradients
    local finals = process.ranks(1, on_fixture, devices.with(device, { argument = given }))[1]
    assert.are.equal(3, #finals)
    for number, final in ipairs(finals) do
      local exact, rounded = tensors["f64/" .. number].values, tensors["bf16/" .. number].values
      expect.near(0, reference.error(exact, final, given.shapes), F32, "the error from PyTorch's code in f64")
      -- bf16 rounds by up to 0.4% in each of fifteen products, and the polynomial's slope magnifies that.
      expect.near(0, reference.error(rounded, final, given.shapes), 0.05, "the error from PyTorch's result")
    end
  end)

  it("agrees with its definition in f64, for any shape and scale, and under mixed precision", function()
    for name, error in pairs(process.ranks(device == devices.cpu and 3 or 1, against_reference, device)[1]) do
      expect.near(0, error, F32, "the error for " .. name)
    end
  end)
end)

describe("muon", function()
  it("gives the same bits with any number of threads, and whatever oneDNN would pick", function()
    local function weights_with(threads, instructions)
      return process.ranks(1, function(ddprt)
        local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros { 150, 400 }), forward = error }
        ddprt.trainer({ model = model, optimizer = ddprt.optim.muon }):step(function()
          return (model.w * ddprt.generator("shared", 1):normal(ddprt.zeros { 150, 400 })):sum()
        end)
        return require("ddprt.ffi.storage").digest(model.w:tensor())
      end, { flags = { "--threads", threads }, env = { DNNL_MAX_CPU_ISA = instructions } })[1]
    end
    assert.are.equal(weights_with(1, "ALL"), weights_with(3, "SSE41"))
  end)

  it("leaves an unused parameter and its momentum alone, and decays only what it should", function()
    process.ranks(1, function(ddprt)
      local nn, gradient = ddprt.nn, ddprt.tensor { { 1, 2, 3 }, { -2, 0, 1 } }
      local model = { forward = error }
      for _, name in ipairs { "early", "late", "decayed", "exempt" } do
        model[name] = nn.parameter(ddprt.zeros({ 2, 3 }):fill(1))
      end
      local optimizer = ddprt.optim.muon { lr = 0.5, no_decay = "exempt" }
      local trainer = ddprt.trainer { model = nn.module(model), optimizer = optimizer }
      for step, name in ipairs { "early", "early", "late", "late" } do
        trainer:step(function()
          local used = (model[name] * gradient:clone():add(step % 2 * 5)):sum()
          return used + 0 * model.decayed:sum() + 0 * model.exempt:sum()
        end)
      end
      assert.are.same(model.early:tensor():totable(), model.late:tensor():totable())
      assert.are.near(0.95 ^ 4, model.decayed:tensor():max(), 1e-6)
      assert.are.equal(1, model.exempt:tensor():min())
    end)
  end)

  it("refuses a vector with a line that mends the job", function()
    local refused = process.ddprt { "train", jobs.small "optimizer = ddprt.optim.muon" }
    expect.failure(refused, "muon takes only matrices, but '2.bias' has shape [3]")
    local line = assert(refused.stderr:match "ddprt%.optim%.groups[^\n]*")
    process.expect_success(process.ddprt { "train", jobs.small("optimizer = " .. line) })
  end)

  it("names a bad option", function()
    process.ranks(1, function(ddprt)
      local bad = { ns_coefficients = { 1, 2, 0 / 0 }, ns_steps = 100, eps = 0, adjust_lr_fn = "rms", momentum = 2 }
      for name, value in pairs(bad) do
        require("spec.support.expect").refusal({ "muon", name, "must be" }, ddprt.optim.muon, { [name] = value })
      end
    end)
  end)
end)

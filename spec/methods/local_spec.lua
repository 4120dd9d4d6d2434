--- DiLoCo, MuLoCo and DES-LOC, and the choice of hidden matrices.
local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function against_reference(ddprt, world)
  local dense, simulate, results = require "spec.methods.dense_reference", require "spec.policies.simulate", {}
  local methods, shapes = ddprt.methods, { { 13, 7 }, { 5 }, { 1, 1 }, { 2, 2, 3, 3 } }
  local function try(name, method, case)
    case.ranks, case.shapes, case.gradient, case.finish = world.size, shapes, dense.noise, true
    case.keys = { method = method, optimizer = ddprt.optim.adamw { lr = 0.02 } }
    case.others = case.others or dense.adamw(0.02, 0.01)
    case.matrices = case.matrices or case.others
    local run, sent = simulate.run(case), {}
    for step, bytes in ipairs(run.payload) do
      sent[#sent + 1] = bytes > 0 and ("%d:%g"):format(step, bytes / (4 * #run.final)) or nil
    end
    local error = dense.error(dense.train(case), run.final, shapes)
    results[name] = { error = error, sent = table.concat(sent, " "), is_shared = simulate.is_shared(run.final) }
  end
  local outer, other_outer = { lr = 0.7, momentum = 0.9 }, { lr = 0.5, momentum = 0.3 }
  local muloco = methods.muloco { period = 2, outer = other_outer, lr = 0.01, muon = { lr = 0.1, weight_decay = 0 } }
  try("muloco", muloco, {
    steps = 5,
    period = 2,
    outer = other_outer,
    matrices = dense.muon(0.1, 0),
    others = dense.adamw(0.01, 0.01),
  })
  try("desloc", methods.desloc { period = 2, first = 2, second = 3, adamw = { weight_decay = 0.5 } }, {
    steps = 13,
    period = 2,
    moment_periods = { mean = 4, square = 6 },
    others = dense.adamw(0.02, 0.5),
  })
  if world.size ~= 3 or ddprt.zeros(1):device() ~= "cpu" then return results end
  try("default diloco", methods.diloco, { steps = 61, period = 30, outer = outer })
  try("default muloco", methods.muloco, { steps = 31, period = 30, outer = outer, matrices = dense.muon(0.02, 0.1) })
  try("default desloc", methods.desloc, { steps = 200, period = 32, moment_periods = { mean = 96, square = 192 } })
  return results
end

--- The steps that send anything, and how many times the model's bytes.
local SENT = {
  muloco = "2:1 4:1",
  desloc = "2:1 4:2 6:2 8:2 10:1 12:3",
  ["default diloco"] = "30:1 60:1",
  ["default muloco"] = "30:1",
  ["default desloc"] = "32:1 64:1 96:2 128:1 160:1 192:3",
}

devices.describe("diloco, muloco and desloc", function(device)
  for _, ranks in ipairs(device == devices.cpu and { 1, 3, 8 } or { 3 }) do
    it(("agree with their definitions in f64 on %d ranks, and send in the right steps"):format(ranks), function()
      for name, result in pairs(process.ranks(ranks, against_reference, device)[1]) do
        expect.near(0, result.error, 5e-5, "the error of " .. name) -- as for Muon alone
        assert.are.equal(SENT[name], result.sent, name)
        assert.is_true(result.is_shared, name)
      end
    end)
  end
end)

describe("the hidden matrices", function()
  it("are not embeddings or a language model's head, nor for muloco the output layer", function()
    process.ranks(1, function(ddprt)
      local nn, methods = ddprt.nn, ddprt.methods
      --- AdamW stands still at a rate of 0, so only the hidden matrices move.
      local function moved(method, classes, hidden, is_tied)
        local model = nn.sequential { nn.embedding(5, 4), nn.linear(4, 4), nn.linear(4, classes) }
        if is_tied then model[3].weight = model[1].weight end
        local options = { hidden = hidden, lr = 0, adamw = { lr = 0 }, muon = { lr = 0.1 } }
        if method == methods.dion then
          options.lr, options.muon = 0.1, nil
        end
        local trainer, before, names = ddprt.trainer { model = model, method = method(options) }, {}, {}
        for index, parameter in ipairs(nn.parameters(model)) do
          before[index] = parameter.tensor:clone()
        end
        trainer:step(function()
          return model(ddprt.tensor({ 0, 3 }, { dtype = "i32" })):tanh():sum()
        end)
        for index, parameter in ipairs(nn.parameters(model)) do
          names[#names + 1] = before[index]:ne(parameter.tensor):sum() > 0 and parameter.name or nil
        end
        return table.concat(names, " ")
      end
      assert.are.equal("1.weight", moved(methods.muloco, 3))
      assert.are.equal("1.weight 2.weight", moved(methods.dion, 3))
      for _, method in ipairs { methods.muloco, methods.dion } do
        assert.are.equal("1.weight", moved(method, 5))
        assert.are.equal("1.weight", moved(method, 5, nil, true))
        assert.are.equal("0.weight 2.weight", moved(method, 3, { "^0", "^2" }))
      end
    end)
  end)
end)

local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function run_cases(ddprt, world)
  local results = {}
  for _, case in ipairs(require "spec.train.step_cases") do
    results[case[1]] = { pcall(case[2], ddprt, world) }
  end
  return results
end

devices.describe("a step", function(device)
  local results
  lazy_setup(function()
    results = process.ranks(2, run_cases, device)
  end)
  for _, case in ipairs(require "spec.train.step_cases") do
    it(case[1], function()
      for _, of_rank in ipairs(results) do
        assert(unpack(of_rank[case[1]]))
      end
    end)
  end

  -- On more ranks, the hooks may wait for the others until backward is over.
  it("keeps f32 in the products of hooks that run during backward, under mixed precision", function()
    local seen = process.ranks(1, function(ddprt)
      local x, ones, products = ddprt.tensor { { 257, 2049, 0.25 } }, ddprt.zeros({ 3, 1 }):fill(1), {}
      local function hook(bucket)
        products[bucket:index()] = x:matmul(ones):item()
      end
      local model = ddprt.nn.sequential { ddprt.nn.linear(1, 1), ddprt.nn.linear(1, 1) }
      local job = { model = model, optimizer = ddprt.optim.adam(), hook = hook, precision = "bf16", bucket_mb = 1e-6 }
      ddprt.trainer(job):step(function()
        return model(ddprt.zeros { 1, 1 }):sum()
      end)
      return products
    end, device)[1]
    assert.are.same({ 2306.25, 2306.25, 2306.25, 2306.25 }, seen)
  end)
end)

describe("a job", function()
  it("names a bad frozen, precision or loss_scale", function()
    local cases = {
      {
        { frozen = { "bias", "head" } },
        "frozen: the Lua pattern 'head' matches no parameter; their names are weight",
      },
      { { frozen = "[" }, "frozen: '[' is not a Lua pattern" },
      { { frozen = { bias = true } }, "frozen must be a name pattern, a list of them, or a function" },
      { { frozen = "." }, "there is nothing to train" },
      { { precision = "f16" }, "precision must be one of f32, bf16, fp16" },
      { { loss_scale = 0 }, "loss_scale must be a number from" },
      { { loss_scale = { intervals = 5 } }, "did you mean 'interval'?" },
      { { loss_scale = { initial = 4, min = 8 } }, "min must not be over initial" },
      { { clip_norm = 0 }, "clip_norm must be a number over 0" },
      { { accumulate = 0 }, "accumulate must be a whole number of 1 or more" },
    }
    local messages = process.ranks(1, function(ddprt, _, all)
      local messages = {}
      for index, case in ipairs(all) do
        case[1].model, case[1].optimizer = ddprt.nn.linear(1, 1), ddprt.optim.adam
        messages[index] = select(2, pcall(ddprt.trainer, case[1]))
      end
      return messages
    end, { argument = cases })[1]
    for index, case in ipairs(cases) do
      expect.mentions(messages[index], case[2])
    end
  end)

  it("may freeze more parameters than Lua's stack holds", function()
    local names = process.ranks(1, function(ddprt)
      local model = { forward = function() end, head = ddprt.nn.parameter(ddprt.zeros(1)) }
      for index = 1, 8100 do
        model[index] = ddprt.nn.parameter(ddprt.zeros(1))
      end
      local trainer = ddprt.trainer { model = ddprt.nn.module(model), optimizer = ddprt.optim.adam, frozen = "^%d" }
      return trainer.run.buckets[1]:names()
    end)[1]
    assert.are.same({ "head" }, names)
  end)

  it("has diverged after 50 skips that no lower loss scale can cure", function()
    local outcomes = process.ranks(1, function(ddprt)
      local outcomes = {}
      for index, scale in ipairs { { initial = 2 ^ 70 }, 1024 } do
        local model = ddprt.nn.linear(1, 1)
        local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam, loss_scale = scale }
        outcomes[index] = select(
          2,
          pcall(function()
            for _ = 1, 200 do
              trainer:step(function()
                return model.bias * math.huge
              end)
            end
          end)
        )
      end
      return outcomes
    end)[1]
    expect.mentions(outcomes[1], "every step from 71 to 120 had", "Try a lower learning rate")
    expect.mentions(outcomes[2], "every step from 1 to 50 had", "Try a lower loss_scale")
  end)
end)

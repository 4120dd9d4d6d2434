--- Runs with steps that are not finite, which must end as the runs without those steps do.
local ddprt = require "ddprt"
local scripts = require "ddprt.cli.scripts"

local skips = {}

--- Trains three buckets for `good` steps, with the steps of `bad` among them: each is {parameter, rank}. Returns the
--- weights, and how many steps this rank skipped.
function skips.train(hook, policy, bad, good)
  local nn, rank = ddprt.nn, ddprt.world().rank
  local model = nn.module {
    a = nn.parameter(ddprt.zeros { 24, 20 }),
    b = nn.parameter(ddprt.zeros { 16, 30 }),
    bias = nn.parameter(ddprt.zeros(7)),
    c = nn.parameter(ddprt.zeros { 40, 12 }),
    forward = function() end,
  }
  local trainer = ddprt.trainer {
    model = model,
    optimizer = ddprt.optim.adam { lr = 0.1 },
    hook = type(hook) == "string" and scripts.hook(hook) or hook,
    policy = policy,
    bucket_of = function(name)
      return name:sub(1, 1)
    end,
  }
  local done, skipped, weights = 0, 0, {}
  while done < good do
    local fault = bad[trainer.run.step + 1]
    done = done + (fault and 0 or 1)
    local noise = ddprt.generator("per_rank", fault and 1000 or done)
    trainer:step(function()
      local loss = 0
      for _, name in ipairs { "a", "b", "bias", "c" } do
        local g = noise:normal(ddprt.zeros(model[name]:shape()))
        if fault and fault[1] == name and fault[2] == rank then g:narrow(1, 1, 1):fill(math.huge) end
        loss = (model[name] * g):sum() + loss
      end
      return loss
    end)
    skipped = skipped + (trainer.run.skipped and 1 or 0)
  end
  for index, bucket in ipairs(trainer.run.buckets) do
    weights[index] = bucket:weights():totable()
  end
  return weights, skipped
end

--- `hook` is an expression, or like `make_policy` a function that makes a new one.
function skips.expect_no_trace(hook, bad, make_policy)
  local function train(faults)
    return skips.train(type(hook) == "string" and hook or hook(), make_policy and make_policy(), faults, 5)
  end
  local count, clean = 0, train {}
  for _ in pairs(bad) do
    count = count + 1
  end
  local weights, skipped = train(bad)
  assert.are.equal(count, skipped)
  assert(ddprt.tensor(clean[1]):norm() > 0)
  assert(require("luassert.util").deepcompare(clean, weights), tostring(hook) .. " left a trace")
end

return skips

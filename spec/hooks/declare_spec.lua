local devices = require "spec.support.devices"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local SCALED = [[
return ddprt.hook {
  name = "scaled",
  options = { by = { default = 0.5, help = "the factor" } },
  make = function(options)
    return function(bucket)
      bucket:log("by", options.by)
      bucket:comm():allreduce(bucket:buffer():mul(options.by), "mean")
    end
  end,
}
]]

describe("ddprt.hook #cpu", function()
  it("runs from a file with its defaults, or with options", function()
    local file = process.file("scaled.lua", SCALED)
    for flag, by in pairs { [file] = 0.5, [("dofile %q { by = 2 }"):format(file)] = 2 } do
      local out = process.folder()
      process.expect_success(process.ddprt { "train", "-n", 2, jobs.small(), "--hook", flag, "--out", out })
      assert.are.equal(by, jobs.metrics(out)[1].by)
    end
  end)

  it("takes the learning rate of a user's optimizer from its options", function()
    local keys = [[optimizer = ddprt.optimizer {
      name = "plain",
      options = { lr = { default = 0.25 } },
      make = function()
        return function(bucket) bucket:weights():sub(bucket:buffer(), bucket:lr()) end
      end,
    }]]
    local function losses(optimizer)
      local out = process.folder()
      process.expect_success(process.ddprt { "train", jobs.small(optimizer), "--out", out })
      return jobs.column(jobs.metrics(out), "loss")
    end
    assert.near(losses("optimizer = ddprt.optim.sgd { lr = 0.25 }")[12], losses(keys)[12], 1e-5)
  end)

  together(1, devices.cpu, function(case)
    case("checks its declaration and its options", function(ddprt, _, kit)
      local function make()
        return function() end
      end
      local small = ddprt.check.number("a number under 1", function(value)
        return value < 1
      end)
      local options = { n = { default = 1 }, share = { kind = small } }
      local declared = ddprt.hook { name = "mine", options = options, make = make, error_feedback = true }
      for message, call in pairs {
        ["mine: there is no option 'shar'; did you mean 'share'?"] = { declared, { shar = 0.5 } },
        ["mine: n must be a number, not 'x'"] = { declared, { n = "x" } },
        ["mine: share must be a number under 1, not 2"] = { declared, { share = 2 } },
        ["mine has error feedback of its own"] = { ddprt.hooks.error_feedback, declared },
        ["h needs a size"] = { ddprt.hook { name = "h", make = make, options = { size = { required = true } } } },
        ["h takes no arguments, but argument 1 is 2"] = { ddprt.hook { name = "h", arguments = "()", make = make }, 2 },
        ["give options or arguments, not both"] = {
          ddprt.hook,
          { name = "h", make = make, options = {}, arguments = "" },
        },
        ["p: make must return a table of functions"] = { ddprt.policy { name = "p", make = make } },
        ["the inner hook must be a hook, but sgd is an optimizer"] = { ddprt.hooks.fp16, ddprt.optim.sgd() },
        ["needs a name"] = { ddprt.hook, { make = make } },
        ["needs make"] = { ddprt.hook, { name = "h" } },
        ["there is no option 'rolback'"] = { ddprt.hook, { name = "h", make = make, rolback = false } },
        ["the option n must be a table"] = { ddprt.hook, { name = "h", make = make, options = { n = 1 } } },
        ["make must return a function"] = { ddprt.hook { name = "h", make = function() end } },
      } do
        kit.refuses(message, unpack(call))
      end
    end)

    case("gives a user's wrapper the properties of the hooks inside it", function(ddprt, _, kit)
      local hooks = ddprt.hooks
      local wrapper = ddprt.hook {
        name = "wrapper",
        options = { inner = { kind = ddprt.check.callable } },
        make = function(options)
          local inner = ddprt.check.hook("inner", options.inner)
          return function(bucket)
            bucket:call("inner", inner)
          end
        end,
      }
      local function properties(inner)
        local made = hooks.warmup(1, wrapper { inner = inner })
        return { made.error_feedback, made.replicas_differ }
      end
      assert.are.same({ true, false }, properties(hooks.topk))
      assert.are.same({ false, false }, properties(hooks.topk { error_feedback = false }))
      assert.are.same({ false, true }, properties(hooks.per_parameter { { "bias", hooks.noop() } }))
      kit.refuses("sign has error feedback of its own", hooks.error_feedback, wrapper { inner = hooks.sign })
    end)

    case("takes any hook for an option whose default is a hook", function(ddprt, _, kit)
      local function plain() end
      for _, default in ipairs { plain, ddprt.hooks.sign, ddprt.hooks.sign() } do
        local function make(options)
          return options.inner
        end
        local wrapper = ddprt.hook { name = "wrapper", options = { inner = { default = default } }, make = make }
        for _, inner in ipairs { plain, ddprt.hooks.topk, ddprt.hooks.topk() } do
          assert.equal(inner, wrapper({ inner = inner }).options.inner)
        end
        kit.refuses("inner must be a function, not a table", wrapper, { inner = {} })
      end
    end)

    case("leaves a policy a table of its functions, which carries its options", function(ddprt)
      local policy, names = ddprt.policies.local_sgd { period = 3 }, {}
      for name in pairs(policy) do
        table.insert(names, name)
      end
      table.sort(names)
      assert.are.same({ "on_finish", "on_gradients", "on_resize", "on_start", "on_step", "on_weights" }, names)
      assert.are.same({ "local_sgd", { period = 3, warmup = 0 } }, { policy.name, policy.options })
    end)

    case("gives a hook its residual, which is state.residual", function(_, _, kit)
      local run = kit.run(function(bucket, state)
        assert(rawequal(bucket:residual(), state.residual))
        bucket:buffer():copy(bucket:residual():add(bucket:buffer()))
      end, { { "w", { 2 } } })
      run:step(kit.always { 1, 2 })
      assert.are.same({ 2, 4 }, run:step(kit.always { 1, 2 }).w)
      kit.refuses("a policy has take_residual", run.engine.run.buckets[1].residual, run.engine.run.buckets[1])
    end)
  end)
end)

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

  together(1, devices.cpu, function(case)
    case("checks its declaration and its options", function(ddprt, _, kit)
      local function make()
        return function() end
      end
      local function is_small(value)
        return type(value) == "number" and value < 1
      end
      local options = { n = { default = 1 }, share = { kind = { test = is_small, expected = "a number under 1" } } }
      local declared = ddprt.hook { name = "mine", options = options, make = make, error_feedback = true }
      for message, call in pairs {
        ["mine: there is no option 'shar'; did you mean 'share'?"] = { declared, { shar = 0.5 } },
        ["mine: n must be a number, not 'x'"] = { declared, { n = "x" } },
        ["mine: share must be a number under 1, not 2"] = { declared, { share = 2 } },
        ["mine has error feedback of its own"] = { ddprt.hooks.error_feedback, declared },
        ["needs a name"] = { ddprt.hook, { make = make } },
        ["needs make"] = { ddprt.hook, { name = "h" } },
        ["there is no option 'rolback'"] = { ddprt.hook, { name = "h", make = make, rolback = false } },
        ["the option n must be a table"] = { ddprt.hook, { name = "h", make = make, options = { n = 1 } } },
        ["make must return a function"] = { ddprt.hook { name = "h", make = function() end } },
      } do
        kit.refuses(message, unpack(call))
      end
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

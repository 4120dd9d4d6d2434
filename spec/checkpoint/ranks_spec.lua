local devices = require "spec.support.devices"
local process = require "spec.support.process"

devices.describe("checkpoints and sharded tensors of 3 ranks", function(device)
  local outcomes
  lazy_setup(function()
    outcomes = process.ranks(3, function(_, world, folder)
      local results, cases = {}, require "spec.checkpoint.ranks_cases"
      for index, name in ipairs(require("ddprt.base.check").sorted_keys(cases)) do
        local ok, problem = pcall(cases[name], world, folder .. "/" .. index)
        results[name] = ok or (type(problem) == "table" and problem.message or tostring(problem))
      end
      return results
    end, devices.with(device, { argument = process.folder(), flags = { "--threads", 1, "--timeout", 60 } }))
  end)

  for name in process.read("spec/checkpoint/ranks_cases.lua"):gmatch '\ncases%["(.-)"%]' do
    it(name, function()
      assert.are.same({ true, true, true }, { outcomes[1][name], outcomes[2][name], outcomes[3][name] })
    end)
  end
end)

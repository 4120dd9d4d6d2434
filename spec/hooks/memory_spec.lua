local devices = require "spec.support.devices"
local process = require "spec.support.process"

describe("top-k on a full GPU #emulated", function()
  it("leaves the residual as it was, since the call may be made again", function()
    local found = process.ranks(1, function(ddprt)
      local x, residual = ddprt.zeros(2 ^ 15):fill(1), ddprt.zeros(2 ^ 15):fill(2)
      local outputs, ballast = { ddprt.zeros(1), ddprt.zeros(1) }, {}
      for power = 22, 10, -2 do
        repeat
          local fits, tensor = pcall(ddprt.zeros, 2 ^ power)
          ballast[#ballast + 1] = fits and tensor or nil
        until not fits
      end
      for _, tensor in ipairs(outputs) do
        tensor:close()
      end
      local _, problem = pcall(ddprt.compress.topk_encode, x, 1, { residual = residual })
      for _, tensor in ipairs(ballast) do
        tensor:close()
      end
      return { tostring(problem):match "out of device memory", residual:min(), residual:max() }
    end, devices.with(devices.emulated, { env = { DDPRT_EMULATE_MEMORY_MB = 98 } }))
    assert.are.same({ "out of device memory", 2, 2 }, found[1])
  end)
end)

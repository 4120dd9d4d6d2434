local devices = require "spec.support.devices"
local process = require "spec.support.process"

describe("an older GPU #emulated", function()
  local function run_on(capability, source)
    local options = devices.with(devices.emulated, { env = { DDPRT_EMULATE_CAPABILITY = capability } })
    return process.ddprt({ "run", process.file("old.lua", source) }, options)
  end

  it("is told to use CUDA 12, if 13 cannot build for it", function()
    assert.matches("capability 7.0.*nvcc of CUDA 12.*ARCHITECTURES=70", run_on(70, "ddprt.zeros(1)").stderr)
  end)

  it("multiplies in fp16, and is told why it cannot in bf16", function()
    local result = run_on(
      75,
      [[
      for _, precision in ipairs { "fp16", "bf16" } do
        require("ddprt.nn.precision").with(precision, function()
          print(ddprt.tensor({ { 3 } }):matmul(ddprt.tensor { { 5 } }):item())
        end)
      end]]
    )
    assert.are.equal("15\n", result.stdout)
    assert.matches("bf16 needs a GPU of compute capability 8.0, and this one has 7.5", result.stderr, 1, true)
  end)
end)

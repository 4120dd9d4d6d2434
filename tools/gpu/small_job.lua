-- What tools/gpu-check --emulate benchmarks, since the emulation would take minutes over ResNet-18.
local ddprt = require "ddprt"
local nn = ddprt.nn

return {
  model = nn.sequential { nn.linear(96, 64), nn.relu(), nn.linear(64, 10) },
  optimizer = ddprt.optim.sgd { lr = 0.1 },
}

-- A small MLP on random data. Its steps compute so little that four ranks and their delay lines fit on two cores.
local ddprt = require "ddprt"
local nn = ddprt.nn

local WIDTH, SAMPLES = ddprt.args.width or 256, 512

local inputs = ddprt.generator("shared"):normal(ddprt.zeros { SAMPLES, WIDTH })
return {
  model = nn.sequential {
    nn.linear(WIDTH, WIDTH),
    nn.relu(),
    nn.linear(WIDTH, WIDTH),
    nn.relu(),
    nn.linear(WIDTH, WIDTH),
    nn.relu(),
    nn.linear(WIDTH, 10),
  },
  data = ddprt.data.dataset(inputs, ddprt.zeros(SAMPLES, { dtype = "i32" })),
  optimizer = ddprt.optim.sgd { lr = 0.01 },
  batch_size = ddprt.args.batch or 16,
  bucket_mb = 0.5,
}

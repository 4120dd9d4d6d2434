-- A 784-1024-1024-10 perceptron on Fashion-MNIST.
--   ddprt train -n 2 examples/mlp.lua --hook 'powersgd{rank=2, warmup=10}'
-- --set lr=0.05 changes the learning rate, and --set data=FOLDER reads the four IDX files from there.
local ddprt = require "ddprt"
local nn = ddprt.nn

return {
  model = nn.sequential {
    nn.flatten(),
    nn.linear(784, 1024),
    nn.relu(),
    nn.linear(1024, 1024),
    nn.relu(),
    nn.linear(1024, 10),
  },
  data = ddprt.data.fashion_mnist { folder = ddprt.args.data },
  optimizer = ddprt.optim.sgd { lr = ddprt.args.lr or 0.02, momentum = 0.9 },
  epochs = 3,
  batch_size = 64, -- for each rank
}

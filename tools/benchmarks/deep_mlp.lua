-- A model whose backward takes long enough, in enough buckets, for communication to hide behind it.
local ddprt = require "ddprt"
local nn = ddprt.nn

local layers = { nn.flatten(), nn.linear(784, 512) }
for _ = 1, 11 do
  table.insert(layers, nn.relu())
  table.insert(layers, nn.linear(512, 512))
end
table.insert(layers, nn.linear(512, 10))

return {
  model = nn.sequential(layers),
  data = { train = ddprt.data.fashion_mnist().train },
  optimizer = ddprt.optim.sgd { lr = 0.001 },
  steps = 20,
  batch_size = 1024,
  bucket_mb = 1,
}

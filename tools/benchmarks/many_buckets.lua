-- 1,000 buckets of one value, under a Lua hook that does nothing: what is left to time is the cost of calling it.
local ddprt = require "ddprt"

local model = { forward = function() end }
for index = 1, 1000 do
  model[index] = ddprt.nn.parameter(ddprt.zeros(1))
end

return {
  model = ddprt.nn.module(model),
  optimizer = ddprt.optim.sgd { lr = 1 },
  bucket_of = function(name)
    return name
  end,
  hook = function() end,
}

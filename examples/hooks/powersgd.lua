-- PowerSGD (Vogels et al., 2019) from plain tensor operations. The built-in computes the same, in fewer passes over
-- memory and with two collectives a bucket, not two a matrix. A buffer that a mask packed is one vector, so this
-- hook averages it exactly.
local ddprt = require "ddprt"

local RANK = 2

-- `owed` is the gradient's part of the residual, and `q` is what the last round found.
local function average_matrix(comm, gradient, owed, q)
  local m = owed:add(gradient)
  local p = m:matmul(q:orthonormalize()) -- columns of zeros come back random, and the same on all ranks
  comm:allreduce(p, "mean"):orthonormalize()
  m:transpose():matmul(p, { out = q })
  p:matmul(q:transpose(), { out = m, alpha = -1, beta = 1 }) -- keep what this rank's own P Q' misses
  comm:allreduce(q, "mean")
  p:matmul(q:transpose(), { out = gradient })
end

return function(bucket, state)
  state.q = state.q or {}
  local residual, offset = bucket:residual(), 0
  for index, gradient in ipairs(bucket:gradients()) do
    local count, rows = gradient:numel(), gradient:shape()[1] or 1
    local columns = count / math.max(rows, 1)
    if 2 * RANK * (rows + columns) < count then
      state.q[index] = state.q[index] or ddprt.zeros { columns, RANK }
      local owed = residual:narrow(1, offset, count):view(rows, columns)
      average_matrix(bucket:comm(), gradient:view(rows, columns), owed, state.q[index])
    else
      bucket:comm():allreduce(gradient, "mean") -- too small or too thin to gain anything
    end
    offset = offset + count
  end
end

-- Each rank sends one bit a value and one scale, and keeps what that loses for the next step.
local ddprt = require "ddprt"

return function(bucket)
  local g, comm = bucket:buffer(), bucket:comm()
  local wanted = bucket:residual():add(g)
  local scales = comm:allgather(ddprt.tensor { wanted:norm(1) / g:numel() })
  local signs = comm:allgather(wanted:ge(0):pack_bits())

  g:fill(0)
  for rank = 0, comm.size - 1 do
    local decoded = signs[rank + 1]:unpack_bits(g:numel()):to("f32"):mul(2):sub(1):mul(scales[rank + 1])
    g:add(decoded, 1 / comm.size)
    if rank == comm.rank then wanted:sub(decoded) end
  end
end

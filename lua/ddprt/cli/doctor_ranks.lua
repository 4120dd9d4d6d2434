--- The script that `ddprt doctor` starts on two ranks, to see that they can talk.
local ddprt = require "ddprt"

local world = ddprt.world()
local sum = world:allreduce(ddprt.tensor { world.rank + 1 }, "sum"):item()
if world.rank == 0 then print(("%d ranks sum to %d"):format(world.size, sum)) end

-- The median time of a mean of f32 on the slowest rank, as JSON: allreduce_time.lua COUNT REPEATS [WIRE]
local ddprt = require "ddprt"
local json = require "ddprt.json"

local world = ddprt.world()
local comm = arg[3] and world:with_wire(arg[3]) or world
local values, times = ddprt.zeros(math.floor(assert(tonumber(arg[1])))):fill(world.rank), {}
comm:allreduce(values, "mean") -- opens the connections
for index = 1, tonumber(arg[2]) do
  world:barrier()
  local started = ddprt.seconds()
  comm:allreduce(values, "mean")
  times[index] = world:allreduce(ddprt.tensor { ddprt.seconds() - started }, "max"):item()
end
table.sort(times)
if world.rank == 0 then print(json.encode { ms = 1e3 * times[math.ceil(#times / 2)] }) end

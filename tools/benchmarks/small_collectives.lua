-- Repeats a small collective, or "all" of them, for count_messages: small_collectives.lua NAME REPEATS
local ddprt = require "ddprt"
local world = ddprt.world()

local one, thousand, each = ddprt.zeros(1), ddprt.zeros(1024), ddprt.zeros(world.size)

local CALLS = {
  { name = "allreduce", "allreduce", one, "sum" },
  { name = "allreduce_4kb", "allreduce", thousand, "sum" },
  { name = "allgather", "allgather", one, { equal = true } },
  { name = "broadcast", "broadcast", one, 0 },
  { name = "reduce", "reduce", one, "sum", 0 },
  { name = "reduce_scatter", "reduce_scatter", each, "sum" },
  { name = "alltoall", "alltoall", each },
}

for _, call in ipairs(CALLS) do
  for _ = 1, (arg[1] == "all" or arg[1] == call.name) and tonumber(arg[2]) or 0 do
    world[call[1]](world, unpack(call, 2))
  end
end

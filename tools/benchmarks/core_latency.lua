-- Times the all-reduce of ResNet-18's gradients again and again, each time beside a cache line's round trip between the
-- two ranks' cores, which a virtual machine's host moves about. Prints a list of the samples.
--   ddprt run -n 2 tools/benchmarks/core_latency.lua FILE    (4,096 zero bytes, which the ranks map)
local ddprt = require "ddprt"
local ffi = require "ffi"

local SAMPLES, TRIPS, REPEATS, COUNT = 400, 2000, 9, 11173962
local O_RDWR, READ_AND_WRITE, MAP_SHARED = 2, 3, 1

ffi.cdef "int open(const char *path, int flags);"
ffi.cdef "void *mmap(void *at, size_t size, int use, int flags, int file, long from);"
local mapped = ffi.C.mmap(nil, 4096, READ_AND_WRITE, MAP_SHARED, ffi.C.open(..., O_RDWR), 0)
local counter, turn, world = ffi.cast("volatile int *", mapped), 0, ddprt.world()

---@return number nanoseconds
local function round_trip()
  world:barrier()
  local started = ddprt.seconds()
  for _ = 1, TRIPS do
    repeat
    until counter[0] == turn + world.rank
    counter[0], turn = turn + world.rank + 1, turn + 2
  end
  return 1e9 * (ddprt.seconds() - started) / TRIPS
end
jit.off(round_trip) -- the compiler would read the counter only once

---@param action fun()
---@return number milliseconds
local function timed(action)
  world:barrier()
  local started = ddprt.seconds()
  action()
  return 1e3 * (ddprt.seconds() - started)
end

local buffer, source, samples = ddprt.zeros(COUNT), ddprt.zeros(COUNT):fill(1), {}
for index = 1, SAMPLES do
  local before, copies, reductions = round_trip(), {}, {}
  for each = 1, REPEATS do
    copies[each] = timed(function()
      buffer:copy(source)
    end)
    reductions[each] = timed(function()
      world:allreduce(buffer, "mean")
    end)
  end
  table.sort(copies)
  table.sort(reductions)
  local middle = (REPEATS + 1) / 2
  samples[index] = { trips_ns = { before, round_trip() }, copy_ms = copies[middle], allreduce_ms = reductions[middle] }
  if index % 5 == 0 then os.execute "sleep 0.2" end -- an idle core is likely to be moved
end
if world.rank == 0 then print(require("ddprt.json").encode { samples = samples }) end

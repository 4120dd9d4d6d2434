--- Prints the median milliseconds that the device takes to copy as many f32 values as the argument says.
local ddprt = require "ddprt"
local synchronize = require("ddprt.ffi.device").synchronize

local count = assert(tonumber((...)))
local from, to, times = ddprt.zeros(count):fill(1), ddprt.zeros(count), {}
for round = 1, 21 do
  synchronize()
  local started = ddprt.seconds()
  to:copy(from)
  synchronize()
  times[round] = ddprt.seconds() - started
end
assert(to:min() == 1, "the copy is incomplete")
table.sort(times)
print(1e3 * times[11])

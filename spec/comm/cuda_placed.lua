-- Collectives over the emulated NCCL, on ranks that are on several hosts. Each rank prints a line of JSON: a digest of
-- results that round, and for each kind of call the bytes that it sent to other hosts and those that ddprt counted.
local cases = require "spec.comm.cases"
local counts = require "spec.comm.counts"
local ddprt = require "ddprt"

local world = ddprt.world()
local rank, size = world.rank, world.size

-- A host's part of a mean is rounded, so means are checked below.
for _, call in ipairs { { "sum", 2, "bf16" }, { "sum", 3001, "f16" }, { "max", 777, "u8" }, { "product", 9, "i64" } } do
  cases.check_reductions(unpack(call))
end
cases.check_moves(37, "f16")
for _, name in ipairs { "min_and_max_keep_nan", "unequal_and_empty_shares", "the_flag_rides_on_every_collective" } do
  if size <= 5 then cases.named[name]() end
end
if arg[1] == "large" then cases.check_reductions("sum", 2 ^ 21 + 1001, "i64") end -- in two rounds or more

local backwards = {}
for member = size - 1, 1, -1 do
  table.insert(backwards, member)
end
local group = world:group(backwards)
if group then
  local sum = group:with_wire("bf16"):allreduce(ddprt.zeros(999):fill(rank), "sum")
  assert(sum:eq(size * (size - 1) / 2):sum() == 999)
end

-- In bf16 256 + 1 is 256, so a running sum in 16 bits would lose every 1. And no part of a mean may overflow.
local sum = world:allreduce(ddprt.tensor({ rank == 0 and 256 or 1 }, { dtype = "bf16" }), "sum"):item()
assert(sum > 256 and math.abs(sum - (255 + size)) <= 2, sum)
assert(math.abs(world:allreduce(ddprt.tensor({ 65504 }, { dtype = "f16" }), "mean"):item() - 65504) <= 32)

local COUNT, digest = 12000, {}
local noise = ddprt.generator("shared", 1):normal(ddprt.zeros(COUNT))
local function expect_mean(mean, tolerance, first)
  local exact = noise:narrow(1, first or 0, mean:numel()):clone():mul((size + 1) / 2)
  assert(exact:clone():sub(mean):norm() <= tolerance * exact:norm())
  if not first then table.insert(digest, ("%a"):format(mean:norm(1))) end
end

local calls = {
  allreduce = function(x)
    expect_mean(world:allreduce(x, "mean"), 2e-7)
  end,
  fp16 = function(x)
    expect_mean(world:with_wire("f16"):allreduce(x, "mean"), 5e-4)
  end,
  bf16 = function(x)
    expect_mean(world:with_wire("bf16"):allreduce(x, "mean"), 4e-3)
  end,
  reduce_scatter = function(x)
    expect_mean(world:reduce_scatter(x, "mean"), 2e-7, rank * COUNT / size)
  end,
  reduce = function(x)
    world:reduce(x, "mean", 1)
    if rank == 1 then expect_mean(x, 2e-7, 0) end
  end,
  allgather = function(x)
    world:allgather(x:narrow(1, 0, COUNT - rank))
  end,
  broadcast = function(x)
    world:broadcast(x, 1)
  end,
  sendrecv = function(x)
    world:barrier()
    world:sendrecv(x, (rank + 1) % size, x, (rank - 1) % size)
  end,
}
local line, totals = { sent = {}, counted = {} }, world._rank_state.totals
for _, name in ipairs(require("ddprt.base.check").sorted_keys(calls)) do
  local before = tonumber(totals.host_nbytes)
  line.sent[name] = counts.during({ "host_bytes" }, function()
    calls[name](noise:clone():mul(rank + 1))
  end)[1]
  line.counted[name] = tonumber(totals.host_nbytes) - before
end
line.digest = table.concat(digest, " ")
io.write(require("dkjson").encode(line) .. "\n")

-- Every collective, on ranks that may be on several hosts. With "all", which suits up to 5 ranks, every other case too.
local cases = require "spec.comm.cases"
local ddprt = require "ddprt"
local samples = require "spec.comm.samples"

local world = ddprt.world()

if arg[1] == "all" then
  for _, name in ipairs(require("ddprt.base.check").sorted_keys(cases.named)) do
    if name ~= "sixteen_bit_floats_round_once" then cases.named[name]() end -- a host's sum is rounded too
  end
  cases.check_reductions("sum", 1400001, "i64") -- more rounds than are under way at once
end

-- Taken whole; relayed, by over 4 hosts or ranks; in one round; in two.
for _, count in ipairs { 3, 2400, 20011, 300007 } do
  cases.check_reductions("mean", count, "f32")
  cases.check_moves(math.min(count, 2400), "i32")
  for _, wire in ipairs { "f16", "bf16" } do
    samples.expect_reduced("sum", world:with_wire(wire):allreduce(samples.of(world.rank, count, "f32"), "sum"), count)
  end
end

local shares = world:allgather(samples.of(world.rank, 70001 * (world.rank % 3) ^ 2, "i64"))
for index, share in ipairs(shares) do
  samples.expect_of("allgather", share, index - 1, 70001 * ((index - 1) % 3) ^ 2)
end
samples.expect_of("broadcast", world:broadcast(samples.of(world.rank, 300007, "i64"), 1), 1, 300007)

local backwards = {}
for rank = world.size - 1, 0, -1 do
  table.insert(backwards, rank)
end
local group = world:group(backwards)
samples.expect_reduced("mean", group:allreduce(samples.of(world.rank, 70001, "f32"), "mean"), 70001)
assert(group:allgather(ddprt.tensor { world.rank })[1]:item() == world.size - 1)

-- In bf16 256 + 1 is 256, so a running sum in 16 bits would lose every 1.
local sum = world:allreduce(ddprt.tensor({ world.rank == 0 and 256 or 1 }, { dtype = "bf16" }), "sum"):item()
assert(sum > 256 and math.abs(sum - (255 + world.size)) <= 2, sum)

-- Values that round. All ranks print one line, if they have the same bits.
local noise, digest = ddprt.generator "per_rank", {}
for _, count in ipairs { 5, 2400, 300007 } do
  for _, comm in ipairs { world, world:with_wire "f16" } do
    local mean = comm:allreduce(noise:normal(ddprt.zeros(count)), "mean")
    local bits, hash = require("ffi").cast("uint32_t *", mean:pointer()), 0
    for position = 0, count - 1 do
      hash = (hash * 31 + bits[position]) % 4294967291
    end
    table.insert(digest, hash)
  end
end
print(table.concat(digest, " "))

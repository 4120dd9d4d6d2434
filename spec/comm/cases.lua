--- What every transport must do. Each case runs on all the ranks, and raises if it fails.
local assert = require "luassert"
local ddprt = require "ddprt"
local samples = require "spec.comm.samples"
local task = require "ddprt.ffi.task"
local traffic = require "spec.support.traffic"
local training = require "ddprt.ffi.training"

local world = ddprt.world()
local rank, size = world.rank, world.size
local last, next_rank, previous = size - 1, (rank + 1) % size, (rank - 1) % size
local ASYNC = { async = true }

local cases = {}

local function mine(count, dtype)
  return samples.of(rank, count, dtype or "f32")
end

local function check_reductions(op, count, dtype)
  samples.expect_reduced(op, world:allreduce(mine(count, dtype), op), count)
  local reduced = world:reduce(mine(count, dtype), op, last)
  if rank == last then
    samples.expect_reduced(op, reduced, count)
  else
    samples.expect_of("what reduce leaves", reduced, rank, count)
  end
  local least, extra = math.floor(count / size), count % size
  local share = world:reduce_scatter(mine(count, dtype), op)
  samples.expect_reduced(op, share, least + (rank < extra and 1 or 0), rank * least + math.min(rank, extra))
end

local function check_moves(count, dtype)
  samples.expect_of("broadcast", world:broadcast(mine(count, dtype), last), last, count)
  for index, part in ipairs(world:allgather(mine(count, dtype), { equal = true })) do
    samples.expect_of("allgather", part, index - 1, count)
  end
  local traded = world:alltoall(mine(count * size, dtype))
  for from = 0, last do
    samples.expect_of("alltoall", traded:narrow(1, from * count, count), from, count, rank * count)
  end
  local passed = mine(count, dtype)
  samples.expect_of("sendrecv", world:sendrecv(passed, next_rank, passed, previous), previous, count)
end

function cases.every_dtype_and_reduction()
  for _, dtype in ipairs(samples.DTYPES) do
    for _, op in ipairs { "sum", "product", "min", "max", dtype:find "f" and "mean" or nil } do
      check_reductions(op, 37, dtype)
    end
    check_moves(37, dtype)
  end
end

function cases.fewer_elements_than_ranks()
  for count = 0, 2 do
    check_reductions("mean", count, "f32")
    check_reductions("max", count, "u8")
    check_moves(count, "bf16")
  end
end

-- In bytes: MPI's small path, NCCL's, a round of shared memory, and a round of MPI messages.
function cases.either_side_of_each_boundary()
  local floor = math.floor
  for _, nbytes in ipairs {
    32768 / size,
    262144 / size,
    floor(32 / size) * 8192 * size,
    floor(128 / size + 1) * 16384 * size,
  } do
    for count = floor(nbytes / 4), floor(nbytes / 4) + 1 do
      samples.expect_reduced("max", world:allreduce(mine(count), "max"), count)
    end
  end
  check_reductions("mean", 600001, "f32")
end

function cases.unaligned_views_leave_their_neighbours_alone()
  for _, count in ipairs { 9, 70001 } do
    local padded = ddprt.zeros({ count + rank + 2 }, { dtype = "f16" }):fill(7)
    local view = padded:narrow(1, rank + 1, count):copy(mine(count, "f16"))
    samples.expect_reduced("sum", world:allreduce(view, "sum"), count)
    assert.are.same({ 7, 7 }, { padded:narrow(1, rank, 1):item(), padded:narrow(1, count + rank + 1, 1):item() })
  end
end

function cases.min_and_max_keep_nan()
  for _, op in ipairs { "min", "max" } do
    for holder = 0, last do
      local result = world:allreduce(ddprt.tensor { rank == holder and 0 / 0 or 1, 2 }, op):totable()
      assert.is_true(result[1] ~= result[1] and result[2] == 2)
    end
  end
end

function cases.means_neither_overflow_nor_drift()
  local values = ddprt.tensor { 3e38, 0.1, 5, 7, -2 ^ 127, 2 ^ -126, 2 ^ -146 }
  local means, expected = world:allreduce(values:clone(), "mean"):totable(), values:totable()
  -- NCCL adds in f32, where three times 3e38 / 4 must be rounded.
  if values:device() == "cuda" and size == 3 and math.abs(means[1] - expected[1]) == 2 ^ 104 then
    means[1] = expected[1]
  end
  assert.are.same(expected, means)
  assert.are.equal(65504, world:allreduce(ddprt.tensor({ 65504 }, { dtype = "f16" }), "mean"):item())
end

-- pytorch#106395: in bf16, 256 + 1 is 256.
function cases.sixteen_bit_floats_round_once()
  for holder = 0, last do
    local sum = world:allreduce(ddprt.tensor({ rank == holder and 256 or 1 }, { dtype = "bf16" }), "sum"):item()
    local mean = world:allreduce(ddprt.tensor({ rank == holder and 256 or 1 }, { dtype = "bf16" }), "mean"):item()
    assert.are.same({ ({ 256, 256, 258, 260, 260 })[size], ({ 256, 128, 86, 65, 52 })[size] }, { sum, mean })
  end
end

function cases.long_integers_stay_exact()
  local sum = world:allreduce(ddprt.tensor({ 2 ^ 49 + 1, -2 ^ 40 }, { dtype = "i64" }), "sum")
  assert.are.same({ size * (2 ^ 49 + 1), -size * 2 ^ 40 }, sum:totable())
end

function cases.every_rank_gets_the_same_bits()
  local values = mine(5000):add(math.sqrt(rank + 2)):mul(1 / 3)
  local all = world:allgather(world:allreduce(values, "sum"))
  assert.are.same(all[1]:totable(), all[size]:totable())
end

-- grace#16
function cases.unequal_and_empty_shares()
  for _, counts in ipairs { { 0, 1, 5, 0, 2 }, { 0, 0, 0, 0, 0 } } do
    local parts = world:allgather(mine(counts[rank + 1], "i32"))
    assert.are.equal(size, #parts)
    for index, part in ipairs(parts) do
      samples.expect_of("allgather", part, index - 1, counts[index])
    end
  end
  assert.are.same({ size, 2 }, world:allgather(ddprt.zeros { rank + 1, 2 })[size]:shape())
  local sent = {}
  for to = 0, last do -- rank 0 has nothing to send or to receive
    sent[to + 1] = mine(rank * to * (to + 1))
  end
  for index, part in ipairs(world:alltoall(sent)) do
    samples.expect_of("alltoall", part, index - 1, (index - 1) * rank * (rank + 1))
  end
end

-- pytorch#49374. The new tensors would get the dropped ones' memory if the work did not hold it.
function cases.dropped_tensors_and_handles()
  local handles = {}
  for index = 1, 4 do
    local dropped = mine(3000)
    handles[index] = world:reduce_scatter(dropped, "sum", ASYNC)
    dropped:close()
    world:allreduce(mine(3000), "max", ASYNC)
    collectgarbage()
  end
  local bystanders = { ddprt.zeros { 3000 }, ddprt.zeros { 3000 }, ddprt.zeros { 3000 } }
  for index = 4, 1, -1 do
    samples.expect_reduced("sum", handles[index]:wait(), 3000 / size, rank * 3000 / size)
    assert.is_true(rawequal(handles[index]:wait(), handles[index]:wait()))
  end
  for _, bystander in ipairs(bystanders) do
    assert.are.equal(0, bystander:norm(1))
  end
end

function cases.using_a_tensor_in_flight_waits()
  for _ = 1, 4 do
    local values = ddprt.zeros({ 100 }):fill(rank + 1)
    world:allreduce(values, "sum", ASYNC)
    world:allreduce(values:narrow(1, 50, 50):add(1), "sum", ASYNC)
    local gathering = world:allgather(values, { async = true, equal = true })
    values:fill(-1)
    local sum, gathered = size * (size + 1) / 2, gathering:wait()[size]:totable()
    assert.are.same({ sum, (sum + 1) * size }, { gathered[1], gathered[100] })
  end
end

function cases.rings_of_sends()
  if size == 1 then return end
  for _, count in ipairs { 0, 3, 300000 } do
    local first, second = world:send(mine(count), next_rank, ASYNC), world:send(mine(5, "u8"), next_rank, ASYNC)
    world:allreduce(mine(4), "sum")
    samples.expect_of("recv", world:recv(ddprt.zeros { count }, previous), previous, count)
    local receiving = world:recv(ddprt.zeros({ 5 }, { dtype = "u8", device = "cpu" }), previous, ASYNC)
    first:wait()
    second:wait()
    samples.expect_of("recv", receiving:wait(), previous, 5)
  end
end

function cases.groups_and_splits()
  local half, members = world:split(rank % 2), {}
  for member = rank % 2, last, 2 do
    members[#members + 1] = { member }
  end
  assert.are.same({ math.floor(rank / 2), #members }, { half.rank, half.size })
  for index, part in ipairs(half:allgather(ddprt.tensor { rank })) do
    assert.are.same(members[index], part:totable())
  end
  assert.are.equal(half, world:split(rank % 2))
  assert.are.equal(rank > 0, world:split(rank > 0 and 5 or nil) ~= nil)
  local ends = world:group(size > 1 and { last, 0 } or { 0 })
  assert.are.equal(rank == 0 or rank == last, ends ~= nil)
  if ends then
    samples.expect_of("broadcast", ends:broadcast(mine(9), 0), last, 9)
    assert.are.equal(20000 * last, ends:split(0):allreduce(ddprt.zeros({ 20000 }):fill(rank), "sum"):sum())
  end
  world:barrier()
end

function cases.reduce_dict()
  local _, before = traffic()
  local count = ddprt.tensor({ 2 * rank }, { dtype = "i32" })
  local means = world:reduce_dict { loss = rank + 0.5, grid = ddprt.zeros({ 2, 1 }):fill(rank), count = count }
  assert.are.equal(before + 1, (select(2, traffic())))
  local expected = { last / 2 + 0.5, { { last / 2 }, { last / 2 } }, { last } }
  assert.are.same(expected, { means.loss, means.grid:totable(), means.count:totable() })
  assert.are.same({ big = 2 ^ 40 + 1 }, world:reduce_dict({ big = 2 ^ 40 + 1 }, ASYNC):wait())
  assert.are.same({}, world:reduce_dict {})
end

function cases.payload_is_what_was_handed_over()
  local before = traffic()
  world:allreduce(mine(10, "f16"), "sum")
  world:allgather(mine(rank + 3, "i64"))
  world:barrier()
  world:split(0)
  assert.are.equal(20 + (rank + 3) * 8, traffic() - before)
end

local function flag_after(raised, action)
  local flag = ddprt.tensor({ raised and 1 or 0 }, { dtype = "i32" })
  task.current.flag = flag
  action(flag)
  task.current.flag = nil
  return flag:item()
end

function cases.the_flag_rides_on_every_collective()
  for _, call in ipairs {
    { "allreduce", mine(5), "sum" },
    { "allreduce", mine(0), "sum" },
    { "allreduce", mine(5):to "cpu", "sum" },
    { "allreduce", mine(70000, "f16"), "max", ASYNC },
    { "broadcast", mine(5), 0 },
    { "allgather", mine(rank) },
    { "reduce_scatter", mine(1), "sum" },
    { "barrier" },
  } do
    local function collective()
      world[call[1]](world, unpack(call, 2))
    end
    assert.are.same({ 1, 0 }, { flag_after(rank == last, collective), flag_after(false, collective) }, call[1])
  end
end

function cases.the_flag_stays_in_its_group_and_stays_up()
  local half = world:split(rank % 2)
  local reached = flag_after(rank == 0, function()
    half:allreduce(mine(5), "sum")
  end)
  assert.are.equal(1 - rank % 2, reached)
  local raised_meanwhile = flag_after(false, function(flag)
    world:allreduce(mine(5), "sum", ASYNC)
    training.check_finite(ddprt.tensor { 1 / 0 }, flag)
  end)
  assert.are.equal(1, raised_meanwhile)
end

function cases.bad_arguments_raise_and_queue_nothing()
  local three = mine(3)
  for message, call in pairs {
    ["a mean needs floats, not i32"] = { "allreduce", mine(3, "i32"), "mean" },
    ["the reduction"] = { "allreduce", three, "average" },
    ["needs a tensor"] = { "allreduce", { 1 }, "sum" },
    ["not contiguous"] = { "allreduce", ddprt.zeros({ 2, 3 }):permute { 2, 1 }, "sum" },
    ["there is no rank 9"] = { "broadcast", three, 9 },
    ["there is no rank -1"] = { "send", three, -1 },
    ["can send to itself only"] = { "send", three, rank },
    ["asynk"] = { "barrier", { asynk = true } },
    ["listed twice"] = { "group", { 0, 0 } },
    ["no dimension to split"] = { "reduce_scatter", ddprt.zeros {}, "sum" },
    ["reduce_dict: name"] = { "reduce_dict", { name = "text" } },
  } do
    assert.error_matches(function()
      world[call[1]](world, unpack(call, 2))
    end, message, 1, true)
  end
  samples.expect_reduced("sum", world:allreduce(three, "sum"), 3)
end

--- Past a round of NCCL's inbox, and a piece of an MPI exchange. It is slow, so `all` leaves it out.
local function large()
  check_reductions("sum", 2 ^ 22 + 1001, "i64")
  samples.expect_of("broadcast", world:broadcast(mine(2 ^ 20 + 1, "i64"), last), last, 2 ^ 20 + 1)
end

--- Returns how many cases ran.
local function all()
  local names = require("ddprt.base.check").sorted_keys(cases)
  for _, name in ipairs(names) do
    local ok, problem = pcall(cases[name])
    if not ok then error(name .. ": " .. tostring(problem), 0) end
  end
  return #names
end

return { all = all, large = large, named = cases, check_reductions = check_reductions, check_moves = check_moves }

local devices = require "spec.support.devices"
local process = require "spec.support.process"

--- Trains with each hook. Returns for each its last step's counts, its weights, and which steps were skipped.
local function train_with_hooks(ddprt, world)
  local counts, results = require "spec.comm.counts", {}
  local hooks = {
    default = ddprt.hooks.allreduce(),
    sum = function(bucket)
      bucket:comm():allreduce(bucket:buffer(), "sum")
    end,
    looks = function(bucket) -- so that the divisions cannot share the checks' passes
      local buffer = bucket:buffer()
      buffer:norm()
      bucket:comm():allreduce(buffer, "mean"):norm()
    end,
  }
  for _, name in ipairs { "default", "sum", "looks" } do
    local inputs, result, before = ddprt.generator("shared", 7):normal(ddprt.zeros { 90, 5 }), { skipped = {} }, {}
    local model, forwards = ddprt.nn.linear(5, 3), 0
    ddprt.train {
      model = model,
      data = ddprt.data.dataset(inputs, ddprt.zeros({ 90 }, { dtype = "i32" })),
      optimizer = ddprt.optim.sgd { lr = 0.1 },
      hook = hooks[name],
      policy = {
        on_step = function(run)
          result.skipped[run.step], result.weights = run.skipped, run.buckets[1]:weights():totable()
          for _, count in ipairs { "launches", "sums", "averages", "ncclSend" } do
            result[count], before[count] = counts.now(count) - (before[count] or 0), counts.now(count)
          end
        end,
      },
      loss = function(logits, labels)
        forwards = forwards + 1
        return ddprt.nn.cross_entropy(logits, labels) * (forwards == 4 and world.rank == 1 and 1 / 0 or 1)
      end,
      steps = 4,
      batch_size = 2,
      accumulate = 3,
    }
    results[name] = result
  end
  return results
end

describe("over NCCL #emulated", function()
  for _, ranks in ipairs { 2, 3 } do
    it(("the default hook on %d ranks is one ncclSum, and takes no more kernels than a sum"):format(ranks), function()
      local all = process.ranks(ranks, train_with_hooks, devices.emulated)
      local default, sum, looks = all[1].default, all[1].sum, all[1].looks
      assert.are.same({ 1, 0, 0 }, { default.sums, default.averages, default.ncclSend })
      assert.are.equal(sum.launches, default.launches)
      assert.are.same({ false, true, false, false }, default.skipped)
      assert.are.same(looks.weights, default.weights)
      assert.are.same(all[ranks].default.weights, default.weights)
      assert.are_not.same(sum.weights, default.weights)
    end)
  end

  it("slices and shares are aligned, and unequal shares are gathered by its own collectives", function()
    local counted = process.ranks(3, function(_, world)
      local counts, samples, rank = require "spec.comm.counts", require "spec.comm.samples", world.rank
      local function gather(comm, lengths)
        return counts.during({ "unaligned_bytes", "ncclSend", "ncclAllGather", "ncclBroadcast" }, function()
          for index, share in ipairs(comm:allgather(samples.of(rank, lengths[rank + 1], "f32"))) do
            samples.expect_of("allgather", share, index - 1, lengths[index])
          end
        end)
      end
      local reductions = counts.during({ "unaligned_bytes" }, function()
        samples.expect_reduced("max", world:reduce_scatter(samples.of(rank, 21, "f16"), "max"), 7, 7 * rank)
        samples.expect_reduced("sum", world:with_wire("f16"):allreduce(samples.of(rank, 70001, "f32"), "sum"), 70001)
      end)
      return {
        reductions,
        gather(world, { 1001, 1001, 1001 }),
        gather(world:with_wire "bf16", { 1004, 1004, 1004 }),
        gather(world, { 1001, 1003, 990 }),
        gather(world, { 3, 0, 2999999 }), -- in two rounds
      }
    end, devices.emulated)
    assert.are.same({ { 0 }, { 0, 0, 1, 0 }, { 0, 0, 1, 0 }, { 0, 0, 1, 0 }, { 0, 0, 0, 3 } }, counted[2])
  end)
end)

describe("a sendrecv of CUDA tensors #emulated", function()
  it("is one NCCL group, in any dtypes and on any wire, and a lone send is staged", function()
    local counted = process.ranks(3, function(ddprt, world)
      local counts, samples, rank = require "spec.comm.counts", require "spec.comm.samples", world.rank
      local to, from, results = (rank + 1) % 3, (rank - 1) % 3, {}
      local dtypes = { [0] = "f32", "i64", "f32" }
      world:allreduce(ddprt.zeros(1), "sum")
      local function count(action)
        world:barrier()
        table.insert(results, counts.during({ "groups", "ncclSend", "ncclRecv", "unaligned_bytes" }, action))
      end
      for _, comm in ipairs { world, world:with_wire "f16", world:with_wire "bf16" } do
        local sent, received = samples.of(rank, 1001 + rank, dtypes[rank]), samples.of(9, 1001 + from, dtypes[from])
        count(function()
          comm:sendrecv(rank == 0 and sent:mul(2 ^ 40) or sent, to, received, from)
        end)
        samples.expect_of("sendrecv", from == 0 and received:mul(2 ^ -40) or received, from, 1001 + from)
      end
      count(function()
        local sending = world:send(samples.of(rank, 9, "f32"), to, { async = true })
        samples.expect_of("recv", world:recv(ddprt.zeros(9), from), from, 9)
        sending:wait()
      end)
      return results
    end, devices.emulated)
    local group = { 1, 1, 1, 0 }
    assert.are.same({ group, group, group, { 0, 0, 0, 0 } }, counted[1])
  end)

  it("travels in 16 bits behind the collective that connects NCCL", function()
    process.ranks(2, function(ddprt, world)
      local samples, peer = require "spec.comm.samples", 1 - world.rank
      local sent, received = samples.of(world.rank, 1001, "f32"), ddprt.zeros(1001)
      local connecting = world:allreduce(ddprt.zeros(1), "sum", { async = true })
      samples.expect_of("sendrecv", world:with_wire("f16"):sendrecv(sent, peer, received, peer), peer, 1001)
      connecting:wait()
    end, devices.emulated)
  end)

  it("meets lone calls and CPU tensors, and holds up no collective that its peer makes first", function()
    process.ranks(3, function(ddprt, world)
      local samples, rank = require "spec.comm.samples", world.rank
      local to, from, ASYNC = (rank + 1) % 3, (rank - 1) % 3, { async = true }
      local function collective()
        assert.are.equal(3, world:allreduce(ddprt.tensor { 1 }, "sum"):item())
      end
      local ways_of_rank_0 = {
        function(comm, sent, received)
          comm:send(sent, to)
          comm:recv(received, from)
        end,
        function(comm, sent, received)
          comm:recv(received, from)
          comm:send(sent, to)
        end,
        function(comm, sent, received)
          received:copy(comm:sendrecv(sent:to "cpu", to, received:to "cpu", from):to "cuda")
        end,
      }
      collective()
      for _, comm in ipairs { world, world:with_wire "f16" } do
        for way = 1, #ways_of_rank_0 + 3 do
          local sent, received = samples.of(rank, 30000, "f32"), ddprt.zeros(30000)
          if rank == 0 and ways_of_rank_0[way] then
            ways_of_rank_0[way](comm, sent, received)
          elseif ways_of_rank_0[way] then
            comm:sendrecv(sent, to, received, from)
          elseif rank == way % 3 then
            collective()
            comm:sendrecv(sent, to, received, from)
          else
            local handle = comm:sendrecv(sent, to, received, from, ASYNC)
            collective()
            handle:wait()
          end
          samples.expect_of("way " .. way, received, from, 30000)
        end
      end
    end, devices.with(devices.emulated, { flags = { "--timeout", 60 } }))
  end)
end)

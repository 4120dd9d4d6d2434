local process = require "spec.support.process"

describe("a job across hosts #cpu", function()
  it("counts its bytes as the kernel does, ends when rank 0's host is cut off, and resumes without it", function()
    -- The margin is for a loaded machine: Open MPI alone would take many minutes.
    local words = { "tools/hosts-test", "--hosts", 2, "--cut", 1, "--margin", 15 }
    local result = process.execute(words, { env = { DDPRT_BUILD = process.build } })
    if result.code == 77 then return pending "needs namespaces and a bridge, which this system forbids" end
    process.expect_success(result)
    assert.matches("ranks 0-1 on host1: does not answer", result.stdout, 1, true)
    assert.matches("ok: fp16 reports %d+ host_bytes", result.stdout)
    assert.matches("ok: it resumes", result.stdout, 1, true)
  end)

  it("sends the least out of every host, with the ranks in any order", function()
    local script = process.file(
      "order.lua",
      [=[local samples, world = require "spec.comm.samples", ddprt.world()
      local comm, count = world:group { 0, 2, 4, 3, 5, 1 }, 1200001
      samples.expect_reduced("sum", comm:allreduce(samples.of(world.rank, count, "f32"), "sum"), count)
      comm:allgather(ddprt.zeros(count / 6 - 1 / 6), { equal = true })]=]
    )
    local result = process.execute { "tools/hosts-test", "--hosts", 3, "--", process.executable, "run", script }
    if result.code == 77 then return pending "needs namespaces and a bridge, which this system forbids" end
    process.expect_success(result)
    for host = 1, 3 do -- in tensors: 2/3 for each half of the all-reduce, and two ranks' sixths to two hosts
      local sent = result.stderr:match("link_bytes host" .. host .. " (%d+)") / (4 * 1200001)
      assert.is_near(4 / 3 + 4 / 6, sent, 0.1) -- headers, start-up
    end
  end)
end)

local hosts = require "spec.support.hosts"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local FORBIDDEN = "needs namespaces, which this system forbids"

--- The line that every rank of spec/comm/placed.lua prints.
local function bits_on(names, words, env)
  local result = hosts.named(names, { "run", "spec/comm/placed.lua", unpack(words) }, env)
  local line = result.stdout:match "^[%d ]+\n"
  assert.are.equal(line:rep(#names), result.stdout)
  return line
end

describe("collectives between hosts #cpu", function()
  if not hosts.can_be_named() then return pending(FORBIDDEN) end

  it("are right on hosts of 3 and 2 ranks, placed in turn, and repeat with or without shared memory", function()
    assert.are.equal(bits_on("ababa", { "all" }), bits_on("ababa", {}, { DDPRT_SHARED_MEMORY = 0 }))
  end)

  it("are right on three hosts of one rank, with the bits of one host", function()
    -- The 16-bit rounds differ in length, and each has its own scale.
    local function in_f32(line)
      return (line:gsub("(%d+) %d+", "%1"))
    end
    assert.are.equal(in_f32(bits_on("aaa", {})), in_f32(bits_on("abc", { "all" })))
  end)

  it("are right on five hosts, of which one has a lone rank", function()
    bits_on("aabbccdde", {})
  end)

  it("keep their rounds between hosts apart from a long exchange within one", function()
    -- The last of four rounds is just over 1 MiB, so the ranks of host c exchange it in two.
    local script = process.file(
      "scatter.lua",
      [[local world, width = ddprt.world(), 349525
      for turn = 1, 10 do
        local share = world:reduce_scatter(ddprt.zeros { 3, width }:fill(turn * (world.rank + 1)), "sum")
        assert(world.rank == 3 or share:min() == 10 * turn and share:max() == 10 * turn)
      end]]
    )
    hosts.named("cabc", { "run", script }, { DDPRT_SHARED_MEMORY = 0 })
  end)
end)

describe("host_bytes #cpu", function()
  if not hosts.can_be_named() then return pending(FORBIDDEN) end

  it("is the mean over the hosts of what each collective takes out of one", function()
    local policy = process.file(
      "calls.lua",
      [[return { on_step = function(run)
        local comm, x = run.comm, ddprt.zeros(12000)
        local calls = {
          function() comm:allreduce(x, "mean") end,
          function() comm:with_wire("f16"):allreduce(x, "mean") end,
          function() comm:allgather(x, { equal = true }) end,
          function() comm:broadcast(x, 1) end,
          function() comm:reduce_scatter(x, "sum") end,
          function() comm:alltoall(x) end,
          function() comm:sendrecv(x, (comm.rank + 1) % 4, x, (comm.rank - 1) % 4) end,
          function() comm:split(comm.rank < 2 and 0 or 1):allreduce(x, "mean") end,
          function() comm:split(comm.rank % 2):allreduce(x, "mean") end,
        }
        calls[run.step]()
      end }]]
    )
    local out = process.folder() .. "/run"
    local words = { "train", jobs.small(), "--policy", policy, "--steps", 9, "--out", out, "--json" }
    local summary = require("dkjson").decode(hosts.named("aabb", words).stdout)
    local lines, tensor, gradients = jobs.metrics(out), 48000, 4 * summary.parameters
    local expected = { 1, 1 / 2, 2, 1 / 2, 1 / 2, 1, 1, 0, 2 }
    for step, tensors in ipairs(expected) do
      expected[step] = tensors * tensor + gradients
    end
    assert.are.same(expected, jobs.column(lines, "host_bytes"))
    assert.are.equal(1.5 * (tensor + gradients), lines[1].link_bytes)
    assert.are.equal(8.5 * tensor + 9 * gradients, summary.host_bytes)
  end)
end)

describe("small collectives #cpu", function()
  it("take a rank a number of messages that grows with log W", function()
    local words = { "tools/benchmarks/count_messages", 16, "all" }
    local result = process.expect_success(process.execute(words, { env = { DDPRT_BUILD = process.build } }))
    -- Seven checks of 4 messages, and eight relays of 6 and a tree of 4. Sending to all 15 ranks once would add 9.
    local messages = tonumber(result.stdout)
    assert.is_true(messages > 40 and messages < 7 * 4 + 8 * 6 + 4 + 5, messages)
  end)
end)

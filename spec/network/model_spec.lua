local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local network = require "ddprt.network"
local process = require "spec.support.process"

--- At this rate a full frame of 1,448 bytes, with its header and half an acknowledgement, takes 1 ms.
local FRAME, FRAME_A_MS = 1448, 8 * (1448 + 66 + 33) * 1000
local RATE_ALONE = { bits_per_second = FRAME_A_MS, latency_seconds = 0 }
local LATENCY_ALONE = { bits_per_second = 1e18, latency_seconds = 1e-3 }

local function folder_of(steps, blocks)
  local folder, lines = process.folder(), {}
  for index, block in ipairs(blocks) do
    lines[index] = type(block) == "string" and block or dkjson.encode(block) .. "\n"
  end
  process.write(folder .. "/collectives.jsonl", table.concat(lines))
  process.write(folder .. "/metrics.jsonl", "")
  process.write(folder .. "/summary.json", dkjson.encode { steps = steps })
  return folder
end

local function block(ranks, order, patterns, first_step, transport)
  local steps = 0
  for _, run in ipairs(order) do
    steps = steps + run[2]
  end
  first_step = first_step or 1
  local made = { version = 1, first_step = first_step, last_step = first_step + steps - 1, ranks = ranks }
  made.transport, made.order, made.patterns = transport or "mpi", order, patterns
  return made
end

local function ms(net, made, last_step)
  return 1e3 * assert(network.read(folder_of(made.last_step, { made })):seconds(net, last_step))
end

local function start(fields)
  fields.event, fields.number, fields.call = "start", fields.number or 1, fields.call or "allreduce"
  return fields
end

--- Steps of one collective that is waited for at once.
local function alone(ranks, fields, steps, transport)
  return block(ranks, { { 1, steps or 1 } }, { { start(fields), { event = "wait", number = 1 } } }, 1, transport)
end

describe("a network's text", function()
  it("is read as people type it", function()
    for text, wanted in pairs {
      ["100mbit,50ms"] = { "100 Mbit/s, 50 ms", 1e8, 0.05 },
      [" 1 Gbit/s , 0.5 ms "] = { "1 Gbit/s, 0.5 ms", 1e9, 5e-4 },
      ["10Gbps 50µs"] = { "10 Gbit/s, 50 us", 1e10, 5e-5 },
      ["2.5Mb/s"] = { "2.5 Mbit/s", 2.5e6, 0 },
      ["1e9bit,0"] = { "1 Gbit/s", 1e9, 0 },
    } do
      local net = network.parse(text)
      assert.are.equal(wanted[1], net.name)
      expect.near({ wanted[2], wanted[3] }, { net.bits_per_second, net.latency_seconds }, 1e-12)
    end
  end)

  it("is refused where it may mean two things", function()
    for _, text in ipairs { "100", "100MB/s", "100MBps", "1g", "1,5gbit", "50ms,1gbit", "-1gbit", "" } do
      expect.refusal("does not begin with a rate", network.parse, text)
    end
    for _, text in ipairs { "1gbit,20", "1gbit,", "1gbit,0,5ms", "1gbit,20m", "1gbit,-1ms" } do
      expect.refusal("does not end with a one-way latency", network.parse, text)
    end
  end)
end)

describe("the model's constants", function()
  it("are those of the runtime's sources", function()
    local function value_in(path, pattern)
      local text = assert(require "ddprt.read_file"(path)):match(pattern)
      local number, shift = assert(text, path .. " no longer has " .. pattern):match "^(%d+) ?<?<? ?(%d*)"
      return tonumber(number) * 2 ^ (tonumber(shift) or 0)
    end
    local function constant(path, name)
      return value_in("runtime/" .. path, name .. " = (%d[%d <]*)")
    end
    assert.are.same({
      radix = constant("comm/teams.h", "DDPRT_RADIX"),
      small_nbytes = constant("comm/reduce.c", "SMALL_NBYTES"),
      least_block_nbytes = constant("comm/reduce.c", "LEAST_BLOCK_NBYTES"),
      most_gathered_nbytes = constant("comm/teams.c", "MOST_GATHERED_NBYTES"),
      most_relayed_nbytes = constant("comm/teams.h", "DDPRT_MOST_RELAYED_NBYTES"),
      most_relayed_in_all = constant("comm/teams.c", "MOST_RELAYED_IN_ALL"),
      most_direct_ranks = constant("comm/network.c", "MOST_DIRECT_RANKS"),
      narrowed_round_nbytes = 2 * constant("comm/narrowed.c", "ROUND_COUNT_BETWEEN_HOSTS"),
      check_nbytes = 8 * value_in("runtime/comm/work.h", "int64_t check%[(%d+)%]"),
      unasked_nbytes = constant("internal/host.h", "DDPRT_SMALL_MESSAGE_NBYTES"),
      mpi = {
        round_nbytes = value_in("runtime/mpi/exchange.c", "round_nbytes = is_near [^:]*: ([%d <]+)"),
        lag = constant("comm/network.h", "DDPRT_MOST_LAG"),
      },
      gloo = {
        round_nbytes = constant("comm/messages.c", "FAR = [^}]*round_nbytes"),
        lag = constant("comm/messages.c", "FAR = [^}]*lag"),
        asks = true,
      },
    }, require("ddprt.network.algorithms").COPIED)
  end)
end)

describe("a modelled time", function()
  it("has each collective's bytes, with TCP's headers", function()
    local nbytes = 120 * FRAME
    for _, case in ipairs {
      { 2, { bytes = nbytes }, 120 },
      { 4, { bytes = nbytes }, 180 },
      { 4, { bytes = 100 * nbytes }, 18000 },
      { 4, { bytes = 5 * FRAME }, 15 }, -- so small that each rank takes all
      { 4, { bytes = nbytes, cuda = true, ring = true }, 180 },
      { 4, { call = "allgather", bytes = nbytes, received_bytes = 4 * nbytes }, 360 },
      { 4, { call = "reduce_scatter", bytes = nbytes }, 90 },
      { 4, { call = "alltoall", bytes = nbytes, received_bytes = nbytes }, 90 },
      { 4, { call = "broadcast", bytes = nbytes }, 360 },
      { 4, { call = "sendrecv", bytes = nbytes, received_bytes = nbytes }, 120 },
      { 4, { bytes = nbytes, members = { 0, 1 } }, 120 },
    } do
      expect.near(case[3], ms(RATE_ALONE, alone(case[1], case[2])), 1e-6, dkjson.encode(case))
    end
  end)

  it("has each algorithm's hops", function()
    for _, case in ipairs {
      { 4, { bytes = 100 }, 1 },
      { 4, { bytes = 1e5 }, 2 },
      { 16, { bytes = 100 }, 2 }, -- relayed
      { 8, { bytes = 1e5, cuda = true, ring = true, checked = true }, 14 },
      { 2, { bytes = 100, checked = true }, 1 + 1 },
      { 3, { bytes = 100, checked = true }, 2 + 1 }, -- rank 0 hands its check to rank 1, and gets the answer back
      { 6, { call = "barrier", checked = true }, 3 },
      { 7, { call = "barrier", checked = true }, 4 },
      { 4, { bytes = 1e5, checked = true }, 1000 * (2 + 2), 1000 },
      { 4, { bytes = 1e5, checked = true, wire = "f16" }, 2 + 2 + 2 },
      { 4, { bytes = 100, checked = true }, 1, 1, "gloo" },
      { 2, { bytes = 1e5, checked = true }, 1 + 2, 1, "gloo" },
      { 2, { bytes = 2.5 * 2 ^ 22 }, 5 }, -- three of TCP's windows
    } do
      local warm_up, made = alone(case[1], { bytes = 1e8 }), alone(case[1], case[2], case[4], case[5])
      made.first_step, made.last_step = 2, made.last_step + 1
      local recorded = network.read(folder_of(made.last_step, { warm_up, made }))
      local seconds = recorded:seconds(LATENCY_ALONE) - recorded:seconds(LATENCY_ALONE, 1)
      expect.near(case[3], 1e3 * seconds, 1e-3, dkjson.encode(case))
    end
  end)

  it("has TCP's slow start, once", function()
    local made, net = alone(2, { bytes = 100 * FRAME }, 2), { bits_per_second = FRAME_A_MS, latency_seconds = 0.015 }
    -- Windows of 10 and 20 frames leave the link idle for 20 and 10 ms of a round trip.
    expect.near({ 30 + 115, 30 + 2 * 115 }, { ms(net, made, 1), ms(net, made) }, 1e-6)
  end)

  it("hides a hook's wait behind the rest of backward, and behind nothing else", function()
    local function step(frames, wait)
      local events = {}
      for bucket, compute_ms in ipairs { 10, 30 } do
        table.insert(events, { event = "bucket", number = bucket, compute_ms = compute_ms })
        table.insert(events, start { number = bucket, bytes = frames * FRAME, in_hook = true, hook_ms = 1 })
        table.insert(events, { event = wait, number = bucket, in_hook = wait == "wait" or nil })
      end
      table.insert(events, { event = "join", compute_ms = 2 })
      table.insert(events, { event = "end", compute_ms = 5 })
      return ms(RATE_ALONE, block(2, { { 1, 1 } }, { events }))
    end
    expect.near(10 + 1 + 30 + 1 + 20 + 5, step(20, "suspend"), 1e-6)
    expect.near(10 + 1 + 50 + 1 + 50 + 5, step(50, "suspend"), 1e-6)
    expect.near(10 + 1 + 20 + 30 + 1 + 20 + 2 + 5, step(20, "wait"), 1e-6)
  end)

  it("lets an asynchronous reduction travel during later steps", function()
    local function run(frames)
      local patterns = {
        { start { bytes = frames * FRAME, compute_ms = 10 } },
        { { event = "end", compute_ms = 10 } },
        { { event = "wait", number = 0, compute_ms = 10 } },
      }
      return block(2, { { 1, 1 }, { 2, 4 }, { 3, 1 } }, patterns)
    end
    expect.near({ 60, 90, 30 }, { ms(RATE_ALONE, run(40)), ms(RATE_ALONE, run(80)), ms(RATE_ALONE, run(80), 3) }, 1e-6)
  end)

  it("waits in every round of a delay that is longer than the steps which look alike", function()
    local made = block(2, { { 1, 8 }, { 2, 800 } }, {
      { start { call = "sendrecv" } },
      { { event = "wait", number = -7 }, start { call = "sendrecv" } },
    })
    expect.near(100, ms(LATENCY_ALONE, made), 1e-3) -- 8 travel at once
    made = block(2, { { 1, 10 }, { 2, 1 } }, { made.patterns[1], { { event = "wait", number = -9 } } })
    expect.near(1, ms(LATENCY_ALONE, made), 1e-3)
  end)

  it("follows bytes that change, another rank count, and a million steps", function()
    local varying = alone(2, { bytes = { FRAME, FRAME, FRAME, FRAME, FRAME, 30 * FRAME } }, 6)
    local long = alone(4, { bytes = 40 * FRAME, compute_ms = 1 }, 1e6)
    long.first_step, long.last_step = 7, 1e6 + 6
    local recorded = network.read(folder_of(1e6 + 6, { varying, long }))
    expect.near({ 0.005, 0.035 + 61 }, { recorded:seconds(RATE_ALONE, 5), recorded:seconds(RATE_ALONE, 1006) }, 1e-6)
    expect.near(0.035 + 61000, recorded:seconds(RATE_ALONE), 1e-3)
  end)

  it("is refused, with the reason, where the record is not whole", function()
    local first, wrong = alone(2, { bytes = 8 }), alone(2, { bytes = "8" })
    for reason, blocks in pairs {
      ["no record of its collectives after step 1"] = { first },
      ["no record of the collectives of step 2"] = { first, block(2, { { 1, 1 } }, { {} }, 3) },
      ["line 2 of its collectives.jsonl is damaged"] = { first, '{"version":1,"first_' },
      ["line 1 of its collectives.jsonl is damaged"] = { wrong },
      ["from a newer ddprt"] = { '{"version":2}\n' },
    } do
      local seconds, why = network.read(folder_of(3, blocks)):seconds(LATENCY_ALONE)
      assert.is_nil(seconds)
      expect.mentions(why, reason)
    end
  end)

  it("comes from link_bytes for a run of the last release, at a rate alone", function()
    local recorded = network.read "spec/fixtures/run-v1"
    local fast = recorded:seconds({ bits_per_second = 1e18, latency_seconds = 0 }, 4)
    expect.near((424 + 160) / FRAME / 1e3, recorded:seconds(RATE_ALONE, 4) - fast, 1e-9)
    expect.mentions(recorded.caveat, "link_bytes")
    expect.mentions(select(2, recorded:seconds(LATENCY_ALONE)), "no record of its collectives")
  end)
end)

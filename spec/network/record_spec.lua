local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local network = require "ddprt.network"
local process = require "spec.support.process"

--- Each step's events, with that step's own bytes.
local function steps_of(out)
  local steps = {}
  for line in io.lines(out .. "/collectives.jsonl") do
    local block, uses = assert(dkjson.decode(line)), {}
    assert.are.equal(#steps + 1, block.first_step)
    for _, run in ipairs(block.order) do
      for _ = 1, run[2] do
        local events = dkjson.decode(dkjson.encode(block.patterns[run[1]]))
        uses[run[1]] = (uses[run[1]] or 0) + 1
        for _, event in ipairs(events) do
          if type(event.bytes) == "table" then event.bytes = event.bytes[uses[run[1]]] end
        end
        steps[#steps + 1] = events
      end
    end
    assert.are.equal(#steps, block.last_step)
  end
  return steps
end

local SHARES = {
  allreduce = function(size)
    return 2 * (size - 1) / size
  end,
  allgather = function(size)
    return size - 1
  end,
}

local function expect_link_bytes(out, ranks)
  local recorded = {}
  for step, events in ipairs(steps_of(out)) do
    recorded[step] = 0
    for _, event in ipairs(events) do
      if event.call and not event.purpose then
        local share = SHARES[event.call](event.members and #event.members or ranks)
        recorded[step] = recorded[step] + math.floor(event.bytes * share + 1e-6)
      end
    end
  end
  assert.are.same(jobs.column(jobs.metrics(out), "link_bytes"), recorded)
end

local function train(out, ranks, ...)
  process.summary { "train", jobs.small "bucket_mb = 1e-4,", "-n", ranks, "--threads", 1, "--out", out, ... }
  return out
end

local function outline(events)
  local words = {}
  for index, event in ipairs(events) do
    words[index] = event.purpose or event.call or event.event .. (event.number and " " .. event.number or "")
  end
  return table.concat(words, "; ")
end

describe("the record of a run's collectives #cpu", function()
  it("has a step's own and the runtime's, in order, and leaves out those of measuring and evaluating", function()
    local out = train(process.folder(), 2, "--measure-error", 1, "--evaluate-every", 1, "--steps", 6)
    expect_link_bytes(out, 2)
    local step = steps_of(out)[5]
    local buckets = select(2, outline(step):gsub("bucket", ""))
    assert.is_true(buckets > 1)
    local wanted = ("wait %d; the end of the step; the count of the loss's terms; "):format(-1 - buckets)
    for bucket = 1, buckets do
      wanted = wanted
        .. ("bucket %d; %sallreduce; suspend %d; "):format(bucket, bucket == 1 and "suspend 2; " or "", bucket + 2)
    end
    assert.are.equal(wanted .. "join; end", outline(step))
  end)

  it("has groups, bytes that vary, and a wait that only a tensor's use made", function()
    local policy = process.file(
      "policy.lua",
      [[
      local world, late = ddprt.world(), ddprt.zeros { 6 }
      local pair = world:split(world.rank % 2)
      return { on_gradients = function() end, on_step = function(run)
        late:add(1)
        world:allreduce(late, "mean", { async = true })
        pair:allgather(ddprt.zeros { run.step }, { equal = true })
      end }]]
    )
    local out = train(process.folder(), 3, "--policy", policy, "--steps", 5)
    expect_link_bytes(out, 3)
    local step = steps_of(out)[4]
    expect.mentions(outline(step), "join; wait -1; allreduce; allgather; wait 3; end")
    assert.are.same({ { 0, 2 }, 16 }, { step[#step - 2].members, step[#step - 2].bytes })
  end)

  it("has each step once after a resume from an earlier checkpoint, a skipped step, and --overwrite", function()
    local hook = process.file(
      "hook.lua",
      [[return function(bucket)
        if bucket:step() == 6 then bucket:buffer():fill(math.huge) end
        bucket:comm():allreduce(bucket:buffer(), "mean")
      end]]
    )
    local out = train(process.folder(), 2, "--hook", hook, "--steps", 9, "--checkpoint-every", 4)
    process.expect_success(process.execute { "rm", "-r", out .. "/checkpoints/step-9" })
    train(out, 2, "--hook", hook, "--steps", 11, "--resume")
    assert.is_true(jobs.metrics(out)[6].skipped)
    expect_link_bytes(out, 2)
    assert.are.equal(11, #steps_of(train(out, 2, "--hook", hook, "--steps", 11, "--resume")))
    assert.are.equal(3, #steps_of(train(out, 1, "--steps", 3, "--overwrite")))
  end)

  it("has what a loop or a data function does between steps, but for evaluations", function()
    local prelude = [[
      local ffi, world = require "ffi", ddprt.world()
      ffi.cdef "int usleep(unsigned microseconds);"
      local model, x, y = ddprt.nn.linear(2, 2), ddprt.zeros { 4, 2 }, ddprt.zeros({ 4 }, { dtype = "i64" })
      local job = { model = model, optimizer = ddprt.optim.sgd { lr = 0.1 }, steps = 3 }
      local function batch()
        ffi.C.usleep(5e4)
        world:allreduce(ddprt.zeros { 777 }, "sum")
        return x, y
      end
    ]]
    for _, rest in ipairs {
      [[job.data = { train = batch }
        ddprt.train(job)]],
      [[local trainer = ddprt.trainer(job)
        for _ in trainer:steps() do
          batch()
          trainer:step(function() return ddprt.nn.cross_entropy(model(x), y) end)
          trainer:evaluate(ddprt.data.dataset(x, y))
        end
        trainer:finish()]],
    } do
      local out = process.folder()
      local script = process.file("loop.lua", ("%s job.out = %q %s"):format(prelude, out, rest))
      process.expect_success(process.ddprt { "run", "-n", 2, "--threads", 1, script })
      for _, events in ipairs(steps_of(out)) do
        assert.are.equal(1, select(2, dkjson.encode(events):gsub('"bytes":3108', "")))
        assert.is_nil(outline(events):find "evaluation")
      end
      assert.is_true(network.read(out):seconds(network.parse "1000gbit") >= 0.14)
    end
  end)

  it("keeps one pattern while a mask selects more and more", function()
    local policy = process.file(
      "policy.lua",
      [[return { on_gradients = function(bucket)
        local mask = ddprt.zeros({ bucket:buffer():numel() }, { dtype = "u8" })
        mask:narrow(1, 0, bucket:step()):fill(1)
        bucket:reduce(nil, { mask = mask })
      end }]]
    )
    local out = process.folder()
    process.summary { "train", jobs.small "", "-n", 2, "--threads", 1, "--out", out, "--policy", policy, "--steps", 6 }
    local steps = steps_of(out)
    expect.mentions(outline(steps[6]), "mask")
    assert.are.equal(outline(steps[5]), outline(steps[6]))
  end)

  it("is cut inside a line when a run goes on from there", function()
    local path = process.folder() .. "/collectives.jsonl"
    local function write(first, last)
      local writer = require("ddprt.network.writer").new(function()
        return path
      end, 1, "mpi")
      for step = first, last do
        local amounts = { [0] = { program_seconds = first, hook_seconds = 0 } }
        local function events()
          return { { event = "end" } }
        end
        writer:add { step = step, key = tostring(step % 2), count = 1, amounts = amounts, events = events }
      end
      writer:close()
    end
    write(1, 2500)
    write(1201, 1300)
    local steps = steps_of(path:match "^(.*)/")
    assert.are.same({ 1300, 1e3, 1201e3 }, { #steps, steps[1200][1].compute_ms, steps[1201][1].compute_ms })
  end)

  it("counts a rank's own time, and not its waits for others", function()
    local policy = process.file(
      "policy.lua",
      [[
      local ffi = require "ffi"
      ffi.cdef "int usleep(unsigned microseconds);"
      return { on_step = function(run)
        ffi.C.usleep(run.comm.rank == 0 and 1e5 or 2e6)
        run.comm:barrier()
      end }]]
    )
    local out = train(process.folder(), 2, "--policy", policy, "--steps", 1)
    local seconds = network.read(out):seconds(network.parse "1000gbit")
    assert.is_true(seconds >= 0.1 and seconds < jobs.metrics(out)[1].step_ms / 1e3 - 1, tostring(seconds))
  end)
end)

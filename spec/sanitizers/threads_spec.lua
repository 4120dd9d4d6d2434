local dkjson = require "dkjson"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Whether the communication thread finished collectives while this one only computed.
local function overlap(ddprt, world)
  local C = require("ddprt.ffi.library").C -- a poll never runs the queue
  local scratch, futures, tensors = ddprt.zeros(5000), {}, {}
  for _ = 1, 10 do
    for index, dtype in ipairs { "f32", "f16", "i64" } do
      tensors[index] = ddprt.zeros(20000, { dtype = dtype }):fill(world.rank + 1)
      futures[index] = world:allreduce(tensors[index], "sum", { async = true })
    end
    while not C.ddprt_work_poll(futures[3]._work) do
      scratch:clone():add(1):close()
    end
    for index, future in ipairs(futures) do
      future:wait()
      assert.are.equal(world.size * (world.size + 1) / 2, tensors[index]:mean())
    end
  end
  return true
end

describe("the communication thread #cpu", function()
  it("reduces while the program's thread computes", function()
    local options = { env = { DDPRT_SHARED_MEMORY = "0" }, flags = { "--threads", 1 } }
    assert.are.same({ true, true, true }, process.ranks(3, overlap, options))
  end)

  for _, shared in ipairs { "0", "1" } do
    it("shares the queue in every collective, with DDPRT_SHARED_MEMORY=" .. shared, function()
      local counts = process.ranks(2, function()
        return require("spec.comm.cases").all()
      end, { env = { DDPRT_SHARED_MEMORY = shared }, flags = { "--threads", 1 } })
      assert.is_true(counts[2] > 10)
    end)
  end

  it("gives a plain run's results when hooks start in backward, and a checkpoint and a timeline are written", function()
    local out, job = process.folder(), jobs.small "bucket_mb = 0.0001"
    local words = { "train", "-n", 2, job, "--hook", "powersgd{warmup=2}", "--threads", 1 }
    local plain = process.summary(words)
    local flags = { "--out", out .. "/run", "--checkpoint-every", 4, "--timeline", out .. "/spans.json" }
    local summary = process.summary(words, { env = { DDPRT_SHARED_MEMORY = "0" }, flags = flags })
    assert.are.same({ 12, plain.loss, plain.test_loss }, { summary.steps, summary.loss, summary.test_loss })
    process.read(out .. "/run/checkpoints/step-8/manifest.json")

    local backward_ends, hook_starts = {}, {}
    for _, span in ipairs(dkjson.decode(process.read(out .. "/spans.json")).traceEvents) do
      if span.pid == 1 and span.name == "backward" then backward_ends[span.args.step] = span.ts + span.dur end
      if span.pid == 1 and span.name == "hook" and span.args.bucket == 1 then hook_starts[span.args.step] = span.ts end
    end
    for step = 1, 12 do
      assert.is_true(hook_starts[step] < backward_ends[step], "step " .. step)
    end
  end)
end)

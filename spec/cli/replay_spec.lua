local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- A trace of these files' bytes, rank 0's first. `false` leaves one out.
local function trace_of(...)
  local folder = process.folder()
  for index, bytes in ipairs { ... } do
    if bytes then process.write(("%s/rank%d.safetensors"):format(folder, index - 1), bytes) end
  end
  return folder
end

devices.describe("ddprt replay", function(device)
  it("applies plain SGD to the reduced gradients, and writes every step, a skipped one too", function()
    local function rank(scale, second)
      return jobs.vectors {
        ["gradients/1/w"] = { scale, 2 * scale },
        ["gradients/2/w"] = { second, 1 },
        ["gradients/3/w"] = { 4, scale },
      }
    end
    local out = process.folder()
    local summary =
      process.summary({ "replay", trace_of(rank(1, 1), rank(3, 0 / 0)), "--lr", 0.5, "--out", out }, device)
    assert.are.same(
      { 3, 2, 24, 1, 0 },
      { summary.steps, summary.ranks, summary.payload_bytes, summary.skipped_steps, summary.compression_error }
    )
    local written = jobs.read_tensors(out .. "/rank1.safetensors")
    assert.are.same({ 2, 4 }, written["gradients/1/w"].values)
    assert.are.same({ -1, -2 }, written["weights/2/w"].values)
    assert.are.same({ -3, -3 }, written["weights/3/w"].values)
  end)

  it("gives what training gave, on a trace that training recorded", function()
    local job, first, last, out =
      jobs.small "optimizer = ddprt.optim.sgd { lr = 0.25 }", process.folder(), process.folder(), process.folder()
    local hook = { "--hook", "powersgd{rank=2}", "--bucket-mb", 0.0002 }
    process.summary(
      { "train", job, "--out", first, "--steps", 1, "--hook", "function(b) b:buffer():fill(0) end" },
      device
    )
    process.summary({ "train", "-n", 2, job, "--out", last, "--steps", 4, "--record", 9, unpack(hook) }, device)
    process.summary({ "replay", last .. "/trace", "--lr", 0.25, "--out", out, unpack(hook) }, device)
    local started, ended =
      jobs.read_tensors(first .. "/model.safetensors"), jobs.read_tensors(last .. "/model.safetensors")
    local replayed, metadata = jobs.read_tensors(out .. "/rank0.safetensors")
    assert.are.equal('["0.weight","0.bias","2.weight","2.bias"]', metadata.parameters)
    for name, weights in pairs(ended) do
      for index, weight in ipairs(weights.values) do
        expect.near(weight - started[name].values[index], replayed["weights/4/" .. name].values[index], 1e-6, name)
      end
    end
  end)
end)

describe("ddprt replay", function()
  local good = jobs.vectors { ["gradients/1/w"] = { 3, 4 } }

  it("compares several hooks in one table", function()
    local trace, words =
      trace_of(good, jobs.vectors { ["gradients/1/w"] = { 9, 12 } }), { "--hook", "allreduce", "--hook", "noop" }
    local printed = process.expect_success(process.ddprt { "replay", trace, unpack(words) }).stdout
    assert.matches("\nallreduce +8 B +1.0x +%S+ +0 +0\nnoop +0 B +%- +%S+ +0.5 +0\n", printed)
    local runs = process.summary({ "replay", trace, unpack(words) }).runs
    assert.are.same(
      { { "allreduce", "noop" }, { 8, 0 } },
      { jobs.column(runs, "hook"), jobs.column(runs, "payload_bytes") }
    )
  end)

  it("reads bf16 and f64 gradients, wherever they lie in the file", function()
    local header = {
      ["gradients/1/a"] = { dtype = "BF16", shape = { 1 }, data_offsets = { 0, 2 } },
      ["gradients/1/b"] = { dtype = "F64", shape = {}, data_offsets = { 2, 10 } },
      ["gradients/1/c"] = { dtype = "F32", shape = { 0, 3 }, data_offsets = { 2, 2 } },
    }
    local out = process.folder()
    process.summary { "replay", trace_of(jobs.safetensors(header, "\192\63" .. "\0\0\0\0\0\0\4\64")), "--out", out }
    local written = jobs.read_tensors(out .. "/rank0.safetensors")
    assert.are.same(
      { { -1.5 }, { -2.5 }, {} },
      { written["weights/1/a"].values, written["weights/1/b"].values, written["weights/1/c"].values }
    )
  end)

  it("keeps a recording that a stop cut short", function()
    local out = process.folder()
    process.summary {
      "train",
      jobs.small "policy = { on_step = function(run) run.stop() end }",
      "--record",
      5,
      "--out",
      out,
    }
    assert.are.equal(1, process.summary({ "replay", out .. "/trace" }).steps)
  end)

  local function with_entry(dtype, shape, first, stop, nbytes)
    return jobs.safetensors(
      { ["gradients/1/w"] = { dtype = dtype, shape = shape, data_offsets = { first, stop } } },
      ("\0"):rep(nbytes)
    )
  end
  for _, case in ipairs {
    { "no files", {}, "is not a trace" },
    { "a missing rank", { good, false, good }, "rank1.safetensors is missing" },
    { "an empty file", { "" }, "rank0.safetensors: this is not a safetensors file" },
    { "a header longer than the file", { "\255\255\255\255\255\255\255\127{}" }, "header does not fit" },
    { "a damaged header", { jobs.safetensors('{"a": ', "") }, "rank0.safetensors: its header is not a JSON object" },
    { "a header nested without end", { jobs.safetensors(("["):rep(1e5), "") }, "nested too deeply" },
    {
      "cut data",
      { good, good:sub(1, -2) },
      "rank 1: ",
      "rank1.safetensors: the file is cut short",
      "'gradients/1/w'",
    },
    { "trailing bytes", { good .. "xy" }, "2 bytes follow the last tensor" },
    { "a gap", { with_entry("F32", { 1 }, 4, 8, 8) }, "follows a gap" },
    { "a shape too large for its bytes", { with_entry("F32", { 2 ^ 40 }, 0, 4, 4) }, "do not fit its shape" },
    { "integers", { with_entry("I32", { 1 }, 0, 4, 4) }, "is i32, but gradients are floats" },
    { "an unknown dtype", { with_entry("F8_E4M3", { 1 }, 0, 1, 1) }, "dtype 'F8_E4M3'" },
    { "a step 0", { jobs.vectors { ["gradients/0/w"] = { 1 } } }, "'gradients/0/w'", "counted from 1" },
    {
      "a missing step",
      { jobs.vectors { ["gradients/1/w"] = { 1 }, ["gradients/3/w"] = { 1 } } },
      "'gradients/2/w' is missing",
    },
    {
      "a shape that changes",
      { jobs.vectors { ["gradients/1/w"] = { 1 }, ["gradients/2/w"] = { 1, 2 } } },
      "'gradients/2/w' has shape [2], but step 1 has [1]",
    },
    {
      "ranks of unequal shapes",
      { good, jobs.vectors { ["gradients/1/w"] = { 1 } } },
      "rank1.safetensors",
      "'w' of shape [1]",
      "[2]",
    },
    {
      "ranks of unequal lengths",
      { good, jobs.vectors { ["gradients/1/w"] = { 1, 2 }, ["gradients/2/w"] = { 1, 2 } } },
      "2 steps where rank 0 has 1",
    },
    {
      "an order that names a stranger",
      { jobs.vectors({ ["gradients/1/w"] = { 1 } }, { parameters = '["v"]' }) },
      "lists 'v', which has no gradients",
    },
  } do
    it("refuses " .. case[1], function()
      expect.failure(process.ddprt { "replay", trace_of(unpack(case[2])) }, unpack(case, 3))
    end)
  end

  it("replaces another trace only when told to, and then all of it", function()
    local trace, out = trace_of(good), trace_of(good, good)
    process.write(out .. "/notes.txt", "mine")
    expect.failure(process.ddprt { "replay", trace, "--out", out }, out .. " holds a trace", "--overwrite")
    local unlock = assert(require("ddprt.ffi.folders").lock(out .. "/.lock"))
    expect.failure(process.ddprt { "replay", trace, "--out", out, "--overwrite" }, "another job is using")
    unlock()
    assert.are.equal(good, process.read(out .. "/rank0.safetensors"))
    process.summary { "replay", trace, "--out", out, "--overwrite" }
    assert.are.equal("notes.txt\nrank0.safetensors\n", process.execute({ "ls", out }).stdout)
    assert.is_truthy(jobs.read_tensors(out .. "/rank0.safetensors")["weights/1/w"])
  end)

  it("never writes over its own trace", function()
    local trace = trace_of(good)
    expect.failure(
      process.ddprt { "replay", trace, "--out", trace .. "/.", "--overwrite" },
      "would overwrite the trace"
    )
    expect.failure(process.ddprt { "replay", trace, "-n", 2 }, "-n is 2, but")
    assert.are.equal(good, process.read(trace .. "/rank0.safetensors"))
  end)
end)

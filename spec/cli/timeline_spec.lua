local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local hosts = require "spec.support.hosts"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Reads a trace, and holds it to the format: whole JSON, named processes and threads, and spans that nest in each
--- thread. Returns the spans in order of time, each with its `rank`, `track`, and `first` and `last` in nanoseconds.
local function read(path)
  local text = process.read(path)
  local trace, after = dkjson.decode(text)
  assert(trace and not text:find("%S", after), "it is not JSON")
  local spans, names, open = {}, {}, {}
  for _, event in ipairs(trace.traceEvents) do
    event.thread = ("%d:%d"):format(event.pid, event.tid)
    if event.ph == "M" then
      names[event.name == "thread_name" and event.thread or event.pid] = event.args.name
    else
      assert(event.ph == "X" and event.ts >= 0 and event.dur >= 0)
      event.rank, event.track = tonumber(names[event.pid]:match "^rank (%d+)$"), assert(names[event.thread])
      event.first = math.floor(event.ts * 1e3 + 0.5)
      event.last = event.first + math.floor(event.dur * 1e3 + 0.5)
      table.insert(spans, event)
    end
  end
  table.sort(spans, function(a, b)
    return a.first < b.first or (a.first == b.first and a.last > b.last)
  end)
  for _, span in ipairs(spans) do
    local outer = open[span.thread]
    while outer and outer.last <= span.first do
      outer = outer.outer
    end
    assert(not outer or span.last <= outer.last, span.name .. " overlaps another span of its thread")
    span.outer, open[span.thread] = outer, span
  end
  return spans
end

local function all(spans, wanted)
  local found = {}
  for _, span in ipairs(spans) do
    local fits = true
    for key, value in pairs(wanted) do
      fits = fits and (span[key] or span.args[key]) == value
    end
    if fits then table.insert(found, span) end
  end
  return found
end

local function one(spans, wanted)
  local found = all(spans, wanted)
  assert.are.equal(1, #found, dkjson.encode(wanted))
  return found[1]
end

local function bytes_of(spans)
  local total = 0
  for _, span in ipairs(all(spans, { rank = 0, cat = "collective" })) do
    total = total + span.args.bytes
  end
  return total
end

devices.describe("--timeline", function(device)
  it("has every part of every step, for each rank and bucket, and the summary's bytes", function()
    local path = process.folder() .. "/new/folder/t.json"
    local job = jobs.small "bucket_of = function(name) return name:sub(1, 1) end"
    local summary = process.summary({ "train", "-n", 2, job, "--timeline", path, "--hook", "fp16" }, device)
    local spans = read(path)
    assert.are.equal(summary.payload_bytes, bytes_of(spans))
    for rank = 0, 1 do
      for step = 1, 12 do
        local own = all(spans, { rank = rank, step = step })
        local whole, backward = one(own, { name = "step" }), one(own, { name = "backward" })
        assert.is_true(backward.outer == whole and one(own, { name = "forward" }).last <= backward.first)
        for bucket, count in ipairs { 123, 520 } do
          local hook = one(own, { name = "hook", track = "bucket " .. bucket })
          local sent = one(own, { name = "allreduce", bucket = bucket, bytes = 2 * count })
          assert.is_true(hook.first < sent.first and sent.last < hook.last)
          assert.is_true(hook.last < one(own, { name = "optimizer", bucket = bucket }).first)
        end
        assert.is_true(one(own, { name = "hook", bucket = 1 }).first < backward.last)
      end
    end
    local suspended = all(spans, { name = "suspended" })
    assert.is_true(#suspended > 0 and suspended[1].outer.name == "hook")
  end)
end)

describe("--timeline", function()
  it("needs no shared folder, and aligns a clock that is an hour ahead", function()
    local ahead = { "unshare", "--time", "--monotonic", 3600, "--fork" }
    if process.execute({ "sh", "-c", '"$@" true', "sh", unpack(ahead) }).code ~= 0 then
      return pending "a clock of its own needs root"
    end
    local result, folders = hosts.ddprt(3, {}, { "bench", "--shapes", jobs.small(), "--timeline", "t.json" }, ahead)
    process.expect_success(result)
    assert.is_nil(io.open(folders[3] .. "/t.json"))
    local spans = read(folders[1] .. "/t.json")
    for step = 1, 20 do
      local first = one(spans, { name = "allreduce", step = step, rank = 0 })
      local last = one(spans, { name = "allreduce", step = step, rank = 2 })
      -- The two overlap in truth. The slack is for a loaded machine, and is far from an hour.
      assert.is_true(math.max(first.first - last.last, last.first - first.last) < 2e9)
    end
  end)

  it("nests under asynchronous reductions and overlapping sends, and keeps a file's name as text", function()
    local name = 'a"b\\c\1é\255.lua'
    local policy = process.file(
      name,
      [[return { on_gradients = function() end, on_weights = function(bucket, state)
        local world, other, handles = bucket:comm(), 1 - bucket:comm().rank, {}
        if state.handle then state.handle:wait() end
        bucket:reduce(bucket:weights():clone(), { channel = "now" })
        state.handle = bucket:reduce(bucket:weights():clone(), { async = true })
        for index = 1, 3 do
          handles[index] = world:sendrecv(ddprt.zeros(5), other, ddprt.zeros(5), other, { async = true })
        end
        for _, handle in ipairs(handles) do handle:wait() end
      end }]]
    )
    local path = process.folder() .. "/t.json"
    local summary = process.summary { "train", "-n", 2, jobs.small(), "--policy", policy, "--timeline", path }
    local spans = read(path)
    assert.are.equal(summary.payload_bytes, bytes_of(spans))
    local sends = all(spans, { name = "sendrecv", rank = 1, bytes = 20 })
    assert.are.equal(36, #sends)
    expect.mentions(sends[1].args.line, '/a"b\\c\239\191\189é\239\191\189.lua:7')
    assert.are.equal(12, #all(spans, { name = "on_weights", rank = 1 }))
    -- Two stages a step, and one for the first comparison of the results.
    assert.are.equal(25, #all(spans, { name = "asynchronous hook", rank = 1 }))
  end)

  it("leaves a whole file when a rank is killed", function()
    local path = process.folder() .. "/t.json"
    local job = jobs.small [[steps = 99, policy = { on_step = function(run)
      if run.step == 50 and run.comm.rank == 1 then os.execute "kill -9 $PPID" end
    end }]]
    assert.are.equal(137, process.ddprt({ "train", "-n", 2, job, "--timeline", path }).code)
    assert.is_true(#all(read(path), { name = "step", rank = 1 }) >= 12)
  end)

  it("ends at its cap while the run goes on", function()
    local path = process.folder() .. "/t.json"
    local job = jobs.small "steps = 200, after = rawset(require 'ddprt.timeline', 'MOST_FILE_NBYTES', 2e4) and nil"
    local result = process.expect_success(process.ddprt { "train", "-n", 2, job, "--timeline", path })
    expect.mentions(result.stderr, "the timeline is full", "200 steps on 2 ranks")
    local steps = #all(read(path), { name = "step", rank = 0 })
    assert.is_true(steps > 0 and steps < 100)
  end)

  it("covers each hook of a replay", function()
    local trace, path = process.folder(), process.folder() .. "/t.json"
    process.write(trace .. "/rank0.safetensors", jobs.vectors { ["gradients/1/w"] = { 3, 4 } })
    process.summary { "replay", trace, "--hook", "fp16", "--hook", "noop", "--timeline", path }
    assert.are.equal(2, #all(read(path), { name = "hook", step = 1 }))
  end)

  it("replaces an earlier timeline, but not for a run that is refused, nor under another job", function()
    local job, out = jobs.small(), process.folder()
    local path = out .. "/t.json"
    local words = { "train", job, "--out", out, "--timeline", path }
    process.summary(words)
    expect.failure(process.ddprt(words), "holds a finished run")
    local unlock = assert(require("ddprt.ffi.folders").lock(path))
    expect.failure(process.ddprt { "train", job, "--timeline", path }, "another job is writing its timeline")
    unlock()
    assert.are.equal(12, #all(read(path), { name = "step", rank = 0 }))
    process.summary(words, { flags = { "--overwrite", "--steps", 3 } })
    assert.are.equal(3, #all(read(path), { name = "step", rank = 0 }))
  end)

  it("refuses any other file, and a path that it cannot write", function()
    local job = jobs.small()
    local text = process.read(job)
    expect.failure(process.ddprt { "train", job, "--timeline", job }, "--timeline would overwrite")
    assert.are.equal(text, process.read(job))
    expect.failure(process.ddprt { "train", job, "--timeline", process.folder() }, "cannot write")
  end)
end)

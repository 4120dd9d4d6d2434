local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- A job that requires the module `rate`, and whose policy first loads late.lua in step 3.
local function new_job()
  local late = process.file("late.lua", "return 1")
  local keys = "optimizer = ddprt.optim.sgd { lr = require 'rate' }, "
    .. "policy = { on_step = function(run) if run.step >= 3 then dofile(%q) end end }"
  local job = jobs.small(keys:format(late))
  return job, process.write(job:gsub("job%.lua$", "rate.lua"), "return 0.1"), late
end

local function edit(path)
  process.write(path, "local edited = true\n" .. process.read(path))
end

local function train(job, seed, out, ...)
  out = out or process.folder()
  process.expect_success(process.ddprt { "train", job, "--threads", 1, "--seed", seed, "--out", out, ... })
  return out
end

local function report(...)
  return process.expect_success(process.ddprt { "report", "--out", process.folder(), ... }).stdout
end

--- The number of runs in each row.
local function rows(...)
  local counts = {}
  for index, result in ipairs(dkjson.decode(report("--json", ...)).results) do
    counts[index] = #result.runs
  end
  return counts
end

local function compare(job, out, ...)
  return process.ddprt { "compare", job, "--threads", 1, "--out", out, "--resume", ... }
end

--- Makes it a run of a version that recorded no code.
local function forget_code(out)
  local about = dkjson.decode(process.read(out .. "/run.json"))
  about.code = nil
  process.write(out .. "/run.json", dkjson.encode(about))
  return out
end

describe("the code of a run", function()
  it("keeps runs from being seeds of each other after an edit to any file that they loaded", function()
    local paths = { new_job() }
    local before = train(paths[1], 0)
    assert.are.same({ 2 }, rows(before, train(paths[1], 9)))
    for seed, path in ipairs(paths) do
      edit(path)
      local after = train(paths[1], seed)
      assert.are.same({ 1, 1 }, rows(before, after))
      expect.mentions(report(before, after), ("not a seed of %s: the code differs in %s\n"):format(before, path))
      before = after
    end
  end)

  it("includes what ran before a resume", function()
    local job, _, late = new_job()
    local first, second = train(job, 0, nil, "--resume", "--steps", 6), train(job, 1, nil, "--resume", "--steps", 6)
    assert.are.same({ 2 }, rows(train(job, 0, first, "--resume"), train(job, 2)))
    train(job, 0, first, "--resume") -- it takes no step, so it does not load late.lua
    assert.are.same({ 2 }, rows(first, train(job, 2)))
    edit(late)
    assert.are.same({ 1, 1 }, rows(train(job, 1, second, "--resume"), train(job, 2)))
    expect.mentions(report(second), "up to step 6 it had other code in " .. late)
  end)

  it("splits the seeds of a comparison that was edited while it ran", function()
    local out, counter = process.folder(), process.file("counter.lua", "return 1")
    local job = jobs.small(("state = { dofile(%q), io.open(%q, 'w'):close() }"):format(counter, counter))
    process.expect_success(compare(job, out, "--seeds", 3))
    assert.are.same({ 1, 2 }, rows(out))
  end)

  it("has compare --resume refuse a finished run whose files have changed, and name them", function()
    local out, job, rate, late = process.folder(), new_job()
    local hook = process.file("mine.lua", "return require 'inner'")
    local inner = process.write(hook:gsub("mine%.lua$", "inner.lua"), "return ddprt.hooks.fp16()")
    process.expect_success(compare(job, out, "--hook", hook))
    for _, path in ipairs { rate, late, inner } do
      local source = process.read(path)
      edit(path)
      expect.failure(compare(job, out, "--hook", hook), "1-mine ran with other code in " .. path .. ": delete")
      if path == late then os.remove(late) end
      expect.failure(compare(job, out, "--hook", hook, "--steps", 20), "other code in " .. path)
      process.write(path, source)
    end
    assert.is_nil(process.expect_success(compare(job, out, "--hook", hook)).stderr:find "%[1/1%]")
  end)

  it("is not needed of older runs, which are seeds only of each other", function()
    local out, job = process.folder(), new_job()
    local first, second = forget_code(train(job, 0)), forget_code(train(job, 1, nil, "--resume", "--steps", 6))
    assert.are.same({ 2, 1 }, rows(first, train(job, 1, second, "--resume"), train(job, 2)))
    process.expect_success(compare(job, out, "--seeds", 1))
    forget_code(out .. "/1-job")
    assert.is_nil(process.expect_success(compare(job, out, "--seeds", 1)).stderr:find "%[1/1%]")
  end)
end)

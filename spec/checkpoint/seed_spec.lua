--- The job's `seed`, `--seed` and `math.random`.
local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function output(text, ...)
  return process.expect_success(process.ddprt { "run", process.file("script.lua", text), ... }).stdout
end

local SCRIPT = [[
local nn, rank = ddprt.nn, ddprt.world().rank
local model = nn.sequential { nn.linear(4, 4), nn.linear(4, 4) }
local early = 0
%s
ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0.1 }, seed = ddprt.args.seed }
if rank == 0 then
  print(type(early) == "number" and early or early:number(), model[1].weight:tensor():sum(), math.random())
end
]]

describe("the job's seed #cpu", function()
  for name, case in pairs {
    ["a scaled initialisation"] = { "model[1].weight:tensor():mul(0.5)" },
    ["a clone"] = { "early = model[1].weight:tensor():clone():sum()" },
    ["a generator that has not drawn"] = { 'early = ddprt.generator "shared"' },
    ["a draw"] = { 'early = ddprt.generator("shared"):number()' },
    ["math.random"] = { "early = math.random()" },
    ["a sampler"] = { "early = ddprt.data.sampler(1000, 9):positions(1):sum()" },
    ["a draw on one rank"] = { "if rank == 1 then model[2].bias:tensor() end", 2 },
    ["a module that draws"] = {
      'package.preload.m = function() return math.random() end; cached = cached or require "m"; early = cached',
    },
  } do
    it("gives what --seed gives, after " .. name, function()
      local text, ranks = SCRIPT:format(case[1]), case[2] or 1
      local by_key = output(text, "-n", ranks, "--set", "seed=1")
      assert.are.equal(output(text, "-n", ranks, "--seed", 1), by_key)
      assert.are_not.equal(output(text, "-n", ranks), by_key)
    end)
  end

  it("runs a script once if nothing was drawn, or after ddprt.seed", function()
    local text = SCRIPT:format 'print "top"; early = ddprt.generator "shared"'
    assert.are.equal(output(text, "--seed", 1), output(text, "--set", "seed=1"))
    text = SCRIPT:format 'print "top"; early = math.random() + model[1].weight:tensor():mul(2):sum()'
    assert.are.equal(output(text, "--seed", 1), output("ddprt.seed(1)\n" .. text, "--set", "seed=1"))
    assert.are.equal(output(text, "--seed", 2), output("ddprt.seed(1)\n" .. text, "--seed", 2))
  end)

  it("ends the first run at the job, though the script catches errors", function()
    local text = SCRIPT:format "early = math.random()"
    local caught = ("print(xpcall(function() %s end, debug.traceback))\nos.exit(0)"):format(text)
    assert.are.equal(output(text, "--seed", 1) .. "true\n", output(caught, "--set", "seed=1"))
  end)

  it("gives the second run the arguments and functions that the first had", function()
    local text = SCRIPT:format [[
      local random = math.random
      function math.random() return 2 * random() end
      ddprt.args.width = 2 * ddprt.args.width
      early = ddprt.args.width + math.random()]]
    assert.are.equal(output(text, "--seed", 1, "--set", "width=3"), output(text, "--set", "seed=1", "--set", "width=3"))
  end)

  it("is an error if the script has read stdin, which a second run would find empty", function()
    local path = process.file("s.lua", SCRIPT:format 'early = (io.read "*n" or 0) + math.random()')
    local function run(...)
      return process.execute { "sh", "-c", 'echo 5 | "$@"', "sh", process.executable, "run", path, ... }
    end
    expect.failure(run("--set", "seed=1"), "call ddprt.seed(1) before that", "has read stdin")
    assert.are.equal("5.", process.expect_success(run("--seed", 1)).stdout:sub(1, 2))
  end)

  for again, message in pairs {
    ["return"] = "the script ended before it gave its job",
    ["os.exit(0)"] = "the script ended before it gave its job",
    ["ddprt.args.seed = 2"] = "the job's seed was 1, and is now 2",
  } do
    it("is an error if only the second run does: " .. again, function()
      local marking = 'early = math.random(); if io.open(...) then %s end; io.open(..., "w"):close()'
      local path = process.file("s.lua", SCRIPT:format(marking:format(again)))
      local result = process.ddprt { "run", path, path .. ".mark", "--set", "seed=1" }
      expect.failure(result, message, "call ddprt.seed(1) at its top")
    end)
  end

  it("tells a run of version 1 how to keep its early draws", function()
    local function resume(early)
      local out = process.folder() .. "/run"
      process.execute { "cp", "-r", "spec/fixtures/skewed-v1", out }
      local job = process.file("job.lua", early .. process.read "spec/fixtures/skewed-v1.lua")
      return process.expect_success(process.ddprt { "train", job, "-n", 2, "--out", out, "--resume" }).stderr
    end
    expect.mentions(resume "math.random()\n", "call ddprt.seed(5) after drawing it")
    assert.is_nil(resume("math.random(); ddprt.seed(5)\n"):find "ddprt.seed")
  end)

  it("is an error that says what to do in a later job, which ddprt.seed makes the same as a first", function()
    local text = [[
      for seed = ddprt.args.first or 1, 2 do
        if ddprt.args.early then ddprt.seed(seed) end
        local model = ddprt.nn.linear(4, 4)
        %s
        ddprt.trainer({ model = model, optimizer = ddprt.optim.adam(), seed = seed }):finish()
        if seed == 2 then print(model.weight:tensor():sum(), math.random()) end
      end]]
    for _, early in ipairs {
      "model.weight:tensor():mul(0.5)",
      "model.weight:tensor():fill(math.random())",
      "local average = model.weight:tensor():clone():mul(0.5)",
    } do
      local script = text:format(early)
      expect.failure(process.ddprt { "run", process.file("s.lua", script) }, "seed is 2", "call ddprt.seed(2) before")
      assert.are.equal(output(script, "--set", "first=2"), output(script, "--set", "early=true"))
    end
    local counting = text:format "model.weight:tensor():numel()"
    assert.are.equal(output(text:format "", "--set", "first=2"), output(counting))
  end)
end)

describe("math.random #cpu", function()
  it("differs by rank until the script seeds it, and is then LuaJIT's own", function()
    local results = process.ranks(2, function(ddprt)
      local first = math.random()
      math.randomseed(42)
      ddprt.trainer { model = ddprt.nn.linear(1, 1), optimizer = ddprt.optim.adam(), seed = 0 }
      return { first, math.random() }
    end)
    require("ddprt.ffi.random").seed(42)
    local plain = math.random()
    assert.are_not.equal(results[1][1], results[2][1])
    assert.are.same({ plain, plain }, { results[1][2], results[2][2] })
  end)
end)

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
      "local average = { model.weight:tensor():clone() }",
    } do
      local script = text:format(early)
      expect.failure(process.ddprt { "run", process.file("s.lua", script) }, "seed is 2", "call ddprt.seed(2) before")
      assert.are.equal(output(script, "--set", "first=2"), output(script, "--set", "early=true"))
    end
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

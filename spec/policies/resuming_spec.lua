local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function train(out, policy, ranks, steps)
  return process.ddprt {
    "train",
    "-n",
    ranks,
    jobs.small(),
    "--out",
    out,
    "--resume",
    "--steps",
    steps,
    "--policy",
    policy,
  }
end

describe("a user's policy #cpu", function()
  it("says in on_resize how it resumes on another rank count", function()
    local out, source =
      process.folder(), [[return {
      on_start = function(run, state) state.partner = (run.comm.rank + 1) %% run.comm.size end,
      on_step = function(run, state) run.log("partner", state.partner) end,
      on_resize = function(run, state, differed)
        assert(#differed == 1 and differed[1][1] == "partner")
        %s
      end,
    }]]
    local policy = process.file("mine.lua", source:format "return differed")
    process.expect_success(train(out, policy, 2, 2))
    local refused = train(out, policy, 1, 4)
    assert.are.equal(1, refused.code)
    expect.mentions(refused.stderr, "partner", "cannot be merged")
    process.write(policy, source:format "state.partner = (run.comm.rank + 1) % run.comm.size")
    process.expect_success(train(out, policy, 1, 4))
    assert.are.same({ 1, 1, 0, 0 }, jobs.column(jobs.metrics(out), "partner"))
  end)

  it("is told in on_extend that its last step was not the last, inside phases too", function()
    local out, policy =
      process.folder(), [[phases{ {policy = {
      on_step = function(run, state)
        run.log("seen", (run.is_last_step and "last" or "") .. (state.extended_after or ""))
      end,
      on_extend = function(run, state) state.extended_after = run.step end,
    }} }]]
    process.expect_success(train(out, policy, 1, 12))
    process.expect_success(train(out, policy, 1, 14))
    assert.are.same({ "", "last", "12", "last12" }, { unpack(jobs.column(jobs.metrics(out), "seen"), 11) })
  end)
end)

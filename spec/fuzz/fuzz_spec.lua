local round = require "spec.fuzz.round"

local function expect_no_faults(module)
  local faults, counts = round.run(module)
  if not next(counts) and os.getenv "DDPRT_FUZZ_ONLY" then pending "DDPRT_FUZZ_ONLY names nothing here" end
  assert(next(counts), "nothing was tried")
  assert(faults == "", "\n" .. faults)
  return counts
end

describe("fuzzing #cpu", function()
  it("finds a crash, a huge allocation, a stray error and a death by the clock", function()
    local faults = round.run "spec.fuzz.planted"
    for _, name in ipairs { "crash", "allocation", "error", "clock" } do
      assert.matches(name .. ": planted", faults)
    end
    assert.is_nil(faults:find "refusal")
  end)

  it("finds no damaged file that is neither read nor clearly refused", function()
    for name, count in pairs(expect_no_faults "spec.fuzz.files") do
      assert(count.accepted > 0 and count.refused > 0, name .. " has not both read and refused a file")
    end
  end)

  it("finds no arguments that are neither taken nor clearly refused", function()
    -- A method may suit only some of the objects that have it. A rank cannot send to itself, and `fail` raises.
    local accepted, unreached = { send = 1, recv = 1, ["ddprt.check.fail"] = 1 }, {}
    for name, count in pairs(expect_no_faults "spec.fuzz.arguments") do
      accepted[name:match "[^:]*$"] = (accepted[name:match "[^:]*$"] or 0) + count.accepted
    end
    for name, count in pairs(accepted) do
      if count == 0 then table.insert(unreached, name) end
    end
    assert.are.same({}, unreached, "give these a valid call in spec/fuzz/subjects.lua")
  end)
end)

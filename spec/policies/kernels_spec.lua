local devices = require "spec.support.devices"
local process = require "spec.support.process"

local function follow(ddprt, _, counts)
  local compress, reference = ddprt.compress, require "spec.policies.reference"
  local digest = require("ddprt.ffi.changes").digest
  --- A view that is not aligned, and a function that checks the guards round it.
  local function guarded(values, dtype)
    local whole = ddprt.zeros(#values + 10, { dtype = dtype }):fill(7)
    return whole:narrow(1, 1, #values):copy(ddprt.tensor(values)),
      function()
        assert.are.equal(70, whole:narrow(1, 0, 1):sum() + whole:narrow(1, #values + 1, 9):sum())
      end
  end
  local function same(wanted, got)
    assert.are.equal(table.concat(wanted, " "), table.concat(got:totable(), " "))
  end
  math.randomseed(1)
  for _, count in ipairs(counts) do
    local stability, history, held, ones = reference.stability(count, 0.41), {}, {}, {}
    for index = 1, count do
      held[index], ones[index] = index % 100, 1 + index % 3
    end
    local anchor, anchor_is_intact = guarded(held)
    local active, mask_is_intact = guarded(ones, "u8")
    for round = 1, 6 do
      local moved, change, packed, truths = {}, {}, {}, {}
      local mask = round > 1 and active or nil
      for index = 1, count do
        change[index] = index % 5000 > 2500 and 0 or math.random(-1, 2)
        moved[index] = held[index] + change[index]
        if stability.is_active(index) then
          packed[#packed + 1], held[index] = change[index], moved[index]
        end
      end
      local weights, weights_are_intact = guarded(moved)
      local scratch = ddprt.zeros(count + 9):fill(7)
      local got = compress.pack_change(weights, anchor, { mask = mask, scratch = scratch })
      same(packed, got)
      assert.are.equal(63, scratch:narrow(1, #packed, 9):sum())
      compress.apply_change(weights, anchor, got, { mask = mask })
      same(held, weights)
      same(held, anchor)
      compress.check_stability(active, history, got, { threshold = 0.41 })
      stability.check(change)
      for index = 1, count do
        truths[index] = stability.is_active(index) and 1 or 0
      end
      same(truths, active)
      weights_are_intact()
    end
    anchor_is_intact()
    mask_is_intact()
    local other = active:clone()
    assert.are.equal(digest(active:to "cpu"), digest(other:mul(3)))
    other:narrow(1, count - 1, 1):copy(other:narrow(1, count - 1, 1):eq(0))
    assert.are_not.equal(digest(active), digest(other))
  end
  local mask, four = ddprt.tensor({ 1, 0, 1, 1 }, { dtype = "u8" }), ddprt.zeros(4)
  require("spec.support.expect").refusal("the mask selects 3 elements, but the packed tensor has 2", function()
    compress.apply_change(four, ddprt.zeros(4), ddprt.zeros(2), { mask = mask })
    four:sum()
  end)
end

local COUNTS = { 1, 7, 8, 9, 63, 65, 1023, 1033, 5003 }

devices.describe("the kernels of changes and freezing", function(device)
  it("follow the reference at every alignment", function()
    process.ranks(1, follow, devices.with(device, { argument = COUNTS }))
  end)
end)

describe("the kernels of changes and freezing", function()
  it("follow the reference on every CPU path, with threads", function()
    local paths = process.ranks(1, function()
      return require("ddprt.ffi.device").cpu_paths()
    end)[1]
    for _, path in ipairs(paths) do
      local options =
        { argument = { 70001, unpack(COUNTS) }, env = { DDPRT_CPU_PATH = path }, flags = { "--threads", 2 } }
      process.ranks(1, follow, options)
    end
  end)
end)

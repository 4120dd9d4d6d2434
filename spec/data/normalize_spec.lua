local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local support = require "spec.data.support"

local function normalized(rows, dtype, options)
  local set = ddprt.data.dataset(ddprt.tensor(rows, { dtype = dtype }), ddprt.zeros(#rows), options)
  return (support.all(ddprt.data.normalize(set).train))
end

describe("ddprt.data.normalize", function()
  local END = math.sqrt(1.5) -- of three values that are evenly spaced

  it("makes any constant exactly 0", function()
    local row = {}
    for column = 1, 200 do
      row[column] = 1.1 ^ column
    end
    for _, count in ipairs { 3, 7, 11 } do
      local rows = {}
      for index = 1, count do
        rows[index] = row
      end
      assert.are.equal(0, ddprt.tensor(normalized(rows)):norm(0))
    end
  end)

  it("scales a feature that is tiny, or that varies only in its last bits", function()
    local found = normalized { { 1e-30, 2 ^ 30 - 64, 1 }, { 2e-30, 2 ^ 30 - 128, 2 }, { 3e-30, 2 ^ 30 - 192, 3 } }
    expect.near({ { -END, END, -END }, { 0, 0, 0 }, { END, -END, END } }, found, 1e-6)
  end)

  it("refuses integers that f32 would blur, and takes them once a transform has shifted them", function()
    local t = 1700000001
    local rows = { { t, t }, { t, t + 30 }, { t, t + 60 } }
    for _, dtype in ipairs { "i32", "i64" } do
      support.refuses(function()
        normalized(rows, dtype)
      end, "feature or channel 2 holds integers", "a transform")
    end
    local function shift(inputs)
      return inputs:sub(t)
    end
    expect.near({ { 0, -END }, { 0, 0 }, { 0, END } }, normalized(rows, "i64", { transform = shift }), 1e-6)
    expect.near({ { -END }, { 0 }, { END } }, normalized({ { t }, { 2 * t }, { 3 * t } }, "i64"), 1e-6)
  end)
end)

local compare = require "spec.tensor.compare"

describe("the cases' comparison", function()
  it("fails on NaN, infinity, distance and length", function()
    for _, pair in ipairs {
      { 0 / 0, 1 },
      { 1, 0 / 0 },
      { 1 / 0, 1 },
      { 1, 1 / 0 },
      { -1 / 0, 1 / 0 },
      { 1, 3 },
      { {}, 1 },
    } do
      assert.is_false(pcall(compare.near, pair[1], pair[2], 1, "a value"))
    end
    assert.is_false(pcall(compare.near, 1, 2, 0 / 0, "a value"))
    assert.is_true(pcall(compare.near, { 1, 0 / 0, 1 / 0 }, { 2, 0 / 0, 1 / 0 }, 1, "a value"))
  end)

  it("rounds as IEEE 754 does", function()
    assert.are.equal(13421773 * 2 ^ -27, compare.converted("f32", 0.1))
    assert.are.same({ 2048, 2052 }, { compare.converted("f16", 2049), compare.converted("f16", 2051) })
    assert.are.same({ 65504, math.huge }, { compare.converted("f16", 65519), compare.converted("f16", 65520) })
    assert.are.same({ 256, 260 }, { compare.converted("bf16", 257), compare.converted("bf16", 259) })
  end)
end)

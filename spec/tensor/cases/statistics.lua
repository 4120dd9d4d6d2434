local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local near, place, same = compare.near, inputs.place, compare.same

--- The sum of the terms, and how far two f64 sums of them in different orders can be apart.
local function total(count, term_at)
  local sum, magnitude = 0, 0
  for index = 1, count do
    local term = term_at(index)
    sum, magnitude = sum + term, magnitude + math.abs(term)
  end
  return sum, count * 2 ^ -52 * magnitude
end

local function check_statistics(dtype, count, layout, label)
  local values, others = inputs.random(count, dtype), inputs.random(count, dtype)
  local x, least, most, nonzero = place(values, dtype, layout), math.huge, -math.huge, 0
  local sum, bound = total(count, function(index)
    least, most = math.min(least, values[index]), math.max(most, values[index])
    nonzero = nonzero + (values[index] ~= 0 and 1 or 0)
    return values[index]
  end)
  near(x:sum(), sum, bound, "sum " .. label)
  local dot, dot_bound = total(count, function(index)
    return values[index] * others[index]
  end)
  near(x:dot(place(others, dtype)), dot, dot_bound, "dot " .. label)
  same(x:norm(0), nonzero, "norm 0 " .. label)
  for _, p in ipairs { 1, 2, 3.5 } do
    local norm = total(count, function(index)
      return math.abs(values[index]) ^ p
    end) ^ (1 / p)
    -- The sum's error as above, and a few more roundings for each power.
    near(x:norm(p), norm, (count + 16) * 2 ^ -52 * norm, ("norm %g %s"):format(p, label))
  end
  if count == 0 then return end
  near(x:mean(), sum / count, bound / count, "mean " .. label)
  same({ x:min(), x:max(), x:norm(math.huge) }, { least, most, math.max(most, -least) }, "extremes " .. label)
end

local function check_sum_along(dtype, outer, length, inner)
  local values = inputs.whole(outer * length * inner, -9, 9) -- whole, so that every order gives the same sum
  local x, label =
    place(values, dtype, "unaligned", { outer, length, inner }), ("%d %d %d"):format(outer, length, inner)
  local expected = inputs.list(outer * inner, function(index)
    local first = math.floor((index - 1) / inner) * length * inner + (index - 1) % inner + 1
    return (total(length, function(along)
      return values[first + (along - 1) * inner]
    end))
  end)
  local sums = x:sum { dim = 2 }
  compare.form(sums, "f32", { outer, inner })
  same(sums, expected, label)
  local out = place(inputs.filled(outer * inner, 5), "f32")
  same(x:permute(2, 1, 3):sum({ dim = 1, out = out, accumulate = true }):sub(5), expected, "accumulated " .. label)
end

return function(case)
  for _, dtype in ipairs(inputs.DTYPES) do
    case("gives the sum, mean, extremes, norms and dot product of " .. dtype, function()
      inputs.each_size(dtype == "f32" or dtype == "u8", function(...)
        check_statistics(dtype, ...)
      end)
    end)
  end

  case("finds a NaN or an infinity wherever it lies", function()
    local count, nan, inf = 16384 + 37, 0 / 0, math.huge
    for _, position in ipairs { 0, 31, 16383, 16384, count - 1 } do
      local x = ddprt.zeros(count):fill(1)
      for _, pair in ipairs {
        { nan, { nan, nan, nan, nan, nan, nan, nan, count } },
        { -inf, { -inf, -inf, 1, inf, inf, inf, inf, count } },
      } do
        x:narrow(1, position, 1):fill(pair[1])
        local found = { x:sum(), x:min(), x:max(), x:norm(1), x:norm(), x:norm(3), x:norm(inf), x:norm(0) }
        same(found, pair[2], "at " .. position)
      end
    end
  end)

  case("neither overflows nor loses small terms", function()
    for _, unit in ipairs { 2 ^ 120, 2 ^ -140 } do
      local x = ddprt.tensor { 3 * unit, -4 * unit }
      same(x:norm(), 5 * unit, "norm 2")
      near(x:norm(100), 4 * unit, 4 * unit * 0.75 ^ 100, "norm 100") -- the smaller term's whole share
    end
    same(ddprt.tensor({ 2 ^ 30, 1, -2 ^ 30 }):sum(), 1, "sum")
    same(inputs.tensor({ 2 ^ 31 - 1, 2 ^ 31 - 1 }, "i32"):sum(), 2 ^ 32 - 2, "i32")
  end)

  case("leaves a result in `out`, which may be part of the input", function()
    local x = ddprt.tensor { 3, 4, 12 }
    for _, dtype in ipairs(inputs.DTYPES) do
      same(x:norm(2, { out = place({ 0 }, dtype) }), 13, dtype)
    end
    same(ddprt.zeros(0):sum { out = place({ 5 }, "f32") }, 0, "of nothing")
    x:sum { out = x:narrow(1, 0, 1) }
    same(x, { 19, 4, 12 }, "in place")
  end)

  case("sums along a dimension", function()
    for _, sizes in ipairs {
      { 1, 1, 1 },
      { 2, 0, 3 },
      { 0, 2, 3 },
      { 3, 33, 1 },
      { 2, 5, 31 },
      { 1, 64, 257 },
      { 300, 3, 2 },
      { 1, 5000, 3 },
      { 2, 40000, 1 },
    } do
      check_sum_along("f32", unpack(sizes))
    end
    check_sum_along("f16", 2, 9, 17)
    check_sum_along("bf16", 2, 9, 17)
  end)
end

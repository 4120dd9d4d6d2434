local bit = require "bit"
local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local function cosine(k, j, length)
  return math.sqrt((k == 0 and 1 or 2) / length) * math.cos(math.pi * (j + 0.5) * k / length)
end

--- Entry [row][column] of each transform's matrix.
local ENTRIES = {
  dct = cosine,
  idct = function(row, column, length)
    return cosine(column, row, length)
  end,
  hadamard = function(row, column, length)
    local sign, common = 1, bit.band(row, column)
    while common ~= 0 do
      sign, common = -sign, bit.band(common, common - 1)
    end
    return sign / math.sqrt(length)
  end,
}

--- Element `index` of the transform of [outer][length][inner] values.
local function transformed(name, values, length, inner, index)
  local row, sum = math.floor((index - 1) / inner) % length, 0
  for column = 0, length - 1 do
    sum = sum + ENTRIES[name](row, column, length) * values[index + (column - row) * inner]
  end
  return sum
end

--- No value is over 4 `scale`, so no line's norm is over 4 `scale` sqrt(length). Of many results, some are compared.
local function check(name, outer, length, inner, scale)
  local values = inputs.random(outer * length * inner)
  for index = 1, #values do
    values[index] = values[index] * scale
  end
  local x = inputs.place(values, "f32", "unaligned", { outer, length, inner })
  local all, got, expected = compare.flat(x[name](x, { dim = 2 })), {}, {}
  for index = #values, 1, -(2 * math.floor(#values * length / 2e5) + 1) do
    got[#got + 1], expected[#got + 1] = all[index], transformed(name, values, length, inner, index)
  end
  local bound = 8 * compare.ROUNDING * 4 * scale * math.sqrt(length) -- a few roundings of that norm
  compare.near(got, expected, bound, ("%s of %d x %d x %d"):format(name, outer, length, inner))
end

return function(case)
  for _, name in ipairs { "dct", "idct" } do
    case(("takes the %s along a dimension"):format(name), function()
      for _, length in ipairs { 0, 1, 2, 7, 8, 12, 16, 31, 32, 48, 64, 128 } do
        check(name, 33, length, 1, 1)
        check(name, 2, length, length % 2 == 0 and 33 or 15, 1)
      end
      check(name, 1100, 64, 1, 2 ^ 110)
      check(name, 3, 16, 1400, 2 ^ -110)
    end)
  end

  case("takes the Hadamard transform along a dimension", function()
    for _, length in ipairs { 0, 1, 2, 4, 8, 16, 32, 64, 128 } do
      check("hadamard", 5, length, 1, 1)
      check("hadamard", 2, length, 3, 1)
    end
    check("hadamard", 3, 2 ^ 15, 1, 2 ^ 100)
    check("hadamard", 131, 32, 1, 2 ^ -110)
    check("hadamard", 1, 4, 4099, 1)
  end)

  case("transforms each tile in two dimensions, in place, and back", function()
    for _, dtype in ipairs { "f32", "bf16" } do
      local values = inputs.random(16 * 30, dtype)
      local x = inputs.place(values, dtype, "unaligned", { 16, 30 })
      local down = inputs.list(#values, function(index)
        return transformed("dct", values, 8, 30, index)
      end)
      local expected = inputs.list(#values, function(index)
        return transformed("dct", down, 10, 1, index)
      end)
      local bound = 8 * compare.gap(dtype, 4) -- a few roundings of the largest value
      x:tiles(8, 10):dct()
      compare.near(x, expected, bound, "the coefficients")
      x:tiles(8, 10):idct()
      compare.near(x, values, bound, "the values")
    end
  end)

  case("transforms tiles whose sides are powers of two", function()
    for index, sides in ipairs { { 8, 8 }, { 16, 64 }, { 64, 32 }, { 64, 64 }, { 8, 16 }, { 4, 32 } } do
      local height, width = unpack(sides)
      local name, values = index % 2 == 0 and "dct" or "idct", inputs.random(2 * height * 3 * width)
      local x = inputs.place(values, "f32", "unaligned", { 2 * height, 3 * width })
      local tiles = x:tiles(height, width)
      local by_sides = x:clone()
      tiles[name](tiles[name](by_sides:tiles(height, width), { dim = 3 }), { dim = 4 })
      tiles[name](tiles)
      compare.near(x, compare.flat(by_sides), 64 * compare.ROUNDING, height .. " x " .. width)
    end
  end)

  case("inverts tiles that have few coefficients, among ones that have many", function()
    for _, sides in ipairs { { 16, 64 }, { 64, 32 }, { 32, 16 } } do
      local height, width = unpack(sides)
      local x, most = ddprt.zeros { height, 5 * width }, height * width / 16
      local tiles = x:tiles(height, width)
      for index, count in ipairs { 0, 1, most, most + 1, 3 } do
        local positions = ddprt.generator("shared", index):positions(height * width, count)
        tiles:narrow(2, index - 1, 1):scatter(positions, ddprt.tensor(inputs.random(count)), { dim = { 3, 4 } })
      end
      x:narrow(1, height - 1, 1):narrow(2, 5 * width - 1, 1):fill(0 / 0)
      local by_sides = x:clone()
      by_sides:tiles(height, width):idct({ dim = 3 }):idct { dim = 4 }
      tiles:idct()
      compare.near(x, compare.flat(by_sides), 64 * compare.ROUNDING, height .. " x " .. width)
    end
  end)

  case("keeps a NaN to its own line, and takes a strided view", function()
    local x = ddprt.tensor { { 1, 1, 1, 1, 7 }, { 0, 0 / 0, 0, 0, 7 } }
    x:narrow(2, 0, 4):hadamard()
    compare.same(x, { 2, 0, 0, 0, 7, 0 / 0, 0 / 0, 0 / 0, 0 / 0, 7 }, "hadamard")
    x:narrow(2, 0, 4):hadamard():dct { dim = 2 }
    compare.near(x, { 2, 0, 0, 0, 7, 0 / 0, 0 / 0, 0 / 0, 0 / 0, 7 }, 4 * compare.ROUNDING, "dct")
  end)
end

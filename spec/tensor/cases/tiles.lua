local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local list, place, same = inputs.list, inputs.place, compare.same

--- Where a tile's element lies in a row-major matrix, from 1. The tile and the position count from 0.
local function index_of(tile, position, height, across, width)
  local row = math.floor(tile / across) * height + math.floor(position / width)
  return (row * across + tile % across) * width + position % width + 1
end

local function check_lookup(dtype, is_vector, is_copied, down, height, across, width, picked)
  local values, shape = inputs.whole(down * height * across * width, 0, 50), { down, across, picked }
  local given, label = inputs.whole(down * across * picked, 0, 9), ("%d of %d x %d"):format(picked, height, width)
  local positions = inputs.whole(is_vector and picked or #given, 0, height * width - 1)
  local gathered, assigned, added = {}, table.move(values, 1, #values, 1, {}), table.move(values, 1, #values, 1, {})
  for entry = 0, #given - 1 do
    local at = index_of(math.floor(entry / picked), positions[entry % #positions + 1], height, across, width)
    gathered[entry + 1], assigned[at], added[at] = values[at], given[entry + 1], added[at] + given[entry + 1]
  end
  local at = place(positions, is_vector and "i64" or "i32", "unaligned", not is_vector and shape or nil)
  local source, each = place(given, dtype, "unaligned", shape), { dim = { -2, -1 } }
  for name, expected in pairs { scatter = assigned, scatter_add = added } do
    local x = place(values, dtype, "unaligned", { down * height, across * width })
    if is_copied then x = x:transpose():clone():transpose() end
    local tiles = x:tiles(height, width)
    compare.form(tiles:gather(at, each), dtype, shape)
    same(tiles:gather(at, each), gathered, "gather " .. label)
    tiles[name](tiles, at, source, each)
    same(x, expected, name .. " " .. label)
  end
end

--- The values are large enough that a sum in f32 would overflow.
local function check_mean(is_vector, down, height, across, width, picked)
  local expected, shape = inputs.whole(down * height * across * width, 0, 50), { down, across, picked }
  local x = place(expected, "f32", "unaligned", { down * height, across * width })
  local given, sums, counts = inputs.whole(down * across * picked, -3, 15), {}, {}
  local positions = inputs.whole(is_vector and picked or #given, 0, height * width - 1)
  for entry = 0, #given - 1 do
    local at = index_of(math.floor(entry / picked), positions[entry % #positions + 1], height, across, width)
    given[entry + 1] = given[entry + 1] * 2 ^ 124
    sums[at], counts[at] = (sums[at] or 0) + given[entry + 1], (counts[at] or 0) + 1
    expected[at] = compare.stored("f32", sums[at] / counts[at])
  end
  local at = place(positions, is_vector and "i64" or "i32", "unaligned", not is_vector and shape or nil)
  x:tiles(height, width):scatter_mean(at, place(given, "f32", "unaligned", shape), { dim = { 3, 4 } })
  same(x, expected, ("%d of %d x %d"):format(picked, height, width))
end

local OPERATIONS = {
  add = function(a, b)
    return a + 2 * b
  end,
  sub = function(a, b)
    return a - 2 * b
  end,
  mul = function(a, b)
    return a * b
  end,
  div = function(a, b)
    return a / b
  end,
  fill = function(_, b)
    return b
  end,
}

--- The operand has size 1 where `repeats` has a true.
local function check_broadcast(name, dtype, sizes, repeats)
  local own, count, distinct = {}, 1, 1
  for dim, size in ipairs(sizes) do
    own[dim] = repeats[dim] and 1 or size
    count, distinct = count * size, distinct * own[dim]
  end
  local values, others = inputs.whole(count, -9, 9), inputs.whole(distinct, 1, 9)
  local expected = list(count, function(index)
    local rest, at, stride = index - 1, 1, 1
    for dim = #sizes, 1, -1 do
      at, stride, rest = at + rest % sizes[dim] % own[dim] * stride, stride * own[dim], math.floor(rest / sizes[dim])
    end
    return compare.stored(dtype, OPERATIONS[name](values[index], others[at]))
  end)
  local x, other = place(values, dtype, "unaligned", sizes), place(others, "f32", "unaligned", own):expand(sizes)
  x[name](x, other, (name == "add" or name == "sub") and 2 or nil)
  same(x, expected, ("%s of %s in %s"):format(name, table.concat(own, " x "), table.concat(sizes, " x ")))
end

return function(case)
  case("cuts each side by its largest divisor", function()
    for _, example in ipairs {
      { { 128, 3, 7, 7 }, { 2, 3, 64, 49 } },
      { { 130 }, { 1, 5, 1, 26 } },
      { { 67, 10 }, { 67, 1, 1, 10 } },
      { {}, { 1, 1, 1, 1 } },
      { { 0, 5 }, { 0, 1, 1, 5 } },
      { { 1, 4225 }, { 1, 169, 1, 25 } },
    } do
      compare.form(ddprt.zeros(example[1]):tiles(64), "f32", example[2])
    end
    local x = inputs.tensor(list(12, tonumber), "i32", { 2, 6 })
    same(x:tiles(2, 4), { 1, 2, 3, 7, 8, 9, 4, 5, 6, 10, 11, 12 }, "the tiles")
    same(x:transpose():tiles(3, 1), { 1, 2, 3, 7, 8, 9, 4, 5, 6, 10, 11, 12 }, "the tiles of a transposed view")
    x:tiles(2):narrow(2, 1, 1):fill(0)
    same(x, { 1, 2, 0, 0, 5, 6, 7, 8, 0, 0, 11, 12 }, "the base")
  end)

  case("gathers and scatters within tiles, with repeated positions taken in order", function()
    for index, sizes in ipairs {
      { 1, 1, 1, 1, 1 },
      { 2, 3, 2, 5, 0 },
      { 3, 1, 2, 7, 4 },
      { 2, 5, 1, 3, 9 },
      { 2, 5, 3, 1, 2 },
      { 2, 17, 3, 31, 65 },
    } do
      check_lookup(inputs.DTYPES[index], true, index % 2 == 0, unpack(sizes))
      check_lookup("f32", false, index % 2 == 1, unpack(sizes))
    end
  end)

  case("scatters the mean of the values that share a position", function()
    for _, sizes in ipairs {
      { 1, 1, 1, 1, 1 },
      { 2, 3, 2, 5, 0 },
      { 3, 1, 2, 7, 4 },
      { 2, 5, 3, 1, 9 },
      { 2, 2, 3, 2, 300 },
      { 2, 17, 3, 31, 265 },
    } do
      check_mean(true, unpack(sizes))
      check_mean(false, unpack(sizes))
    end
    local x, at = ddprt.zeros { 3, 2 }, inputs.tensor({ 0, 2, 0, 1 }, "i32", { 2, 2 })
    local values = ddprt.tensor { { 1, 2 }, { 5, 4 } }
    same(x:fill(9):scatter_mean(at, values), { 3, 4, 2, 9, 9, 9 }, "with no dimension")
    same(x:fill(9):scatter_mean(at, values, { dim = 1 }), { 3, 9, 9, 4, 9, 2 }, "down the columns")
    local twice = inputs.tensor({ 1, 1 }, "i64")
    same(x:fill(9):scatter_mean(twice, values:view(4), { dim = 1 }), { 9, 9, 3, 3, 9, 9 }, "whole rows")
    same(x:fill(9):to("bf16"):scatter_mean(twice, 2, { dim = -1 }), { 9, 2, 9, 2, 9, 2 }, "a number")
  end)

  case("views bytes as another dtype", function()
    local x = ddprt.tensor { { 1, -2 } }
    compare.form(x:view "u8", "u8", { 1, 8 })
    same(x:view "u8", { 0, 0, 128, 63, 0, 0, 0, 192 }, "the bytes")
    compare.form(ddprt.tensor(1):view "bf16", "bf16", { 2 })
    compare.form(ddprt.zeros(0):view "i64", "i64", { 0 })
    ddprt.fuse(function(floats)
      floats:mul(2):view("i32"):add(2 ^ 23)
      floats:add(1)
    end)(x)
    same(x:view("u8"):clone():view "f32", { 5, -7 }, "writes through both")
  end)

  case("applies an expanded operand, whichever dimensions it repeats", function()
    local names = { "add", "sub", "mul", "div", "fill" }
    for bits = 1, 15 do
      local repeats = { bits % 2 == 1, bits % 4 >= 2, bits % 8 >= 4, bits >= 8 }
      check_broadcast(names[bits % 5 + 1], bits % 4 == 0 and "bf16" or "f32", { 3, 5, 2, 17 }, repeats)
    end
    check_broadcast("div", "f32", { 3, 31, 23, 33 }, { false, true, false, true })
    check_broadcast("add", "f32", { 131, 503 }, { true, false })
    check_broadcast("mul", "f32", { 2, 0 }, { true, false })
    check_broadcast("mul", "f32", { 2, 2, 2, 2, 2 }, { true, false, true, false, true })
  end)

  case("reads an expanded operand that is a part of the result before it writes", function()
    local x = ddprt.tensor { { 1, 2, 3 }, { 4, 6, 8 } }
    same(x:sub(x:narrow(2, 0, 1):expand(2, 3)), { 0, 1, 2, 0, 2, 4 }, "the differences")
    same(x:lt(ddprt.tensor({ { 1 }, { 3 } }):expand(2, 3)), { 1, 0, 0, 1, 1, 0 }, "a comparison")
  end)

  case("joins and repeats tensors", function()
    local x = inputs.tensor({ 1, 2, 3, 4, 5, 6 }, "i32", { 2, 3 })
    compare.form(ddprt.cat { x, x:narrow(2, 0, 0) }, "i32", { 6 })
    same(ddprt.cat { x:transpose(), x:narrow(2, 1, 1) }, { 1, 4, 2, 5, 3, 6, 2, 5 }, "flat")
    local joined = ddprt.cat({ x, x:narrow(2, 0, 0), x:narrow(2, 1, 1) }, { dim = -1 })
    compare.form(joined, "i32", { 2, 4 })
    same(joined, { 1, 2, 3, 2, 4, 5, 6, 5 }, "along a dimension")
    local parts = x:clone():split { 1, { 0, 3 }, { 2, 2 }, {} }
    compare.form(parts[3], "i32", { 2, 2 })
    same(ddprt.cat { parts[4], parts[3], parts[2], parts[1] }, { 6, 2, 3, 4, 5, 1 }, "split")
    same(x:narrow(2, 0, 1):repeat_interleave(3), { 1, 1, 1, 4, 4, 4 }, "repeated")
    same(x:narrow(2, 0, 1):repeat_interleave(3, { output_size = 4 }), { 1, 1, 1, 4 }, "cut short")
    same(ddprt.zeros(0):repeat_interleave(3), {}, "nothing")
  end)
end

--- Comparisons of tensors with plain Lua's answers, and each dtype's rounding. Nothing here calls a kernel.
local compare = {}

--- Half the gap between f32 numbers, relative to their size: the most that one rounding can be off.
compare.ROUNDING = 2 ^ -24

local FLOATS = {
  f32 = { bits = 24, least = -149, limit = 2 ^ 128 },
  f16 = { bits = 11, least = -24, limit = 2 ^ 16 },
  bf16 = { bits = 8, least = -133, limit = 2 ^ 128 },
}
local INTEGERS = { u8 = { 0, 255 }, i32 = { -2 ^ 31, 2 ^ 31 - 1 }, i64 = { -2 ^ 63, 2 ^ 63 } }

function compare.is_float(dtype)
  return FLOATS[dtype] ~= nil
end

--- The nearest whole number, and the even one in a tie.
function compare.nearest(x)
  local below = math.floor(x)
  if x - below > 0.5 or (x - below == 0.5 and below % 2 == 1) then return below + 1 end
  return below
end

--- The distance between neighbouring values of a float dtype, near x.
function compare.gap(dtype, x)
  local _, exponent = math.frexp(x)
  return 2 ^ math.max(x == 0 and -math.huge or exponent - FLOATS[dtype].bits, FLOATS[dtype].least)
end

--- What a copy into `dtype` makes of x.
function compare.converted(dtype, x)
  local range = INTEGERS[dtype]
  if range then return x ~= x and 0 or math.max(range[1], math.min(range[2], (math.modf(x)))) end
  if x ~= x or x == 0 or math.abs(x) == math.huge then return x end
  local gap = compare.gap(dtype, x)
  local rounded = compare.nearest(x / gap) * gap
  return math.abs(rounded) >= FLOATS[dtype].limit and rounded * math.huge or rounded
end

--- What arithmetic stores of an exact result: floats round to f32 first, and integers wrap.
function compare.stored(dtype, x)
  if FLOATS[dtype] then return compare.converted(dtype, compare.converted("f32", x)) end
  if dtype == "i64" then return x end
  local low, high = unpack(INTEGERS[dtype])
  return (x - low) % (high - low + 1) + low
end

--- The values of a tensor, a list or a number, as a flat list.
function compare.flat(subject)
  if type(subject) == "number" then return { subject } end
  if type(subject) == "table" then return subject end
  local list = subject:totable()
  if type(list) == "number" then return { list } end
  while type(list[1]) == "table" do
    local joined, count = {}, 0
    for _, part in ipairs(list) do
      for index = 1, #part do
        joined[count + index] = part[index]
      end
      count = count + #part
    end
    list = joined
  end
  return list
end

--- `bound` is a number or a list. A NaN or an infinity passes only where that very value is expected.
function compare.near(actual, expected, bound, what)
  actual, expected = compare.flat(actual), compare.flat(expected)
  if #actual ~= #expected then error(("%s: %d values, not %d"):format(what, #actual, #expected), 2) end
  for index = 1, #expected do
    local got, wanted, allowed = actual[index], expected[index], type(bound) == "table" and bound[index] or bound
    local is_close = math.abs(wanted) < math.huge and math.abs(got - wanted) <= allowed
    if not (is_close or got == wanted or (wanted ~= wanted and got ~= got)) then
      local format = "%s: value %d of %d is %.17g, not %.17g within %g"
      error(format:format(what, index - 1, #expected, got, wanted, allowed), 2)
    end
  end
end

function compare.same(actual, expected, what)
  return compare.near(actual, expected, 0, what)
end

function compare.form(tensor, dtype, shape)
  local got = ("%s [%s]"):format(tensor:dtype(), table.concat(tensor:shape(), ", "))
  local wanted = ("%s [%s]"):format(dtype, table.concat(shape, ", "))
  if got ~= wanted then error(("the tensor is %s, not %s"):format(got, wanted), 2) end
end

return compare

local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local list, place, same, stored = inputs.list, inputs.place, compare.same, compare.stored

local function formula(expression)
  return assert(loadstring("local x, y, is_float, nearest = ... return " .. expression))
end

-- `gaps` is the error allowed, in units of the last place. CUDA's manual gives expf 2 and logf 1; glibc's are closer.
local UNARY = {
  { "abs", formula "math.abs(x)" },
  { "sign", formula "x > 0 and 1 or x < 0 and -1 or x" },
  { "round", formula "nearest(x)" },
  { "floor", formula "math.floor(x)" },
  { "sqrt", formula "math.sqrt(x)", floats_only = true },
  { "exp", formula "math.exp(x)", floats_only = true, gaps = 2 },
  { "log", formula "math.log(x)", floats_only = true, gaps = 2 },
}

-- One f64 operation on f32 values, rounded to f32, is the correctly rounded result: so these must match exactly.
local BINARY = {
  { "fill", formula "y" },
  { "add", formula "x + y" },
  { "sub", formula "x - y" },
  { "mul", formula "x * y" },
  { "div", formula "is_float and x / y or math.floor(x / y)" },
}
local COMPARISONS = { eq = "==", ne = "~=", lt = "<", le = "<=", gt = ">", ge = ">=" }

local SPECIAL = { 0 / 0, 1 / 0, -1 / 0, 0, 0.5, 1.5, 2.5, -0.5, -2.5, 1e-40, 3e38 }

--- Random values, which for floats have special ones at both ends: in a vector, and in the tail after the vectors.
local function values_of(count, dtype)
  local values = inputs.random(count, dtype)
  for index = 1, compare.is_float(dtype) and math.min(count, #SPECIAL) or 0 do
    values[index] = compare.converted(dtype, SPECIAL[math.random(#SPECIAL)])
    values[count + 1 - index] = compare.converted(dtype, SPECIAL[index])
  end
  return values
end

--- Calls `try(x, operand, values, others, label)` with a whole tensor, a tensor of one element and a number.
local function each_operand(dtype, is_long, try)
  inputs.each_size(is_long, function(count, layout, label)
    local values, others = values_of(count, dtype), values_of(count, dtype)
    for index = 1, count do
      if index % 5 == 0 then others[index] = values[index] end
      if others[index] == 0 and not compare.is_float(dtype) then others[index] = 1 end
    end
    try(
      place(values, dtype, layout),
      place(others, dtype, count % 3 == 0 and "unaligned" or layout),
      values,
      others,
      label
    )
    if count > 64 and count < 1024 or count > 1025 then return end
    local operand = count % 2 == 0 and 3 or place({ 3 }, dtype)
    try(place(values, dtype, layout), operand, values, inputs.filled(count, 3), label .. " with one value")
  end)
end

local function declare_dtype(case, dtype)
  local is_float = compare.is_float(dtype)

  case("applies each function of one value to " .. dtype, function()
    for _, op in ipairs(UNARY) do
      local name, answer = unpack(op)
      if is_float or not op.floats_only then
        inputs.each_size(dtype == "f32" and name == "round", function(count, layout, label)
          local values = values_of(count, dtype)
          local expected = list(count, function(index)
            return stored(dtype, answer(values[index], nil, is_float, compare.nearest))
          end)
          local bounds = op.gaps
            and list(count, function(index)
              return op.gaps * compare.gap(dtype, expected[index])
            end)
          local x = place(values, dtype, layout)
          compare.near(x[name](x), expected, bounds or 0, name .. " " .. label)
        end)
      end
    end
  end)

  case("fills, adds, subtracts, multiplies and divides " .. dtype, function()
    for _, op in ipairs(BINARY) do
      local name, answer = unpack(op)
      each_operand(dtype, dtype == "f32" and name == "add", function(x, operand, values, others, label)
        local expected = list(#values, function(index)
          return stored(dtype, answer(values[index], others[index], is_float))
        end)
        same(x[name](x, operand), expected, name .. " " .. label)
      end)
    end
  end)

  case("compares " .. dtype, function()
    local answers = {}
    for name, operator in pairs(COMPARISONS) do
      answers[name] = formula(("x %s y and 1 or 0"):format(operator))
    end
    each_operand(dtype, dtype == "f32", function(x, operand, values, others, label)
      for name, answer in pairs(answers) do
        local out = name == "lt" and place(inputs.filled(#values, 9), "u8") or nil
        local expected = list(#values, function(index)
          return answer(values[index], others[index])
        end)
        same(x[name](x, operand, { out = out }), expected, name .. " " .. label)
      end
    end)
  end)

  case("chooses by mask in " .. dtype, function()
    each_operand(dtype, dtype == "f32", function(x, operand, values, others, label)
      local mask = list(#values, function()
        return math.random(0, 1) * math.random(255)
      end)
      local expected = list(#values, function(index)
        return mask[index] ~= 0 and values[index] or others[index]
      end)
      same(x:where(place(mask, "u8"), operand), expected, label)
    end)
  end)

  case("clamps " .. dtype, function()
    each_operand(dtype, false, function(x, operand, values, others, label)
      local expected = list(#values, function(index)
        local value, high = values[index], others[index]
        return (value ~= value or high ~= high) and 0 / 0 or math.min(math.max(value, 1), high)
      end)
      same(x:clamp(1, operand), expected, label)
    end)
    same(inputs.tensor({ 1, 5, 9 }, dtype):clamp(2):clamp(nil, 7), { 2, 5, 7 }, "one bound at a time")
  end)

  case("adds and subtracts a multiple in " .. dtype, function()
    inputs.each_size(false, function(count, layout, label)
      local values, others = inputs.whole(count, 0, 20), inputs.whole(count, 0, 20) -- small, so that nothing rounds
      local expected = list(count, function(index)
        return stored(dtype, values[index] - 2 * others[index] + 6)
      end)
      local other = place(others, dtype, layout)
      same(place(values, dtype, layout):add(other, 3):sub(other, 5):add(2, 3), expected, label)
    end)
  end)
end

return function(case)
  for _, dtype in ipairs(inputs.DTYPES) do
    declare_dtype(case, dtype)
  end

  case("wraps integers at their limits", function()
    for dtype, least in pairs { i32 = -2 ^ 31, i64 = -2 ^ 63 } do
      local x = inputs.tensor({ least, -7 }, dtype)
      same(x:clone():div(-1), { least, 7 }, "div " .. dtype)
      same(x:clone():abs(), { least, 7 }, "abs " .. dtype)
      same(x:clone():mul(2), { 0, -14 }, "mul " .. dtype)
      same(x:clone():sub(1):gt(0), { 1, 0 }, "sub " .. dtype)
    end
  end)

  case("takes any float or a mask as a float's operand", function()
    local x = inputs.tensor({ 1, 2, 3 }, "f16"):add(inputs.tensor({ 0.5, 0.5, 2 ^ -20 }, "f32"))
    same(x:mul(inputs.tensor({ 1, 0, 2 }, "u8")):sub(inputs.tensor({ 1 }, "bf16")), { 0.5, -1, 5 }, "mixed")
  end)

  case("reads an overlapping operand as it was before the operation", function()
    local values = inputs.whole(2000, 1, 9)
    local function expect(tensor, answer, what)
      same(tensor, list(tensor:numel(), answer), what)
    end
    local x = place(values, "f32")
    expect(x:narrow(1, 1, 1999):add(x:narrow(1, 0, 1999)), function(index)
      return values[index + 1] + values[index]
    end, "shifted")
    x = place(values, "f32")
    expect(x:sub(x:narrow(1, 0, 1)):mul(x), function(index)
      return (values[index] - values[1]) ^ 2
    end, "its own first element, and itself")
    x = ddprt.tensor { 1, 5, 9 }
    same(x:clamp(4, x:narrow(1, 0, 1)), { 1, 1, 1 }, "a bound of its own")
  end)
end

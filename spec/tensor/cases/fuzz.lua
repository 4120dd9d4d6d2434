local check = require "ddprt.base.check"
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"
local inputs = require "spec.tensor.inputs"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local CALLS = 150

local function pick(choices)
  return choices[math.random(#choices)]
end

-- Sizes are either small or more than any machine has: one in between would be a fair request for a lot of memory.
local NUMBERS = { 0, 1, 1, 1, 2, 2, 3, 4, 6, 8, -1, -2, 0.5, 2 ^ 46, 2 ^ 53, 2 ^ 63, -2 ^ 63, 1e300, 1 / 0, 0 / 0 }
local SHAPES = { {}, { 0 }, { 1 }, { 2 }, { 3 }, { 6 }, { 6 }, { 2, 3 }, { 2, 3 }, { 3, 2 }, { 2, 0 }, { 1, 3, 2 } }
local OTHERS =
  { true, false, "", "f16", "u8", "cpu", "shared", print, io.stdout, library.new("int64_t", 1), library.new "void *" }
local OPTIONS = { "out", "dim", "accumulate", "alpha", "beta", "seed", "magnitude", "dtype", "device", "rank", "x" }

local function any_tensor()
  local shape = pick(SHAPES)
  local values = inputs.whole(tensor.count_of(shape), 0, pick { 1, 7 })
  local x, way = inputs.tensor(values, pick { "f32", "f32", "i32", "u8", pick(inputs.DTYPES) }, shape), math.random(14)
  if way == 1 then x:close() end
  if way == 2 and #shape >= 2 then return x:transpose() end
  if way == 3 then return x:expand { pick { 2, 2 ^ 45 }, unpack(shape) } end
  return way == 4 and x:to "cpu" or x
end

local function any_number()
  return pick(NUMBERS)
end

local function any_value()
  local way = math.random(20)
  if way <= 8 then return any_tensor() end
  if way <= 13 then return any_number() end
  if way <= 15 then return { [pick(OPTIONS)] = any_value() } end
  if way == 16 then return inputs.list(pick { 0, 1, 2, 2, 9 }, any_number) end
  if way == 17 then return { any_value(), any_value() } end
  if way == 18 then return { { rows = any_number(), columns = any_number(), rank = any_number() } } end
  return way == 19 and pick(OTHERS) or nil
end

--- Every call either works or is refused by a message of ddprt's own, which starts with the caller's line.
local function try_calls(name, callee, new_self)
  for _ = 1, CALLS do
    local count, arguments = pick { 0, 1, 1, 2, 2, 3, 4 }, { new_self() }
    for index = 2, count + 1 do
      arguments[index] = any_value()
    end
    local passed, message = pcall(function()
      callee(unpack(arguments, 1, count + 1))
      device.synchronize()
    end)
    assert(passed or message:find "^[./]*spec/tensor/cases/fuzz%.lua:%d+: ", ("%s: %s"):format(name, message))
    assert(library.C.ddprt_memory_in_use() < 2 ^ 24, name .. " took a lot of memory")
    if device.default == "cuda" and math.random(16) == 1 then collectgarbage() end
  end
end

local function try_methods(methods, new_self)
  local tried = 0
  for _, name in ipairs(check.sorted_keys(methods)) do
    if not name:find "^_" then
      tried = tried + 1
      try_calls(name, methods[name], function()
        if math.random(10) == 1 then return any_value() end
        return new_self()
      end)
    end
  end
  assert(tried > 0)
end

return function(case)
  case("every tensor method survives random arguments", function()
    try_methods(tensor.methods, any_tensor)
  end)

  case("every constructor survives random arguments", function()
    for _, name in ipairs { "tensor", "zeros", "zeros_like", "is_tensor", "generator" } do
      try_calls(name, ddprt[name], any_value)
    end
    try_calls("low_rank", ddprt.compress.low_rank, any_value)
  end)

  case("every method of a generator and of a plan survives random arguments", function()
    for _, object in ipairs {
      ddprt.generator "per_rank",
      ddprt.compress.low_rank { { rows = 2, columns = 3, rank = 1 } },
    } do
      try_methods(getmetatable(object), function()
        return object
      end)
    end
  end)
end

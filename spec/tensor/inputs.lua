--- The cases' inputs: seeded lists of values, and tensors that hold them between guards.
local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"

local inputs = {}

inputs.DTYPES = { "f32", "f16", "bf16", "i32", "i64", "u8" }
inputs.FLOATS = { "f32", "f16", "bf16" }

--- Either side of a vector, a warp, a bit set and a CUDA block.
local SIZES = { 0, 1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1025 }
--- The CPU works in chunks of 16384, and shares them between threads from four on.
local CHUNK = 16384
inputs.THREADED = 4 * CHUNK + 17

local GUARD, MARGIN = 77, 16
local guarded, checks = {}, 0

function inputs.list(count, value_at)
  local list = {}
  for index = 1, count do
    list[index] = value_at(index)
  end
  return list
end

function inputs.filled(count, value)
  return inputs.list(count, function()
    return value
  end)
end

function inputs.whole(count, low, high)
  return inputs.list(count, function()
    return math.random(low, high)
  end)
end

--- Values that `dtype` holds: floats between -4 and 4, or small integers.
function inputs.random(count, dtype)
  dtype = dtype or "f32"
  if not compare.is_float(dtype) then return inputs.whole(count, dtype == "u8" and 0 or -255, 255) end
  return inputs.list(count, function()
    return compare.converted(dtype, 8 * math.random() - 4)
  end)
end

function inputs.tensor(values, dtype, shape)
  return ddprt.tensor(values, { dtype = dtype }):view(shape or #values)
end

--- A view of `values` inside a larger tensor, whose other elements `check_guards` looks at. The layout is "aligned",
--- "unaligned" (the default) or "strided".
function inputs.place(values, dtype, layout, shape)
  local count, step, first = #values, layout == "strided" and 2 or 1, layout == "aligned" and MARGIN or MARGIN + 1
  local all = inputs.filled(first + count * step + MARGIN, GUARD)
  for index = 1, count do
    all[first + (index - 1) * step + 1] = values[index]
  end
  local base = ddprt.tensor(all, { dtype = dtype })
  guarded[#guarded + 1] = { base = base, first = first, count = count, step = step }
  local span = base:narrow(1, first, count * step)
  if step == 1 then return span:view(shape or count) end
  return span:view(count, 2):narrow(2, 0, 1)
end

function inputs.check_guards()
  local due = guarded
  guarded = {}
  for _, placed in ipairs(due) do
    local all = placed.base:totable()
    for index = 1, #all do
      local offset = index - 1 - placed.first
      local is_inside = offset >= 0 and offset < placed.count * placed.step and offset % placed.step == 0
      if not is_inside and all[index] ~= GUARD then
        error(("a view of %d values was overrun at offset %d"):format(placed.count, offset))
      end
    end
  end
  checks = checks + 1
  -- The emulation pays for every live allocation at every call, and small tensors are not collected soon.
  if checks % 4 == 0 and device.default == "cuda" then collectgarbage() end
end

--- Calls `try(count, layout, label)` for every size and layout. `is_long` adds sizes that span chunks and threads.
function inputs.each_size(is_long, try)
  local function run(count, layout)
    try(count, layout, ("%d %s"):format(count, layout))
    inputs.check_guards()
  end
  for index, count in ipairs(SIZES) do
    run(count, index % 2 == 0 and "aligned" or "unaligned")
  end
  run(35, "strided")
  run(1023, "aligned")
  if not is_long then return end
  run(CHUNK - 1, "unaligned")
  run(inputs.THREADED, "aligned")
end

return inputs

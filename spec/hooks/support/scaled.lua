--- Block-scaled codes and the low-bit all-reduce in f64, by search in a list of each format's values.
local reference = require "spec.hooks.support.reference"

local scaled = { FORMATS = { "int4", "int8", "mxfp8", "mxfp4" } }

--- Each format's magnitudes, in the order of their codes.
local LEVELS = { int4 = {}, int8 = {}, mxfp8 = {}, mxfp4 = { 0, 0.5, 1, 1.5, 2, 3, 4, 6 } }
for code = 0, 127 do
  local exponent, fraction = math.floor(code / 8), code % 8 / 8
  LEVELS.int8[code + 1], LEVELS.int4[code + 1] = code, code <= 7 and code or nil
  if code < 127 then
    LEVELS.mxfp8[code + 1] = exponent == 0 and fraction * 2 ^ -6 or (1 + fraction) * 2 ^ (exponent - 7)
  end
end
scaled.LEVELS = LEVELS

local function floor_log2(x)
  return select(2, math.frexp(x)) - 1
end

local function scale_of(format, largest)
  local top = LEVELS[format][#LEVELS[format]]
  if format:find "^int" then return largest / top end
  return 2 ^ math.max(floor_log2(largest) - floor_log2(top), -127)
end

local function nearest(levels, magnitude)
  for code = 0, #levels - 2 do
    local middle = (levels[code + 1] + levels[code + 2]) / 2
    if magnitude < middle or magnitude == middle and code % 2 == 0 then return levels[code + 1] end
  end
  return levels[#levels]
end

--- What `x` decodes to.
function scaled.rounded(x, format, block)
  local result = {}
  for first = 1, #x, block do
    local last, largest = math.min(first + block - 1, #x), 0
    for i = first, last do
      largest = math.max(largest, math.abs(x[i]))
    end
    local scale = largest > 0 and scale_of(format, largest) or 1
    for i = first, last do
      result[i] = (x[i] < 0 and -scale or scale) * nearest(LEVELS[format], math.abs(x[i]) / scale)
    end
  end
  return result
end

function scaled.row_bytes(format, block)
  return (format:find "^int" and 4 or 1) + math.ceil(block * format:match "%d" / 8)
end

--- Returns a function from the ranks' lists to a round's result. Shards are whole blocks, so it need not cut any.
function scaled.allreduce(format, block, has_feedback)
  local residuals = {}
  local function send(key, x)
    x = residuals[key] and reference.add(x, residuals[key]) or x
    local sent = scaled.rounded(x, format, block)
    residuals[key] = has_feedback and reference.add(x, sent, -1) or nil
    return sent
  end
  return function(lists)
    local sum = reference.zeros(#lists[1])
    for rank, x in ipairs(lists) do
      sum = reference.add(sum, send(rank, x))
    end
    return send(
      "owners",
      reference.list(#sum, function(i)
        return sum[i] / #lists
      end)
    )
  end
end

return scaled

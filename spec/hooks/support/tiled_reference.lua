--- DeMo and SparseLoCo as their definitions have them, in f64, for one parameter on all ranks.
local reference = require "spec.hooks.support.reference"

local list = reference.list
local tiled = {}

local function side(length, most)
  while length % most ~= 0 do
    most = most - 1
  end
  return most
end

--- A list of tiles, each the list of its elements' indices; and their height and width.
local function tiles_of(shape, count, most)
  local rows = #shape > 1 and shape[1] or 1
  local columns, tiles = count / rows, {}
  local height, width = side(rows, most), side(columns, most)
  for i = 0, count - 1 do
    local tile = math.floor(i / columns / height) * columns / width + math.floor(i % columns / width) + 1
    tiles[tile] = tiles[tile] or {}
    table.insert(tiles[tile], i + 1)
  end
  return tiles, height, width
end

local function dct_matrix(length, inverse)
  return list(length, function(row)
    return list(length, function(column)
      local k, j = (inverse and column or row) - 1, (inverse and row or column) - 1
      return math.sqrt((k == 0 and 1 or 2) / length) * math.cos(math.pi * (j + 0.5) * k / length)
    end)
  end)
end

local function transform(x, shape, most, inverse)
  local tiles, height, width = tiles_of(shape, #x, most)
  local left, right, result = dct_matrix(height, inverse), dct_matrix(width, inverse), reference.zeros(#x)
  for _, tile in ipairs(tiles) do
    local rows = reference.rows_of(tile, width)
    for column = 1, width do
      local line = list(height, function(row)
        local sum = 0
        for j, at in ipairs(rows[row]) do
          sum = sum + x[at] * right[column][j]
        end
        return sum
      end)
      for row = 1, height do
        result[rows[row][column]] = reference.dot(left[row], line)
      end
    end
  end
  return result
end

--- The indices of each tile's k largest magnitudes.
local function largest(x, shape, options)
  local kept = {}
  for _, tile in ipairs((tiles_of(shape, #x, options.tile))) do
    table.sort(tile, function(a, b)
      return math.abs(x[a]) > math.abs(x[b]) or math.abs(x[a]) == math.abs(x[b]) and a < b
    end)
    table.move(tile, 1, math.min(options.k, #tile), #kept + 1, kept)
  end
  return kept
end

--- `sent` has a sparse table for each rank.
local function average(sent, count, options)
  return list(count, function(i)
    local sum, senders = 0, 0
    for _, own in ipairs(sent) do
      if own[i] then
        sum, senders = sum + own[i], senders + 1
      end
    end
    return sum / (options.average == "ranks" and #sent or math.max(senders, 1))
  end)
end

--- Both update `residuals`, a list by rank, and return the result and the number of values that a rank sends. DeMo's
--- result is what it takes the sign of.
function tiled.demo(residuals, gradients, shape, options, lr)
  local sent, count, kept = {}, #gradients[1], nil
  for rank, gradient in ipairs(gradients) do
    local d = reference.add(reference.scaled(gradient, lr), residuals[rank] or reference.zeros(count), options.decay)
    local coefficients = transform(d, shape, options.tile)
    sent[rank], kept = {}, largest(coefficients, shape, options)
    for _, i in ipairs(kept) do
      sent[rank][i] = coefficients[i]
    end
    residuals[rank] = reference.add(d, transform(average({ sent[rank] }, count, {}), shape, options.tile, true), -1)
  end
  return transform(average(sent, count, options), shape, options.tile, true), #kept
end

function tiled.sparseloco(residuals, gradients, shape, options)
  local sent, count, kept = {}, #gradients[1], nil
  for rank, gradient in ipairs(gradients) do
    local e = reference.add(gradient, residuals[rank] or reference.zeros(count), options.decay)
    local mean, squares, codes, sums, counts = 0, 0, {}, {}, {}
    sent[rank], kept = {}, largest(e, shape, options)
    for _, i in ipairs(kept) do
      mean = mean + e[i]
    end
    mean = mean / #kept
    for _, i in ipairs(kept) do
      squares = squares + (e[i] - mean) ^ 2
    end
    local step = squares > 0 and 1.5 * math.sqrt(squares / (#kept - 1)) or 1
    for _, i in ipairs(kept) do
      local code = math.max(0, math.min(3, math.floor((e[i] - mean) / step + 2.5)))
      codes[i], sums[code], counts[code] = code, (sums[code] or 0) + e[i] - mean, (counts[code] or 0) + 1
    end
    for _, i in ipairs(kept) do
      sent[rank][i] = mean + sums[codes[i]] / counts[codes[i]]
      e[i] = e[i] - sent[rank][i]
    end
    residuals[rank] = e
  end
  return average(sent, count, options), #kept
end

local DEFAULTS = { demo = { decay = 0.999, tile = 64, k = 32 }, sparseloco = { decay = 0.95, tile = 64, k = 64 } }

--- Runs a hook for some steps beside its definition, and compares results, residuals, bytes and collectives. `case` has
--- `shapes`, and may have `options`, `steps`, `scale`, `noise`, `position_bits` and `wrap`.
function tiled.check(name, case)
  local ddprt, kit = require "ddprt", require "spec.hooks.support.kit"
  local hook, states = kit.watched(ddprt.hooks[name](case.options))
  local options, lr, scale = setmetatable(case.options or {}, { __index = DEFAULTS[name] }), 0.25, case.scale or 1
  local run = kit.run(case.wrap and case.wrap(hook) or hook, case.shapes, { lr = lr })
  local residuals = {}
  for step = 1, case.steps or 3 do
    local results, _, given = run:step(run:drawn_from(function(count, seed)
      return reference.scaled((case.noise or kit.noise)(count, seed), scale)
    end))
    local owed, values, parameters = (states[1].momentum or states[1].residual):totable(), 0, 0
    for _, entry in ipairs(case.shapes) do
      local key, what = entry[1], ("%s, step %d, %s"):format(name, step, entry[1])
      local count = run.counts[key]
      if count > 0 then
        residuals[key] = residuals[key] or {}
        local wanted, kept = tiled[name](residuals[key], given[key], entry[2], options, lr)
        local own, norm = residuals[key][ddprt.world().rank + 1], scale * math.sqrt(count)
        if name == "demo" then own = transform(own, entry[2], options.tile) end
        kit.close(own, reference.slice(owed, #owed - count, count), 2e-6, what .. "'s residual", norm)
        for i, value in ipairs(name == "demo" and wanted or {}) do -- rounding decides the sign of a tiny value
          wanted[i] = math.abs(value) < 1e-6 * scale and results[key][i] or value / math.abs(value)
        end
        kit.close(wanted, results[key], name == "demo" and 0 or 2e-6, what, norm)
        owed, values, parameters = reference.slice(owed, 0, #owed - count), values + kept, parameters + 1
      end
    end
    local rest = name == "demo" and 4 * values or math.ceil(values / 4) + 16 * parameters
    assert.equal(math.ceil(values * (case.position_bits or 12) / 8) + rest, run.record.payload_bytes)
  end
  return run
end

return tiled

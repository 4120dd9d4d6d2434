local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local list, place = inputs.list, inputs.place

--- A view of row-major matrices that, if `is_transposed`, lie in memory the other way round.
local function matrices(values, batch, rows, columns, is_transposed, dtype)
  if not is_transposed then return place(values, dtype, "unaligned", { batch, rows, columns }) end
  local turned = list(#values, function(index)
    local within = (index - 1) % (rows * columns)
    return values[index - within + within % rows * columns + math.floor(within / rows)]
  end)
  return place(turned, dtype, "unaligned", { batch, columns, rows }):transpose()
end

--- A dot product of k terms, scaled and added to c, is within k + 3 roundings of the sum of its terms' magnitudes, in
--- any order (Higham, Accuracy and Stability of Numerical Algorithms, 3.1).
local function product_of(a, b, c, task)
  local m, n, k, alpha, beta, expected, bounds = task.m, task.n, task.k, task.alpha or 1, task.beta or 0, {}, {}
  for line = 0, (task.batch or 1) * m - 1 do
    local first = math.floor(line / m) * k * n
    for column = 1, n do
      local sum, magnitude, at = 0, 0, line * n + column
      for i = 0, k - 1 do
        local term = a[line * k + i + 1] * b[first + i * n + column]
        sum, magnitude = sum + term, magnitude + math.abs(term)
      end
      local kept = beta == 0 and 0 or beta * c[at]
      expected[at] = alpha * sum + kept
      bounds[at] = (k + 3) * compare.ROUNDING * (math.abs(alpha) * magnitude + math.abs(kept))
      if task.dtype then bounds[at] = bounds[at] + compare.gap(task.dtype, expected[at]) end
    end
  end
  return expected, bounds
end

--- Tries the four transpositions. `task.zeros` is the share of zeros in a, and `task.spoil` may edit a and b.
local function check(task)
  local batch, m, n, k, dtype = task.batch or 1, task.m, task.n, task.k, task.dtype or "f32"
  local a, b = inputs.random(batch * m * k, dtype), inputs.random(batch * k * n, dtype)
  -- With a beta of 0, the old contents must not be read.
  local c = task.beta and inputs.random(batch * m * n, dtype) or inputs.filled(batch * m * n, 0 / 0)
  for index = 1, #a do
    if math.random() < (task.zeros or 0) then a[index] = 0 end
  end
  if task.spoil then task.spoil(a, b) end
  local expected, bounds = product_of(a, b, c, task)
  for at = 0, task.symmetric and #expected - 1 or -1 do
    local row, column = math.floor(at / n) % n, at % n
    local from = at + math.max(column - row, 0) * (n - 1)
    expected[at + 1], bounds[at + 1] = expected[from + 1], bounds[from + 1]
  end
  for way = 0, task.untransposed and 0 or 3 do
    local left, right = matrices(a, batch, m, k, way % 2 == 1, dtype), matrices(b, batch, k, n, way >= 2, dtype)
    local out = matrices(c, batch, m, n, task.out_transposed, dtype)
    local options = { out = out, alpha = task.alpha, beta = task.beta }
    options.reproducible, options.symmetric = task.reproducible, task.symmetric
    left:matmul(right, options)
    if task.symmetric then assert(out:ne(out:transpose()):sum() == 0, "the triangles differ") end
    compare.near(out, expected, bounds, ("%d x %d x %d, way %d"):format(m, n, k, way))
  end
end

return function(case)
  case("multiplies in every transposition", function()
    for _, sizes in ipairs { { 2, 3, 5 }, { 1, 1, 1 }, { 1, 17, 9 }, { 17, 1, 9 }, { 9, 17, 1 }, { 33, 65, 47 } } do
      check { m = sizes[1], n = sizes[2], k = sizes[3] }
    end
  end)

  case("multiplies batches, with alpha and beta", function()
    check { batch = 3, m = 5, n = 7, k = 9, alpha = -0.5 }
    check { batch = 3, m = 5, n = 7, k = 9, alpha = 2, beta = 0.25 }
    check { batch = 2, m = 5, n = 7, k = 9, beta = 1, out_transposed = true }
  end)

  case("multiplies a batch by one matrix, on either side", function()
    for _, batch in ipairs { 0, 1, 3, 230 } do
      local m, n, k = 5, 7, 9
      for _, is_left in ipairs { true, false } do
        local one, many = inputs.random(is_left and m * k or k * n), inputs.random(batch * k * (is_left and n or m))
        local repeated = list(batch * #one, function(index)
          return one[(index - 1) % #one + 1]
        end)
        local task = { batch = batch, m = m, n = n, k = k }
        local expected, bounds = product_of(is_left and repeated or many, is_left and many or repeated, nil, task)
        for _, is_transposed in ipairs { false, true } do
          local single = inputs.tensor(one, "f32", is_left and { m, k } or { k, n })
          if is_transposed then single = single:transpose():clone():transpose() end
          local product = is_left and single:matmul(matrices(many, batch, k, n, is_transposed))
            or matrices(many, batch, m, k, is_transposed):matmul(single)
          compare.form(product, "f32", { batch, m, n })
          compare.near(product, expected, bounds, ("%d, %s, %s"):format(batch, is_left, is_transposed))
        end
      end
    end
  end)

  -- The vector paths take tiles of up to 256 a side, strips of up to 32 columns, and 192 terms of each sum at a time.
  case("multiplies reproducibly", function()
    for _, sizes in ipairs { { 1, 1, 1 }, { 7, 33, 385 }, { 259, 3, 5 }, { 9, 290, 2 } } do
      check { m = sizes[1], n = sizes[2], k = sizes[3], reproducible = true }
    end
    check { batch = 3, m = 5, n = 35, k = 9, alpha = 2, beta = 0.25, reproducible = true }
  end)

  case("mirrors the lower triangle of a symmetric product", function()
    for _, sizes in ipairs { { 1, 1 }, { 5, 385 }, { 32, 7 }, { 71, 13 }, { 33, 193 } } do
      check { m = sizes[1], n = sizes[1], k = sizes[2], symmetric = true }
    end
    check { m = 267, n = 267, k = 2, beta = 1, symmetric = true, untransposed = true }
    check { batch = 3, m = 19, n = 19, k = 5, alpha = -2, beta = 0.5, symmetric = true }
    local batch = ddprt.tensor { { { 1, 2 }, { 3, 4 } }, { { 0, 9 }, { 1, 0 } } }
    local product = batch:matmul(ddprt.tensor { { 1, 0 }, { 0, 2 } }, { symmetric = true })
    compare.same(product, { 1, 3, 3, 8, 0, 1, 1, 0 }, "a batch by one matrix")
    local _, message = pcall(batch.matmul, batch, ddprt.zeros { 2, 3 }, { symmetric = true })
    assert(message:find "must be square", message)
  end)

  case("views the diagonals of matrices", function()
    local batch = ddprt.tensor { { { 1, 2, 3 }, { 4, 5, 6 } }, { { 7, 8, 9 }, { 10, 11, 12 } } }
    compare.form(batch:diagonal(), "f32", { 2, 2 })
    compare.same(batch:transpose():diagonal(), { 1, 5, 7, 11 }, "of tall ones")
    batch:diagonal():mul(-1)
    compare.same(batch, { -1, 2, 3, 4, -5, 6, -7, 8, 9, 10, -11, 12 }, "written through")
    compare.form(ddprt.zeros({ 3, 0 }):diagonal(), "f32", { 0 })
    local _, message = pcall(batch.diagonal, ddprt.zeros(3))
    assert(message:find "two or more dimensions", message)
  end)

  case("multiplies empty matrices", function()
    check { m = 0, n = 3, k = 2 }
    check { m = 2, n = 0, k = 3 }
    check { m = 2, n = 3, k = 0 }
    check { m = 2, n = 3, k = 0, beta = -2 }
    check { batch = 0, m = 2, n = 3, k = 4 }
  end)

  case("multiplies 16-bit floats in f32", function()
    check { m = 5, n = 7, k = 300, dtype = "f16", beta = 1 }
    check { m = 5, n = 7, k = 300, dtype = "bf16" }
  end)

  case("multiplies narrowed and expanded views, and into an operand", function()
    local a = ddprt.tensor { { 1, 2, 3 }, { 4, 5, 6 } }
    local product = a:narrow(2, 1, 2):matmul(ddprt.tensor({ 1, 10, 100 }):expand { 2, 3 })
    compare.form(product, "f32", { 2, 3 })
    compare.same(product, { 5, 50, 500, 11, 110, 1100 }, "views")
    local square = ddprt.tensor { { 1, 2 }, { 3, 4 } }
    compare.same(square:matmul(square:transpose(), { out = square, beta = 1 }), { 6, 13, 14, 29 }, "in place")
  end)

  -- The vector paths skip zeros when m and k are 32 or more, and n is a multiple of 16 from 192.
  case("multiplies by a mostly zero matrix, with every width of last strip and ragged k and m", function()
    for steps = 0, 5 do
      local k = ({ 32, 63, 64, 65, 129, 37 })[steps + 1]
      local beta = steps % 2 == 1 and -1 or nil
      check { m = 32 + steps, n = 192 + 16 * steps, k = k, zeros = 0.7, alpha = 1.5, beta = beta }
    end
    check { batch = 2, m = 33, n = 192, k = 40, zeros = 1, untransposed = true }
    check { m = 171, n = 384, k = 33, zeros = 0.6, untransposed = true } -- enough for threads
  end)

  case("gives NaN for zero times infinity, however many zeros there are", function()
    local m, n, k = 35, 208, 70
    local function spoil(a, b)
      b[1], b[63 * n + 100], b[k * n], a[5 * k + 66] = math.huge, 0 / 0, -math.huge, 0 / 0
    end
    check { m = m, n = n, k = k, zeros = 0.8, spoil = spoil }
  end)

  -- They copy b in panels when m is from 16 to 128, k is 256 or more, and n is a multiple of 256.
  case("multiplies a few rows by a wide matrix", function()
    check { m = 16, n = 256, k = 256, untransposed = true }
    check { m = 17, n = 512, k = 261, alpha = -1, beta = 0.5, untransposed = true }
  end)
end

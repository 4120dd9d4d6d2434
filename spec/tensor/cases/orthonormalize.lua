local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"

local ROUNDING, list, near, place = compare.ROUNDING, inputs.list, compare.near, inputs.place
local DEPENDENT_BELOW = 1e-6

local function dot(a, a_first, b, b_first, length)
  local sum = 0
  for i = 1, length do
    sum = sum + a[a_first + i] * b[b_first + i]
  end
  return sum
end

--- Checks `rank` columns from `first` against what they were: orthonormal, and each old one a combination of the new
--- ones up to its own place, with a positive weight on that. Those facts define Gram-Schmidt's result.
--- An entry is rounded twice for each earlier column and twice in scaling, which bounds the error of a unit vector.
local function expect_basis(new, old, first, length, rank, label)
  local bound = 4 * (rank + 1) * ROUNDING
  for j = 0, rank - 1 do
    local column = first + j * length
    local norm, left = math.sqrt(dot(old, column, old, column, length)), { unpack(old, column + 1, column + length) }
    for i = 0, j do
      near(dot(new, column, new, first + i * length, length), i == j and 1 or 0, bound, label .. ", a dot product")
      local weight = dot(old, column, new, first + i * length, length) / norm
      for row = 1, length do
        left[row] = left[row] - weight * norm * new[first + i * length + row]
      end
      assert(i < j or weight ~= weight or weight > -bound, label .. ": a column was turned round")
    end
    if norm > 0 and norm < math.huge then
      near(math.sqrt(dot(left, 0, left, 0, length)) / norm, 0, DEPENDENT_BELOW + bound, label .. ", outside the span")
    end
  end
end

local function check_orthonormal(values, length, rank, label)
  local x = place(values, "f32", "unaligned", { rank, length })
  x:transpose():orthonormalize()
  expect_basis(compare.flat(x), values, 0, length, rank, label)
end

--- Gram-Schmidt in float64, in place.
local function gram_schmidt(values, length, rank)
  for j = 0, rank - 1 do
    for i = 0, j do
      local overlap = dot(values, j * length, values, i * length, length)
      for row = j * length + 1, (j + 1) * length do
        values[row] = i < j and values[row] - overlap * values[row - (j - i) * length]
          or values[row] / math.sqrt(overlap)
      end
    end
  end
  return values
end

--- Each gives a row's entry in column `j` of a factor that is hard for Cholesky QR. `x` has the row's earlier entries,
--- and `noise` is a fresh random number.
local HARD = {
  {
    "half the rank",
    function(x, j, noise, rank, weight)
      local sum = j <= rank / 2 and noise or 0
      for i = 1, j > rank / 2 and rank / 2 or 0 do
        sum = sum + weight(i, j) * x[i]
      end
      return sum
    end,
  },
  {
    "each column near the last",
    function(x, j, noise)
      return j == 1 and noise or x[j - 1] + 1e-5 * noise
    end,
  },
  {
    "each column a small step beyond the last two",
    function(x, j, noise)
      return j <= 2 and (x[1] or 0) * 1e4 + noise or (x[j - 1] - x[j - 2]) / 2 + 1e-4 * noise
    end,
  },
  {
    "a large inverse with no small pivot",
    function(x, j, noise)
      local sum = 0
      for i = 1, j - 1 do
        sum = sum + (x.own[i] or 0)
      end
      x.own[j] = noise
      return noise - sum
    end,
  },
  {
    "columns of unlike sizes",
    function(_, j, noise)
      return noise * 10 ^ (j % 5 * 4 - 8)
    end,
  },
  {
    "zero, repeated and infinite columns",
    function(x, j, noise)
      return ({ 0, noise, x[2], 1 / 0, noise, 0 / 0, noise })[j % 7 + 1] or noise
    end,
  },
}

local function hard_factor(entry, length, rank, scale)
  local values, weights = inputs.filled(length * rank, 0), inputs.random(rank * rank)
  local function weight(i, j)
    return weights[(j - 1) * rank + i]
  end
  for row = 1, length do
    local x = { own = {} }
    for j = 1, rank do
      x[j] = entry(x, j, math.random() - 0.5, rank, weight)
      values[(j - 1) * length + row] = compare.stored("f32", scale * x[j])
    end
  end
  return values
end

return function(case)
  for _, scale in ipairs { 1, 1e-30, 1e30 } do
    case(("orthonormalises columns of size %g, with zero and dependent ones among them"):format(scale), function()
      for _, sizes in ipairs { { 1, 1 }, { 2, 2 }, { 9, 9 }, { 31, 4 }, { 129, 6 }, { 2100, 5 } } do
        local length, rank = unpack(sizes)
        local values = list(length * rank, function()
          return compare.stored("f32", scale * (math.random() - 0.5))
        end)
        check_orthonormal(values, length, rank, ("%d x %d"):format(length, rank))
        for i = 1, rank >= 4 and length or 0 do
          values[length + i], values[2 * length + i] = -2 * values[i], 0
          values[3 * length + i] = compare.stored("f32", values[i] + 1e-4 * values[3 * length + i])
        end
        check_orthonormal(values, length, rank, ("%d x %d, dependent"):format(length, rank))
      end
    end)
  end

  case("orthonormalises 4 columns on both sides of the condition that one round of Cholesky QR can take", function()
    for exponent = 0, 14 do
      local values = hard_factor(function(x, j, noise)
        return (x[j - 1] or 0) + 2 ^ -exponent * noise
      end, 50, 4, 1)
      check_orthonormal(values, 50, 4, "steps of 2^-" .. exponent)
    end
  end)

  case("matches Gram-Schmidt in float64 at high ranks", function()
    for _, sizes in ipairs { { 40, 8 }, { 601, 33 }, { 300, 70 } } do
      local length, rank = unpack(sizes)
      local values = inputs.random(length * rank)
      local x = place(values, "f32", "unaligned", { rank, length })
      x:transpose():orthonormalize()
      -- The columns are far from dependent, so each is within a few roundings of a unit vector's size.
      near(compare.flat(x), gram_schmidt(values, length, rank), 8 * ROUNDING, ("%d x %d"):format(length, rank))
    end
  end)

  for _, hard in ipairs(HARD) do
    case("orthonormalises columns at any scale: " .. hard[1], function()
      for _, sizes in ipairs { { 50, 32, 1 }, { 14, 14, 1e-30 }, { 300, 12, 1e30 }, { 70, 4, 1e-20 }, { 9, 2, 1 } } do
        local length, rank, scale = unpack(sizes)
        check_orthonormal(hard_factor(hard[2], length, rank, scale), length, rank, ("%d x %d"):format(length, rank))
      end
    end)
  end

  -- The first column is zero, and each of the next is what replaces the one before it. So each round of Cholesky QR
  -- finds one more dependent column, and the last round leaves one that is merely drawn.
  case("finishes by Gram-Schmidt what the rounds of Cholesky QR leave", function()
    local length, rank = 40, 9
    local values = inputs.random(length * rank)
    table.move(inputs.filled(length, 0), 1, length, 1, values)
    for j = 1, 5 do
      local x = place(values, "f32", "aligned", { rank, length })
      x:transpose():orthonormalize()
      local new = compare.flat(x)
      expect_basis(new, values, 0, length, rank, j .. " dependent columns")
      table.move(new, (j - 1) * length + 1, j * length, j * length + 1, values)
    end
  end)

  case("orthonormalises a plan of low and high ranks, which need unlike numbers of rounds", function()
    local plan = ddprt.compress.low_rank {
      { rows = 30, columns = 20, rank = 9 },
      { rows = 5, columns = 1, rank = 0 },
      { rows = 6, columns = 7, rank = 3 },
      { rows = 70, columns = 18, rank = 18 },
    }
    local old = inputs.random(plan.p_count)
    table.move(hard_factor(HARD[1][2], 70, 18, 1), 1, 70 * 18, 294, old)
    local p = plan:orthonormalize_p(place(old, "f32")):totable()
    compare.same({ unpack(p, 271, 275) }, { unpack(old, 271, 275) }, "the part of rank 0")
    local q, zeros = plan:orthonormalize_q(ddprt.zeros(plan.q_count)):totable(), inputs.filled(plan.q_count, 0)
    for _, part in ipairs { { 0, 30, 0, 20, 9 }, { 275, 6, 180, 7, 3 }, { 293, 70, 201, 18, 18 } } do
      local in_p, rows, in_q, columns, rank = unpack(part)
      expect_basis(p, old, in_p, rows, rank, "P at rank " .. rank)
      expect_basis(q, zeros, in_q, columns, rank, "Q at rank " .. rank)
    end
  end)

  case("orthonormalises more matrices of a high rank than one launch takes", function()
    local values = inputs.random(33 * 8 * 9)
    local x = place(values, "f32", "aligned", { 33, 8, 9 })
    x:transpose():orthonormalize()
    local new = compare.flat(x)
    for index = 0, 32 do
      expect_basis(new, values, index * 72, 9, 8, "matrix " .. index)
    end
  end)

  case("replaces columns that are not finite", function()
    check_orthonormal({ 1, 0 / 0, 2, 3, 1, 2, 3, 4, 1 / 0, 0, 0, 1 }, 4, 3, "4 x 3")
  end)

  case("orthonormalises each matrix of a batch, in any float dtype", function()
    for _, dtype in ipairs(inputs.FLOATS) do
      local x = ddprt.tensor({ { { 3, 1 }, { 4, 0 } }, { { 0, -5 }, { 2, 7 } } }, { dtype = dtype })
      near(x:orthonormalize(), { 0.6, 0.8, 0.8, -0.6, 0, -1, 1, 0 }, 2 * compare.gap(dtype, 1), dtype)
    end
  end)

  case("orthonormalises all of a plan's factors, and draws zero ones from the seed", function()
    local plan = ddprt.compress.low_rank {
      { rows = 40, columns = 7, rank = 3 },
      { rows = 5, columns = 1, rank = 0 },
      { rows = 6, columns = 7, rank = 3 },
    }
    local old = inputs.random(plan.p_count)
    local p = plan:orthonormalize_p(place(old, "f32")):totable()
    expect_basis(p, old, 0, 40, 3, "the first P")
    compare.same({ unpack(p, 121, 125) }, { unpack(old, 121, 125) }, "the part of rank 0")
    expect_basis(p, old, 125, 6, 3, "the second P")
    local function drawn(seed)
      return plan:orthonormalize_q(ddprt.zeros(plan.q_count), seed):totable()
    end
    local q = drawn(7)
    expect_basis(q, inputs.filled(42, 0), 0, 7, 3, "the first Q")
    expect_basis(q, inputs.filled(42, 0), 21, 7, 3, "the second Q")
    compare.same(drawn(7), q, "the same seed")
    assert(drawn(8)[1] ~= q[1] and q[22] ~= q[1], "seeds and matrices must differ")
  end)
end

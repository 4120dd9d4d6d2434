--- Muon, Dion, DiLoCo and DES-LOC from their definitions, in Lua's doubles, with all ranks in one process. A matrix is
--- a list of rows. An optimizer updates one parameter's flat weights from its flat gradient.
local reference = {}

local function matrix(rows, columns, value_at)
  local x = {}
  for i = 1, rows do
    x[i] = {}
    for j = 1, columns do
      x[i][j] = value_at(i, j)
    end
  end
  return x
end

local function transposed(x)
  return matrix(#x[1], #x, function(i, j)
    return x[j][i]
  end)
end

local function dot(x, y)
  local sum = 0
  for i = 1, #x do
    sum = sum + x[i] * y[i]
  end
  return sum
end

local function product(x, y)
  local columns = transposed(y)
  return matrix(#x, #columns, function(i, j)
    return dot(x[i], columns[j])
  end)
end

local function combined(a, x, b, y)
  return matrix(#x, #x[1], function(i, j)
    return a * x[i][j] + b * y[i][j]
  end)
end

local function as_matrix(flat, rows)
  return matrix(rows, #flat / rows, function(i, j)
    return flat[(i - 1) * #flat / rows + j]
  end)
end

local function descend(w, kept, lr, update)
  for index = 0, #w - 1 do
    w[index + 1] = kept * w[index + 1] - lr * update[math.floor(index / #update[1]) + 1][index % #update[1] + 1]
  end
end

function reference.adamw(lr, decay)
  return function(w, g, state)
    state.steps, state.mean, state.square = (state.steps or 0) + 1, state.mean or {}, state.square or {}
    for i = 1, #w do
      state.mean[i] = 0.9 * (state.mean[i] or 0) + 0.1 * g[i]
      state.square[i] = 0.999 * (state.square[i] or 0) + 0.001 * g[i] ^ 2
      local root = math.sqrt(state.square[i] / (1 - 0.999 ^ state.steps))
      w[i] = (1 - lr * decay) * w[i] - lr * state.mean[i] / (1 - 0.9 ^ state.steps) / (root + 1e-8)
    end
  end
end

function reference.muon(lr, decay)
  return function(w, g, state, shape)
    local ahead = {}
    for i = 1, #w do
      state[i] = 0.95 * (state[i] or 0) + 0.05 * g[i]
      ahead[i] = 0.95 * state[i] + 0.05 * g[i]
    end
    local x = as_matrix(ahead, shape[1])
    x = combined(1 / math.max(math.sqrt(dot(ahead, ahead)), 1e-7), x, 0, x)
    for _ = 1, 5 do
      local gram = product(x, transposed(x))
      x = combined(3.4445, x, 1, product(combined(-4.775, gram, 2.0315, product(gram, gram)), x))
    end
    descend(w, 1 - lr * decay, lr * math.sqrt(math.max(1, #x / #x[1])), x)
  end
end

--- Gram-Schmidt, twice over. A column that depends on the earlier ones becomes zero, which gives R what any column
--- orthogonal to M's would.
local function orthonormalized(p)
  local columns = transposed(p)
  for j, column in ipairs(columns) do
    local before = math.sqrt(dot(column, column))
    for turn = 0, 2 * (j - 1) - 1 do
      local other = columns[turn % (j - 1) + 1]
      local overlap = dot(column, other)
      for i = 1, #column do
        column[i] = column[i] - overlap * other[i]
      end
    end
    local norm = math.sqrt(dot(column, column))
    for i = 1, #column do
      column[i] = norm > 1e-12 * before and column[i] / norm or 0
    end
  end
  return transposed(columns)
end

--- On one rank. `first_q(columns, length)` lists the first Q's columns.
function reference.dion(lr, decay, fraction, momentum, first_q)
  return function(w, g, state, shape)
    local is_wide = shape[1] ^ 2 < #g
    local gradient = is_wide and transposed(as_matrix(g, shape[1])) or as_matrix(g, shape[1])
    local m = state.m and combined(1, state.m, 1, gradient) or gradient
    state.q = state.q or transposed(first_q(math.ceil(fraction * #m[1]), #m[1]))
    local p = orthonormalized(product(m, state.q))
    local r_columns = product(transposed(p), m)
    state.m = combined(1, m, momentum - 1, product(p, r_columns))
    local q_columns = matrix(#r_columns, #m[1], function(i, j)
      return r_columns[i][j] / (math.sqrt(dot(r_columns[i], r_columns[i])) + 1e-8)
    end)
    for j, column in ipairs(q_columns) do
      for i = 1, dot(column, column) > 0 and #column or 0 do
        state.q[i][j] = column[i]
      end
    end
    local update = product(p, q_columns)
    descend(w, 1 - lr * decay, lr * shape[1] / math.sqrt(#g), is_wide and transposed(update) or update)
  end
end

function reference.count(shape)
  local count = 1
  for _, side in ipairs(shape) do
    count = count * side
  end
  return count
end

--- Gives each rank's list the mean of all.
local function average(lists)
  for i = 1, #lists[1] do
    local sum = 0
    for _, list in ipairs(lists) do
      sum = sum + list[i]
    end
    for _, list in ipairs(lists) do
      list[i] = sum / #lists
    end
  end
end

local function outer_step(weights, anchor, velocity, outer)
  average(weights)
  for i = 1, #weights[1] do
    local change = weights[1][i] - (anchor[i] or 0)
    velocity[i] = outer.momentum * (velocity[i] or 0) + change
    anchor[i] = (anchor[i] or 0) + outer.lr * (change + outer.momentum * velocity[i])
    for _, w in ipairs(weights) do
      w[i] = anchor[i]
    end
  end
end

local function train_parameter(case, shape, offset)
  local states, anchor, velocity = {}, {}, {}
  local function each_rank(value_at)
    return matrix(case.ranks, reference.count(shape), value_at)
  end
  local weights = each_rank(function()
    return 0
  end)
  for step = 1, case.steps do
    local gradients = each_rank(function(rank, i)
      return case.gradient(step, rank - 1, offset + i)
    end)
    if not case.period then average(gradients) end
    local moments = { mean = {}, square = {} }
    for rank, w in ipairs(weights) do
      local update = #shape >= 2 and case.matrices or case.others
      states[rank] = states[rank] or {}
      update(w, gradients[rank], states[rank], shape)
      moments.mean[rank], moments.square[rank] = states[rank].mean, states[rank].square
    end
    if case.period and (step % case.period == 0 or step == case.steps) then
      outer_step(weights, anchor, velocity, case.outer or { lr = 1, momentum = 0 })
    end
    for name, period in pairs(case.moment_periods or {}) do
      if step % period == 0 then average(moments[name]) end
    end
  end
  return weights[1]
end

--- The last weights, which start at zero, end to end. `case` has `ranks`, `steps`, `shapes`, `gradient(step, rank,
--- index)` and the optimizers `matrices` and `others`. With a `period` the ranks train apart, and it may have `outer`
--- and `moment_periods`; otherwise they average every gradient.
function reference.train(case)
  local all = {}
  for _, shape in ipairs(case.shapes) do
    local weights = train_parameter(case, shape, #all)
    table.move(weights, 1, #weights, #all + 1, all)
  end
  return all
end

--- From -1 to 1, in steps that f32 holds exactly.
function reference.noise(step, rank, index)
  return math.floor(math.sin(step * 12.9898 + rank * 78.233 + index * 37.719) * 43758.5453 % 1 * 2048) / 1024 - 1
end

--- The largest distance between two lists' parameters, each over the wanted one's norm. NaN gives infinity.
function reference.error(wanted, got, shapes)
  local worst, offset = 0, 0
  for _, shape in ipairs(shapes) do
    local distance, norm = 0, 1e-60
    for i = offset + 1, offset + reference.count(shape) do
      distance, norm = distance + (wanted[i] - got[i]) ^ 2, norm + wanted[i] ^ 2
    end
    worst = distance == distance and math.max(worst, math.sqrt(distance / norm)) or math.huge
    offset = offset + reference.count(shape)
  end
  return worst
end

return reference

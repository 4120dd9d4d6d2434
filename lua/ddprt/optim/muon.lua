--- Muon (Jordan et al., 2024), with PyTorch's formulas and defaults, in f32: momentum, whose singular values a few
--- Newton-Schulz steps take close to 1.
local ddprt = require "ddprt"
local check = ddprt.check

-- Every rank computes the update for itself, and all must get the same bits.
local REPRODUCIBLE, SYMMETRIC = { reproducible = true }, { symmetric = true }

---@param out ddprt.Tensor
---@param left ddprt.Tensor
---@param right ddprt.Tensor
---@return ddprt.Tensor out
local function multiply_into(out, left, right)
  return left:matmul(right, { out = out, symmetric = true })
end

--- Takes X to (a + b A + c A A) X, where A = X X', `steps` times. The factors are polynomials in the first A, so they
--- commute, and only small symmetric matrices are multiplied until the end. A tall X is treated as its transpose.
---@param x ddprt.Tensor a batch, which it closes
---@param steps integer
---@param coefficients number[]
---@return ddprt.Tensor
local function newton_schulz(x, steps, coefficients)
  local a, b, c = unpack(coefficients)
  local is_tall, turned = x:shape(2) > x:shape(3), x:transpose()
  local gram = is_tall and turned:matmul(x, SYMMETRIC) or x:matmul(turned, SYMMETRIC)
  local factor, product, spare = ddprt.zeros_like(gram), ddprt.zeros_like(gram), ddprt.zeros_like(gram)
  local diagonal = factor:diagonal()
  for step = 1, steps do
    gram:matmul(gram, { out = factor:copy(gram), alpha = c, beta = b, symmetric = true })
    diagonal:add(a)
    product, spare = step == 1 and spare:copy(factor) or multiply_into(spare, factor, product), product
    if step < steps then multiply_into(gram, multiply_into(spare, factor, gram), factor) end
  end
  local result = is_tall and x:matmul(product, REPRODUCIBLE) or product:matmul(x, REPRODUCIBLE)
  for _, t in ipairs { x, turned, gram, factor, product, spare, diagonal } do
    t:close() -- so that the next matrix gets the same memory
  end
  return result
end

--- Each step multiplies the rounding error in A by up to a^2, so A is computed afresh after this many.
local STEPS_ON_GRAM = 3
--- Directions are scaled by this until they are normalised, so that no norm overflows.
local SHRINK = 2 ^ -20

---@param x ddprt.Tensor a batch of directions
---@param options table
---@return ddprt.Tensor
local function orthogonalize(x, options)
  x:div(x:norm(2, { dim = { 2, 3 }, keepdim = true }):clamp(options.eps * SHRINK):expand(x:shape()))
  local run = x:shape(2) == x:shape(3) and 1 or STEPS_ON_GRAM -- a square gains nothing
  for done = 0, options.ns_steps - 1, run do
    x = newton_schulz(x, math.min(run, options.ns_steps - done), options.ns_coefficients or { 3.4445, -4.775, 2.0315 })
  end
  return x
end

local add_momentum = ddprt.fuse(function(direction, velocity, gradient, mu, nesterov)
  velocity:mul(mu):add(gradient, 1 - mu)
  local ahead = nesterov and mu or 1
  direction:copy(velocity):mul(ahead * SHRINK):add(gradient, (1 - ahead) * SHRINK)
end)

local descend = ddprt.fuse(function(weights, update, kept, lr)
  weights:mul(kept):sub(update, lr)
end)

--- Parameters that are matrices of one size.
---@class ddprt.MuonBatch
---@field rows integer
---@field columns integer
---@field [integer] { weights: ddprt.Tensor, gradient: ddprt.Tensor, velocity: ddprt.Tensor, decay: number }

---@param batch ddprt.MuonBatch
---@param lr number
---@param options table
local function update_batch(batch, lr, options)
  local rows, columns, count = batch.rows, batch.columns, batch.rows * batch.columns
  local x = ddprt.zeros({ #batch, rows, columns }, { device = batch[1].weights:device() })
  local function each_matrix(action)
    local flat = x:view(-1)
    for index, parameter in ipairs(batch) do
      local part = flat:narrow(1, (index - 1) * count, count)
      action(part, parameter)
      part:close()
    end
    flat:close()
  end
  each_matrix(function(direction, of)
    add_momentum(direction, of.velocity, of.gradient, options.momentum, options.nesterov)
  end)
  x = orthogonalize(x, options)
  local scale = options.adjust_lr_fn == "original" and math.sqrt(math.max(1, rows / columns))
    or 0.2 * math.sqrt(math.max(rows, columns))
  each_matrix(function(update, of)
    descend(of.weights, update, 1 - lr * of.decay, lr * scale)
  end)
  x:close()
end

local NO_MATRIX = "muon takes only matrices, but '%s' has shape [%s]. Give the rest to another optimizer: "
  .. "ddprt.optim.groups { { function(name, shape) return #shape >= 2 end, ddprt.optim.muon() }, ddprt.optim.adamw() }"

--- Leaves out the parameters that no rank used.
---@param bucket ddprt.Bucket
---@param state table
---@param options table
---@return ddprt.MuonBatch[]
local function batches_of(bucket, state, options)
  local gradients, weights, velocities = bucket:gradients(), bucket:parameters(), bucket:split(state.velocity)
  local batches, by_size, unused, roles = {}, {}, bucket:unused(), bucket:roles()
  for index, name in ipairs(bucket:names()) do
    local shape, count = weights[index]:shape(), weights[index]:numel()
    if #shape < 2 then check.fail(NO_MATRIX:format(name, table.concat(shape, ", "))) end
    if count > 0 and not unused[name] then
      local size, parameter = shape[1] .. " of " .. count, { weights = weights[index], gradient = gradients[index] }
      parameter.velocity = velocities[index]
      parameter.decay = ddprt.picks(options.no_decay, name, shape, roles[name]) and 0 or options.weight_decay
      if not by_size[size] then
        by_size[size] = { rows = shape[1], columns = count / shape[1] }
        table.insert(batches, by_size[size])
      end
      table.insert(by_size[size], parameter)
    end
  end
  return batches
end

---@param bucket ddprt.Bucket
---@param state table
local function prepare(bucket, state)
  state.velocity = state.velocity or ddprt.zeros_like(bucket:buffer())
end

local COEFFICIENTS = check.kind("a list of three numbers", function(list)
  if not (check.list.test(list) and #list == 3) then return false end
  for _, value in ipairs(list) do
    if not (type(value) == "number" and math.abs(value) < math.huge) then return false end
  end
  return true
end)
local STEPS = check.number("a whole number under 100", function(steps)
  return check.whole.test(steps) and steps < 100
end)
local EPS = check.number("a number of 1e-30 or more", function(eps)
  return eps >= 1e-30
end)
local ADJUSTMENT = check.kind("'original' or 'match_rms_adamw'", function(name)
  return name == "original" or name == "match_rms_adamw"
end)

return ddprt.optimizer {
  name = "muon",
  guarded = true,
  help = "momentum orthogonalised by Newton-Schulz steps, as PyTorch defines it; for matrices only",
  options = {
    lr = {
      default = 0.001,
      kind = check.either(check.not_negative, check.callable),
      help = "the learning rate, or a schedule",
    },
    weight_decay = { default = 0.1, kind = check.not_negative, help = "a step takes lr times this share off a weight" },
    no_decay = { kind = check.selector, help = "the parameters that weight_decay leaves alone" },
    momentum = { default = 0.95, kind = check.share, help = "the share of the momentum that a step keeps" },
    nesterov = { default = true, help = "Nesterov's momentum" },
    ns_coefficients = { kind = COEFFICIENTS, help = "of the polynomial; by default { 3.4445, -4.775, 2.0315 }" },
    ns_steps = { default = 5, kind = STEPS, help = "Newton-Schulz steps" },
    eps = { default = 1e-7, kind = EPS, help = "the least norm that a direction is divided by" },
    adjust_lr_fn = {
      default = "original",
      kind = ADJUSTMENT,
      help = "scales lr by sqrt(max(1, rows / columns)), or if 'match_rms_adamw' by 0.2 sqrt(max(rows, columns))",
    },
  },
  make = function(options)
    local function update(bucket, state)
      prepare(bucket, state)
      for _, batch in ipairs(batches_of(bucket, state, options)) do
        update_batch(batch, bucket:lr(), options)
      end
    end
    return update, { prepare = prepare }
  end,
}

--- Muon (Jordan et al., 2024), with PyTorch's formulas and defaults, in f32: momentum, whose singular values a few
--- Newton-Schulz steps take close to 1.
local ddprt = require "ddprt"
local check = ddprt.check

-- Every rank computes the update for itself, and all must get the same bits.
local REPRODUCIBLE, SYMMETRIC = { reproducible = true }, { symmetric = true }

--- Takes X to (a + b A + c A A) X, where A = X X', `steps` times. The factors are polynomials in the first A, so they
--- commute, and only small symmetric matrices are multiplied until the end. A tall X is treated as its transpose.
---@param x ddprt.Tensor a batch
---@param steps integer
---@param coefficients number[]
---@return ddprt.Tensor
local function newton_schulz(x, steps, coefficients)
  local a, b, c = unpack(coefficients)
  local is_tall = x:shape(2) > x:shape(3)
  local gram = is_tall and x:transpose():matmul(x, SYMMETRIC) or x:matmul(x:transpose(), SYMMETRIC)
  local product
  for step = 1, steps do
    local factor = gram:matmul(gram, { out = gram:clone(), alpha = c, beta = b, symmetric = true })
    factor:diagonal():add(a)
    product = product and factor:matmul(product, SYMMETRIC) or factor
    if step < steps then gram = factor:matmul(gram, SYMMETRIC):matmul(factor, SYMMETRIC) end
  end
  return is_tall and x:matmul(product, REPRODUCIBLE) or product:matmul(x, REPRODUCIBLE)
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

local NO_MATRIX = "muon takes only matrices, but '%s' has shape [%s]. Give the rest to another optimizer: "
  .. "ddprt.optim.groups { { function(name, shape) return #shape >= 2 end, ddprt.optim.muon() }, ddprt.optim.adamw() }"

--- The positions of the parameters to update, in batches of one size as matrices.
---@param bucket ddprt.Bucket
---@return { rows: integer, columns: integer, [integer]: integer }[]
local function batches_of(bucket)
  local batches, by_size, names, unused = {}, {}, bucket:names(), bucket:unused()
  for index, gradient in ipairs(bucket:gradients()) do
    local shape = gradient:shape()
    if #shape < 2 then check.fail(NO_MATRIX:format(names[index], table.concat(shape, ", "))) end
    if gradient:numel() > 0 and not unused[names[index]] then
      local size = shape[1] .. " of " .. gradient:numel()
      if not by_size[size] then
        by_size[size] = { rows = shape[1], columns = gradient:numel() / shape[1] }
        table.insert(batches, by_size[size])
      end
      table.insert(by_size[size], index)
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
      local names, gradients, weights, lr = bucket:names(), bucket:gradients(), bucket:parameters(), bucket:lr()
      prepare(bucket, state)
      local velocities, roles = bucket:split(state.velocity), bucket:roles()
      for _, batch in ipairs(batches_of(bucket)) do
        local rows, columns = batch.rows, batch.columns
        local x = ddprt.zeros({ #batch, rows, columns }, { device = state.velocity:device() })
        for slot, index in ipairs(batch) do
          local direction = x:narrow(1, slot - 1, 1):view(-1)
          add_momentum(direction, velocities[index], gradients[index], options.momentum, options.nesterov)
        end
        x = orthogonalize(x, options)
        local scale = options.adjust_lr_fn == "original" and math.sqrt(math.max(1, rows / columns))
          or 0.2 * math.sqrt(math.max(rows, columns))
        for slot, index in ipairs(batch) do
          local is_exempt = ddprt.picks(options.no_decay, names[index], weights[index]:shape(), roles[names[index]])
          local decay = is_exempt and 0 or options.weight_decay
          descend(weights[index], x:narrow(1, slot - 1, 1):view(-1), 1 - lr * decay, lr * scale)
        end
      end
    end
    return update, { prepare = prepare }
  end,
}

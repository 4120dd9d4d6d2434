--- Adam (Kingma and Ba, 2015), with PyTorch's formulas and defaults.
local ddprt = require "ddprt"
local elementwise = require "ddprt.optim.shared.elementwise"
local check = ddprt.check

local BETAS = check.kind("a list of two numbers, each from 0 and under 1", function(betas)
  local is_pair = check.list.test(betas) and #betas == 2 and check.share.test(betas[1]) and check.share.test(betas[2])
  return is_pair and math.max(betas[1], betas[2]) < 1
end)
-- A smaller eps would be 0 in f32, and a weight with no gradient would become NaN.
local EPS = check.number("a number of 1e-37 or more", function(eps)
  return eps >= 1e-37
end)

return ddprt.optimizer {
  name = "adam",
  guarded = true,
  help = "Adam, as PyTorch defines it",
  options = elementwise.with_options(0.001, {
    betas = { kind = BETAS, help = "the share of each moment that a step keeps; by default { 0.9, 0.999 }" },
    eps = { default = 1e-8, kind = EPS, help = "added to the denominator" },
    weight_decay = { default = 0, kind = check.not_negative, help = "the L2 penalty" },
  }),
  make = function(options, decoupled) -- adamw gives `decoupled`
    local beta1, beta2 = unpack(options.betas or { 0.9, 0.999 })
    local function update(part, decay, lr, step)
      ddprt.update.adam(part.weights, part.gradients, lr, {
        mean = part.mean,
        square = part.square,
        step = step,
        beta1 = beta1,
        beta2 = beta2,
        eps = options.eps,
        weight_decay = decay,
        decoupled = decoupled,
      })
    end
    return elementwise.optimizer(options, { "mean", "square" }, update, true)
  end,
}

--- Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), with PyTorch's formulas and defaults.
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local common = require "ddprt.optim.common"
local optim = require "ddprt.ffi.optim"

local BETA = check.finite("", function(value)
  return value >= 0 and value < 1
end)
local BETAS = check.kind("a list of two numbers, each from 0 and under 1", function(given)
  return type(given) == "table" and #check.sorted_keys(given) == 2 and BETA.test(given[1]) and BETA.test(given[2])
end)
-- A smaller one would be 0 in f32, and a weight with no gradient would become NaN.
local EPS = check.finite("a number of 1e-37 or more", function(value)
  return value >= 1e-37
end)

---@param name string
---@param help string
---@param weight_decay ddprt.Option
---@param is_decoupled boolean
---@return fun(options: table?): ddprt.Optimizer
local function new(name, help, weight_decay, is_decoupled)
  return declare.optimizer {
    name = name,
    help = help,
    options = common.with_options(0.001, {
      betas = { kind = BETAS, help = "the share of each moment that a step keeps; by default { 0.9, 0.999 }" },
      eps = { kind = EPS, default = 1e-8, help = "added to the denominator" },
      weight_decay = weight_decay,
    }),
    make = function(options)
      local beta1, beta2 = unpack(options.betas or { 0.9, 0.999 })
      local settings = { beta1 = beta1, beta2 = beta2, eps = options.eps, is_decoupled = is_decoupled }
      local function update(part, decay, lr, steps)
        optim.adam(part, settings, decay, lr, steps)
      end
      return common.elementwise(options, { "mean", "square" }, update, true)
    end,
  }
end

local PENALTY = { kind = check.not_negative, default = 0, help = "the L2 penalty" }
local SHRINKAGE = { kind = check.not_negative, default = 0.01, help = "a step takes lr times this share off a weight" }

return {
  adam = new("adam", "Adam, as PyTorch defines it", PENALTY, false),
  adamw = new("adamw", "Adam with decoupled weight decay", SHRINKAGE, true),
}

--- `ddprt.update`: the optimizers' fused kernels, with PyTorch's formulas and defaults. They work in place.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

local update = {}

local ZERO, OFF = { kind = check.not_negative, default = 0 }, { kind = check.boolean, default = false }

local SGD = { velocity = { kind = tensor.kind }, momentum = ZERO, nesterov = OFF, weight_decay = ZERO }
local sgd = library.new "ddprt_sgd"

---@param weights ddprt.Tensor
---@param gradients ddprt.Tensor
---@param lr number
---@param options? { velocity: ddprt.Tensor?, momentum: number?, nesterov: boolean?, weight_decay: number? }
function update.sgd(weights, gradients, lr, options)
  check.value("sgd: the weights", weights, tensor.kind)
  check.value("sgd: the gradients", gradients, tensor.kind)
  local chosen = check.options("sgd", options, SGD)
  if (chosen.momentum > 0) ~= (chosen.velocity ~= nil) or chosen.nesterov and not chosen.velocity then
    blame.raise "sgd: give a velocity and a momentum over 0 together, and nesterov only with them"
  end
  sgd.lr, sgd.momentum = check.value("sgd: the learning rate", lr, check.not_negative), chosen.momentum
  sgd.weight_decay, sgd.nesterov = chosen.weight_decay, chosen.nesterov
  try("sgd", C.ddprt_sgd_step(weights, chosen.velocity, gradients, sgd))
end

local ADAM = {
  mean = { kind = tensor.kind },
  square = { kind = tensor.kind },
  step = { kind = check.count },
  beta1 = { kind = check.under_one, default = 0.9 },
  beta2 = { kind = check.under_one, default = 0.999 },
  eps = { kind = check.positive, default = 1e-8 },
  weight_decay = ZERO,
  decoupled = OFF,
}
local adam = library.new "ddprt_adam"

--- The moments `mean` and `square` start at zero, and `step` counts from 1. With `decoupled` it is AdamW.
---@param weights ddprt.Tensor
---@param gradients ddprt.Tensor
---@param lr number
---@param options table
function update.adam(weights, gradients, lr, options)
  check.value("adam: the weights", weights, tensor.kind)
  check.value("adam: the gradients", gradients, tensor.kind)
  local chosen = check.options("adam", options, ADAM)
  if not (chosen.mean and chosen.square and chosen.step) then blame.raise "adam needs mean, square and step" end
  adam.lr, adam.step = check.value("adam: the learning rate", lr, check.not_negative), chosen.step
  adam.beta1, adam.beta2, adam.eps = chosen.beta1, chosen.beta2, chosen.eps
  adam.weight_decay, adam.is_decoupled = chosen.weight_decay, chosen.decoupled
  try("adam", C.ddprt_adam_step(weights, chosen.mean, chosen.square, gradients, adam))
end

return check.strict("ddprt.update", update)

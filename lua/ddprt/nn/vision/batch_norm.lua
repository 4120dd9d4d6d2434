--- Batch norm. A training step uses the statistics of this rank's batch, and anything else the running ones.
local check = require "ddprt.base.check"
local geometry = require "ddprt.nn.vision.geometry"
local image = require "ddprt.nn.vision.image"
local layer = require "ddprt.nn.layer"
local module = require "ddprt.nn.module"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"
local vision = require "ddprt.ffi.vision"

local data = value.data

local OPTIONS = { eps = { kind = check.positive, default = 1e-5 }, momentum = { kind = check.share, default = 0.1 } }

--- Makes the constructor nn.`name`.
---@param name string
---@param ndims integer[] the numbers of dimensions that an input may have
---@return fun(channels: integer, options?: { eps: number?, momentum: number? }): ddprt.Module
return function(name, ndims)
  return function(channels, options)
    check.value("nn." .. name .. ": the number of channels", channels, check.count)
    local chosen, this = check.options("nn." .. name, options, OPTIONS), layer.new(name, channels)
    return module.new {
      order = { "weight", "bias", "running_mean", "running_var", "num_batches_tracked" },
      weight = layer.filled({ channels }, 1),
      bias = layer.filled({ channels }, 0),
      running_mean = module.buffer(tensor.empty(channels, "f32", nil, this.title):fill(0)),
      running_var = module.buffer(tensor.empty(channels):fill(1)),
      num_batches_tracked = module.buffer(tensor.empty({}, "i64"):fill(0)),
      forward = function(self, given)
        local x, shape = geometry.images(this, given, channels, ndims)
        local is_of_batch = tape.is_training()
        if is_of_batch and tensor.count_of(shape) < 2 * channels then
          this:refuse(x, "more than one value in each channel to train")
        end
        local weight, bias = this:parameter(self, "weight", { channels }), this:parameter(self, "bias", { channels })
        local source = image.channels_last(x)
        local norm = vision.prepare_norm(is_of_batch and data(source) or nil, {
          weight = data(weight),
          bias = data(bias),
          running_mean = data(self.running_mean),
          running_variance = data(self.running_var),
          batches = data(self.num_batches_tracked),
          epsilon = chosen.eps,
          momentum = chosen.momentum,
        })
        tape.constant(norm)
        return image.deferred {
          source = source,
          norm = { table = norm, weight = weight, bias = bias, is_of_batch = is_of_batch },
        }
      end,
    }
  end
end

--- Losses: means over samples or tokens, as values of one element.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local gradients = require "ddprt.nn.gradient"
local streams = require "ddprt.ffi.streams"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local value = require "ddprt.nn.value"

local data, show_shape = value.data, tensor.show_shape

local losses = {}

--- Whether two shapes are the same except for sizes of 1, so that their elements pair off in only one way.
---@param a integer[]
---@param b integer[]
---@return boolean
local function pair_off(a, b)
  local function squeezed(shape)
    return (("," .. table.concat(shape, ",,") .. ","):gsub(",1,", ""):gsub("^,,$", ""))
  end
  return squeezed(a) == squeezed(b)
end

local CROSS_ENTROPY = {
  -- The kernels read labels as i32, and a larger one becomes that type's least or greatest.
  ignore_index = { kind = check.whole_between(1 - 2 ^ 31, 2 ^ 31 - 2) },
  label_smoothing = { kind = check.share },
}

--- The mean negative log-likelihood of the labels that are not ignored, under the softmax of their logits. If all are
--- ignored, the loss and its gradient are 0 and not NaN, because other ranks may have labels.
---@param logits ddprt.Value [..., classes]
---@param labels ddprt.Tensor integers from 0, in the shape of the logits' other dimensions
---@param options? { ignore_index: integer?, label_smoothing: number? } by default -100 and 0
---@return ddprt.Value
function losses.cross_entropy(logits, labels, options)
  if options ~= nil then options = check.options("cross_entropy", options, CROSS_ENTROPY) end
  logits = value.of("cross_entropy: the logits", logits)
  labels = data(value.of("cross_entropy: the labels", labels))
  if tensor.is_float(labels) then
    local format = "cross_entropy: the labels must be i32, i64 or u8, not %s; a data set converts them if given classes"
    blame.raise(format, labels:dtype())
  end
  local leading = logits:shape()
  local classes = table.remove(leading)
  local fits = #leading < 2 or pair_off(leading, labels:shape())
  fits = fits or pair_off({ tensor.count_of(leading) }, labels:shape())
  if not fits then
    local format = "cross_entropy: the logits have shape %s, with the classes last, but the labels have shape %s"
    blame.raise(format, show_shape(logits:shape()), show_shape(labels:shape()))
  end
  local rows = #leading > 1 and classes > 0 and value.reshaped(logits, -1, classes) or data(logits):view()
  local each, grad_logits, hits, counted = training.cross_entropy(rows, labels, options)
  local divisor = counted:clone():clamp(1)
  local mean = each:sum({ out = tensor.empty {} }):div(divisor)
  rows:close()
  each:close()
  hits:close()
  tape.constant(counted) -- so that the tape closes it
  local loss = tape.record(mean, { logits }, function(gradient)
    gradients.add_and_close(logits, grad_logits:mul(gradient:div(divisor)):view(-1))
    grad_logits:close()
    divisor:close()
  end)
  if not loss._is_tracked then
    grad_logits:close()
    divisor:close()
  end
  local ignored = options and options.ignore_index
  local count = streams.count_labels(labels, ignored or training.IGNORE_INDEX) or counted
  return tape.note_mean(loss, { count = count, kind = "loss", ignore_index = ignored })
end

--- The squared difference between each output and its target.
---@param outputs ddprt.Value
---@param targets ddprt.Value|ddprt.Tensor of the same shape, except for sizes of 1
---@return ddprt.Value
function losses.mse_loss(outputs, targets)
  outputs, targets = value.of("mse_loss: the outputs", outputs), value.of("mse_loss: the targets", targets)
  local shape = outputs:shape()
  if not pair_off(shape, targets:shape()) then
    local format = "mse_loss: the outputs have shape %s, but the targets have shape %s"
    blame.raise(format, show_shape(shape), show_shape(targets:shape()))
  end
  if not (targets._is_tracked or targets._tape) then
    targets = tape.constant(tensor.empty_like(data(targets), "f32"):copy(data(targets)))
  end
  local errors = outputs - targets:view(shape)
  return tape.note_mean((errors * errors):mean(), { count = tensor.count_of(shape), kind = "squares" })
end

--- For a loss that masks some of its terms: their sum over their count, or 0 if there are none.
---@param sum ddprt.Value
---@param count number
---@return ddprt.Value
function losses.mean_of(sum, count)
  sum = value.of("mean_of: the sum", sum)
  if data(sum):numel() ~= 1 then
    blame.raise("mean_of: the sum must have one element, not the shape %s", show_shape(sum:shape()))
  end
  check.value("mean_of: the count", count, check.not_negative)
  return tape.note_mean(sum * (count > 0 and 1 / count or 0), { count = count, kind = "loss" })
end

return check.strict("ddprt.nn", losses)

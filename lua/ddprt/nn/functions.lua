--- What the layers compute, each with its gradient. The layers have checked the arguments.
local generator = require "ddprt.ffi.generator"
local gradients = require "ddprt.nn.gradient"
local sequence = require "ddprt.ffi.sequence"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local data, record = value.data, tape.record

local functions = {}

--- x W' + b, over x's last dimension.
---@param x ddprt.Value
---@param weight ddprt.Value [outputs, inputs]
---@param bias ddprt.Value?
---@return ddprt.Value
function functions.linear(x, weight, bias)
  x = tape.save(x, weight)
  local shape, weights = x:shape(), data(weight)
  local outputs, inputs = unpack(weights:shape())
  local rows = value.reshaped(x, -1, inputs)
  shape[#shape] = outputs
  local result = tensor.empty(shape)
  local out = result:view(-1, outputs)
  if bias then out:copy(data(bias):expand(out:shape())) end
  rows:matmul(weights:transpose(), { out = out, beta = bias and 1 or 0 })
  out:close()
  rows:close()
  return record(result, { x, weight, bias }, function(gradient)
    local grad_output = gradient:view(-1, outputs)
    gradients.add_rows(bias, grad_output)
    gradients.add_product(x, grad_output, weights)
    if weight._is_tracked then
      local transposed, given = grad_output:transpose(), value.reshaped(x, -1, inputs)
      gradients.add_product(weight, transposed, given)
      transposed:close()
      given:close()
    end
    grad_output:close()
  end)
end

--- The rows of `weight` that the integers `ids` name.
---@param ids ddprt.Value
---@param weight ddprt.Value
---@return ddprt.Value
function functions.embedding(ids, weight)
  local given, shape = data(ids), ids:shape()
  local positions = tensor.empty(given:numel(), given:dtype() == "i64" and "i64" or "i32"):copy(given)
  local rows = data(weight):gather(positions, { dim = 1 })
  shape[#shape + 1] = weight:shape(2)
  local result = rows:view(shape)
  rows:close()
  return record(result, { tape.constant(positions), weight }, function(gradient)
    local grad_output = gradient:view(-1, shape[#shape])
    gradients.accumulator(weight):scatter_add(positions, grad_output, { dim = 1 })
    grad_output:close()
  end)
end

--- Normalises each run of `width` elements.
---@param x ddprt.Value
---@param width integer
---@param weight ddprt.Value?
---@param bias ddprt.Value? only with a weight
---@param eps number
---@param centered boolean whether to subtract the mean, which RMS norm does not
---@return ddprt.Value
function functions.layer_norm(x, width, weight, bias, eps, centered)
  x = weight and tape.save(x, weight) or x
  local result, gains = tensor.empty_like(data(x), "f32"), weight and data(weight)
  local rows = value.reshaped(x, -1, width)
  local moments = sequence.layer_norm(result, rows, gains, bias and data(bias), eps, centered)
  rows:close()
  return record(result, { tape.constant(moments), x, weight, bias }, function(gradient)
    gradients.add_rows(bias, gradient)
    if not (x._is_tracked or weight and weight._is_tracked) then return end
    local given = value.reshaped(x, -1, width)
    if x._is_tracked then
      sequence.layer_norm_backward(gradient, given, moments, gains, centered, tape.gradient_of(x))
    end
    if weight and weight._is_tracked then
      local out, has_part = tape.gradient_of(weight)
      sequence.layer_norm_weight_gradient(out, gradient, given, moments, has_part)
    end
    given:close()
  end)
end

--- silu(gate) * up.
---@param gate ddprt.Value
---@param up ddprt.Value
---@return ddprt.Value
function functions.swiglu(gate, up)
  gate, up = tape.save(gate, up), tape.save(up, gate)
  return record(sequence.swiglu(data(gate), data(up)), { gate, up }, function(gradient)
    gradients.add_and_close(up, sequence.swiglu_backward(gradient, data(gate), data(up)))
    gradients.add_and_close(gate, gradient)
  end)
end

---@param x ddprt.Value [..., length, heads * depth]
---@param depth integer
---@param base number
---@return ddprt.Value
function functions.rotary(x, depth, base)
  local result = tensor.empty_like(data(x), "f32")
  sequence.rotate(result, data(x), depth, base, false)
  return record(result, { x }, function(gradient)
    sequence.rotate(gradient, gradient, depth, base, true)
    gradients.add_and_close(x, gradient)
  end)
end

--- The dropout options for this call. Outside a training step, they drop nothing.
---@param rate number
---@return ddprt.DropoutOptions
local function draw_dropout(rate)
  if rate == 0 or not tape.is_training() then return { rate = 0, key = 0, draw = 0 } end
  return generator.draw_with(tape.generator(), function(key, draw)
    return { rate = rate, key = key, draw = draw }
  end)
end

---@param x ddprt.Value
---@param rate number
---@return ddprt.Value
function functions.dropout(x, rate)
  local dropout = draw_dropout(rate)
  if dropout.rate == 0 then return x end
  return record(sequence.dropout(tensor.empty_like(data(x), "f32"), data(x), dropout), { x }, function(gradient)
    gradients.add_and_close(x, sequence.dropout(gradient, gradient, dropout))
  end)
end

---@param given ddprt.Value[] the queries, keys and values, or one of [batch, length, 3 * width] with all three
---@param heads integer of the queries
---@param scale number of the scores
---@param causal boolean
---@param rate number of dropout
---@return ddprt.Value
function functions.attention(given, heads, scale, causal, rate)
  local inputs, tensors = {}, {}
  for index, input in ipairs(given) do
    for _, other in ipairs(given) do
      input = tape.save(input, other)
    end
    inputs[index], tensors[index] = input, data(input)
  end
  local settings = { heads = heads, scale = scale, causal = causal, dropout = draw_dropout(rate) }
  local result, log_sums = sequence.attend(tensors, settings)
  return record(result, { tape.constant(log_sums), unpack(inputs) }, function(gradient)
    for index, part in ipairs(sequence.attend_backward(gradient, tensors, result, log_sums, settings)) do
      gradients.add_and_close(inputs[index], part)
    end
  end)
end

return functions

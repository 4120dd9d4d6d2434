--- The checks that run on every backend, all in one process. Each raises if it fails.
local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local ffi = require "ffi"
local fixture = require "spec.models.sequence.fixture"
local sequence = require "ddprt.ffi.sequence"
local nn = ddprt.nn

ffi.cdef "double erfc(double);"

local checks = {}

local function bytes_in_use()
  return tonumber(require("ddprt.ffi.library").C.ddprt_memory_in_use())
end

--- Within 1e-4, and of larger numbers within that share.
local function expect_pytorchs(got, wanted, what)
  compare.form(got, "f32", wanted:shape())
  compare.near(got, wanted, compare.flat(wanted:clone():abs():clamp(1):mul(1e-4)), what)
end

local function agree_with_pytorch(name, case, answers)
  local model = nn.module { inputs = {}, layer = case.layer, forward = print }
  for seed, shape in ipairs(case.shapes) do
    model.inputs[seed] = nn.parameter(fixture.pattern(shape, seed))
  end
  if case.layer then fixture.fill(case.layer) end
  local wanted, probe = answers[name .. "/output"], fixture.pattern(answers[name .. "/output"]:shape(), 0)
  expect_pytorchs(nn.without_gradients(case.forward, unpack(model.inputs)), wanted, "the output")
  -- A gradient reaches a parameter in one way, and a result in another.
  for _, through_result in ipairs { false, true } do
    local gradients = nn.gradients(model, function()
      local inputs = {}
      for index, input in ipairs(model.inputs) do
        inputs[index] = through_result and input * 1 or input
      end
      return (case.forward(unpack(inputs)) * probe):sum()
    end)
    for key, answer in pairs(answers) do
      local parameter = key:match("^" .. name .. "/(.*%..*)")
      if parameter then expect_pytorchs(assert(gradients[parameter], parameter), answer, parameter) end
    end
  end
end

checks["agree with PyTorch in outputs and gradients"] = function()
  local answers, cases, problems = fixture.read "sequence_layers", require "spec.models.sequence.cases", {}
  for key in pairs(answers) do
    local name = key:match "^(.*)/output$"
    if name then
      local ok, problem = pcall(agree_with_pytorch, name, cases[name], answers)
      problems[#problems + 1] = not ok and name .. ": " .. problem or nil
    end
  end
  assert(next(answers) and #problems == 0, table.concat(problems, "\n"))
end

checks["keep to the definitions of the activations, far out and for NaN too"] = function()
  local function sigmoid(x)
    return 1 / (1 + math.exp(-x))
  end
  local definitions = {
    sigmoid = sigmoid,
    tanh = math.tanh,
    relu = function(x)
      return x < 0 and 0 or x
    end,
    gelu = function(x)
      return x / 2 * ffi.C.erfc(-x / math.sqrt(2))
    end,
    gelu_tanh = function(x)
      return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3)))
    end,
  }
  local inputs = { 0 / 0, math.huge, 0, 1e-20, -1e-6, 50, -50, 88, -88, 100, -100, 1e10, -1e10 }
  for x = -12, 12, 1 / 64 do
    inputs[#inputs + 1] = x
  end
  for name, definition in pairs(definitions) do
    local wanted, bounds = {}, {}
    for index, x in ipairs(inputs) do
      wanted[index] = definition(x)
      -- tanh and sigmoid keep their digits near 0; the GELUs are x times a share that is good to a few roundings.
      bounds[index] = 1e-6 * math.abs(name:find "gelu" and x or wanted[index]) + 1e-37
    end
    compare.near(sequence.activate(name, ddprt.tensor(inputs)), wanted, bounds, name)
  end
end

checks["keep exp and log within two places over all of f32"] = function()
  local exponents, numbers = { 0 / 0, math.huge, -math.huge, 1e30, -1e30 }, { 0 / 0, math.huge, -math.huge, 0, -1 }
  for x = -110, 95, 1 / 16 do
    exponents[#exponents + 1] = x
    numbers[#numbers + 1], numbers[#numbers + 2] = compare.stored("f32", math.exp(x)), 1 + x / 256
  end
  for name, inputs in pairs { exp = exponents, log = numbers } do
    local wanted, bounds, x = {}, {}, ddprt.tensor(inputs)
    for index, input in ipairs(inputs) do
      wanted[index] = compare.stored("f32", math[name](input))
      bounds[index] = 2 ^ -22 * math.abs(wanted[index]) + 2 ^ -148
    end
    compare.near(x[name](x), wanted, bounds, name)
  end
end

-- For heads of 24, a scale that is worked out in f64 differs in its last bit, and so would a published run.
checks["work out attention's scale in f32"] = function()
  local layer, x = nn.multihead_attention(24, 1, { bias = false }), fixture.pattern({ 1, 9, 24 }, 1)
  fixture.fill(layer)
  local qkv = nn.linear(24, 72, { bias = false })
  qkv.weight = layer.in_proj_weight
  local function by_hand(scale)
    local all, options = qkv(x), { head_dim = 24, scale = scale }
    return layer.out_proj(nn.attention(all:narrow(3, 0, 24), all:narrow(3, 24, 24), all:narrow(3, 48, 24), options))
  end
  local wanted = nn.without_gradients(by_hand, 0.20412413775920868)
  compare.near(nn.without_gradients(layer, x), wanted, 0, "the layer")
  compare.near(nn.without_gradients(by_hand), wanted, 0, "the function")
end

checks["take the softmax of wide rows, with masks and extremes"] = function()
  local width = 75
  local logits = ddprt.zeros({ 3, width }):fill(-math.huge)
  logits:narrow(2, width - 2, 2):copy(ddprt.tensor { { 0, math.log(3) }, { 1e30, 1e30 }, { 0 / 0, 0 } })
  local model, wanted = nn.module { x = nn.parameter(logits), forward = print }, ddprt.zeros { 3, width }
  wanted:narrow(1, 2, 1):fill(0 / 0)
  local function expect_ends(got, ends, what)
    wanted:narrow(1, 0, 2):narrow(2, width - 2, 2):copy(ddprt.tensor(ends))
    compare.near(got, wanted, 1e-6, what)
  end
  local gradients = nn.gradients(model, function()
    local shares = model.x:softmax()
    expect_ends(shares:tensor(), { { 0.25, 0.75 }, { 0.5, 0.5 } }, "the shares")
    return shares:narrow(2, width - 1, 1):sum()
  end)
  expect_ends(gradients.x, { { -0.1875, 0.1875 }, { -0.25, 0.25 } }, "the gradient")
end

checks["say how to convert labels that are floats"] = function()
  assert(select(2, pcall(nn.cross_entropy, ddprt.zeros { 1, 2 }, ddprt.zeros(1))):find "if given classes")
end

checks["raise to whole powers"] = function()
  local model = nn.module { x = nn.parameter(ddprt.tensor { -2, 0, 3 }), forward = print }
  local gradients, loss = nn.gradients(model, function()
    return (model.x ^ 5 + model.x ^ 2):sum()
  end)
  compare.same(loss, 224, "the sum")
  compare.same(gradients.x, { 76, 0, 411 }, "the gradient")
  assert(select(2, pcall(getmetatable(model.x).__pow, model.x, 0.5)):find "the exponent")
end

checks["drop at the rate, afresh each time, the same in backward, and only in training"] = function()
  local count, drop, outputs = 4001, nn.dropout(0.25), {}
  local model = nn.module { x = nn.parameter(ddprt.zeros(count):fill(3)), forward = print }
  local gradient = nn.gradients(model, function()
    local y = drop(model.x)
    outputs = { y:tensor():clone(), drop(model.x):tensor():clone(), nn.dropout(1)(model.x):tensor():clone() }
    return y:sum()
  end).x
  local first, second = outputs[1]:ne(0), outputs[2]:ne(0)
  compare.near(outputs[1], first:to("f32"):mul(4), 1e-6, "the kept values")
  compare.near(gradient, first:to("f32"):div(0.75), 1e-6, "the gradient")
  -- Each share has a deviation under 0.008.
  compare.near(first:mean(), 0.75, 0.04, "the share kept")
  compare.near(first:eq(second):mean(), 0.625, 0.04, "the share on which two calls agree")
  for _, lag in ipairs { 1, 32, 128 } do
    local alike = first:narrow(1, 0, count - lag):eq(first:narrow(1, lag, count - lag))
    compare.near(alike:mean(), 0.625, 0.04, "the share that agrees at a lag of " .. lag)
  end
  compare.same(outputs[3]:norm(), 0, "a rate of 1")
  compare.same(nn.without_gradients(drop, model.x), model.x:tensor(), "an evaluation")
end

checks["drop attention's weights, and follow them in backward"] = function()
  -- With one-hot values, a head's output is its weights.
  local length, settings = 19, { heads = 2, scale = 0.25, causal = true, dropout = { rate = 0, key = 5, draw = 6 } }
  local qkv = fixture.pattern({ 1, length, 6 * length }, 1):div(2)
  for head = 0, 1 do
    local values = qkv:narrow(3, (4 + head) * length, length):fill(0)
    for key = 0, length - 1 do
      values:narrow(2, key, 1):narrow(3, key, 1):fill(1)
    end
  end
  local whole = sequence.attend({ qkv }, settings)
  settings.dropout.rate = 0.5
  local y, log_sums = sequence.attend({ qkv }, settings)
  compare.near(y, whole:clone():mul(2):where(y:ne(0), 0), 1e-6, "the kept weights")
  compare.near(y:norm(0) / whole:norm(0), 0.5, 0.13, "the share kept, of deviation 0.026")

  local probe = fixture.pattern(y:shape(), 2)
  local gradient = sequence.attend_backward(probe, { qkv }, y, log_sums, settings)[1]
  for part = 0, 2 do
    local direction = ddprt.zeros_like(qkv)
    direction:narrow(3, part * 2 * length, 2 * length):copy(gradient:narrow(3, part * 2 * length, 2 * length))
    direction:div(direction:norm())
    local above = sequence.attend({ qkv:clone():add(direction, 0.02) }, settings):dot(probe)
    local below = sequence.attend({ qkv:clone():sub(direction, 0.02) }, settings):dot(probe)
    local derivative = gradient:dot(direction)
    compare.near((above - below) / 0.04, derivative, 1e-3 * derivative, "the derivative along part " .. part)
  end
end

--- A function's result, and then its inputs' gradients of the result's product with a pattern.
local function differentiate(forward, inputs)
  local model, found = nn.module { inputs = {}, forward = print }, {}
  for index, input in ipairs(inputs) do
    model.inputs[index] = nn.parameter(input)
  end
  local gradients = nn.gradients(model, function()
    local y = forward(unpack(model.inputs))
    found[1] = y:tensor():clone()
    return (y * fixture.pattern(y:shape(), 0):to("bf16"):to "f32"):sum()
  end)
  for index = 1, #inputs do
    found[index + 1] = gradients["inputs." .. index - 1]
  end
  return found
end

local function expect_alike(got, wanted, bound)
  for index = 1, #wanted do
    compare.near(got[index], wanted[index], bound, index == 1 and "the output" or "the gradient of input " .. index - 1)
  end
end

local function grouped_inputs()
  return { fixture.pattern({ 2, 4, 19, 6 }, 1), fixture.pattern({ 2, 2, 7, 6 }, 2), fixture.pattern({ 2, 2, 7, 6 }, 3) }
end

checks["drop in grouped heads what they drop in repeated ones"] = function()
  local q, k, v = unpack(grouped_inputs())
  local settings = { heads = 4, scale = 0.4, causal = false, dropout = { rate = 0.5, key = 5, draw = 6 } }
  local function run(inputs)
    local y, log_sums = sequence.attend(inputs, settings)
    return { y, unpack(sequence.attend_backward(fixture.pattern(y:shape(), 0), inputs, y, log_sums, settings)) }
  end
  local function repeated(x)
    return x:view(4, 1, 7, 6):expand({ 4, 2, 7, 6 }):clone():view(2, 4, 7, 6)
  end
  local wanted = run { q, repeated(k), repeated(v) }
  for index = 3, 4 do
    wanted[index] = wanted[index]:view(4, 2, 7, 6):sum { dim = 2 }
  end
  expect_alike(run { q, k, v }, wanted, 1e-4)
end

checks["drop attention's weights only in training"] = function()
  local function attend(q, k, v)
    return nn.attention(q, k, v, { dropout_p = 1 })
  end
  local whole = nn.without_gradients(nn.attention, unpack(grouped_inputs()))
  compare.same(nn.without_gradients(attend, unpack(grouped_inputs())), whole, "an evaluation")
  compare.same(differentiate(attend, grouped_inputs())[1]:norm(), 0, "a step")
end

checks["round q, k and v under a lower precision, and nothing in the norm, the rotation or SwiGLU"] = function()
  local function in_bf16(...)
    return require("ddprt.nn.precision").with("bf16", differentiate, ...)
  end
  local rounded = grouped_inputs()
  for index, input in ipairs(rounded) do
    rounded[index] = input:to("bf16"):to "f32"
    assert(input:ne(rounded[index]):norm(0) > 0)
  end
  local narrow = in_bf16(nn.attention, grouped_inputs())
  expect_alike(narrow, in_bf16(nn.attention, rounded), 1e-5)
  expect_alike(narrow, differentiate(nn.attention, grouped_inputs()), 0.15) -- sums of up to 38 terms with 8 bits
  local norm = nn.rms_norm(6, { elementwise_affine = false })
  local function others(x)
    return nn.swiglu(nn.rotary(x), norm(x))
  end
  expect_alike(in_bf16(others, { grouped_inputs()[1] }), differentiate(others, { grouped_inputs()[1] }), 0)
end

checks["turn late positions by their exact angles"] = function()
  local length, wanted = 5000, {}
  local last = nn.without_gradients(nn.rotary, ddprt.zeros({ 1, 1, length, 6 }):fill(1)):narrow(3, length - 1, 1)
  for pair = 1, 3 do
    local angle = (length - 1) / 10000 ^ ((pair - 1) / 3)
    wanted[pair], wanted[pair + 3] = math.cos(angle) - math.sin(angle), math.cos(angle) + math.sin(angle)
  end
  compare.near(last, wanted, 3e-7, "the last position")
end

checks["keep a tensor of the user's for backward, though it is refilled"] = function()
  local function run(refills)
    local q, k, v = unpack(grouped_inputs())
    local up = q:clone()
    return differentiate(function(tracked)
      local y = nn.swiglu(nn.attention(tracked, k, v), up)
      for _, constant in ipairs(refills and { k, v, up } or {}) do
        constant:fill(0)
      end
      return y
    end, { q })
  end
  expect_alike(run(true), run(false), 0)
end

checks["give keys no gradient where there are no queries"] = function()
  local keys = fixture.pattern({ 1, 1, 3, 2 }, 1)
  local found = differentiate(function(k)
    return nn.attention(nn.rotary(ddprt.zeros { 1, 2, 0, 2 }), k, k):sum()
  end, { keys })
  compare.same(found[2], ddprt.zeros_like(keys), "the gradient")
end

--- The layers of a Llama that have no parameters, on [batch, length, 4].
local function llama_parts(x)
  local turned = nn.rotary(x, { head_dim = 2 })
  return nn.swiglu(x, nn.attention(turned, x, x, { head_dim = 2, is_causal = true }))
end

checks["take strided tensors, in an evaluation too"] = function()
  local strided = fixture.pattern({ 3, 2, 4 }, 1):permute(2, 1, 3)
  local layers = { nn.linear(4, 2), nn.layer_norm(4), nn.multihead_attention(4, 2), nn.gelu(), nn.flatten() }
  for _, layer in ipairs { nn.rms_norm(4), llama_parts, unpack(layers) } do
    compare.same(nn.without_gradients(layer, strided), nn.without_gradients(layer, strided:clone()), "the output")
  end
end

checks["round attention's factors under a lower precision"] = function()
  local qkv, settings = fixture.pattern({ 1, 5, 12 }, 1), { heads = 2, scale = 0.7, causal = true }
  local exact, narrow = sequence.attend({ qkv }, settings), nil
  require("ddprt.nn.precision").with("bf16", function()
    narrow = sequence.attend({ qkv }, settings)
  end)
  compare.near(narrow, exact, 0.05, "the output") -- values up to 2, with 8 bits
  assert(narrow:sub(exact):norm(math.huge) > 1e-4, "nothing was rounded")
end

-- The queries are 0, so each weight is 1 / length. The emulation's cuBLAS takes another format at each of the lengths.
checks["round the weights and the scores' gradients in attention, whatever the library picks"] = function()
  for precision, dtype in pairs { bf16 = "bf16", fp16 = "f16" } do
    for _, length in ipairs { 3, 5, 7 } do
      local function rounded(x)
        return ddprt.tensor({ x }):to(dtype):item()
      end
      local qkv, settings = ddprt.zeros { 1, length, 3 }, { heads = 1, scale = 1, causal = false }
      qkv:narrow(2, 0, 1):narrow(3, 1, 2):fill(1) -- only the first position has a key and a value
      require("ddprt.nn.precision").with(precision, function()
        local y, log_sums = sequence.attend({ qkv }, settings)
        local gradients =
          compare.flat(sequence.attend_backward(ddprt.zeros_like(y):fill(1), { qkv }, y, log_sums, settings)[1])
        local weight, label = rounded(1 / length), ("%s at length %d"):format(precision, length)
        compare.same(y:narrow(2, 0, 1):item(), weight, "the output in " .. label)
        compare.same(gradients[1], rounded((1 - weight) / length), "a query's gradient in " .. label)
        compare.same(gradients[3], length * weight, "a value's gradient in " .. label)
      end)
    end
  end
end

checks["take a batch of no samples"] = function()
  local block = nn.sequential { nn.layer_norm(4), nn.multihead_attention(4, 2), nn.rms_norm(4), llama_parts }
  local model = nn.sequential { nn.embedding(3, 4), block, nn.flatten() }
  local gradients = nn.gradients(model, function()
    return model(ddprt.zeros({ 0, 5 }, { dtype = "i32" })):sum()
  end)
  for _, parameter in ipairs(nn.parameters(model)) do
    compare.same(gradients[parameter.name]:norm(), 0, parameter.name)
  end
end

checks["leave nothing to the collector"] = function()
  local block = nn.sequential { nn.layer_norm(4), nn.multihead_attention(4, 2), nn.gelu(), nn.dropout(0.5) }
  local model = nn.sequential { nn.embedding(3, 4), nn.residual(block), nn.rms_norm(4), llama_parts, nn.linear(4, 3) }
  local ids = fixture.classes({ 2, 5 }, 3, 1)
  local function forward()
    local logits = model(ids)
    local other = (logits:softmax() - model[5].bias):permute(2, 1, 3):narrow(1, 0, 2):mean { dim = 1 }
    return nn.cross_entropy(logits, ids) + nn.mse_loss(other, other:abs())
  end
  local function run()
    for _, gradient in pairs((nn.gradients(model, forward))) do
      gradient:close()
    end
    nn.without_gradients(forward):close()
  end
  run()
  collectgarbage()
  collectgarbage "stop"
  local before = bytes_in_use()
  run()
  local growth = bytes_in_use() - before
  collectgarbage "restart"
  compare.same(growth, 0, "the growth in bytes")
end

return checks

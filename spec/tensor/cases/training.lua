local compare = require "spec.tensor.compare"
local ddprt = require "ddprt"
local inputs = require "spec.tensor.inputs"
local library = require "ddprt.ffi.library"
local training = require "ddprt.ffi.training"

local ROUNDING, list, near, place, same = compare.ROUNDING, inputs.list, compare.near, inputs.place, compare.same

local function check_finite(x, flag, scale)
  library.try(nil, library.C.ddprt_scale_and_check_finite(x, flag, scale or 1))
end

local function check_sgd(options, count, layout, label)
  local weights, velocity, gradients, lr = inputs.random(count), inputs.random(count), inputs.random(count), 0.125
  local x, moving = place(weights, "f32", layout), options.momentum > 0 and place(velocity, "f32", layout) or nil
  ddprt.update.sgd(x, place(gradients, "f32", count % 3 == 0 and "unaligned" or layout), lr, {
    velocity = moving,
    momentum = options.momentum,
    nesterov = options.nesterov,
    weight_decay = options.weight_decay,
  })
  for index = 1, count do
    local gradient = gradients[index] + options.weight_decay * weights[index]
    velocity[index] = options.momentum * velocity[index] + gradient
    weights[index] = weights[index]
      - lr * (options.nesterov and gradient + options.momentum * velocity[index] or velocity[index])
  end
  -- At most eight roundings, of values under 16.
  near(x, weights, 8 * 16 * ROUNDING, "the weights, " .. label)
  if moving then near(moving, velocity, 8 * 16 * ROUNDING, "the velocity, " .. label) end
end

-- With options, every third label is ignored, and its row's logits are not finite.
local function check_cross_entropy(rows, classes, offset, label_dtype, options)
  local labels, losses, gradient, hits = inputs.whole(rows, 0, math.min(classes - 1, 255)), {}, {}, {}
  local ignored, smoothing = options and options.ignore_index or -100, options and options.label_smoothing or 0
  local counted = 0
  local logits = list(rows * classes, function()
    return offset + math.random(-16, 16) / 4 -- coarse, so that there are ties and differences are exact
  end)
  for row = 1, rows do
    local first, total, best = (row - 1) * classes + 1, 0, 0
    for class = 0, classes - 1 do
      total = total + math.exp(logits[first + class] - offset)
      if logits[first + class] > logits[first + best] then best = class end
    end
    if row % 2 == 0 and best <= 255 then labels[row] = best end
    if options and row % 3 == 1 then labels[row] = ignored end
    losses[row], hits[row] = 0, 0
    for class = 0, classes - 1 do
      if labels[row] == ignored then
        logits[first + class], gradient[first + class] = ({ 0 / 0, 1 / 0, -1 / 0, 1 })[(row + class) % 4 + 1], 0
      else
        local probability = math.exp(logits[first + class] - offset) / total
        local target = smoothing / classes + (class == labels[row] and 1 - smoothing or 0)
        losses[row], gradient[first + class] = losses[row] - target * math.log(probability), probability - target
      end
    end
    if labels[row] ~= ignored then
      counted, hits[row] = counted + 1, best == labels[row] and 1 or 0
    end
  end
  local placed = place(logits, "f32", "unaligned", { rows, classes })
  local found = { training.cross_entropy(placed, place(labels, label_dtype), options) }
  -- expf is within 4 roundings, in a term and in the total; a loss is under 16, and a gradient under 1.
  local label = ("%d x %d"):format(rows, classes)
  near(found[1], losses, 2 * 16 * ROUNDING, "the losses, " .. label)
  near(found[2], gradient, 12 * ROUNDING, "the gradient, " .. label)
  same(found[3], hits, "the hits, " .. label)
  same(found[4], counted, "the count, " .. label)
end

return function(case)
  case("check_finite keeps a finite buffer, and zeroes any other and raises the flag", function()
    inputs.each_size(true, function(count, layout, label)
      local values, flag = inputs.random(count), place({ 0 }, "i32")
      values[1] = count > 0 and (2 - 2 ^ -23) * 2 ^ 127 or nil
      local x = place(values, "f32", layout)
      check_finite(x, flag)
      same(x, values, "finite " .. label)
      same(flag, 0, "the flag, " .. label)
      for position, bad in
        pairs(count > 0 and { [0] = 0 / 0, [math.floor(count / 2)] = 1 / 0, [count - 1] = -1 / 0 } or {})
      do
        x:fill(1):narrow(1, position, 1):fill(bad)
        check_finite(x, flag:fill(0))
        same({ x:norm(0), flag:item() }, { 0, 1 }, ("%s at %d of %s"):format(bad, position, label))
      end
    end)
  end)

  case("check_finite scales each value once, and finds a product that overflows", function()
    inputs.each_size(true, function(count, layout, label)
      local values, flag = inputs.random(count), place({ 0 }, "i32")
      local x = place(values, "f32", layout)
      check_finite(x, flag, 0.25)
      same(
        x,
        list(count, function(index)
          return values[index] / 4
        end),
        "a quarter of " .. label
      )
      same(flag, 0, "the flag, " .. label)
      if count == 0 then return end
      x:narrow(1, math.floor(count * 0.8), 1):fill(2 ^ 127)
      check_finite(x, flag, 2)
      same({ x:norm(0), flag:item() }, { 0, 1 }, "an overflow in " .. label)
    end)
  end)

  case("check_finite leaves a finite buffer alone when the flag is up already", function()
    local x, flag = ddprt.tensor { 1, 2 }, inputs.tensor({ 1 }, "i32")
    check_finite(x, flag)
    same({ x:sum(), flag:item() }, { 3, 1 }, "the sum and the flag")
  end)

  for _, options in ipairs {
    { name = "plain", momentum = 0, weight_decay = 0, nesterov = false },
    { name = "with momentum and decay", momentum = 0.875, weight_decay = 0.0625, nesterov = false },
    { name = "with Nesterov's momentum", momentum = 0.875, weight_decay = 0.0625, nesterov = true },
  } do
    case("takes a step of SGD, " .. options.name, function()
      inputs.each_size(not options.nesterov, function(...)
        check_sgd(options, ...)
      end)
    end)
  end

  case("gives cross-entropy's losses, gradient and hits", function()
    check_cross_entropy(0, 3, 0, "i32")
    check_cross_entropy(1, 1, 0, "i32")
    check_cross_entropy(65, 10, 0, "u8")
    check_cross_entropy(9, 32, 10000, "i64")
    check_cross_entropy(9, 33, -10000, "i32")
    check_cross_entropy(66, 1000, 0, "i32")
  end)

  case("leaves ignored labels out of the cross-entropy, whatever their logits", function()
    check_cross_entropy(1, 3, 0, "i32", {})
    check_cross_entropy(300, 10, 0, "i64", {})
    check_cross_entropy(65, 3, 0, "i32", { ignore_index = 0 })
    check_cross_entropy(65, 21, 0, "u8", { ignore_index = 255 })
    check_cross_entropy(67, 1000, 0, "i32", { ignore_index = -1 })
  end)

  case("smooths the cross-entropy's labels", function()
    check_cross_entropy(2, 1, 0, "i32", { label_smoothing = 0.5 })
    check_cross_entropy(65, 10, 0, "i64", { label_smoothing = 0.1 })
    check_cross_entropy(9, 33, 10000, "i32", { label_smoothing = 1 })
    check_cross_entropy(67, 1000, -10000, "i32", { label_smoothing = 0.25, ignore_index = 7 })
  end)

  case("gives a loss of NaN and no hit for a NaN logit, and ignores a logit of minus infinity", function()
    local logits = ddprt.tensor { { 5, 0 / 0 }, { 0 / 0, 5 }, { -1 / 0, 2 } }
    local losses, _, hits = training.cross_entropy(logits, inputs.tensor({ 0, 0, 1 }, "i32"))
    same(losses, { 0 / 0, 0 / 0, 0 }, "the losses")
    same(hits, { 0, 0, 1 }, "the hits")
  end)
end

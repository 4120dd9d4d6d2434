local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

--- For each model: its gradients by backward, and by central differences of its loss.
local function differentiate_both_ways(ddprt)
  -- With this seed no ReLU's input is within a step of 0, where a difference is no slope.
  local nn, draw = ddprt.nn, ddprt.generator("shared", 4)
  local function normal(shape)
    return draw:normal(ddprt.zeros(shape))
  end
  local x, labels = normal { 5, 2, 3 }, ddprt.tensor({ 0, 2, 1, 1, 3 }, { dtype = "i32" })
  local rows, shared = x:view(5, 6), nn.linear(4, 4)
  local models = {
    layers = nn.sequential { nn.flatten(), nn.linear(6, 7), nn.relu(), nn.linear(7, 4, { bias = false }) },
    shared = nn.sequential { nn.flatten(), nn.linear(6, 4), shared, nn.relu(), shared },
    last_dimension = nn.sequential { nn.linear(3, 2), nn.flatten() },
    branches = nn.module {
      left = nn.linear(6, 4),
      right = { nn.linear(6, 4), nn.linear(6, 4) },
      unused = nn.linear(2, 2),
      dead_end = nn.linear(6, 1),
      forward = function(self)
        self.dead_end(rows)
        local left = self.left(rows)
        return (left:shape(1) == 5 and self.right[2] or self.right[1])(rows) * left - left:relu() / 3 + 1
      end,
    },
    operators = nn.module {
      matrix = nn.parameter(normal { 6, 4 }),
      gain = nn.parameter(ddprt.tensor(0.7)),
      inputs = nn.parameter(rows),
      forward = function(self)
        local product = self.inputs:matmul(self.matrix)
        return -(self.gain * product)
          + product:mean() * self.gain
          + (2 - (self.matrix * self.matrix):sum() / 9) * product / 4
      end,
    },
  }
  local results = {}
  for _, name in ipairs { "layers", "shared", "last_dimension", "branches", "operators" } do
    local model = models[name]
    local function forward()
      return nn.cross_entropy(model(x), labels)
    end
    local gradients = nn.gradients(model, forward)
    results[name] = { backward = {}, differences = {} }
    for _, parameter in ipairs(nn.parameters(model)) do
      local flat, slopes = parameter.tensor:view(-1), {}
      for index = 1, flat:numel() do
        local one = flat:narrow(1, index - 1, 1)
        local was = one:item()
        one:fill(was + 1e-3)
        local above = forward():item()
        one:fill(was - 1e-3)
        slopes[index] = (above - forward():item()) / 2e-3
        one:fill(was)
      end
      results[name].differences[parameter.name] = slopes
      results[name].backward[parameter.name] = gradients[parameter.name]:view(-1):totable()
    end
  end
  return results
end

local function largest(lists)
  local most = 0
  for _, list in pairs(lists) do
    most = math.max(most, math.abs(math.max(unpack(list))), math.abs(math.min(unpack(list))))
  end
  return most
end

devices.describe("backward", function(device)
  local results
  setup(function()
    results = process.ranks(1, differentiate_both_ways, device)[1]
  end)

  for _, name in ipairs { "layers", "shared", "last_dimension", "branches", "operators" } do
    it("agrees with finite differences for the model of " .. name, function()
      assert.is_true(largest(results[name].differences) > 0.05)
      -- An f32 loss near 2 is good to 2e-7, which over a step of 2e-3 is 1e-4.
      expect.near(results[name].differences, results[name].backward, 5e-4)
    end)
  end

  it("names parameters as PyTorch does, a shared one once, and gives unused ones zeros", function()
    assert.is_table(results.shared.backward["2.weight"])
    assert.is_nil(results.shared.backward["4.weight"])
    assert.are.same({ 0, 0 }, results.branches.backward["unused.bias"])
    assert.are.same({ 0 }, results.branches.backward["dead_end.bias"])
    assert.are.same({ 0, 0, 0, 0 }, results.branches.backward["right.0.bias"])
  end)

  it("follows the numbers that forward saw, though their tensor is refilled before backward", function()
    local found = process.ranks(1, function(ddprt)
      local nn, x = ddprt.nn, ddprt.zeros { 1, 2 }
      local model = nn.module {
        layer = nn.linear(2, 1),
        gains = nn.parameter(ddprt.zeros { 1, 2 }),
        row = nn.parameter(ddprt.zeros { 1, 1 }),
        forward = function(self, input)
          return self.layer(input) + (self.gains * input):sum() + self.row:matmul(input):sum()
        end,
      }
      local gradients = nn.gradients(model, function()
        return model(x:fill(1)) + model(x:fill(10))
      end)
      return { gradients["layer.weight"]:totable(), gradients.gains:totable(), gradients.row:totable() }
    end, device)[1]
    assert.are.same({ { { 11, 11 } }, { { 11, 11 } }, { { 22 } } }, found)
  end)

  it("closes what the operators make, and leaves none of it to the collector", function()
    local growth = process.ranks(1, function(ddprt)
      local in_use = require("ddprt.ffi.library").C.ddprt_memory_in_use
      local model = ddprt.nn.module { p = ddprt.nn.parameter(ddprt.zeros { 3, 3 }), forward = print }
      local function forward()
        local square = model.p * model.p
        return (square:matmul(square) * square:sum() - square:mean() + 1):sum()
      end
      ddprt.nn.gradients(model, forward).p:close()
      collectgarbage()
      collectgarbage "stop"
      local before = tonumber(in_use())
      ddprt.nn.gradients(model, forward).p:close()
      return tonumber(in_use()) - before
    end, device)[1]
    assert.are.equal(0, growth)
  end)

  it("adds each layer's gradients over micro-batches, and leaves frozen parameters alone", function()
    local found = process.ranks(1, function(ddprt)
      local nn, found = ddprt.nn, {}
      local ids = ddprt.tensor({ { 0, 2, 1 }, { 1, 1, 2 } }, { dtype = "i32" })
      for name, job in pairs { whole = {}, halves = { accumulate = 2 }, frozen = { frozen = { "weight$" } } } do
        local model = nn.sequential { nn.embedding(3, 4), nn.layer_norm(4), nn.multihead_attention(4, 2) }
        job.model, job.optimizer = model, ddprt.optim.sgd { lr = 1 }
        local trainer, before = ddprt.trainer(job), {}
        for index, parameter in ipairs(nn.parameters(model)) do
          before[index] = parameter.tensor:clone()
        end
        trainer:step(function(part)
          local batch = job.accumulate and ids:narrow(1, part - 1, 1) or ids
          return nn.cross_entropy(model(batch), batch)
        end)
        found[name] = {}
        for index, parameter in ipairs(nn.parameters(model)) do
          found[name][parameter.name] = before[index]:sub(parameter.tensor):view(-1):totable()
        end
      end
      return found
    end, device)[1]
    expect.near(found.whole, found.halves, 1e-5)
    for name, change in pairs(found.whole) do
      assert.is_true(largest { change } > 1e-3, name)
      if name:find "weight$" then
        assert.are.equal(0, largest { found.frozen[name] })
      else
        expect.near(change, found.frozen[name], 1e-6, name)
      end
    end
  end)

  it("keeps the shape of a batch of one through an operator with a number", function()
    local shapes = process.ranks(1, function(ddprt)
      local one = ddprt.nn.parameter(ddprt.zeros { 1, 1 })
      return { (2 * one):shape(), (one - 2):shape() }
    end, device)[1]
    assert.are.same({ { 1, 1 }, { 1, 1 } }, shapes)
  end)

  it("refuses a value that was computed from parameters before the forward function", function()
    local found = process.ranks(1, function(ddprt)
      local model = ddprt.nn.module { p = ddprt.nn.parameter(ddprt.tensor { 3 }), forward = print }
      local early, found = (model.p * 2):view(1), {}
      found.loss = select(
        2,
        pcall(ddprt.nn.gradients, model, function()
          return early
        end)
      )
      found.factor = select(
        2,
        pcall(ddprt.nn.gradients, model, function()
          return model.p * early
        end)
      )
      found.constant = ddprt.nn
        .gradients(model, function()
          return model.p * early:tensor()
        end).p
        :item()
      return found
    end, device)[1]
    expect.mentions(found.loss, "outside the step's forward function")
    expect.mentions(found.factor, "outside the step's forward function")
    assert.are.equal(6, found.constant)
  end)

  it("leaves a step's gradients alone when a hook asks for others in the middle of backward", function()
    local found = process.ranks(1, function(ddprt)
      local nn, asked = ddprt.nn, nil
      local a, b = nn.parameter(ddprt.tensor { 1 }), nn.parameter(ddprt.tensor { 2 })
      local model = nn.module { a = a, b = b, forward = print }
      local function hook()
        asked = nn.gradients(model, function()
          return (a + b) * 100
        end).a
          :item()
      end
      local trainer =
        ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, hook = hook, bucket_of = tostring }
      trainer:step(function()
        return a * 3 * b + a
      end)
      return { asked, a:item(), b:item() }
    end, device)[1]
    assert.are.same({ 100, 1 - 7, 2 - 3 }, found)
  end)

  it("refuses a step inside a step, and one by a trainer whose model another has taken", function()
    local found = process.ranks(1, function(ddprt)
      local model = ddprt.nn.linear(1, 1)
      local job = { model = model, optimizer = ddprt.optim.sgd { lr = 1 } }
      local earlier, later = ddprt.trainer(job), ddprt.trainer(job)
      local function forward()
        return model.bias:sum()
      end
      local found = { taken = select(2, pcall(earlier.step, earlier, forward)) }
      later:step(function()
        found.nested = select(2, pcall(later.step, later, forward))
        return forward()
      end)
      return found
    end, device)[1]
    expect.mentions(found.taken, "a later trainer has taken over the parameter 'weight'")
    expect.mentions(found.nested, "inside a forward function")
  end)

  it("evaluates with no accuracy under a loss whose whole labels are no classes", function()
    local result = process.ranks(1, function(ddprt)
      local function loss(output, labels)
        return (output * 0):sum() + labels:sum()
      end
      local trainer =
        ddprt.trainer { model = ddprt.nn.linear(2, 2), optimizer = ddprt.optim.sgd { lr = 1 }, loss = loss }
      return trainer:evaluate(ddprt.data.dataset(ddprt.zeros { 2, 2 }, ddprt.tensor({ -1, 7 }, { dtype = "i32" })))
    end, device)[1]
    assert.are.same({ test_loss = 6 }, result)
  end)

  it("gives the loss by its definition, for logits that overflow exp too", function()
    local losses = process.ranks(1, function(ddprt)
      local labels = ddprt.tensor({ 2, 0 }, { dtype = "i64" })
      return {
        ddprt.nn.cross_entropy(ddprt.tensor { { 1, 2, 3 }, { 0, 0, 0 } }, labels):item(),
        ddprt.nn.cross_entropy(ddprt.tensor { { 1000, 0, 990 }, { 500, -500, 0 } }, labels):item(),
      }
    end, device)[1]
    local first = math.log(math.exp(1) + math.exp(2) + math.exp(3)) - 3
    expect.near({ (first + math.log(3)) / 2, (10 + math.log(1 + math.exp(-10))) / 2 }, losses, 1e-6)
  end)

  it("averages the cross-entropy over the labels that are not ignored, and gives 0 if there is none", function()
    local found = process.ranks(1, function(ddprt)
      local nn, by_name = ddprt.nn, {}
      local model = nn.module {
        logits = nn.parameter(ddprt.tensor { { { 1, 2, 3 }, { 9, 0, 0 } }, { { 0, 0, 0 }, { 0, 1 / 0, 0 } } }),
        forward = function(self)
          return self.logits
        end,
      }
      for name, given in pairs {
        plain = { { { 2, -100 }, { 0, -100 } } },
        smooth = { { { 2, 1 }, { 0, 1 } }, { ignore_index = 1, label_smoothing = 0.3 } },
        none = { { { -100, -100 }, { -100, -100 } } },
      } do
        local function forward()
          return nn.cross_entropy(model.logits, ddprt.tensor(given[1], { dtype = "i64" }), given[2])
        end
        by_name[name] = { forward():item(), unpack(nn.gradients(model, forward).logits:view(-1):totable()) }
      end
      by_name.empty = nn.cross_entropy(ddprt.zeros { 0, 3 }, ddprt.zeros(0, { dtype = "i32" })):item()
      return by_name
    end, device)[1]
    local total = math.exp(1) + math.exp(2) + math.exp(3)
    local a, b, c = math.exp(1) / total / 2, math.exp(2) / total / 2, math.exp(3) / total / 2
    local loss = (math.log(total) - 3 + math.log(3)) / 2
    expect.near({ loss, a, b, c - 0.5, 0, 0, 0, 1 / 6 - 0.5, 1 / 6, 1 / 6, 0, 0, 0 }, found.plain, 1e-6)
    local slopes = { a - 0.05, b - 0.05, c - 0.4, 0, 0, 0, 1 / 6 - 0.4, 1 / 6 - 0.05, 1 / 6 - 0.05, 0, 0, 0 }
    expect.near({ loss + (0.1 * 2 + 0.1 * 1) / 2, unpack(slopes) }, found.smooth, 1e-6)
    assert.are.same({ 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }, found.none)
    assert.are.equal(0, found.empty)
  end)

  it("refuses a label of -100 if another is ignored, and options out of range", function()
    local messages = process.ranks(1, function(ddprt)
      local labels, messages = ddprt.tensor({ -100 }, { dtype = "i32" }), {}
      for index, options in ipairs { { ignore_index = 0 }, { label_smoothing = 10 }, { ignore = 0 } } do
        messages[index] = select(
          2,
          pcall(function()
            ddprt.nn.cross_entropy(ddprt.zeros { 1, 3 }, labels, options):item()
          end)
        )
      end
      return messages
    end, device)[1]
    assert.matches("label -100 is out of range: the model has 3 classes", messages[1], 1, true)
    assert.matches("label_smoothing must be a number from 0 to 1, not 10", messages[2], 1, true)
    assert.matches("there is no option 'ignore'", messages[3], 1, true)
  end)
end)

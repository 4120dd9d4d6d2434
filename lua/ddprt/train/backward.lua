--- A step's forward and backward passes.
local generator = require "ddprt.ffi.generator"
local spans = require "ddprt.ffi.spans"
local tape = require "ddprt.nn.tape"

--- `weight` stands for its samples, and counts where its loss does not say what it is the mean of.
---@alias ddprt.MicroBatch { forward: (fun(index: integer): ddprt.Value), weight: number }

local function do_nothing() end

--- Adds a micro-batch to `run.loss`. Returns the sum over the terms so far, or on a GPU a function that waits for it.
---@param engine ddprt.Engine
---@param sum any
---@param loss ddprt.Tensor
---@param terms number
---@param count number of the terms so far
---@return any
local function add_loss(engine, sum, loss, terms, count)
  local guard = engine.context.guard
  if not guard then
    sum = (sum or 0) + terms * loss:item()
    engine.run.loss = sum / count
    return sum
  end
  local mean, known = guard.readout:read(loss), nil
  local function new_sum()
    known = known or terms * mean() + (sum and sum() or 0) -- the newest first, so that it waits once
    return known
  end
  function engine.loss_of()
    return new_sum() / count
  end
  rawset(engine.run, "loss", nil)
  return new_sum
end

--- Fills the buckets with the gradient of the mean over all the micro-batches' terms, and sets `run.loss` to that mean.
--- Hooks start in the last one's backward. Returns the count of the terms.
---@param stepper ddprt.Stepper
---@param placed ddprt.Placement
---@param micro_batches ddprt.MicroBatch[]
---@param seed integer
---@param scaling ddprt.ScaleState which the last step may change until it has settled
---@return number
return function(stepper, placed, micro_batches, seed, scaling)
  local engine = stepper.engine
  local run, unfilled, unused = engine.run, {}, {}
  for _, parameter in ipairs(placed.trained) do
    unused[parameter.name] = true
  end
  run.loss = 0
  if #micro_batches == 0 then
    stepper:catch_up()
    engine:set_contribution(0, unused)
  end
  for index, tensors in ipairs(engine.tensors) do
    unfilled[index] = #tensors.names
    if #micro_batches == 0 then
      tensors.buffer:fill(0)
      engine:bucket_ready(index)
    end
  end
  -- The total is known only after the last forward pass. Until then, each micro-batch is taken to be like the first.
  local count, expected, loss_sum = 0, nil, nil
  local function on_complete(parameter)
    local index = placed.bucket_of[parameter]
    unfilled[index] = unfilled[index] - 1
    if unfilled[index] > 0 then return end
    local factor = (expected and expected / count or 1) / scaling.scale
    engine:bucket_ready(index, math.abs(factor - 1) > 1e-12 and factor or 1)
  end
  local function on_pause()
    engine:advance()
  end
  for index, batch in ipairs(micro_batches) do
    local is_last, started = index == #micro_batches, spans.now()
    local function on_loss(loss, terms, is_source)
      if index == 1 then stepper:catch_up() end
      terms = terms or batch.weight
      if terms > 0 then
        if expected and terms * #micro_batches > 2 * expected then -- or its backward would start too large for fp16
          for _, tensors in ipairs(engine.tensors) do
            tensors.buffer:mul(expected / (terms * #micro_batches))
          end
          expected = nil
        end
        count, expected = count + terms, expected or terms * #micro_batches
        loss_sum = add_loss(engine, loss_sum, loss, terms, count)
        for _, parameter in ipairs(placed.trained) do
          if is_source[parameter.value] then unused[parameter.name] = nil end
        end
      end
      spans.add("forward", 0, started)
      started = spans.now()
      if is_last then engine:set_contribution(count, unused) end
      return terms > 0 and scaling.scale * terms / expected or 0
    end
    tape.differentiate(placed.values, batch.forward, {
      on_loss = on_loss,
      on_complete = is_last and on_complete or do_nothing,
      on_pause = is_last and on_pause or do_nothing,
    }, { index = index, accumulates = index > 1, key = generator.key_of(seed, "forward", run.step, index) })
    spans.add("backward", 0, started)
  end
  return count
end

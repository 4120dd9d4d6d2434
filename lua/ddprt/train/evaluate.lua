--- Evaluation on a test set. Each sample is on exactly one rank, so nothing is padded or counted twice.
local comm = require "ddprt.ffi.comm"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local value = require "ddprt.nn.value"
local values = require "ddprt.ffi.values"

local evaluate = {}

--- Sums over samples. `hits` is NaN where the model is not a classifier.
---@alias ddprt.TestSums { count: integer, hits: number, loss: number }

local BATCH_SIZE = 256

---@param output any
---@param labels ddprt.Tensor
---@return number
local function hits_of(output, labels)
  local logits = value.is(output) and value.data(output)
  if not logits or #logits:shape() ~= 2 or #labels:shape() ~= 1 or tensor.is_float(labels) or logits:shape(2) < 2 then
    return 0 / 0
  end
  -- A loss of the user's own may take whole numbers that are no classes.
  if labels:numel() ~= logits:shape(1) or labels:min() < 0 or labels:max() >= logits:shape(2) then return 0 / 0 end
  return select(3, training.cross_entropy(logits, labels)):sum()
end

--- This rank's part. It communicates nothing.
---@param job ddprt.Job
---@param test ddprt.Dataset
---@return ddprt.TestSums
function evaluate.own_part(job, test)
  local world, sums = comm.world(), { count = 0, hits = 0, loss = 0 }
  local stop = math.floor(test.count * (world.rank + 1) / world.size)
  for first = math.floor(test.count * world.rank / world.size), stop - 1, BATCH_SIZE do
    local positions = {}
    for position = first, math.min(first + BATCH_SIZE, stop) - 1 do
      positions[#positions + 1] = position
    end
    local inputs, labels = test:batch(values.from_lists(positions, "i32", "cpu"))
    tape.without_gradients(function()
      local output = job.model(inputs)
      sums.count, sums.hits = sums.count + #positions, sums.hits + hits_of(output, labels)
      sums.loss = sums.loss + #positions * value.of("the loss", job.loss(output, labels)):item()
    end)
    inputs:close()
  end
  return sums
end

--- The accuracy, if the model is a classifier, and the mean loss.
---@param count integer
---@param hits number
---@param loss number
---@return { test_accuracy: number?, test_loss: number }
function evaluate.result(count, hits, loss)
  return { test_accuracy = hits == hits and hits / count or nil, test_loss = loss / count }
end

--- Every rank calls it, and gets the same result.
---@param job ddprt.Job
---@param test ddprt.Dataset
---@return { test_accuracy: number?, test_loss: number }
function evaluate.all(job, test)
  local own = evaluate.own_part(job, test)
  local sums = values.from_lists({ own.count, own.hits, own.loss }, "f64", "cpu")
  return evaluate.result(unpack(comm.overhead_allreduce(comm.world(), "the evaluation", sums, "sum"):totable()))
end

return evaluate

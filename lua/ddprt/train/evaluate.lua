--- Evaluation on a test set. Each sample is on exactly one rank, so nothing is padded or counted twice.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local ffi_job = require "ddprt.ffi.job"
local nn = require "ddprt.nn"
local source = require "ddprt.data.source"
local storage = require "ddprt.ffi.storage"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local value = require "ddprt.nn.value"
local values = require "ddprt.ffi.values"

local evaluate = {}

--- `loss` is a sum over `count` terms, and `hits` over `labels`. That is NaN where the model is not a classifier.
---@class ddprt.TestSums
---@field count number
---@field loss number
---@field labels number
---@field hits number
---@field cross_entropy number of the labels, whatever the job's loss is
---@field other_batches integer 0 if all labels are the next tokens of their inputs

---@alias ddprt.TestResult { test_accuracy: number?, test_loss: number, test_perplexity: number? }

--- For a job without a `batch_size`. Otherwise batches are as large as in training, which keeps as much for backward.
local BATCH_SIZE = 32
local IGNORED = training.IGNORE_INDEX
local SUSPICIOUSLY_MANY = 10000
local ENDLESS = "ddprt: warning: %s: the test function has given %d batches; it must return nothing after its last\n"

--- The last size of an output that could be logits.
---@param output any
---@return integer?
local function classes_of(output)
  local shape = value.is(output) and output:shape() or {}
  return #shape >= 2 and shape[#shape] or nil
end

--- A label that is no class, if there is one.
---@param labels ddprt.Tensor
---@param classes integer
---@param ignored integer
---@return integer?
local function stray_label(labels, classes, ignored)
  if labels:numel() == 0 or labels:min() >= 0 and labels:max() < classes then return nil end
  local wide = labels:to "i64"
  local is_counted = wide:ne(ignored)
  local least, most = wide:where(is_counted, 0):min(), wide:max()
  wide:close()
  is_counted:close()
  return least < 0 and least or most >= classes and most or nil
end

--- Raises now for a label that the default loss would refuse when its batch came, which could be after hours.
---@param job ddprt.Job
---@param output any the model's
function evaluate.expect_classes(job, output)
  local classes = job.loss == nn.cross_entropy and classes_of(output)
  if not classes then return end
  for _, set in ipairs { job.data.train, job.data.test } do
    if dataset.kind.test(set) and set._windows then set._windows:scan(classes) end
    local is_whole = dataset.kind.test(set) and set._labels and not tensor.is_float(set._labels)
    local label = is_whole and (set.classes or math.huge) > classes and stray_label(set._labels, classes, IGNORED)
    if label then blame.raise("label %d is out of range: the model has %d classes", label, classes) end
  end
end

--- How many of the labels that are not ignored are right, how many there are, and their cross-entropy.
---@param output any
---@param labels ddprt.Tensor
---@param ignored integer
---@return number hits
---@return number count
---@return number cross_entropy
local function hits_of(output, labels, ignored)
  local classes = classes_of(output)
  if not classes or classes < 2 or tensor.is_float(labels) then return 0 / 0, 0, 0 end
  -- A loss of the user's own may take whole numbers that are no classes.
  local logits = value.data(output)
  if labels:numel() * classes ~= logits:numel() or stray_label(labels, classes, ignored) then return 0 / 0, 0, 0 end
  local whole = storage.is_contiguous(logits) and logits:view() or logits:clone()
  local rows = whole:view(-1, classes)
  local losses, gradient, hits, counted = training.cross_entropy(rows, labels, { ignore_index = ignored })
  local right, count, cross_entropy = hits:sum(), counted:item(), losses:sum()
  for _, temporary in ipairs { whole, rows, losses, gradient, hits, counted } do
    temporary:close()
  end
  return right, count, cross_entropy
end

--- Whether each label that is not ignored is the input that comes after it.
---@param inputs ddprt.Tensor
---@param labels ddprt.Tensor
---@param ignored integer
---@return boolean
local function are_next_tokens(inputs, labels, ignored)
  local shape = inputs:shape()
  if tensor.is_float(inputs) or tensor.is_float(labels) or #shape ~= 2 or shape[2] < 2 then return false end
  if tensor.show_shape(labels:shape()) ~= tensor.show_shape(shape) then return false end
  local later, earlier = inputs:narrow(2, 1, shape[2] - 1), labels:narrow(2, 0, shape[2] - 1)
  local coming, given = later:to "i64", earlier:to "i64"
  local is_counted, differs = given:ne(ignored), given:ne(coming)
  local strays = differs:where(is_counted, 0)
  local are_next = strays:max() == 0
  for _, temporary in ipairs { later, earlier, coming, given, is_counted, differs, strays } do
    temporary:close()
  end
  return are_next
end

--- An iterator over this rank's batches of a data set.
---@param set ddprt.Dataset
---@param batch_size integer
---@return fun(): ddprt.Tensor?, ddprt.Tensor?
local function batches_of_dataset(set, batch_size)
  local world, first, stop = comm.world(), 0, set.count
  if not set._is_own then
    first, stop = math.floor(stop * world.rank / world.size), math.floor(stop * (world.rank + 1) / world.size)
  end
  return function()
    if first == stop then return nil end
    local count = math.min(batch_size, stop - first)
    first = first + count
    return dataset.range(set, first - count, count)
  end
end

---@param give ddprt.BatchSource
---@param batch_size integer?
---@return fun(): ddprt.Tensor?, ddprt.Tensor?
local function batches_of_function(give, batch_size)
  local index, state = 0, {}
  return function()
    if index == SUSPICIOUSLY_MANY then io.stderr:write(ENDLESS:format(blame.origin(give) or "data", index)) end
    index = index + 1
    return source.ask(give, { index = index, batch_size = batch_size, state = state })
  end
end

--- This rank's part. It communicates nothing.
---@param job ddprt.Job
---@param test ddprt.Dataset|ddprt.BatchSource
---@return ddprt.TestSums
function evaluate.own_part(job, test)
  local sums = { count = 0, loss = 0, labels = 0, hits = 0, cross_entropy = 0, other_batches = 0 }
  local batches = type(test) == "function" and batches_of_function(test, job.batch_size)
    or batches_of_dataset(test --[[@as ddprt.Dataset]], job.batch_size or BATCH_SIZE)
  for inputs, labels in batches do
    local count = inputs:shape(1)
    tape.without_gradients(function()
      if count == 0 then return end
      local output = job.model(inputs)
      local loss = value.of("the loss", job.loss(output, labels))
      local terms, ignored = tape.terms_of(loss)
      local hits, counted, cross_entropy = hits_of(output, labels, ignored or IGNORED)
      sums.cross_entropy = sums.cross_entropy + cross_entropy
      if sums.other_batches == 0 and not are_next_tokens(inputs, labels, ignored or IGNORED) then
        sums.other_batches = 1
      end
      terms, sums.hits, sums.labels = terms or count, sums.hits + hits, sums.labels + counted
      if terms > 0 then
        sums.count, sums.loss = sums.count + terms, sums.loss + terms * loss:item()
      end
    end)
    inputs:close()
    labels:close()
    ffi_job.note_progress()
  end
  return sums
end

--- The accuracy, if the model is a classifier, and the mean loss.
---@param count number
---@param hits number
---@param loss number
---@param labels number
---@return ddprt.TestResult
function evaluate.result(count, hits, loss, labels)
  local accuracy = hits / labels
  return { test_accuracy = accuracy == accuracy and accuracy or nil, test_loss = loss / count }
end

--- A job is a language model if it says so, or if its loss is the cross-entropy of the next tokens.
---@param job ddprt.Job
---@param test_loss number
---@param cross_entropy number a mean; NaN if the model's outputs are no logits of the labels
---@param predicts_next boolean
---@return number?
local function perplexity_of(job, test_loss, cross_entropy, predicts_next)
  local is_plain = math.abs(cross_entropy - test_loss) <= 1e-4 * test_loss -- they are summed in different orders
  if job.language_model == false or not (job.language_model or predicts_next and is_plain) then return nil end
  return math.exp((is_plain or cross_entropy ~= cross_entropy) and test_loss or cross_entropy)
end

--- Every rank calls it, and gets the same result.
---@param job ddprt.Job
---@param test ddprt.Dataset|ddprt.BatchSource
---@return ddprt.TestResult
function evaluate.all(job, test)
  local own = evaluate.own_part(job, test)
  local parts = { own.count, own.hits, own.loss, own.labels, own.cross_entropy, own.other_batches }
  local sums = values.from_lists(parts, "f64", "cpu")
  local count, hits, loss, labels, cross_entropy, other_batches =
    unpack(comm.overhead_allreduce(comm.world(), "the evaluation", sums, "sum"):totable())
  if count == 0 then
    blame.raise_at(blame.origin(test), "the test data gave no sample on any rank, or only labels that the loss ignores")
  end
  local result = evaluate.result(count, hits, loss, labels)
  result.test_perplexity = perplexity_of(job, result.test_loss, cross_entropy / labels, other_batches == 0)
  return result
end

return evaluate

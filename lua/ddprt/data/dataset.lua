--- Samples and their labels, along the first dimension of two tensors, or as windows of token files.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local crop_and_flip = require "ddprt.ffi.augment"
local device = require "ddprt.ffi.device"
local generator = require "ddprt.ffi.generator"
local pairs = require "ddprt.base.pairs"
local read_array = require "ddprt.data.array"
local storage = require "ddprt.ffi.storage"
local streams = require "ddprt.ffi.streams"
local tensor = require "ddprt.ffi.tensor"
local training = require "ddprt.ffi.training"
local values = require "ddprt.ffi.values"

local dataset = {}

---@alias ddprt.Augment boolean|{ crop: integer?, flip: boolean? }

---@class ddprt.Dataset
---@field count integer
---@field shape integer[] of one sample, as it is stored
---@field classes any their number, or false
---@field class_names string[]|false
---@field class_counts integer[]|false of a rank's skewed part
---@field columns string[]|false the names of a CSV's features
---@field mean ddprt.Tensor|false what normalising subtracts
---@field deviation ddprt.Tensor|false and what it divides by
---@field _inputs ddprt.Tensor
---@field _labels ddprt.Tensor
---@field _windows ddprt.TokenWindows|false which take the place of those two
---@field _rows ddprt.Tensor|false which of them are its samples, if not all
---@field _dtype ddprt.Dtype|false of a batch's inputs and labels, if not as stored
---@field _augment { crop: integer, flip: boolean }|false
---@field _transform false|fun(inputs: ddprt.Tensor): ddprt.Tensor
---@field _is_own boolean whether it is this rank's part, and other ranks have others
---@field _cut false|{ rows: ddprt.Tensor|false, count: integer, how: string } such a part's origin
local Dataset = {}
Dataset.__index = check.strict("a data set", Dataset)

dataset.kind = check.kind("a data set", function(candidate)
  return getmetatable(candidate) == Dataset
end)
dataset.or_function = check.either(dataset.kind, check.callable)
dataset.augment_option = { kind = check.either(check.boolean, check.table), default = false }

local CROP = check.whole_between(0, 2 ^ 20, "a number of pixels")
local AUGMENT = { crop = { kind = CROP, default = 0 }, flip = { kind = check.boolean, default = false } }
local USUAL_AUGMENT, MOST_CHANNELS = { crop = 4, flip = true }, 4

---@param given ddprt.Augment
---@param shape integer[] of one sample
---@return table|false
local function augment_of(given, shape)
  if not given then return false end
  local chosen = given == true and USUAL_AUGMENT or check.options("augment", given, AUGMENT)
  local described = tensor.show_shape(shape)
  if #shape ~= 2 and #shape ~= 3 then
    blame.raise("augment needs images of [height, width] or [channels, height, width], not %s", described)
  end
  if #shape == 3 and shape[3] <= MOST_CHANNELS and shape[1] > MOST_CHANNELS then
    blame.raise("augment needs the channels first, but an image is %s: pass inputs:permute(1, 4, 2, 3)", described)
  end
  if chosen.crop >= math.min(shape[#shape - 1], shape[#shape]) then
    blame.raise("augment: crop is the padding on each side, and %d could leave nothing of %s", chosen.crop, described)
  end
  return chosen
end

--- Returns the labels as whole numbers, or raises for the first that is no class, unless the loss ignores it.
---@param labels ddprt.Tensor
---@param classes integer
---@param name string where they come from
---@return ddprt.Tensor
function dataset.as_classes(labels, classes, name)
  local whole = tensor.is_float(labels) and labels:to "i32" or labels
  if whole:min() >= 0 and whole:max() < classes and (whole == labels or whole:to("f32"):ne(labels):max() == 0) then
    return whole
  end
  local flat = labels:to("f32"):view(-1)
  local is_wrong = flat:clone():floor():clamp(0, classes - 1):ne(flat):mul(flat:ne(training.IGNORE_INDEX))
  if is_wrong:max() == 0 then return whole end
  local first = is_wrong:nonzero():narrow(1, 0, 1)
  local sample = math.floor(first:item() * labels:shape(1) / labels:numel())
  local format = "%s has the label %.9g at sample %d, but the classes are 0 to %d"
  return blame.raise(format, name, flat:gather(first):item(), sample, classes - 1) --[[@as any]]
end

--- The shape of a tensor or of a file's array, and a function that gives it, contiguous.
---@param given ddprt.Tensor|string
---@return integer[]
---@return fun(): ddprt.Tensor
local function open(given)
  if type(given) == "string" then return read_array.open(given) end
  return given:shape(), function()
    return storage.is_contiguous(given) and given or given:clone()
  end
end

---@type any
local BLANK = {
  class_names = false,
  class_counts = false,
  columns = false,
  mean = false,
  deviation = false,
  _inputs = false,
  _labels = false,
  _windows = false,
  _rows = false,
  _dtype = false,
  _augment = false,
  _transform = false,
  _is_own = false,
  _cut = false,
}

local SAMPLES = check.either(tensor.kind, check.kind("a file's path", check.string.test))
local OPTIONS = {
  transform = { kind = check.callable, default = false },
  augment = dataset.augment_option,
  classes = { kind = check.whole_between(1, 2 ^ 24), default = false },
}

--- `transform` gets each batch of inputs, on the run's device, and returns what the model is to see.
---@param inputs ddprt.Tensor|string
---@param labels ddprt.Tensor|string
---@param options? { transform: (fun(inputs: ddprt.Tensor): ddprt.Tensor)?, augment: ddprt.Augment?, classes: integer? }
---@return ddprt.Dataset
function dataset.new(inputs, labels, options)
  local chosen = check.options("dataset", options, OPTIONS)
  local shape, load_inputs = open(check.value("dataset: the inputs", inputs, SAMPLES))
  local labels_shape, load_labels = open(check.value("dataset: the labels", labels, SAMPLES))
  local labels_name = type(labels) == "string" and labels or "the tensor of labels"
  if #shape == 0 or labels_shape[1] ~= shape[1] or tensor.count_of(shape) * tensor.count_of(labels_shape) == 0 then
    blame.raise(
      "dataset: %s has shape %s and %s has shape %s, but they must have the same first dimension, and not be empty",
      type(inputs) == "string" and inputs or "the tensor of inputs",
      tensor.show_shape(shape),
      labels_name,
      tensor.show_shape(labels_shape)
    )
  end
  local count = table.remove(shape, 1)
  local augment = augment_of(chosen.augment, shape)
  return dataset.with(BLANK, {
    count = count,
    shape = shape,
    classes = chosen.classes,
    _labels = chosen.classes and dataset.as_classes(load_labels(), chosen.classes, labels_name) or load_labels(),
    _inputs = load_inputs(),
    _augment = augment,
    _transform = chosen.transform,
  })
end

---@param windows ddprt.TokenWindows
---@return ddprt.Dataset
function dataset.of_windows(windows)
  local fields =
    { count = windows.count, shape = { windows.context }, classes = windows.vocabulary, _windows = windows }
  return dataset.with(BLANK, fields)
end

--- Another data set on the same tensors.
---@param self ddprt.Dataset
---@param changes table
---@return ddprt.Dataset
function dataset.with(self, changes)
  for name, field in pairs(self) do
    if changes[name] == nil then changes[name] = field end
  end
  return setmetatable(changes, Dataset)
end

--- The samples at `positions`, which are on the CPU.
---@param self ddprt.Dataset
---@param positions ddprt.Tensor
---@return ddprt.Dataset
function dataset.subset(self, positions)
  local rows = self._rows and self._rows:gather(positions) or positions
  return dataset.with(self, { count = positions:numel(), _rows = rows, class_counts = false })
end

--- Returns `t` on the run's device and in this dtype. If that takes a copy, it closes `t`.
---@param t ddprt.Tensor
---@param dtype ddprt.Dtype|false
---@return ddprt.Tensor
local function onto_device(t, dtype)
  if t:device() == device.default and (dtype or t:dtype()) == t:dtype() then return t end
  local moved = tensor.empty(t:shape(), dtype or t:dtype()):copy(t)
  t:close()
  return moved
end

---@param all ddprt.Tensor
---@param rows ddprt.Tensor
---@return ddprt.Tensor
local function gather(all, rows)
  arrays.expect_unchanged(all)
  local beside = rows:device() == all:device() and rows:view() or rows:to(all:device())
  local gathered = all:gather(beside, { dim = 1 })
  beside:close()
  return gathered
end

--- All its labels, on the CPU.
---@param self ddprt.Dataset
---@return ddprt.Tensor
function dataset.labels(self)
  return (self._rows and gather(self._labels, self._rows) or self._labels):to "cpu"
end

---@param transform fun(inputs: ddprt.Tensor): ddprt.Tensor
---@param inputs ddprt.Tensor
---@return ddprt.Tensor
local function transformed(transform, inputs)
  local outer = blame.fallback
  blame.fallback = blame.origin(transform) or outer
  local result = transform(inputs)
  blame.fallback = outer
  if not tensor.is(result) then
    blame.raise_at(blame.origin(transform), "transform must return a tensor, not %s", check.show(result))
  end
  if result ~= inputs then inputs:close() end
  return result
end

---@param self ddprt.Dataset
---@param inputs ddprt.Tensor
---@return ddprt.Tensor
local function normalized(self, inputs)
  inputs = onto_device(inputs, "f32")
  local mean, deviation = self.mean:expand(inputs:shape()), self.deviation:expand(inputs:shape())
  inputs:sub(mean):div(deviation)
  mean:close()
  deviation:close()
  return inputs
end

--- Whole labels are picked on the host, so that a loss can count them without waiting for the device.
local on_host = streams.remembering(function(labels)
  return labels:device() ~= "cpu" and not tensor.is_float(labels) and labels:to "cpu" or nil
end)

local BATCH = { epoch = { kind = check.count } }

--- New tensors of the samples at `positions`, on the run's device. With an epoch it is a training batch, and augmented.
---@param positions ddprt.Tensor
---@param options? { epoch: integer? }
---@return ddprt.Tensor inputs
---@return ddprt.Tensor labels
function Dataset:batch(positions, options)
  if #check.value("batch: the positions", positions, tensor.kind):shape() ~= 1 then
    blame.raise("batch: the positions must be a vector, not of shape %s", tensor.show_shape(positions:shape()))
  end
  local epoch = options and check.options("batch", options, BATCH).epoch
  local rows = self._rows and gather(self._rows, positions) or positions:view()
  if self._windows then
    local inputs, labels = self._windows:batch(rows)
    rows:close()
    return inputs, labels
  end
  local inputs = onto_device(gather(self._inputs, rows), self._dtype)
  local all_labels = rows:device() == "cpu" and on_host(self._labels) or self._labels
  local labels = onto_device(gather(all_labels, rows), self._dtype)
  if epoch and self._augment then
    local whole = inputs
    rows = onto_device(rows, false)
    inputs = crop_and_flip(whole, rows, self._augment, generator.key_of(generator.use_seed(), "augment"), epoch)
    whole:close()
  end
  rows:close()
  if self._transform then inputs = transformed(self._transform, inputs) end
  return self.mean and normalized(self, inputs) or inputs, labels
end

--- A batch of consecutive samples, not augmented.
---@param self ddprt.Dataset
---@param first integer
---@param count integer
---@return ddprt.Tensor inputs
---@return ddprt.Tensor labels
function dataset.range(self, first, count)
  local positions = {}
  for index = 1, count do
    positions[index] = first + index - 1
  end
  return self:batch(values.from_lists(positions, "i32", "cpu"))
end

return dataset

--- CIFAR-10 (Krizhevsky, 2009), from its binary files: each record is a label's byte and three planes of 32 x 32.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local files = require "ddprt.ffi.files"
local find = require "ddprt.data.find"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local REMEDY =
  "give cifar10 the `folder` into which cifar-10-binary.tar.gz was unpacked; the Python version will not do"
local PIXELS, RECORD, USUAL_RECORDS = 3 * 32 * 32, 3 * 32 * 32 + 1, 10000
local NAMES = { "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck" }
local MEAN, DEVIATION = { 0.4914, 0.4822, 0.4465 }, { 0.2470, 0.2435, 0.2616 }
local TRAIN = { "data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin", "data_batch_5.bin" }

---@param folder string
---@param names string[]
---@return { path: string, count: integer }[]
local function measure(folder, names)
  local parts = {}
  for index, name in ipairs(names) do
    local path = find(folder, name, REMEDY)
    local nbytes = arrays.content_nbytes(path, USUAL_RECORDS * RECORD)
    if nbytes == 0 or nbytes % RECORD ~= 0 then
      blame.raise("%s is cut short, or is not CIFAR-10: its %d bytes are no whole records of %d", path, nbytes, RECORD)
    end
    parts[index] = { path = path, count = nbytes / RECORD }
  end
  return parts
end

---@param shares number[] of 255, for each channel
---@return ddprt.Tensor
local function per_channel(shares)
  return values.tensor(shares):mul(255):view(3, 1, 1)
end

---@param parts { path: string, count: integer }[]
---@param augment ddprt.Augment
---@return ddprt.Dataset
local function load(parts, augment)
  local count, done = 0, 0
  for _, part in ipairs(parts) do
    count = count + part.count
  end
  local images, labels = tensor.empty({ count, PIXELS }, "u8", "cpu"), tensor.empty(count, "i32", "cpu")
  for _, part in ipairs(parts) do
    local bytes = arrays.bytes(part.path, part.count * RECORD)
    local records = bytes:view(part.count, RECORD)
    labels:narrow(1, done, part.count):copy(dataset.as_classes(records:narrow(2, 0, 1), #NAMES, part.path))
    images:narrow(1, done, part.count):copy(records:narrow(2, 1, PIXELS))
    done = done + part.count
    bytes:close()
    records:close()
    collectgarbage() -- frees the views, and with them the file's pages
  end
  local set = dataset.new(images:view(count, 3, 32, 32), labels, { augment = augment, classes = #NAMES })
  set.class_names, set.mean, set.deviation = { unpack(NAMES) }, per_channel(MEAN), per_channel(DEVIATION)
  return set
end

--- Batches are f32 of shape [samples, 3, 32, 32], with mean 0 and deviation 1 in each channel.
---@param options? { folder: string?, augment: ddprt.Augment? }
---@return ddprt.Datasets
return function(options)
  local chosen = check.options("cifar10", options, {
    folder = { kind = check.string, default = os.getenv "DDPRT_CIFAR10" },
    augment = dataset.augment_option,
  })
  if not chosen.folder then blame.raise("there is no $DDPRT_CIFAR10: %s", REMEDY) end
  local unpacked = chosen.folder .. "/cifar-10-batches-bin"
  local folder = files.exists(unpacked) and unpacked or chosen.folder
  local train, test = measure(folder, TRAIN), measure(folder, { "test_batch.bin" })
  return { train = load(train, chosen.augment), test = load(test, false) }
end

--- Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): 60,000 + 10,000 grey images of clothes, 28 x 28, in 10 classes.
local array = require "ddprt.data.array"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local find = require "ddprt.data.find"
local tensor = require "ddprt.ffi.tensor"

local DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
local REMEDY = "install the package dataset-fashion-mnist, or give fashion_mnist the `folder` with the four IDX files"
local MEAN, DEVIATION, CLASSES = 0.286, 0.353, 10

--- Images stay bytes until they are in a batch, which keeps a rank's memory small.
---@param images ddprt.Tensor
---@return ddprt.Tensor
local function normalize(images)
  return images:to("f32"):div(255):sub(MEAN):div(DEVIATION)
end

---@param folder string
---@param split string
---@param augment ddprt.Augment
---@return ddprt.Dataset
local function load(folder, split, augment)
  local images_path = find(folder, split .. "-images-idx3-ubyte", REMEDY)
  local labels_path = find(folder, split .. "-labels-idx1-ubyte", REMEDY)
  local shape, read_images = array.open(images_path)
  local labels_shape, read_labels = array.open(labels_path)
  if #shape ~= 3 or tensor.count_of(shape) == 0 then
    blame.raise("%s must hold images, but has shape %s", images_path, tensor.show_shape(shape))
  end
  if #labels_shape ~= 1 or labels_shape[1] ~= shape[1] then
    local format = "%s has %d images, but %s has shape %s"
    blame.raise(format, images_path, shape[1], labels_path, tensor.show_shape(labels_shape))
  end
  local labels = dataset.as_classes(read_labels(), CLASSES, labels_path):to "i32"
  local images = read_images():view(shape[1], 1, shape[2], shape[3])
  return dataset.new(images, labels, { transform = normalize, augment = augment, classes = CLASSES })
end

--- Batches are f32 of shape [samples, 1, 28, 28], with mean 0 and deviation 1.
---@param options? { folder: string?, augment: ddprt.Augment? }
---@return ddprt.Datasets
return function(options)
  local chosen = check.options("fashion_mnist", options, {
    folder = { kind = check.string, default = os.getenv "DDPRT_FASHION_MNIST" or DEBIAN_FOLDER },
    augment = dataset.augment_option,
  })
  return { train = load(chosen.folder, "train", chosen.augment), test = load(chosen.folder, "t10k", false) }
end

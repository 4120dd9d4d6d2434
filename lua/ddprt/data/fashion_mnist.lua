--- Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017): 60,000 + 10,000 grey images of clothes, 28 x 28, in 10 classes.
local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local dataset = require "ddprt.data.dataset"
local files = require "ddprt.ffi.files"
local read_idx = require "ddprt.data.idx"
local tensor = require "ddprt.ffi.tensor"

local DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
local MEAN, DEVIATION, CLASSES = 0.286, 0.353, 10

--- Images stay bytes until they are in a batch, which keeps a rank's memory small.
---@param images ddprt.Tensor
---@return ddprt.Tensor
local function normalize(images)
  return images:to("f32"):div(255):sub(MEAN):div(DEVIATION)
end

---@param folder string
---@param name string
---@return string
local function find(folder, name)
  for _, path in ipairs { folder .. "/" .. name, folder .. "/" .. name .. ".gz" } do
    if files.exists(path) then return path end
  end
  local remedy = "install the package dataset-fashion-mnist, or give fashion_mnist the `folder` with the four IDX files"
  return blame.raise("there is no %s or %s.gz in %s: %s", name, name, folder, remedy) --[[@as string]]
end

---@param folder string
---@param split string
---@return ddprt.Dataset
local function load(folder, split)
  local images_path, labels_path =
    find(folder, split .. "-images-idx3-ubyte"), find(folder, split .. "-labels-idx1-ubyte")
  local images, labels = read_idx(images_path), read_idx(labels_path)
  local shape = images:shape()
  if #shape ~= 3 or images:numel() == 0 then
    blame.raise("%s must hold images, but has shape %s", images_path, tensor.show_shape(shape))
  end
  if #labels:shape() ~= 1 or labels:numel() ~= shape[1] then
    blame.raise(
      "%s has %d images, but %s has shape %s",
      images_path,
      shape[1],
      labels_path,
      tensor.show_shape(labels:shape())
    )
  end
  if labels:max() >= CLASSES then
    blame.raise("%s has the label %d, but the classes are 0 to %d", labels_path, labels:max(), CLASSES - 1)
  end
  return dataset.new(images:view(shape[1], 1, shape[2], shape[3]), labels:to "i32", { transform = normalize })
end

--- Batches are f32 of shape [samples, 1, 28, 28], with mean 0 and deviation 1.
---@param options? { folder: string? }
---@return ddprt.Data
return function(options)
  local declared = { folder = { kind = check.string, default = os.getenv "DDPRT_FASHION_MNIST" or DEBIAN_FOLDER } }
  local folder = check.options("fashion_mnist", options, declared).folder
  return { train = load(folder, "train"), test = load(folder, "t10k") }
end

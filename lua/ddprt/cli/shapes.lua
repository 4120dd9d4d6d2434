--- The parameters of well-known models, in model order, for timing hooks without the model.
local shapes = {}

---@return ddprt.NamedShape[] list
---@return fun(name: string, ...: integer) add
local function new_list()
  local list = {}
  return list, function(name, ...)
    list[#list + 1] = { name = name, shape = { ... } }
  end
end

--- The CIFAR-10 ResNet-18 of the PowerSGD paper: 11,173,962 values.
---@return ddprt.NamedShape[]
function shapes.resnet18()
  local list, add = new_list()
  local function convolution(name, norm, outputs, inputs, size)
    add(name .. ".weight", outputs, inputs, size, size)
    add(norm .. ".weight", outputs)
    add(norm .. ".bias", outputs)
  end
  convolution("conv1", "bn1", 64, 3, 3)
  local width = 64
  for index, outputs in ipairs { 64, 64, 128, 128, 256, 256, 512, 512 } do
    local block = ("layer%d.%d."):format(math.ceil(index / 2), (index - 1) % 2)
    convolution(block .. "conv1", block .. "bn1", outputs, width, 3)
    convolution(block .. "conv2", block .. "bn2", outputs, outputs, 3)
    if outputs ~= width then convolution(block .. "shortcut.0", block .. "shortcut.1", outputs, width, 1) end
    width = outputs
  end
  add("linear.weight", 10, 512)
  add("linear.bias", 10)
  return list
end

--- The smallest GPT-2, with its output tied to its embedding: 124,439,808 values.
---@return ddprt.NamedShape[]
function shapes.gpt2()
  local list, add = new_list()
  local function layer(name, outputs, inputs)
    add(name .. ".weight", outputs, inputs)
    add(name .. ".bias", outputs)
  end
  add("wte.weight", 50257, 768)
  add("wpe.weight", 1024, 768)
  for index = 0, 11 do
    local block = ("h.%d."):format(index)
    layer(block .. "ln_1", 768)
    layer(block .. "attn.c_attn", 3 * 768, 768)
    layer(block .. "attn.c_proj", 768, 768)
    layer(block .. "ln_2", 768)
    layer(block .. "mlp.c_fc", 4 * 768, 768)
    layer(block .. "mlp.c_proj", 768, 4 * 768)
  end
  layer("ln_f", 768)
  return list
end

return shapes

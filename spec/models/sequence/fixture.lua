--- What the specs share with tools/fixtures/sequence.py.
local ddprt = require "ddprt"
local open_reader = require "ddprt.safetensors.reader"
local tensor = require "ddprt.ffi.tensor"

local fixture = {}

function fixture.pattern(shape, seed)
  local list = {}
  for index = 0, tensor.count_of(shape) - 1 do
    list[index + 1] = ((index * index * 31 + index * 17 + seed * 101) % 1021 - 510.5) / 256
  end
  return ddprt.tensor(list):view(shape)
end

function fixture.classes(shape, count, seed)
  local list = fixture.pattern(shape, seed):view(-1):totable()
  for index, number in ipairs(list) do
    list[index] = math.floor((number + 2) * 256) % count
  end
  return ddprt.tensor(list, { dtype = "i32" }):view(shape)
end

--- Gives a module's parameters patterns that follow from their names.
function fixture.fill(module)
  for _, parameter in ipairs(ddprt.nn.parameters(module)) do
    local seed = ddprt.tensor({ parameter.name:byte(1, -1) }):sum()
    parameter.tensor:copy(fixture.pattern(parameter.tensor:shape(), seed)):div(4)
  end
end

--- The tensors of a file of spec/fixtures by name, as f32.
function fixture.read(name)
  local file, tensors = open_reader(("spec/fixtures/%s.safetensors"):format(name)), {}
  for key, entry in pairs(file.entries) do
    tensors[key] = ddprt.zeros(entry.shape)
    file:read(key, tensors[key])
  end
  return tensors
end

return fixture

--- A model's parameters and buffers in a safetensors file, named as in PyTorch's `state_dict`.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local header = require "ddprt.safetensors.header"
local library = require "ddprt.ffi.library"
local module = require "ddprt.nn.module"
local open_reader = require "ddprt.safetensors.reader"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"
local writer = require "ddprt.safetensors.writer"

local weights = {}

--- The files that `load` has read, by real path. A run that starts from one does not delete it.
---@type table<string, boolean>
weights.loaded = {}

local MOST_NAMED = 5
local IS_FLOAT = { f16 = true, bf16 = true, f32 = true, f64 = true }

---@param model ddprt.Module
---@return ddprt.NamedParameter[]
local function state_of(model)
  local list, buffers = module.parameters(model), module.buffers(model)
  return table.move(buffers, 1, #buffers, #list + 1, list)
end

--- Writes this rank's weights and buffers. The file appears whole or not at all.
---@param model ddprt.Module
---@param path string
function weights.save(model, path)
  check.value("nn.save: the model", model, module.kind)
  check.value("nn.save: the path", path, check.string)
  local entries = {}
  for _, held in ipairs(state_of(model)) do
    for _, name in ipairs(held.names) do
      entries[#entries + 1] = { name = name, tensor = value.data(held.value) }
    end
  end
  writer.write(path, entries, { format = "pt" })
end

---@param names string[]
---@return string
local function list_some(names)
  local shown = {}
  for index = 1, math.min(#names, MOST_NAMED) do
    shown[index] = check.show(names[index])
  end
  return table.concat(shown, ", ") .. (#names > MOST_NAMED and (" and %d more"):format(#names - MOST_NAMED) or "")
end

---@param file ddprt.TensorReader
---@param name string
---@param target ddprt.Value
local function expect_fit(file, name, target)
  local entry = file.entries[name]
  local stored, wanted = tensor.show_shape(entry.shape), tensor.show_shape(target:shape())
  if stored ~= wanted then
    blame.raise("nn.load: %s has shape %s in %s, but %s in the model", check.show(name), stored, file.path, wanted)
  end
  if entry.dtype == "bool" and target._is_buffer then
    entry.dtype = "u8" -- a mask, which a buffer holds as zeros and ones
    return
  end
  if not header.nbytes_of(entry.dtype, entry.shape) then
    blame.raise("nn.load: %s is %s in %s, which ddprt cannot read", check.show(name), entry.dtype, file.path)
  end
  local holds_floats = target._parameter ~= false or tensor.is_float(value.data(target))
  if holds_floats ~= (IS_FLOAT[entry.dtype] or false) then
    local format = "nn.load: %s is %s in %s, but the model holds %s there"
    blame.raise(format, check.show(name), entry.dtype, file.path, holds_floats and "floats" or "integers")
  end
end

--- The entry's values on the CPU, flat.
---@param file ddprt.TensorReader
---@param name string
---@param dtype string
---@return ddprt.Tensor
local function read_as(file, name, dtype)
  local values = tensor.empty(tensor.count_of(file.entries[name].shape), dtype, "cpu")
  file:read(name, values)
  return values
end

--- Raises if a stored value overflows the model's dtype. A model holds f32 and i64, so only f64 can.
---@param file ddprt.TensorReader
---@param name string
local function expect_in_range(file, name)
  if file.entries[name].dtype ~= "f64" then return end
  local stored = read_as(file, name, "f64")
  local magnitudes = stored:to("f32"):abs()
  local infinite = magnitudes:eq(math.huge):nonzero()
  for _, number in ipairs(stored:gather(infinite):totable()) do
    if math.abs(number) < math.huge then
      blame.raise("nn.load: %s has the value %g in %s, which is too large for f32", check.show(name), number, file.path)
    end
  end
  stored:close()
  magnitudes:close()
end

---@param file ddprt.TensorReader
---@param first string
---@param second string of the same shape
---@param dtype string the model's
local function expect_equal(file, first, second, dtype)
  local a, b = read_as(file, first, dtype), read_as(file, second, dtype)
  local differences = a:ne(b):where(a:eq(a), b:eq(b)):norm(0) -- a NaN matches a NaN
  a:close()
  b:close()
  if differences > 0 then
    local format = "nn.load: the model ties %s to %s, but they differ in %s"
    blame.raise(format, check.show(second), check.show(first), file.path)
  end
end

---@alias ddprt.Unmatched { missing: string[], unexpected: string[] }

--- Which of the file's tensors each value takes. It raises if one does not fit.
---@param file ddprt.TensorReader
---@param model ddprt.Module
---@return { name: string, value: ddprt.Value }[]
---@return ddprt.Unmatched
local function match(file, model)
  local sources, unmatched, is_known = {}, { missing = {}, unexpected = {} }, {}
  for _, held in ipairs(state_of(model)) do
    local source, dtype = nil, value.data(held.value):dtype()
    for _, name in ipairs(held.names) do
      is_known[name] = true
      if file.entries[name] then
        expect_fit(file, name, held.value)
        expect_in_range(file, name)
        if source then expect_equal(file, source, name, dtype) end
        source = source or name
      end
    end
    if source then
      sources[#sources + 1] = { name = source, value = held.value }
    elseif not held.names[1]:find "num_batches_tracked$" then -- older files lack it, and PyTorch does not mind
      table.insert(unmatched.missing, held.names[1])
    end
  end
  for _, name in ipairs(check.sorted_keys(file.entries)) do
    if not is_known[name] then table.insert(unmatched.unexpected, name) end
  end
  return sources, unmatched
end

---@param path string
---@param unmatched ddprt.Unmatched
local function expect_all_matched(path, unmatched)
  local problems = {}
  if #unmatched.missing > 0 then table.insert(problems, "it lacks " .. list_some(unmatched.missing)) end
  if #unmatched.unexpected > 0 then table.insert(problems, "the model has no " .. list_some(unmatched.unexpected)) end
  if #problems == 0 then return end
  local format = "nn.load: %s does not fit the model: %s. To load what matches, pass { strict = false }"
  blame.raise(format, path, table.concat(problems, "; "))
end

local LOAD = { strict = { kind = check.boolean, default = true } }

--- Fills the model from a file. Everything is checked before anything changes.
---@param model ddprt.Module
---@param path string
---@param options? { strict: boolean? } whether the file and the model must have the same names
---@return ddprt.Unmatched
function weights.load(model, path, options)
  check.value("nn.load: the model", model, module.kind)
  local is_strict = check.options("nn.load", options, LOAD).strict
  local file = open_reader(check.value("nn.load: the path", path, check.string))
  weights.loaded[library.real_path(path) or path] = true
  local sources, unmatched = match(file, model)
  if is_strict then expect_all_matched(path, unmatched) end
  if #sources == 0 then blame.raise("nn.load: no name in %s is one of the model's", path) end
  for _, source in ipairs(sources) do
    file:read(source.name, value.data(source.value))
    value.mark_loaded(source.value)
  end
  file:close()
  return unmatched
end

return weights

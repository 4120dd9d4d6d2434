--- A trace: a folder of rank0.safetensors, rank1.safetensors, ..., each with a rank's `gradients/STEP/NAME`. The
--- metadata entry `parameters` is a JSON list of the names in model order; without it they are sorted.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local json = require "ddprt.json"
local open_reader = require "ddprt.safetensors.reader"
local output = require "ddprt.output"
local tensor = require "ddprt.ffi.tensor"
local writer = require "ddprt.safetensors.writer"

local trace = {}

local RECORDED = "ddprt --record"

---@param folder string
---@param rank integer
---@return string
local function path_of(folder, rank)
  return ("%s/rank%d.safetensors"):format(folder, rank)
end

---@param folder string
---@return string[] paths of the ranks' files
local function files_in(folder)
  local paths = {}
  for _, name in ipairs(folders.list(folder)) do
    if name:find "^rank%d+%.safetensors$" then table.insert(paths, folder .. "/" .. name) end
  end
  return paths
end

---@param folder string
---@return integer
function trace.rank_count(folder)
  local count = 0
  while files.exists(path_of(folder, count)) do
    count = count + 1
  end
  for _, path in ipairs(files_in(folder)) do
    local rank = tonumber(path:match "(%d+)%.safetensors$")
    if rank > count then error(("%s is missing, though rank %d has a file"):format(path_of(folder, count), rank), 0) end
  end
  local inside = folder:gsub("/*$", "") .. "/trace"
  if count == 0 and files.exists(path_of(inside, 0)) then
    blame.raise_at(nil, "%s is not a trace: did you mean %s?", folder, inside)
  end
  if count == 0 then blame.raise_at(nil, "%s is not a trace: there is no %s", folder, path_of(folder, 0)) end
  return count
end

---@param folder string
---@return boolean
function trace.exists(folder)
  return #files_in(folder) > 0
end

--- Whether a run's `--record` is known to have written it.
---@param folder string
---@return boolean
function trace.is_recorded(folder)
  local is_open, file = pcall(open_reader, files_in(folder)[1] or path_of(folder, 0))
  if is_open then file:close() end
  return is_open and file.metadata.source == RECORDED
end

---@param folder string
function trace.remove(folder)
  for _, path in ipairs(files_in(folder)) do
    output.remove(path)
  end
  folders.remove_if_empty(folder)
end

--- Returns how many steps there are, and the set of all names.
---@param file ddprt.TensorReader
---@return integer
---@return table<string, boolean>
local function survey(file)
  local steps, names = 0, {}
  for _, key in ipairs(check.sorted_keys(file.entries)) do
    local kind, step, name = key:match "^(%l+)/([1-9]%d*)/(.+)$"
    if kind == "gradients" then
      steps, names[name] = math.max(steps, tonumber(step) or 0), true
    elseif kind ~= "weights" then -- which a replay writes beside them
      blame.raise_at(file.path, "the key %s is not gradients/STEP/NAME, with STEP counted from 1", check.show(key))
    end
  end
  if steps == 0 then blame.raise_at(file.path, "it holds no gradients") end
  return steps, names
end

---@param file ddprt.TensorReader
---@param names table<string, boolean>
---@return string[]
local function in_model_order(file, names)
  if not file.metadata.parameters then return check.sorted_keys(names) end
  local listed, seen = json.decode(file.metadata.parameters), {}
  if not json.is_array(listed) then
    blame.raise_at(file.path, "the metadata 'parameters' must be a JSON list of names")
  end
  for _, name in ipairs(listed) do
    if not names[name] or seen[name] then
      blame.raise_at(
        file.path,
        "the metadata 'parameters' lists %s, which %s",
        check.show(name),
        seen[name] and "it has listed before" or "has no gradients"
      )
    end
    seen[name] = true
  end
  for _, name in ipairs(check.sorted_keys(names)) do
    if not seen[name] then blame.raise_at(file.path, "the metadata 'parameters' leaves out %s", check.show(name)) end
  end
  return listed
end

---@class ddprt.Trace
---@field path string
---@field steps integer
---@field parameters ddprt.NamedShape[] in model order
---@field read fun(step: integer, name: string, into: ddprt.Tensor)

--- This rank's part of a trace.
---@param folder string
---@return ddprt.Trace
function trace.open(folder)
  local file = open_reader(path_of(folder, comm.world().rank))
  local steps, names = survey(file)
  local parameters = {}
  for index, name in ipairs(in_model_order(file, names)) do
    for step = 1, steps do
      local key = ("gradients/%d/%s"):format(step, name)
      local entry = file.entries[key]
      if not entry then
        blame.raise_at(file.path, "the key %s is missing, though the steps go to %.0f", check.show(key), steps)
      end
      if not entry.dtype:find "f" then
        blame.raise_at(file.path, "%s is %s, but gradients are floats", check.show(key), entry.dtype)
      end
      parameters[index] = parameters[index] or { name = name, shape = entry.shape }
      local shape, first_shape = tensor.show_shape(entry.shape), tensor.show_shape(parameters[index].shape)
      if shape ~= first_shape then
        blame.raise_at(file.path, "%s has shape %s, but step 1 has %s", check.show(key), shape, first_shape)
      end
    end
  end
  local function read(step, name, into)
    file:read(("gradients/%d/%s"):format(step, name), into)
  end
  return { path = file.path, steps = steps, parameters = parameters, read = read }
end

--- Starts this rank's file. Each step has every bucket's gradients in turn, and then, `with_weights`, their weights.
---@param folder string
---@param parameters ddprt.NamedShape[] in model order
---@param buckets ddprt.BucketTensors[]
---@param steps integer at most
---@param with_weights boolean
---@return ddprt.TensorWriter
function trace.create(folder, parameters, buckets, steps, with_weights)
  local entries, names = {}, {}
  for step = 1, steps do
    for _, kind in ipairs { "gradients", with_weights and "weights" or nil } do
      for _, bucket in ipairs(buckets) do
        for position, name in ipairs(bucket.names) do
          local values = (kind == "gradients" and bucket.gradients or bucket.parameters)[position]
          entries[#entries + 1] = { name = ("%s/%d/%s"):format(kind, step, name), tensor = values }
        end
      end
    end
  end
  for index, parameter in ipairs(parameters) do
    names[index] = parameter.name
  end
  folders.make(folder)
  local metadata = { parameters = json.encode(names), source = with_weights and "ddprt replay" or RECORDED }
  return writer.open(path_of(folder, comm.world().rank), entries, metadata)
end

return trace

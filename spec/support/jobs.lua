--- Small jobs, and the files that runs leave.
local dkjson = require "dkjson"
local ffi = require "ffi"
local process = require "spec.support.process"

local jobs = {}

local SMALL = [[
local nn = ddprt.nn
local draw = ddprt.generator("shared", 7)
local inputs = draw:normal(ddprt.zeros { 480, 12 })
local labels = select(2, inputs:narrow(2, 0, 3):topk(1, { dim = 2 })):view(-1)
return {
  model = nn.sequential { nn.linear(12, 40), nn.relu(), nn.linear(40, 3) },
  data = { train = ddprt.data.dataset(inputs, labels), test = ddprt.data.dataset(inputs, labels) },
  optimizer = ddprt.optim.sgd { lr = ddprt.args.lr or 0.1, momentum = 0.9 },
  steps = 12,
  batch_size = ddprt.args.batch or 8,
  %s
}
]]

--- The line of `jobs.small`'s file that holds its further keys.
jobs.KEYS_LINE = 11

--- The file of a job that learns which of three inputs is the largest, with further or replaced keys.
function jobs.small(keys)
  return process.file("job.lua", SMALL:format(keys or ""))
end

function jobs.metrics(folder)
  local lines = {}
  for line in io.lines(folder .. "/metrics.jsonl") do
    table.insert(lines, (assert(dkjson.decode(line))))
  end
  return lines
end

--- One field of every line.
function jobs.column(lines, name)
  local values = {}
  for index, line in ipairs(lines) do
    values[index] = line[name]
  end
  return values
end

--- A safetensors file of f32, read with no help from ddprt: { shape, values } by name, and the metadata.
function jobs.read_tensors(path)
  local bytes, tensors = process.read(path), {}
  local length = tonumber(ffi.cast("const uint64_t *", bytes)[0])
  local header = assert(dkjson.decode(bytes:sub(9, 8 + length)))
  for name, entry in pairs(header) do
    if name ~= "__metadata__" then
      assert(entry.dtype == "F32" and 8 + length + entry.data_offsets[2] <= #bytes)
      local floats, values = ffi.cast("const float *", ffi.cast("const char *", bytes) + 8 + length), {}
      for index = entry.data_offsets[1] / 4, entry.data_offsets[2] / 4 - 1 do
        values[#values + 1] = floats[index]
      end
      tensors[name] = { shape = entry.shape, values = values }
    end
  end
  return tensors, header.__metadata__
end

--- The bytes of a safetensors file with this header, a table or text, and these bytes of data.
function jobs.safetensors(header, data)
  local text = type(header) == "table" and dkjson.encode(header) or header
  return ffi.string(ffi.new("uint64_t[1]", #text), 8) .. text .. data
end

--- The bytes of a safetensors file of f32 vectors, given by name.
function jobs.vectors(vectors, metadata)
  local header, data = { __metadata__ = metadata }, ""
  for name, values in pairs(vectors) do
    header[name] = { dtype = "F32", shape = { #values }, data_offsets = { #data, #data + 4 * #values } }
    data = data .. ffi.string(ffi.new("float[?]", #values + 1, values), 4 * #values)
  end
  return jobs.safetensors(header, data)
end

return jobs

--- The safetensors format: the length of a JSON header in 8 bytes, the header, and the tensors' bytes end to end.
local json = require "ddprt.json"
local output = require "ddprt.output"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local safetensors = {}

local PIECE_COUNT = 2 ^ 20

---@param path string
---@param entries { name: string, tensor: ddprt.Tensor }[] contiguous tensors
---@param metadata table<string, string>?
function safetensors.write(path, entries, metadata)
  local fields, offset = {}, 0
  for _, entry in ipairs(entries) do
    local stop = offset + tensor.nbytes(entry.tensor)
    fields[entry.name] =
      { dtype = entry.tensor:dtype():upper(), shape = entry.tensor:shape(), data_offsets = { offset, stop } }
    offset = stop
  end
  fields.__metadata__ = metadata
  local header = json.encode(fields)
  header = header .. (" "):rep(-#header % 8)
  output.write_whole(path, function(file)
    file:write(values.to_bytes(values.from_lists(#header, "i64", "cpu")) .. header)
    for _, entry in ipairs(entries) do
      local flat = entry.tensor:view(-1)
      for first = 0, flat:numel() - 1, PIECE_COUNT do
        file:write(values.to_bytes(flat:narrow(1, first, math.min(PIECE_COUNT, flat:numel() - first))))
      end
    end
  end)
end

return safetensors

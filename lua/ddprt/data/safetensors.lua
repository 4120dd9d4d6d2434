--- Where one tensor of a safetensors file lies.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local header = require "ddprt.safetensors.header"
local show = require "ddprt.show"

local KINDS = { f = "float", bf = "bfloat", i = "signed", u = "unsigned", bool = "bool" }

---@param reader ddprt.Reader
---@param path string
---@param name string? which may be left out if there is only one
---@return ddprt.StoredArray
return function(reader, path, name)
  local entries, _, data_offset = header.read(path, reader, arrays.content_nbytes(path))
  local names = check.sorted_keys(entries)
  local entry = entries[name or #names == 1 and names[1]]
  if not entry then
    local problem = name and "no tensor " .. check.show(name)
      or ("%d tensors, so give ddprt.data.read a name"):format(#names)
    blame.raise("%s has %s; %s", path, problem, show.plain(check.suggest(name or "", entries):sub(1, 300)))
  end
  local letters, bits = entry.dtype:match "^(%a+)(%d*)$"
  if not KINDS[letters] then
    local format = "%s: %s has the dtype '%s', which ddprt cannot read"
    blame.raise(format, path, check.show(name or names[1]), entry.dtype:upper())
  end
  return {
    offset = data_offset + entry.first,
    shape = entry.shape,
    kind = KINDS[letters],
    nbytes = (tonumber(bits) or 8) / 8,
  }
end

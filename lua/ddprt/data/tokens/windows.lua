--- Consecutive windows of a token stream, as a data set's samples. No work here grows with the stream beyond a bound.
local arrays = require "ddprt.ffi.arrays"
local blame = require "ddprt.base.blame"
local device = require "ddprt.ffi.device"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local token_batches = require "ddprt.ffi.token_batches"
local values = require "ddprt.ffi.values"

---@class ddprt.WindowLayout
---@field stream ddprt.TokenStream
---@field first integer the first window's position
---@field count integer
---@field context integer a window has one more token, the last label
---@field stride integer from one window to the next
---@field vocabulary integer|false

---@class ddprt.TokenWindows: ddprt.WindowLayout
---@field package description string?
---@field package described ddprt.Tensor?
local Windows = {}
Windows.__index = Windows

--- Up to `MOST_SCANNED` tokens are read whole. Of more, `SAMPLES` runs are read, and one at each end of each file.
local MOST_SCANNED, SAMPLES, SAMPLE_LENGTH = 2 ^ 26, 1024, 256
local READ_AT_ONCE = 2 ^ 18

--- New inputs and labels on the run's device.
---@param rows ddprt.Tensor
---@return ddprt.Tensor inputs
---@return ddprt.Tensor labels
function Windows:batch(rows)
  if tensor.is_float(rows) then blame.raise("batch: the positions must be integers, not %s", rows:dtype()) end
  local starts, length = rows:totable(), self.context + 1
  for index, row in ipairs(starts) do
    if row < 0 or row >= self.count then
      blame.raise("batch: position %.0f is out of range: the data set has %d samples", row, self.count)
    end
    starts[index] = self.first + row * self.stride
  end
  local windows, greatest = self.stream:read(starts, length, self.vocabulary)
  local origin = {
    greatest = greatest,
    refuse = function(vocabulary)
      self.stream:read(starts, length, vocabulary)
    end,
  }
  local function part(offset)
    local view = windows:narrow(2, offset, self.context)
    local on_host = view:clone() -- only a contiguous upload lets a loss count its labels on the host
    local batch = device.default == "cpu" and on_host or on_host:to(device.default)
    view:close()
    if batch ~= on_host then on_host:close() end
    token_batches.note(batch, origin)
    return batch
  end
  local inputs, labels = part(0), part(1)
  windows:close()
  return inputs, labels
end

--- The position after the last window.
---@param self ddprt.TokenWindows
---@return integer
local function stop_of(self)
  return self.first + (self.count - 1) * self.stride + self.context + 1
end

--- Where the runs start that stand for windows which are too many to read.
---@param self ddprt.TokenWindows
---@return integer[]
local function sampled_starts(self)
  local starts, last = {}, stop_of(self) - SAMPLE_LENGTH
  for index = 0, SAMPLES - 1 do
    table.insert(starts, self.first + math.floor((last - self.first) * (index / (SAMPLES - 1))))
  end
  for _, file_end in ipairs(self.stream.ends) do
    for start = file_end - SAMPLE_LENGTH, file_end, SAMPLE_LENGTH do
      if start >= self.first and start <= last then table.insert(starts, start) end
    end
  end
  return starts
end

--- Reads all the tokens, or a sample of many, and raises for one outside the vocabulary.
---@param vocabulary integer|false
---@param visit? fun(tokens: ddprt.Tensor)
---@return boolean is_whole
function Windows:scan(vocabulary, visit)
  local function read(starts, length)
    local tokens = self.stream:read(starts, length, vocabulary)
    if visit then visit(tokens) end
    tokens:close()
  end
  local stop = stop_of(self)
  if stop - self.first <= MOST_SCANNED then
    for start = self.first, stop - 1, READ_AT_ONCE do
      read({ start }, math.min(READ_AT_ONCE, stop - start))
    end
    return true
  end
  local starts, at_once = sampled_starts(self), READ_AT_ONCE / SAMPLE_LENGTH
  for index = 1, #starts, at_once do
    read({ unpack(starts, index, math.min(#starts, index + at_once - 1)) }, SAMPLE_LENGTH)
  end
  return false
end

--- What tells these windows from others. It does not depend on the files' names or format.
---@return string
function Windows:describe()
  if self.description then return self.description end
  local digests = {}
  local is_whole = self:scan(self.vocabulary, function(tokens)
    table.insert(digests, storage.digest(tokens))
  end)
  self.description = ("%.0f tokens in windows of %d (checksum %s%s)"):format(
    stop_of(self) - self.first,
    self.context,
    is_whole and "" or "of a sample ",
    storage.checksum(table.concat(digests))
  )
  return self.description
end

--- The description as a read-only tensor, since a checkpoint knows a data function by the tensors that it refers to.
---@return ddprt.Tensor
function Windows:summary()
  if not self.described then
    self.described = values.from_bytes(self:describe())
    tensor.protect(self.described, arrays.READ_ONLY)
  end
  return self.described
end

---@param layout ddprt.WindowLayout
---@return ddprt.TokenWindows
return function(layout)
  return setmetatable(layout, Windows) --[[@as ddprt.TokenWindows]]
end

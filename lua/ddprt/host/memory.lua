--- Buckets in a host's memory. Their weights get memory only when a script asks for them, so a job that only
--- compresses gradients leaves the host's parameters alone.
local blame = require "ddprt.base.blame"
local borrowed = require "ddprt.ffi.borrowed"
local device = require "ddprt.ffi.device"
local flat = require "ddprt.ffi.flat"
local journal = require "ddprt.ffi.journal"
local lay_out = require "ddprt.sync.layout"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local storage = require "ddprt.ffi.storage"

---@class ddprt.HostMemory
---@field tensors ddprt.BucketTensors[]
---@field weights ddprt.HostWeights
---@field optimizer_state fun(index: integer): table<string, ddprt.Tensor> of the host's optimizer
---@field package lent table<integer, table<string, ddprt.Tensor>> what that has given
---@field package versions table<integer, number> of the fetched weights, when the host last had their values
local Memory = {}
Memory.__index = Memory

--- The host knows them by their positions here.
local STATE_NAMES = { "mean", "square", "max_square", "velocity" }

---@param shapes integer[][]
---@return ddprt.BucketMemory
local function borrow_bucket(shapes)
  local _, count = flat.counts_of(shapes)
  local buffer, weights = borrowed.new(count), borrowed.new(count)
  local gradients, parameters = flat.split(buffer, shapes), flat.split(weights, shapes)
  borrowed.move(buffer, 0)
  borrowed.move(weights, 0)
  return { buffer = buffer, weights = weights, gradients = gradients, parameters = parameters }
end

---@param self ddprt.HostMemory
local function hand_back_state(self)
  for _, tensors in pairs(self.lent) do
    for _, t in pairs(tensors) do
      borrowed.hand_back(t)
    end
  end
end

--- Comes before the host uses the gradients. Returns whether a script has taken the address of any.
---@return boolean
function Memory:hand_back_gradients()
  local is_pinned = false
  hand_back_state(self)
  for _, tensors in ipairs(self.tensors) do
    borrowed.hand_back(tensors.buffer)
    is_pinned = is_pinned or borrowed.is_pinned(tensors.buffer)
  end
  return is_pinned
end

--- Comes before the host uses the weights. Returns the buckets in which a script may have changed them.
---@return integer[]
function Memory:hand_back_weights()
  local written = {}
  hand_back_state(self)
  for index, version in pairs(self.versions) do
    local weights = assert(self.tensors[index].weights)
    borrowed.hand_back(weights)
    self.versions[index] = journal.version(weights)
    if self.versions[index] ~= version or borrowed.is_pinned(weights) then written[#written + 1] = index end
  end
  return written
end

--- A digest of the weights that scripts have asked for.
---@return string
function Memory:digest_fetched()
  local digests = {}
  for index, tensors in ipairs(self.tensors) do
    digests[index] = self.versions[index] and storage.digest(tensors.weights) or ""
  end
  return table.concat(digests)
end

--- `lend` is the address of the host's function that puts a bucket's state of one name end to end, for good. It answers
--- with the address, which is 0 if there is none, and the count.
---@param lent table<integer, table<string, ddprt.Tensor>>
---@param lend number
---@return fun(index: integer): table<string, ddprt.Tensor>
local function state_of_host(lent, lend)
  local call = borrowed.pointer("void (*)(double *answer, int index, int name)", lend)
  local function borrow(index)
    local tensors = {}
    for number, name in ipairs(STATE_NAMES) do
      local answer = library.new("double[2]", -1)
      call(answer, index - 1, number - 1)
      if answer[0] < 0 then blame.raise "the host could not lend its optimizer's state" end
      tensors[name] = answer[0] > 0 and borrowed.new(answer[1]) or nil
      if tensors[name] then borrowed.move(tensors[name], answer[0]) end
    end
    device.order_hooks_after_compute()
    return tensors
  end
  return function(index)
    local copy = {}
    lent[index] = lent[index] or borrow(index)
    for name, t in pairs(lent[index]) do
      copy[name] = t
    end
    return copy
  end
end

--- `gather` is the address of the host's function that puts a bucket's weights end to end, for good. Given a position,
--- it lends that parameter's alone, as f32, until its next call.
---@param parameters ddprt.NamedShape[]
---@param bucket_mb number
---@param gather number
---@param lend number see `state_of_host`
---@return ddprt.HostMemory
return function(parameters, bucket_mb, gather, lend)
  local self = setmetatable({ tensors = lay_out(parameters, bucket_mb, nil, borrow_bucket), versions = {} }, Memory)
  self.lent = {}
  self.optimizer_state = state_of_host(self.lent, lend)
  local call = borrowed.pointer("void (*)(double *address, int index, int position)", gather)
  local function address_of(index, position)
    local address = library.new("double[1]", -1)
    call(address, index - 1, (position or 0) - 1)
    if address[0] < 0 then blame.raise "the host could not gather the weights" end
    device.order_hooks_after_compute() -- a hook may be asking, and the host has copied them on its own stream
    return address[0]
  end
  self.weights = {
    fetch = function(index)
      if self.versions[index] then return end
      local weights = assert(self.tensors[index].weights)
      borrowed.move(weights, address_of(index))
      self.versions[index] = journal.version(weights)
    end,
    -- It goes by parameter, so that comparing the ranks' weights takes no copy of a bucket.
    digest = function(index)
      local digests = {}
      for position, weights in ipairs(self.tensors[index].parameters) do
        local is_lent = not self.versions[index]
        local lent = is_lent and borrowed.bytes(address_of(index, position), 4 * weights:numel(), weights:device())
        digests[position] = storage.digest(lent or weights)
        if lent then lent:close() end
      end
      return storage.digest(table.concat(digests))
    end,
  }
  return self
end

--- What tells one data set from another. It does not depend on the rank or the rank count, even for a skewed part.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local dataset = require "ddprt.data.dataset"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local texts = require "ddprt.ffi.comm_texts"
local values = require "ddprt.ffi.values"

local identity = {}

--- To compare the ranks, a file of more bytes than this is sampled: only `SAMPLED_ROWS` rows are read.
local MOST_NBYTES, SAMPLED_ROWS = 2 ^ 28, 1024

--- In the order in which they are compared.
identity.ASPECTS = { "size", "inputs", "labels", "split", "skew", "augment", "normalising" }

--- The descriptions of read-only tensors, which hold a file's data. The training and the test set often share one.
---@type table<ddprt.Tensor, string?>
local known = setmetatable({}, { __mode = "k" })

---@param t ddprt.Tensor
---@return string
local function describe(t)
  local text = known[t]
    or ("%s %s (checksum %s)"):format(t:dtype(), tensor.show_shape(t:shape()), storage.digest(t):sub(-16))
  known[t] = storage.why_read_only(t) and text
  return text
end

--- `count` rows of a tensor, evenly spread.
---@param all ddprt.Tensor
---@param count integer
---@return ddprt.Tensor
function identity.sample_rows(all, count)
  local positions = {}
  for index = 1, count do
    positions[index] = math.floor((all:shape(1) - 1) * (index - 1) / (count - 1))
  end
  return all:gather(values.from_lists(positions, "i32", all:device()), { dim = 1 })
end

---@param t ddprt.Tensor
---@return string
local function describe_quickly(t)
  local is_large_file = tensor.nbytes(t) > MOST_NBYTES and t:shape(1) > 16 * SAMPLED_ROWS and storage.why_read_only(t)
  return describe(is_large_file and identity.sample_rows(t, SAMPLED_ROWS) or t)
end

---@param set ddprt.Dataset
---@param describe_tensor fun(t: ddprt.Tensor): string
---@return table<string, string>
local function aspects_of(set, describe_tensor)
  local cut, augment = set._cut, set._augment
  local rows = (cut or { rows = set._rows }).rows
  return {
    size = ("%d samples"):format((cut or set).count),
    inputs = set._windows and set._windows:describe() or describe_tensor(set._inputs),
    labels = set._windows and "the next tokens" or describe_tensor(set._labels),
    split = rows and ("a choice of rows (checksum %s)"):format(storage.digest(rows):sub(-16)) or "none",
    skew = cut and cut.how or "none",
    augment = augment and ("{crop=%d, flip=%s}"):format(augment.crop, augment.flip) or "none",
    normalising = set.mean and "on" or "off",
  }
end

--- Reads the tensors that a script can still change. The function that it returns reads those that hold a file's data,
--- and gives a text for each of `ASPECTS`.
---@param set ddprt.Dataset
---@return fun(): table<string, string>
function identity.begin(set)
  local described = {}
  for _, t in ipairs(set._windows and {} or { set._inputs, set._labels }) do
    described[t] = not storage.why_read_only(t) and describe(t)
  end
  return function()
    return aspects_of(set, function(t)
      return described[t] or describe(t)
    end)
  end
end

local UNEQUAL = "the %s data differs between the ranks, in its %s: %s on rank 0, and %s on rank %d. Each rank takes "
  .. 'its share of one data set, so make it alike on all: with ddprt.generator "shared", or after math.randomseed(N). '
  .. "To give each rank other data, use ddprt.data.skew, or a function as the source"
local NAMES = { train = "training", test = "test" }

---@type table<ddprt.Dataset, boolean?>
local is_compared = setmetatable({}, { __mode = "k" })

--- Raises if a data set is not the same on all ranks. Every rank calls it; it communicates once for each data set.
---@param name "train"|"test"
---@param set any
function identity.expect_same(name, set)
  local world = comm.world()
  if world.size == 1 or not dataset.kind.test(set) or is_compared[set] then return end
  local own, lines = aspects_of(set, describe_quickly), {}
  for index, aspect in ipairs(identity.ASPECTS) do
    lines[index] = own[aspect] .. "\n"
  end
  local all = texts.allgather(world, ("the comparison of the %s data"):format(NAMES[name]), table.concat(lines))
  for index, text in ipairs(all) do
    local next_first, next_other = all[1]:gmatch "(.-)\n", text:gmatch "(.-)\n"
    for _, aspect in ipairs(identity.ASPECTS) do
      local first, other = next_first(), next_other()
      if first ~= other then blame.raise(UNEQUAL, NAMES[name], aspect, first, other, index - 1) end
    end
  end
  is_compared[set] = true
end

return identity

--- Checks that the ranks hold the same thing.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local storage = require "ddprt.ffi.storage"
local texts = require "ddprt.ffi.comm_texts"
local values = require "ddprt.ffi.values"

local agreement = {}

--- Raises on each rank whose facts are not rank 0's, quoting the first that differs.
---@param world ddprt.Comm
---@param purpose string
---@param facts string[]
function agreement.expect_same(world, purpose, facts)
  local text = table.concat(facts, "\0") .. "\0"
  local theirs = texts.broadcast(world, purpose, text)
  if theirs == text then return end
  local next_mine, next_theirs = text:gmatch "(%Z*)%z", theirs:gmatch "(%Z*)%z"
  local mine, first
  repeat
    mine, first = next_mine(), next_theirs()
  until mine ~= first
  local format = "the ranks must run the same job, but this one has %s where rank 0 has %s"
  blame.raise(format, mine or "nothing more", first or "nothing more")
end

--- Starts to compare a mask across ranks by its digest. Returns a function that waits, and raises if they differ.
---@param communicator ddprt.Comm
---@param mask ddprt.Tensor
---@param selected integer
---@param digest integer? nil for one rank
---@return fun()
function agreement.on_mask(communicator, mask, selected, digest)
  if not digest then
    return function() end
  end
  -- The ranks compare the subject before they run the collective; its data is for --no-check.
  local subject = ("reduce under a mask that selects %d of %d (digest %012x)"):format(selected, mask:numel(), digest)
  local handle =
    comm.overhead_allreduce(communicator, subject, values.from_lists({ digest, -digest }, "f64", "cpu"), "max", true)
  return function()
    local largest = handle:wait():totable()
    if largest[1] ~= -largest[2] then blame.raise "reduce: the mask must be the same on all ranks, but it differs" end
  end
end

--- For each tensor, whether its bits differ between the ranks, by 96 bits of its digest.
---@param communicator ddprt.Comm
---@param tensors ddprt.Tensor[]
---@param purpose string
---@param digest_of? fun(index: integer): string
---@return boolean[]
function agreement.differences(communicator, tensors, purpose, digest_of)
  local rows, differs = {}, {}
  if communicator.size == 1 or #tensors == 0 then return differs end
  for index, t in ipairs(tensors) do
    local digest = digest_of and digest_of(index) or storage.digest(t)
    local high, low = tonumber("0x" .. digest:sub(1, 12)), tonumber("0x" .. digest:sub(13, 24))
    rows[index] = { high, low, -high, -low }
  end
  local largest = comm.overhead_allreduce(communicator, purpose, values.from_lists(rows, "f64", "cpu"), "max")
  for index, row in ipairs(largest:totable()) do
    differs[index] = row[1] ~= -row[3] or row[2] ~= -row[4]
  end
  return differs
end

--- Those of `names` that are in the set on every rank.
---@param communicator ddprt.Comm
---@param names string[]
---@param set table<string, boolean>
---@return table<string, boolean>
function agreement.unused_on_all(communicator, names, set)
  if communicator.size == 1 then return set end
  local votes, common = {}, {}
  for index, name in ipairs(names) do
    votes[index] = set[name] and 1 or 0
  end
  local mine = values.from_lists(votes, "u8", "cpu")
  for index, vote in ipairs(comm.overhead_allreduce(communicator, "the unused parameters", mine, "min"):totable()) do
    common[names[index]] = vote == 1 or nil
  end
  return common
end

return agreement

--- Reads and checks collectives.jsonl (docs/formats.md).
local algorithms = require "ddprt.network.algorithms"
local check = require "ddprt.base.check"
local lines = require "ddprt.network.lines"
local writer = require "ddprt.network.writer"

local MOST_RANKS = 2 ^ 20

local is_count, is_amount = check.count.test, check.not_negative.test

local IS_NUMBERED = { start = true, wait = true, suspend = true, bucket = true, join = false, ["end"] = false }

---@param amount any
---@param uses integer
---@return boolean
local function is_bytes(amount, uses)
  if type(amount) ~= "table" then return amount == nil or is_amount(amount) and amount < 2 ^ 44 end
  for use = 1, uses do
    if type(amount[use]) ~= "number" or not is_bytes(amount[use], 1) then return false end
  end
  return true
end

---@param event any
---@param ranks integer
---@param uses integer
---@return boolean
local function is_event(event, ranks, uses)
  if type(event) ~= "table" or IS_NUMBERED[event.event] == nil then return false end
  if IS_NUMBERED[event.event] and type(event.number) ~= "number" then return false end
  if not (is_amount(event.compute_ms or 0) and is_amount(event.hook_ms or 0)) then return false end
  if event.event ~= "start" then return true end
  local members = event.members
  if ranks < 2 or members and not (type(members) == "table" and #members >= 2 and #members <= ranks) then
    return false
  end
  return algorithms.is_known(event.call) and is_bytes(event.bytes, uses) and is_bytes(event.received_bytes, uses)
end

--- How many steps have each pattern; nil unless those are all of the block's steps.
---@param block table
---@return integer[]?
local function count_uses(block)
  local uses, steps = {}, 0
  for _, run in ipairs(block.order) do
    if type(run) ~= "table" or not (is_count(run[1]) and is_count(run[2]) and block.patterns[run[1]]) then
      return nil
    end
    uses[run[1]], steps = (uses[run[1]] or 0) + run[2], steps + run[2]
  end
  return steps == block.last_step - block.first_step + 1 and uses or nil
end

---@param block table
---@return boolean
local function is_block(block)
  if not (is_count(block.first_step) and is_count(block.last_step) and is_count(block.ranks)) then return false end
  if block.ranks > MOST_RANKS or not algorithms.has_transport(block.transport) then return false end
  local uses = type(block.order) == "table" and type(block.patterns) == "table" and count_uses(block)
  if not uses then return false end
  for _, run in ipairs(block.order) do
    local index = run[1]
    if type(block.patterns[index]) ~= "table" then return false end
    for _, event in ipairs(uses[index] and block.patterns[index] or {}) do
      if not is_event(event, block.ranks, uses[index]) then return false end
    end
    uses[index] = nil -- each is checked once
  end
  return true
end

--- Returns the blocks from step 1 on, while they are sound and have no gap; their last step; and why they end there.
---@param folder string
---@return ddprt.RecordedBlock[]
---@return integer
---@return string
return function(folder)
  local blocks, last_step, why = {}, 0, nil
  local refused = lines.each(folder .. "/" .. writer.FILE, function(block)
    if is_count(block.version) and block.version > writer.VERSION then
      why = ("its %s is from a newer ddprt"):format(writer.FILE)
    elseif block.version ~= writer.VERSION or not is_block(block) or block.first_step <= last_step then
      return false
    elseif block.first_step > last_step + 1 then
      why = ("it has no record of the collectives of step %d"):format(last_step + 1)
    else
      blocks[#blocks + 1], last_step = block, block.last_step
    end
    return not why
  end)
  why = why or refused and ("line %d of its %s is damaged"):format(refused, writer.FILE)
  local lacking = last_step > 0 and (" after step %d"):format(last_step) or ""
  return blocks, last_step, why or ("it has no record of its collectives" .. lacking)
end

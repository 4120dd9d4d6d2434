--- Writes collectives.jsonl (docs/formats.md). A line has many steps, and lists each pattern of events once, with its
--- mean times.
local json = require "ddprt.json"
local output = require "ddprt.output"

local writer = { FILE = "collectives.jsonl", VERSION = 1 }

--- A line ends at any of these, which bound the memory that it takes and what a killed run loses.
local MOST_STEPS, MOST_EVENTS, MOST_SECONDS = 1000, 10000, 30

local KEYS = { "version", "first_step", "last_step", "ranks", "transport", "order", "patterns" }
local START = '^{"version":%d+,"first_step":(%d+),"last_step":(%d+),.*}\n$'

---@class ddprt.RecordedEvent
---@field event "start"|"wait"|"suspend"|"bucket"|"join"|"end"
---@field number integer?
---@field compute_ms number?
---@field hook_ms number?
---@field in_hook boolean?
---@field call string?
---@field bytes integer|integer[]|nil
---@field received_bytes integer|integer[]|nil
---@field members integer[]?
---@field checked boolean?
---@field purpose string?
---@field wire string?
---@field cuda boolean?
---@field ring boolean?

---@class ddprt.RecordedBlock
---@field version integer
---@field first_step integer
---@field last_step integer
---@field ranks integer
---@field transport "mpi"|"gloo"
---@field order integer[][] each a pattern's index, and how many steps in a row have it
---@field patterns ddprt.RecordedEvent[][]

---@class ddprt.CollectivesWriter
---@field package path fun(): string
---@field package ranks integer
---@field package transport "mpi"|"gloo"
---@field package file ddprt.Output?
---@field package block ddprt.RecordedBlock? whose times are still sums, in seconds
---@field package indexes table<string, integer> of its patterns, by key
---@field package uses integer[] of each
---@field package event_count integer
---@field package started number
local Writer = {}
Writer.__index = Writer

--- A line without its steps after `last_step`.
---@param line string
---@param last_step integer
---@return string
local function shortened(line, last_step)
  local block = json.decode(line)
  if not (json.is_object(block) and json.is_array(block.order)) then return "" end
  local order, left = {}, last_step - block.first_step + 1
  for index, run in ipairs(block.order) do
    order[index], left = left > 0 and { run[1], math.min(run[2], left) } or nil, left - run[2]
  end
  block.order, block.last_step = order, last_step
  return json.encode(block, KEYS) .. "\n"
end

--- Cuts the file back to a step, and opens it for the next. The old file stays until the new one is whole.
---@param path string
---@param last_step integer
---@return ddprt.Output
local function reopen(path, last_step)
  local old = last_step > 0 and io.open(path, "rb")
  if not old then return output.open(path) end
  local new = output.open_whole(path)
  for line in old:lines "*L" do
    local first, last = line:match(START)
    if not first or tonumber(first) > last_step then break end
    new:write(tonumber(last) <= last_step and line or shortened(line, last_step))
  end
  old:close()
  new:publish()
  return new
end

--- Bytes stay one number while a pattern's steps agree on them, and else become a list.
---@param kept integer|integer[]|nil
---@param nbytes integer
---@param use integer
---@return integer|integer[]
local function with_bytes(kept, nbytes, use)
  if kept == nil or kept == nbytes then return nbytes end
  local list = type(kept) == "table" and kept or {}
  for index = #list + 1, use - 1 do
    list[index] = kept --[[@as integer]]
  end
  list[use] = nbytes
  return list
end

local RECEIVES_OTHER_BYTES = { allgather = true, alltoall = true, sendrecv = true, recv = true }

---@param self ddprt.CollectivesWriter
---@param step ddprt.RecordedStep
---@return integer
local function index_of(self, step)
  local index, patterns = self.indexes[step.key], self.block.patterns
  if index then return index end
  index = #patterns + 1
  patterns[index], self.indexes[step.key], self.uses[index] = step.events(), index, 0
  self.event_count = self.event_count + step.count
  return index
end

--- The first step that it gets says where the file is cut.
---@param step ddprt.RecordedStep
function Writer:add(step)
  self.file = self.file or reopen(self.path(), step.step - 1)
  if self.block and step.step ~= self.block.last_step + 1 then self:flush() end
  if not self.block then
    self.block = {
      version = writer.VERSION,
      first_step = step.step,
      last_step = step.step,
      ranks = self.ranks,
      transport = self.transport,
      order = {},
      patterns = {},
    }
    self.indexes, self.uses, self.event_count, self.started = {}, {}, 0, os.time()
  end
  local block, index = assert(self.block), index_of(self, step)
  local use, events, run = self.uses[index] + 1, block.patterns[index], block.order[#block.order]
  for position = 1, step.count do
    local event, amounts = events[position], step.amounts[position - 1]
    event.compute_ms = (event.compute_ms or 0) + amounts.program_seconds
    event.hook_ms = (event.hook_ms or 0) + amounts.hook_seconds
    if event.call then event.bytes = with_bytes(event.bytes, amounts.sent_nbytes, use) end
    if RECEIVES_OTHER_BYTES[event.call] then
      event.received_bytes = with_bytes(event.received_bytes, amounts.received_nbytes, use)
    end
  end
  if run and run[1] == index then
    run[2] = run[2] + 1
  else
    block.order[#block.order + 1] = { index, 1 }
  end
  self.uses[index], block.last_step = use, step.step
  local is_full = step.step - block.first_step + 1 >= MOST_STEPS or self.event_count >= MOST_EVENTS
  if is_full or os.time() - self.started >= MOST_SECONDS then self:flush() end
end

---@param seconds number
---@param uses integer
---@return number?
local function mean_ms(seconds, uses)
  local ms = math.floor(1e7 * seconds / uses + 0.5) / 1e4
  return ms > 0 and ms or nil
end

--- Writes the steps so far.
function Writer:flush()
  local block = self.block
  if not block then return end
  self.block = nil
  for index, events in ipairs(block.patterns) do
    for _, event in ipairs(events) do
      event.compute_ms, event.hook_ms =
        mean_ms(event.compute_ms, self.uses[index]), mean_ms(event.hook_ms, self.uses[index])
    end
  end
  self.file:write(json.encode(block, KEYS) .. "\n")
end

function Writer:close()
  self:flush()
  if self.file then self.file:close() end
  self.file = nil
end

---@param path fun(): string where the file is now, since a run's folder can be moved
---@param ranks integer
---@param transport "mpi"|"gloo"
---@return ddprt.CollectivesWriter
function writer.new(path, ranks, transport)
  return setmetatable({ path = path, ranks = ranks, transport = transport }, Writer)
end

return writer

--- `--timeline`: brings every rank's spans to rank 0, which writes them in Chrome's trace format. A batch travels in
--- two asynchronous collectives, the lengths and then the text. Each is queued before a step's report and read after
--- it, so neither adds a wait.
local blame = require "ddprt.base.blame"
local collect = require "ddprt.ffi.comm_collect"
local comm = require "ddprt.ffi.comm"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local job = require "ddprt.ffi.job"
local output = require "ddprt.output"
local say = require "ddprt.say"
local spans = require "ddprt.ffi.spans"
local tensor = require "ddprt.ffi.tensor"
local values = require "ddprt.ffi.values"

local timeline = {}

timeline.MOST_FILE_NBYTES = 2 ^ 28

local PURPOSE = "the timeline"
local MOST_RANK_NBYTES, CLOCK_ROUNDS = 2 ^ 24, 16
local BATCH_SECONDS, MOST_BATCH_STEPS = 0.1, 32

local HEAD = '{"displayTimeUnit":"ms","traceEvents":[\n'
  .. '{"pid":1,"tid":1,"ph":"M","name":"process_sort_index","args":{"sort_index":0}}'
local TAIL = "\n]}\n"

local is_open, travelled_nbytes, written_nbytes = false, 0, 0

--- The ranks must start a batch together, so they count steps, of which rank 0 says how many make BATCH_SECONDS.
local batch = { started = 0, steps = 0, most_steps = 0 }

---@type ddprt.Output?
local file

--- Where rank 0 finds an earlier timeline. It stays until there are spans, as the run may yet be refused.
---@type string?
local earlier

--- The next stage of the batch that is under way.
---@type fun()?
local stage

--- The file is whole JSON after each call.
---@param text string
local function append(text)
  if earlier then
    file, earlier, text = output.open(earlier), nil, HEAD .. text
  end
  if not file then return end
  file:seek(written_nbytes)
  file:write(text .. TAIL)
  written_nbytes = written_nbytes + #text
end

--- When, on this rank's clock, rank 0 was at the start of this. No rank leaves an all-reduce before all have entered
--- it, so each one bounds the difference between the clocks.
---@return number
local function find_origin()
  local world, origin, least, most, entered_before = comm.world(), nil, -math.huge, math.huge, -math.huge
  for _ = 1, CLOCK_ROUNDS do
    local entered = job.seconds()
    local mine = values.from_lists(world.rank == 0 and entered or 0, "f64", "cpu")
    local first = comm.overhead_allreduce(world, PURPOSE, mine, "sum"):item()
    least, most = math.max(least, entered_before - first), math.min(most, job.seconds() - first)
    origin, entered_before = origin or first, entered
  end
  local may_be_one_clock = least <= 0 and most >= 0
  return origin + (may_be_one_clock and 0 or (least + most) / 2)
end

---@param path string
---@return boolean
function timeline.is_one(path)
  return files.start_of(path, #HEAD) == HEAD
end

---@param path string
local function take_file(path)
  local folder = path:match "^(.+)/"
  if folder then folders.make(folder) end
  local found, nbytes = folders.type_of(path)
  local is_used = found == "file" and nbytes > 0
  if is_used and not timeline.is_one(path) then
    blame.raise("--timeline would overwrite %s, which is not a timeline: give another file", path)
  end
  if (found or "file") == "file" and not folders.lock(path) then
    blame.raise("another job is writing its timeline to %s: give another file", path)
  end
  if is_used then
    earlier = path
  else
    file = output.open(path)
    append(HEAD)
  end
end

--- Every rank calls it.
---@param path string
function timeline.open(path)
  local rank = comm.world().rank
  if rank == 0 then take_file(path) end
  spans.open(rank, find_origin(), MOST_RANK_NBYTES)
  is_open = true
end

local function stop()
  is_open = false
  local dropped = spans.close()
  if dropped > 0 then
    io.stderr:write(("ddprt: warning: the timeline had no room for %d spans of rank %d\n"):format(dropped, job.rank()))
  end
  if file then file:close() end
  file = nil
end

---@param mine ddprt.Tensor
---@param lengths integer[]
local function send_text(mine, lengths)
  for _, length in ipairs(lengths) do
    travelled_nbytes = travelled_nbytes + length
  end
  local arriving = collect(comm.world(), PURPOSE, mine, lengths)
  mine:close()
  stage = function()
    local all = arriving:wait()
    append(values.to_bytes(all))
    all:close()
    if travelled_nbytes < timeline.MOST_FILE_NBYTES then return end
    say "warning: the timeline is full, and ends here; the run goes on"
    stop()
  end
end

local function start_batch()
  local world, mine = comm.world(), spans.take()
  local counts, now = tensor.empty(world.size + 1, "i64", "cpu"):fill(0), job.seconds()
  local pace = world.rank == 0 and math.floor(batch.steps * BATCH_SECONDS / (now - batch.started)) or 0
  counts:narrow(1, world.rank, 1):fill(mine:numel())
  counts:narrow(1, world.size, 1):fill(math.min(pace, MOST_BATCH_STEPS))
  local counting = comm.overhead_allreduce(world, PURPOSE, counts, "sum", true)
  batch.started, batch.steps = now, 0
  stage = function()
    local lengths = counting:wait():totable()
    batch.most_steps = table.remove(lengths)
    send_text(mine, lengths)
  end
end

local function take_stage()
  local current = assert(stage)
  stage = nil
  current()
end

--- Every rank calls it when a report has arrived.
---@param steps integer in that report
function timeline.advance(steps)
  if not is_open then return end
  batch.steps = batch.steps + steps
  if stage then take_stage() end
  if is_open and not stage and batch.steps >= batch.most_steps then start_batch() end
end

local function finish_batch()
  while stage do
    take_stage()
  end
end

--- Writes the rest. Every rank calls it.
function timeline.close()
  finish_batch()
  if is_open then start_batch() end
  finish_batch()
  if is_open then stop() end
end

return timeline

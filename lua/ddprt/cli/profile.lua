--- `ddprt bench --profile`: charges a step's time, passes over memory, allocations and waits to the lines that caused
--- them. A debug hook follows the lines, so nothing else in ddprt does any work for it.
local blame = require "ddprt.base.blame"
local collector = require "ddprt.ffi.collector"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local show = require "ddprt.show"
local task = require "ddprt.ffi.task"

local BUILT_INS = { hooks = true, policies = true, optim = true, methods = true }
local TRIAL_EVENTS = 2000
local AROUND, COLLECTING = "the checks for inf and NaN, and the rest of ddprt's own work", "collecting dropped tensors"

--- The totals of one line, or of one kind of ddprt's own work.
---@class ddprt.ProfileRow
---@field file string?
---@field line integer?
---@field text string
---@field seconds number
---@field moved_bytes number
---@field allocations number
---@field allocated_bytes number
---@field waits number

---@class ddprt.Profile
---@field package files table<string, false|{ name: string, texts: string[], rows: table<integer, ddprt.ProfileRow> }>
---@field package rows ddprt.ProfileRow[]
---@field package around ddprt.ProfileRow
---@field package collecting ddprt.ProfileRow
---@field package collecting_seconds number a step
---@field package running ddprt.ProfileRow
---@field package event_seconds number of each call of the debug hook, which its own clock misses
---@field package steps integer
local Profile = {}
Profile.__index = Profile

---@param self ddprt.Profile
---@param text string
---@param file string?
---@param line integer?
---@return ddprt.ProfileRow
local function add_row(self, text, file, line)
  local row = { file = file, line = line, text = text }
  row.seconds, row.moved_bytes, row.allocations, row.allocated_bytes, row.waits = 0, 0, 0, 0, 0
  table.insert(self.rows, row)
  return row
end

--- The lines of users and of the built-ins are listed. For any other source it gives false.
---@param self ddprt.Profile
---@param source string
local function file_of(self, source)
  if self.files[source] == nil then
    local name = source:sub(2)
    if blame.is_ours(source) then name = source:match "^.*/(ddprt/.*)" end
    local is_listed = source ~= "=[C]" and (not blame.is_ours(source) or BUILT_INS[name:match "^ddprt/(%w+)/"])
    local text, texts = is_listed and source:find "^@" and read_file(source:sub(2)), {}
    for line in (text or ""):gmatch "([^\n]*)\n?" do
      texts[#texts + 1] = line:match "^%s*(.-)%s*$"
    end
    self.files[source] = is_listed and { name = name, texts = texts, rows = {} } or false
  end
  return self.files[source]
end

---@param self ddprt.Profile
---@param frame debuginfo
---@return ddprt.ProfileRow?
local function row_of(self, frame)
  local file, line = file_of(self, frame.source), frame.currentline
  if not file then return nil end
  file.rows[line] = file.rows[line] or add_row(self, file.texts[line] or "", file.name, line)
  return file.rows[line]
end

--- For the debug hook: the innermost listed line on the stack.
---@param self ddprt.Profile
---@param is_in_same_hook boolean a hook that is fused as a whole works after its last line, which is then charged
---@return ddprt.ProfileRow
local function row_of_caller(self, is_in_same_hook)
  for level = 3, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    local row = row_of(self, frame)
    if row then return row end
    if is_in_same_hook and frame.source:find "/sync/%w+%.lua$" then return self.running end
  end
  return self.around
end

--- Returns a debug hook, and a function that closes its accounts. What ddprt does for a line is that line's.
---@param self ddprt.Profile
---@return function hook
---@return fun() settle
local function new_accounts(self)
  local now = library.C.ddprt_tensor_counters()
  local before, collecting, started, seconds =
    library.new("ddprt_counters", now[0]), collector.seconds, job.seconds(), 0
  local activity, thread, has_returned = task.current.activity, coroutine.running(), false

  local function settle()
    local row, waiting = self.running, job.seconds()
    device.synchronize() -- or a GPU's work would be charged to the next line that waits
    local checking = now.deferred_check_seconds - before.deferred_check_seconds
    row.seconds = row.seconds + seconds + job.seconds() - waiting - checking - (collector.seconds - collecting)
    row.moved_bytes = row.moved_bytes + now.moved_nbytes - before.moved_nbytes
    row.allocations = row.allocations + now.allocations - before.allocations
    row.allocated_bytes = row.allocated_bytes + now.allocated_nbytes - before.allocated_nbytes
    self.around.seconds = self.around.seconds + checking
    self.around.moved_bytes = self.around.moved_bytes + now.deferred_check_nbytes - before.deferred_check_nbytes
    before, collecting, seconds = library.new("ddprt_counters", now[0]), collector.seconds, 0
  end

  -- The stack is searched only once the running line may have left it. A tail call has, and keeps its work.
  local function hook(event)
    seconds = seconds + job.seconds() - started - self.event_seconds
    local next_row = row_of(self, debug.getinfo(2, "Sl"))
    local has_switched = task.current.activity ~= activity or coroutine.running() ~= thread
    if event == "return" then
      has_returned, next_row = has_returned or next_row ~= nil, nil
    elseif next_row or has_returned or has_switched then
      next_row = next_row or row_of_caller(self, not has_switched)
      activity, thread, has_returned = task.current.activity, coroutine.running(), false
    end
    if next_row and next_row ~= self.running then
      settle()
      self.running = next_row
    end
    started = job.seconds()
  end
  return hook, settle
end

--- Calls `action(subject)`, and counts it as one step.
---@generic T
---@param action fun(subject: T)
---@param subject T
function Profile:step(action, subject)
  local hook, settle = new_accounts(self)
  local wait_for_device, run_device = task.wait_for_device, device.open()
  ---@diagnostic disable-next-line: duplicate-set-field
  function task.wait_for_device(handle)
    if handle == run_device then self.running.waits = self.running.waits + 1 end
    wait_for_device(handle)
  end
  self.running = self.around
  debug.sethook(hook, "lr")
  local ok, problem = pcall(action, subject)
  debug.sethook()
  task.wait_for_device, self.steps = wait_for_device, self.steps + 1
  if not ok then error(problem, 0) end
  self.collecting.seconds = self.collecting_seconds * self.steps
  settle()
end

--- What each line takes in a step, the slowest first.
---@param gradient_bytes number what one pass moves
---@return table[]
function Profile:lines(gradient_bytes)
  local lines, steps = {}, self.steps
  for index, row in ipairs(self.rows) do
    lines[index] = {
      file = row.file,
      line = row.line,
      text = row.text,
      ms = 1e3 * math.max(0, row.seconds) / steps,
      passes = gradient_bytes > 0 and row.moved_bytes / gradient_bytes / steps or 0,
      allocations = row.allocations / steps,
      allocated_bytes = row.allocated_bytes / steps,
      waits = row.waits / steps,
    }
  end
  table.sort(lines, function(a, b)
    return a.ms > b.ms
  end)
  return lines
end

local profile = {}

---@param collecting_seconds number
---@param event_seconds number
---@return ddprt.Profile
local function new_profile(collecting_seconds, event_seconds)
  local self =
    { files = {}, rows = {}, steps = 0, collecting_seconds = collecting_seconds, event_seconds = event_seconds }
  self.around, self.collecting = add_row(self, AROUND), add_row(self, COLLECTING)
  return setmetatable(self, Profile)
end

---@param count integer
local function make_events(count)
  for _ = 1, count do -- luacheck: ignore 542
  end
end

--- It turns the JIT compiler off for good, since compiled code calls no debug hook.
---@param collecting_seconds number a timed step: the debug hook's own garbage changes the collector's pace
---@return ddprt.Profile
function profile.new(collecting_seconds)
  jit.off()
  jit.flush()
  local event_seconds = math.huge
  for _ = 1, 5 do
    local trial = new_profile(0, 0)
    trial:step(make_events, TRIAL_EVENTS)
    event_seconds = math.min(event_seconds, trial.around.seconds / TRIAL_EVENTS)
  end
  return new_profile(collecting_seconds, event_seconds)
end

---@param line table
---@param total_ms number
---@return string[]
local function cells_of(line, total_ms)
  return {
    line.file and ("%s:%d"):format(show.plain(line.file), line.line) or "",
    ("%.2f"):format(line.ms),
    ("%.0f%%"):format(100 * line.ms / total_ms),
    ("%.2f"):format(line.passes),
    ("%.4g"):format(line.allocations),
    show.bytes(line.allocated_bytes),
    ("%.4g"):format(line.waits),
  }
end

--- The table for people. Lines that take next to nothing share one row.
---@param lines table[]
---@return string
function profile.show(lines)
  local total = { ms = 0, passes = 0, allocations = 0, allocated_bytes = 0, waits = 0 }
  local rest, shown = { ms = 0, passes = 0, allocations = 0, allocated_bytes = 0, waits = 0 }, {}
  local function add(sums, line)
    for key, sum in pairs(sums) do
      sums[key] = sum + line[key]
    end
  end
  for _, line in ipairs(lines) do
    add(total, line)
  end
  for _, line in ipairs(lines) do
    local matters = line.ms >= total.ms / 100 or line.passes >= 0.01 or line.waits > 0
    if matters then table.insert(shown, line) end
    if not matters then add(rest, line) end
  end
  rest.text, total.text = show.counted(#lines - #shown, "other line"), "a step"
  if #shown < #lines then table.insert(shown, rest) end
  table.insert(shown, total)
  local rows = { { "line", "ms", "share", "passes", "allocations", "allocated", "waits" } }
  for index, line in ipairs(shown) do
    rows[index + 1] = cells_of(line, total.ms)
  end
  local index = 0
  return (
    show.table(rows):gsub("[^\n]+", function(row)
      index = index + 1
      return index > 1 and row .. "  " .. show.plain(shown[index - 1].text) or row
    end)
  )
end

return profile

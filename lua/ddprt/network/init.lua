--- `--network`: the time that a finished run would take on a network that the user names.
local blame = require "ddprt.base.blame"
local byte_counts = require "ddprt.network.byte_counts"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local lines = require "ddprt.network.lines"
local read_blocks = require "ddprt.network.reader"
local replay = require "ddprt.network.replay"
local units = require "ddprt.network.units"

local network = {}

--- Each rank has a host of its own, whose link carries `bits_per_second` each way.
---@class ddprt.Network
---@field name string?
---@field bits_per_second number
---@field latency_seconds number one way

--- Takes "RATE,LATENCY" or "RATE", and raises on other text.
---@param text string
---@return ddprt.Network
function network.parse(text)
  local rate, latency = text:match "^(.-),(.*)$"
  if not rate then
    rate, latency = text:match "^(.-%a)%s+([%d.].*)$"
  end
  local bits, seconds = units.bits_per_second(rate or text), units.seconds(latency or "0")
  if not (bits and seconds) then
    local format = "--network takes RATE or RATE,LATENCY, and %s does not %s with %s"
    blame.raise_at(nil, format, check.show(text), bits and "end" or "begin", bits and units.LATENCY or units.RATE)
  end
  ---@cast bits number
  ---@cast seconds number
  local name = units.show_rate(bits) .. (seconds > 0 and ", " .. units.show_seconds(seconds) or "")
  return { name = name, bits_per_second = bits, latency_seconds = seconds }
end

---@class ddprt.RecordedRun
---@field caveat string? what its times leave out, to be shown with them
---@field package folder string
---@field package steps integer
---@field package blocks ddprt.RecordedBlock[]
---@field package recorded_steps integer
---@field package why_no_more string
---@field package counts ddprt.ByteCounts?
---@field package last { net: ddprt.Network, times: ddprt.StepTimes }? the last replay
local RecordedRun = {}
RecordedRun.__index = RecordedRun

---@param self ddprt.RecordedRun
---@return ddprt.ByteCounts
local function counts_of(self)
  self.counts = self.counts or byte_counts.read(self.folder)
  return self.counts
end

---@param times ddprt.StepTimes
---@param step integer
---@return number
local function time_at(times, step)
  local steps, seconds, low, high = times.steps, times.seconds, 1, #times.steps
  while high - low > 1 do
    local middle = math.floor((low + high) / 2)
    if steps[middle] < step then
      low = middle
    else
      high = middle
    end
  end
  return seconds[high] - (seconds[high] - seconds[low]) * (steps[high] - step) / (steps[high] - steps[low])
end

--- The modelled time of steps 1 to `last_step`, by default all.
---@param net ddprt.Network
---@param last_step integer?
---@return number?
---@return string? why_not
function RecordedRun:seconds(net, last_step)
  last_step = last_step or self.steps
  if last_step == 0 then return 0 end
  -- All of a run's times come from one source, so that they can be drawn as one curve.
  local is_whole = self.recorded_steps >= self.steps
  if not is_whole and net.latency_seconds == 0 then
    local seconds = byte_counts.seconds(counts_of(self), net, last_step)
    if seconds then return seconds end
    return nil, ("%s, and its metrics have no link_bytes of step %d"):format(self.why_no_more, #self.counts.compute + 1)
  end
  if last_step > self.recorded_steps then return nil, self.why_no_more .. ", and link_bytes tell nothing of latency" end
  local last = self.last and self.last.net or {}
  if last.bits_per_second ~= net.bits_per_second or last.latency_seconds ~= net.latency_seconds then
    local kept = { bits_per_second = net.bits_per_second, latency_seconds = net.latency_seconds }
    self.last = { net = kept, times = replay(self.blocks, kept) }
  end
  return time_at(self.last.times, last_step)
end

---@param blocks ddprt.RecordedBlock[]
---@return boolean
local function is_on_gpu(blocks)
  for _, block in ipairs(blocks) do
    for _, run in ipairs(block.order) do
      for _, event in ipairs(block.patterns[run[1]]) do
        if event.cuda then return true end
      end
    end
  end
  return false
end

---@param folder string a run's
---@return ddprt.RecordedRun?
---@return string? why_not
function network.read(folder)
  if not files.exists(folder .. "/metrics.jsonl") then return nil, "it has not started" end
  local self = setmetatable({ folder = folder }, RecordedRun)
  self.blocks, self.recorded_steps, self.why_no_more = read_blocks(folder)
  local steps = lines.object(folder .. "/summary.json").steps
  self.steps = check.whole.test(steps) and steps or counts_of(self).last_step
  if self.recorded_steps < self.steps then
    self.caveat = self.why_no_more .. ", so its time comes from link_bytes, with no overlap"
  elseif is_on_gpu(self.blocks) then
    self.caveat = "it ran on GPUs, whose overlap with backward is not modelled"
  end
  return self
end

return network

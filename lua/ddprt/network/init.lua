--- `--network`: the time that a finished run would take on a network that the user names.
local blame = require "ddprt.base.blame"
local byte_counts = require "ddprt.network.byte_counts"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local lines = require "ddprt.network.lines"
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
  local name = units.show_rate(bits) .. (seconds > 0 and ", " .. units.show_seconds(seconds) or "")
  return { name = name, bits_per_second = bits, latency_seconds = seconds }
end

---@class ddprt.RecordedRun
---@field caveat string? what its times leave out, to be shown with them
---@field package steps integer
---@field package counts ddprt.ByteCounts
local RecordedRun = {}
RecordedRun.__index = RecordedRun

--- The modelled time of steps 1 to `last_step`, by default all.
---@param net ddprt.Network
---@param last_step integer?
---@return number?
---@return string? why_not
function RecordedRun:seconds(net, last_step)
  last_step = last_step or self.steps
  if net.latency_seconds > 0 then return nil, "it has no record of its collectives, which a latency needs" end
  local seconds = byte_counts.seconds(self.counts, net, last_step)
  if seconds then return seconds end
  return nil, ("its metrics lack step %d"):format(#self.counts.compute + 1)
end

---@param folder string a run's
---@return ddprt.RecordedRun?
---@return string? why_not
function network.read(folder)
  if not files.exists(folder .. "/metrics.jsonl") then return nil, "it has not started" end
  local counts = byte_counts.read(folder)
  local self = { counts = counts, steps = lines.object(folder .. "/summary.json").steps or #counts.compute }
  self.caveat = "it has no record of its collectives, so its time comes from link_bytes, with no overlap"
  return setmetatable(self, RecordedRun)
end

return network

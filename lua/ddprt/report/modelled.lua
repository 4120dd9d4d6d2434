--- Past runs' times on a network that they did not run on. `ddprt.network` is the model.
local network = require "ddprt.network"
local text = require "ddprt.report.text"

local modelled = {}

--- Each record is read once, and only if a time is asked for.
---@type table<ddprt.PastRun, { recorded: ddprt.RecordedRun?, why_not: string? }>
local records = setmetatable({}, { __mode = "k" })

--- The time of steps 1 to `last_step`, by default all.
---@param run ddprt.PastRun
---@param net ddprt.Network
---@param last_step integer?
---@return number?
---@return string? why_not
function modelled.seconds(run, net, last_step)
  if run.total.step == 0 then return nil end
  if not records[run] then
    local recorded, why_not = network.read(run.folder)
    records[run] = { recorded = recorded, why_not = why_not }
  end
  local recorded, why_not = records[run].recorded, records[run].why_not
  local seconds
  if recorded then
    seconds, why_not = recorded:seconds(net, last_step)
  end
  return seconds, why_not and text.clean(why_not)
end

--- What the times that were asked for leave out, if anything.
---@param run ddprt.PastRun
---@return string?
function modelled.caveat(run)
  local recorded = (records[run] or {}).recorded
  return recorded and recorded.caveat
end

return modelled

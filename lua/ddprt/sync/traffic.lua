--- Counts the bytes that hooks, policies and optimizers send, and not the script's own.
local job = require "ddprt.ffi.job"

---@class ddprt.Traffic
---@field payload integer since the last `take`
---@field link integer
---@field is_counting boolean
---@field package marks { payload: integer, link: integer } the job's totals when counting began
local Traffic = {}
Traffic.__index = Traffic

--- Says whether collectives count from now on. Returns whether they did.
---@param is_wanted boolean
---@return boolean
function Traffic:count(is_wanted)
  local was_counting, marks = self.is_counting, self.marks
  if is_wanted == was_counting then return was_counting end
  local payload, _, _, link = job.traffic()
  if was_counting then
    self.payload, self.link = self.payload + payload - marks.payload, self.link + link - marks.link
  end
  self.is_counting, marks.payload, marks.link = is_wanted, payload, link
  return was_counting
end

---@return integer payload_bytes
---@return integer link_bytes
function Traffic:take()
  local payload, link = self.payload, self.link
  self.payload, self.link = 0, 0
  return payload, link
end

---@return ddprt.Traffic
return function()
  return setmetatable({ payload = 0, link = 0, is_counting = false, marks = { payload = 0, link = 0 } }, Traffic)
end

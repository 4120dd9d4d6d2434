local pairs = require "ddprt.base.pairs"

--- The mean of some durations, and their median to within 0.05%, in memory that does not grow with their number.
---@class ddprt.Durations
---@field package bins table<integer, integer>
---@field package count integer
---@field package sum number
local Durations = {}
Durations.__index = Durations

local BINS_PER_E = 1000

---@param milliseconds number
function Durations:add(milliseconds)
  local bin = math.floor(BINS_PER_E * math.log(math.max(milliseconds, 1e-9)) + 0.5)
  self.bins[bin], self.count = (self.bins[bin] or 0) + 1, self.count + 1
  self.sum = self.sum + milliseconds
end

---@return number
function Durations:mean()
  return tonumber(("%.6g"):format(self.sum / math.max(self.count, 1))) or 0
end

---@return number
function Durations:median()
  local bins, seen = {}, 0
  for bin in pairs(self.bins) do
    bins[#bins + 1] = bin
  end
  table.sort(bins)
  for _, bin in ipairs(bins) do
    seen = seen + self.bins[bin]
    if 2 * seen >= self.count then return tonumber(("%.4g"):format(math.exp(bin / BINS_PER_E))) or 0 end
  end
  return 0
end

--- The sum, and each bin with its count, for a checkpoint.
---@return string
function Durations:serialize()
  local parts = { ("sum=%.17g"):format(self.sum) }
  for bin, count in pairs(self.bins) do
    parts[#parts + 1] = ("%d:%d"):format(bin, count)
  end
  return table.concat(parts, " ")
end

---@param text string
function Durations:restore(text)
  for bin, count in text:gmatch "(%-?%d+):(%d+)" do
    self.bins[tonumber(bin) or 0], self.count = tonumber(count) or 0, self.count + count
    self.sum = self.sum + count * math.exp(bin / BINS_PER_E)
  end
  self.sum = tonumber(text:match "sum=(%S+)") or self.sum -- older checkpoints have only the bins
end

---@return ddprt.Durations
return function()
  return setmetatable({ bins = {}, count = 0, sum = 0 }, Durations)
end

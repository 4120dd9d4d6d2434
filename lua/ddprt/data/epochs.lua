--- Turns steps into epochs, in a run whose batch size or rank count may have changed at a resume.
local epochs = {}

--- The steps after `step`, up to the next segment's.
---@class ddprt.EpochSegment
---@field step integer
---@field done integer the epochs before it, in steps of its own size
---@field steps_per_epoch integer

--- How many epochs are over after a step, past or to come.
---@param segments ddprt.EpochSegment[]
---@param step integer
---@return number
function epochs.at(segments, step)
  local index = #segments
  while index > 1 and step <= segments[index].step do
    index = index - 1
  end
  local segment = segments[index]
  return (segment.done + step - segment.step) / segment.steps_per_epoch
end

--- Adds a segment, unless the last one says the same.
---@param segments ddprt.EpochSegment[]
---@param segment ddprt.EpochSegment
function epochs.extend(segments, segment)
  local last = segments[#segments]
  if last.steps_per_epoch ~= segment.steps_per_epoch or last.done - last.step ~= segment.done - segment.step then
    table.insert(segments, segment)
  end
end

return epochs

--- What a plot draws of one variant's metric: a thinned line, the band of its seeds, and the spikes that it hides.

---@class ddprt.Point
---@field step number?
---@field x number where it lies on the plot's horizontal axis
---@field value number? nil where there is no finite one
---@field low number? this and the next are over the seeds
---@field high number?
---@field failure string? why it has no value, for a cross
---@field tip string? what it shows, if that is not a value at a step

---@class ddprt.Spike
---@field at ddprt.Point on its own seed's line
---@field value number

---@class ddprt.Curve
---@field style integer which colour, dashes and mark it has
---@field name string
---@field points ddprt.Point[]
---@field spikes ddprt.Spike[]
---@field is_level boolean? its one value holds for every x
---@field broken { at: ddprt.Point, step: integer }? where a value was first NaN or infinite

--- A position of a run on the horizontal axis; nil if that is not known.
---@alias ddprt.PlaceOnAxis fun(at: ddprt.Position, run: ddprt.PastRun): number?

local NEIGHBOURS, SPIKE_FACTOR, MOST_SPIKES = 15, 5, 12

---@param run ddprt.PastRun
---@param metric string
---@param width integer
---@param along ddprt.PlaceOnAxis
---@return ddprt.Bin[]
---@return ddprt.Point[]? points nil if one has no position
local function thinned(run, metric, width, along)
  local series = run.series[metric]
  local bins, points, fine = series:coarsened(width), {}, 1
  for index, bin in ipairs(bins) do
    local value = bin.count > 0 and bin.sum / bin.count or nil
    while series.bins[fine].step < bin.step do
      fine = fine + 1
    end
    value = metric == "loss" and series:smoothed(fine) or value
    local x = along(bin, run)
    if not x then return bins, nil end
    points[index] = { step = bin.step, x = x, value = value }
  end
  return bins, points
end

--- A spike is a value that strays from the line several times further than its neighbours do.
---@param spikes ddprt.Spike[] to add to
---@param bins ddprt.Bin[]
---@param points ddprt.Point[]
local function find_spikes(spikes, bins, points)
  local extremes, distances = {}, {}
  for index, point in ipairs(points) do
    local bin, value = bins[index], point.value
    extremes[index] = value and (bin.high - value >= value - bin.low and bin.high or bin.low)
    distances[index] = value and math.abs(extremes[index] - value) or 0
  end
  for index, point in ipairs(points) do
    if point.value and distances[index] > 0.05 * math.abs(point.value) then
      local around = { unpack(distances, math.max(1, index - NEIGHBOURS), math.min(#points, index + NEIGHBOURS)) }
      table.sort(around)
      if distances[index] > SPIKE_FACTOR * around[math.ceil(0.75 * #around)] then
        table.insert(spikes, { at = point, value = extremes[index] })
      end
    end
  end
end

---@param seeds ddprt.Point[] of one stretch of steps
---@return ddprt.Point
local function merged(seeds)
  local point, sum, is_whole = { step = 0, x = 0, low = math.huge, high = -math.huge }, 0, true
  for _, seed in ipairs(seeds) do
    point.step, point.x = point.step + seed.step / #seeds, point.x + seed.x / #seeds
    local value = seed.value or 0
    is_whole, sum = is_whole and seed.value ~= nil, sum + value / #seeds
    point.low, point.high = math.min(point.low, value), math.max(point.high, value)
  end
  point.value = is_whole and sum or nil
  return point
end

---@param variant ddprt.Variant
---@param style integer
---@param metric string
---@param along ddprt.PlaceOnAxis
---@param most_points integer
---@return ddprt.Curve? curve nil if no run has the metric, or one has no position
return function(variant, style, metric, along, most_points)
  local all, width = {}, 1
  for _, run in ipairs(variant.counted) do
    local series = run.series[metric]
    if series and #series.bins > 0 then
      table.insert(all, run)
      width = math.max(width, series:width_for(most_points))
    end
  end
  if #all == 0 then return nil end
  local curve, slots, by_slot = { style = style, name = variant.name, points = {}, spikes = {} }, {}, {}
  for _, run in ipairs(all) do
    local bins, points = thinned(run, metric, width, along)
    if not points then return nil end
    find_spikes(curve.spikes, bins, points)
    for position, point in ipairs(points) do
      local slot, broken_at = math.floor((point.step - 1) / width), bins[position].broken_at
      if not by_slot[slot] then
        by_slot[slot], slots[#slots + 1] = {}, slot
      end
      table.insert(by_slot[slot], point)
      if broken_at and not (curve.broken and curve.broken.step <= broken_at) then
        curve.broken = { at = point, step = broken_at }
      end
    end
  end
  table.sort(slots)
  local stride = math.ceil(#slots / most_points) -- seeds may log at different steps
  for position, slot in ipairs(slots) do
    if (#slots - position) % stride == 0 then table.insert(curve.points, merged(by_slot[slot])) end
  end
  table.sort(curve.spikes, function(a, b)
    return math.abs(a.value - a.at.value) > math.abs(b.value - b.at.value)
  end)
  curve.spikes = { unpack(curve.spikes, 1, math.min(#curve.spikes, MOST_SPIKES)) }
  return curve
end

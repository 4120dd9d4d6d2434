--- Loss scaling (Micikevicius et al., 2018): backward starts from a multiple of the loss, so that small gradients do
--- not vanish in fp16. A bucket is scaled back before anything else sees it, so each rank may have its own scale.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

local loss_scale = {}

--- A static scale is one that has no `interval`.
---@alias ddprt.ScaleSettings { initial: number, min: number, interval: integer? }

---@class ddprt.ScaleState
---@field scale number
---@field good_steps integer

local LARGEST = 2 ^ 100
local SCALE = check.finite("a number from 2^-100 to 2^100", function(value)
  return value >= 1 / LARGEST and value <= LARGEST
end)
local DYNAMIC = {
  initial = { kind = SCALE, default = 2 ^ 16 },
  interval = { kind = check.count, default = 2000 },
  min = { kind = SCALE },
}

loss_scale.kind = check.kind(SCALE.expected .. ", 'dynamic', or a table of its options", function(given)
  return SCALE.test(given) or given == "dynamic" or type(given) == "table"
end)

---@param given number|"dynamic"|table
---@return ddprt.ScaleSettings
function loss_scale.read(given)
  if type(given) == "number" then return { initial = given, min = given } end
  local settings = check.options("loss_scale", given ~= "dynamic" and given or nil, DYNAMIC)
  settings.min = settings.min or math.min(1, settings.initial)
  if settings.min > settings.initial then blame.raise "loss_scale: min must not be over initial" end
  return settings
end

--- Halves a dynamic scale after gradients that were not finite, and doubles it after `interval` steps without any.
--- Returns whether it fell.
---@param state ddprt.ScaleState
---@param settings ddprt.ScaleSettings
---@param is_finite boolean
---@return boolean
function loss_scale.adjust(state, settings, is_finite)
  if not settings.interval then return false end
  local before = state.scale
  state.good_steps = is_finite and (state.good_steps + 1) % settings.interval or 0
  if state.good_steps == 0 then
    state.scale = is_finite and math.min(2 * before, LARGEST) or math.max(before / 2, settings.min)
  end
  return state.scale < before
end

return loss_scale

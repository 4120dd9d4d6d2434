--- When a run is past saving.
local blame = require "ddprt.base.blame"
local value = require "ddprt.nn.value"

local divergence = {}

local MOST_SKIPS_IN_A_ROW = 50
local DIVERGED = "the run has diverged: %s. Try a lower %slearning rate, a warm-up, or less compression"

--- Skips that lower a dynamic loss scale do not count: that is how it finds its level.
---@param state { skips_in_a_row: integer }
---@param record ddprt.StepRecord
---@param scaling ddprt.ScaleSettings?
function divergence.watch(state, record, scaling)
  state.skips_in_a_row = record.skips > record.backoffs and state.skips_in_a_row + 1 or 0
  if state.skips_in_a_row < MOST_SKIPS_IN_A_ROW then return end
  local first = record.step - state.skips_in_a_row + 1
  local since = ("every step from %d to %d had gradients that are inf or NaN"):format(first, record.step)
  blame.raise_at(nil, DIVERGED, since, scaling and scaling.min > 1 and "loss_scale or " or "")
end

---@param parameters ddprt.NamedParameter[]
---@param buffers ddprt.NamedParameter[] which may hold inf on purpose, as a mask does
function divergence.expect_finite(parameters, buffers)
  for _, list in ipairs { parameters, buffers } do
    for _, named in ipairs(list) do
      local largest = value.data(named.value):norm(math.huge)
      if largest ~= largest or largest == math.huge and list == parameters then
        blame.raise_at(nil, DIVERGED, ("'%s' holds inf or NaN"):format(named.name), "")
      end
    end
  end
end

return divergence

-- AdaComm (Wang and Joshi, 2019): local SGD whose period shrinks with the square root of the loss.
--   ddprt train -n 2 examples/mlp.lua --policy examples/policies/adacomm.lua --set period=32
local ddprt = require "ddprt"

local FIRST_PERIOD = ddprt.args.period or 16

return ddprt.policies.local_sgd {
  period = function(run, state)
    if state.averagings == 0 then return FIRST_PERIOD end
    local loss = run.agree(run.loss, "mean")
    if not (loss > 0 and loss < math.huge) then return state.period end
    state.first_loss = state.first_loss or loss
    state.loss = 0.7 * (state.loss or loss) + 0.3 * loss -- one batch's loss is noisy
    return math.min(state.period, math.ceil(FIRST_PERIOD * math.sqrt(state.loss / state.first_loss)))
  end,
}

-- Local SGD that holds communication to a share of the time, whatever the link. The ranks' clocks differ, but only
-- rank 0's answer counts.
--   ddprt train -n 2 examples/mlp.lua --policy examples/policies/time_share.lua --set share=0.05
local ddprt = require "ddprt"

local SHARE, LONGEST_PERIOD = ddprt.args.share or 0.1, 256

return ddprt.policies.local_sgd {
  period = function(run, state)
    local syncing = run.sync_seconds - (state.sync_seconds or 0)
    local computing = run.seconds - (state.seconds or 0) - syncing
    state.seconds, state.sync_seconds = run.seconds, run.sync_seconds
    if state.averagings == 0 or computing <= 0 then return state.period or 4 end
    local wanted = state.period * syncing / computing * (1 - SHARE) / SHARE
    return math.max(1, math.min(math.ceil((state.period + wanted) / 2), LONGEST_PERIOD))
  end,
}

--- DES-LOC (Iacob et al., 2025): local AdamW. The moments change more slowly than the weights, so they are averaged
--- less often.
local ddprt = require "ddprt"
local inner = require "ddprt.methods.shared.inner"
local check = ddprt.check

local SCHEDULE = {
  period = { default = 32, kind = check.count, help = "steps between averagings of the weights" },
  first = { default = 3, kind = check.count, help = "periods between averagings of the first moment" },
  second = { default = 6, kind = check.count, help = "periods between averagings of the second moment" },
}

--- The weights' change goes through the job's hook. The moments travel exactly: a lossy square could be negative.
---@param bucket ddprt.Bucket
---@param name string
local function average_moment(bucket, name)
  local moment = bucket:optimizer_state()[name]
  if not moment then check.fail(("desloc averages Adam's moments, but the optimizer has no '%s'"):format(name)) end
  bucket:comm():allreduce(moment, "mean")
end

local policy = ddprt.policy {
  name = "desloc",
  starts_apart = true,
  options = SCHEDULE,
  make = function(options)
    local local_sgd, own = ddprt.policies.local_sgd { period = options.period }, {}
    for name, callback in ddprt.pairs(local_sgd) do
      own[name] = callback
    end
    function own.on_weights(bucket, state)
      local_sgd.on_weights(bucket, state)
      local periods = (bucket:step() - state.began) / options.period
      if periods % options.first == 0 then average_moment(bucket, "mean") end
      if periods % options.second == 0 then average_moment(bucket, "square") end
    end
    return own
  end,
}

return ddprt.method {
  name = "desloc",
  help = "local AdamW that averages the weights and each moment at periods of their own",
  options = {
    period = SCHEDULE.period,
    first = SCHEDULE.first,
    second = SCHEDULE.second,
    lr = inner.LR,
    adamw = inner.ADAMW,
  },
  make = function(options)
    return {
      policy = policy { period = options.period, first = options.first, second = options.second },
      optimizer = inner.make(ddprt.optim.adamw, options.adamw, { lr = options.lr }),
    }
  end,
}

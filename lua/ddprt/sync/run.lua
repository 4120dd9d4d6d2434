local blame = require "ddprt.ffi.blame"
local check = require "ddprt.ffi.check"
local comm = require "ddprt.ffi.comm"

--- What a policy sees of the run.
---@class ddprt.Run
---@field step integer
---@field epoch integer
---@field lr number
---@field seconds number since the start, on this rank
---@field loss number this rank's
---@field skipped boolean whether this step's optimizer was
---@field comm ddprt.Comm
---@field buckets ddprt.Bucket[]
---@field log fun(name: string, value: number|string|boolean) adds to this step's metrics
---@field stop fun() ends the run soon, at the same step on every rank

local LOGGED = check.either(check.number, check.either(check.string, check.boolean))
local OWN_METRICS = check.one_of {
  "step",
  "epoch",
  "lr",
  "seconds",
  "loss",
  "skipped",
  "step_ms",
  "sync_ms",
  "exposed_sync_ms",
  "payload_bytes",
  "compression_error",
  "test_accuracy",
  "test_loss",
}

---@param on_log fun(name: string, value: any)
---@param on_stop fun()
---@return ddprt.Run
return function(on_log, on_stop)
  local run =
    { step = 0, epoch = 0, lr = 0, seconds = 0, loss = 0 / 0, skipped = false, comm = comm.world(), buckets = {} }
  run.stop = on_stop
  function run.log(name, value, with_colon)
    if name == run then
      name, value = value, with_colon
    end
    check.value("log: the name", name, check.string)
    if OWN_METRICS.test(name) then blame.raise("log: '%s' is one of ddprt's own metrics", name) end
    on_log(name, check.value("log: the value", value, LOGGED))
  end
  return check.strict("the run", run)
end

local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local pairs = require "ddprt.base.pairs"
local texts = require "ddprt.ffi.comm_texts"
local values = require "ddprt.ffi.values"

--- What a policy sees of the run.
---@class ddprt.Run
---@field step integer
---@field epoch integer
---@field lr number
---@field seconds number since the start, on this rank
---@field sync_seconds number of those, in hooks and policies and not hidden by backward
---@field planned_steps number the job's length, or the command line's if that is more; infinite if it is not known
---@field planned_epochs number the same in epochs, if it is they that end the run; else infinite
---@field steps_per_epoch number infinite if it is not known
---@field epochs_at fun(step: integer): number how many epochs are over after that step; 0 if they have no known length
---@field is_ending boolean whether the last step is over, which tells the run's `on_finish` from a phase's
---@field is_last_step boolean whether the run is known to end with this step, and the policy has `on_extend`
---@field loss number this rank's
---@field skipped boolean whether this step's optimizer was
---@field comm ddprt.Comm
---@field buckets ddprt.Bucket[]
---@field log fun(name: string, value: number|string|boolean) adds to this step's metrics
---@field stop fun() ends the run soon, at the same step on every rank
---@field agree fun(value: number, op: ddprt.Reduction?): number rank 0's value, or the reduction of all ranks'
---@field expect_same fun(name: string, value: any) raises unless all ranks have the same plain values
---@field nodes fun(): integer[] for each rank, the first rank on its host
---@field average_weights fun(channels: (string|integer)[]?) exactly, with the residuals of those channels
---@field average_replicas fun(channels: (string|integer)[]?) the same, and the optimizer's state too
---@field with_hook fun(hook: ddprt.Hook): ddprt.Run the same run, whose buckets have this hook in place of the job's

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
  "link_bytes",
  "host_bytes",
  "compression_error",
  "gradient_norm",
  "loss_scale",
  "test_accuracy",
  "test_loss",
  "reloaded",
  "reload_failed",
}

local AGREEMENT = check.one_of { "sum", "mean", "product", "min", "max" }

--- Adds a line for each plain value in `value`. Anything else counts by its type.
---@param facts string[]
---@param path string
---@param value any
---@param seen table<table, boolean>
---@param depth integer
---@return string[] facts
local function list_facts(facts, path, value, seen, depth)
  if type(value) ~= "table" or seen[value] or getmetatable(value) then
    local text = type(value) == "number" and ("%.15g"):format(value) or check.show(value)
    table.insert(facts, path .. " = " .. (type(value) == "string" and ("%q"):format(value) or text))
    return facts
  end
  check.depth("expect_same: the value", depth)
  seen[value] = true
  for _, key in ipairs(check.sorted_keys(value)) do
    local inner = type(key) == "string" and path .. "." .. key or ("%s[%s]"):format(path, check.show(key))
    list_facts(facts, inner, value[key], seen, depth + 1)
  end
  return facts
end

---@param world ddprt.Comm
---@return integer[]
local function nodes(world)
  local file = assert(io.open "/proc/sys/kernel/hostname")
  local host, first_ranks, found = file:read "*a", {}, {}
  file:close()
  for index, name in ipairs(texts.allgather(world, "run.nodes", host)) do
    first_ranks[name] = first_ranks[name] or index - 1
    found[index] = first_ranks[name]
  end
  return found
end

---@param buckets ddprt.Bucket[]
---@param channels (string|integer)[]?
local function add_residuals(buckets, channels)
  if channels == nil then return end
  check.only_list("average_weights", "the channels", channels)
  for _, bucket in ipairs(buckets) do
    for _, channel in ipairs(channels) do
      local owed = bucket:take_residual(channel)
      if owed then
        bucket:weights():add(owed)
        owed:close()
      end
    end
  end
end

---@type table<table, boolean>
local is_run = setmetatable({}, { __mode = "k" })

--- Lets a function of the run be called with a colon too.
---@param name string
---@param callee function
---@return function
local function with_either_call(name, callee)
  callee = check.limited("run." .. name, callee)
  return function(first, ...)
    if is_run[first] then return callee(...) end
    return callee(first, ...)
  end
end

---@class ddprt.RunOwner
---@field log fun(name: string, value: any)
---@field stop fun()
---@field average fun(with_optimizer: boolean)
---@field wait_for fun(name: "loss"|"skipped"): any those are nil while they are on their way from a GPU

---@param world ddprt.Comm
---@param engine ddprt.RunOwner
---@return ddprt.Run
return function(world, engine)
  ---@type table<string, any>
  local run = {
    step = 0,
    epoch = 0,
    lr = 0,
    seconds = 0,
    sync_seconds = 0,
    planned_steps = math.huge,
    planned_epochs = math.huge,
    steps_per_epoch = math.huge,
    is_ending = false,
    is_last_step = false,
    loss = 0 / 0,
    skipped = false,
    comm = world,
    buckets = {},
  }
  local calls = { stop = engine.stop }
  function calls.nodes()
    return nodes(world)
  end
  function calls.agree(value, op)
    local mine = values.from_lists(check.value("agree: the value", value, check.number), "f64", "cpu")
    if op == nil then return comm.overhead_broadcast(world, "run.agree", mine):item() end
    check.value("agree: the reduction", op, AGREEMENT)
    return comm.overhead_allreduce(world, "run.agree (" .. op .. ")", mine, op):item()
  end
  function calls.expect_same(name, value)
    check.value("expect_same: the name", name, check.string)
    agreement.expect_same(world, "run.expect_same", list_facts({}, name, value, {}, 1))
  end
  function calls.log(name, value)
    check.value("log: the name", name, check.string)
    if OWN_METRICS.test(name) then blame.raise("log: '%s' is one of ddprt's own metrics", name) end
    engine.log(name, check.value("log: the value", value, LOGGED))
  end
  function calls.average_weights(channels)
    add_residuals(run.buckets, channels)
    engine.average(false)
  end
  function calls.average_replicas(channels)
    add_residuals(run.buckets, channels)
    engine.average(true)
  end
  function calls.epochs_at(step)
    return check.value("epochs_at: the step", step, check.number) / run.steps_per_epoch
  end
  function calls.with_hook(hook)
    local other = setmetatable({ buckets = {} }, { __index = run })
    for index, bucket in ipairs(run.buckets) do
      other.buckets[index] = bucket:with_hook(hook)
    end
    is_run[other] = true
    return other
  end
  for name, callee in pairs(calls) do
    run[name] = with_either_call(name, callee)
  end
  is_run[run] = true
  local class = getmetatable(check.strict("the run", run))
  local refuse = class.__index
  function class.__index(_, name)
    if name ~= "loss" and name ~= "skipped" then return (refuse(run, name)) end
    return engine.wait_for(name)
  end
  return run
end

--- Makes a host's job: its world, its hook, policy and optimizer, its buckets and its stepper.
local blame = require "ddprt.base.blame"
local borrowed = require "ddprt.ffi.borrowed"
local byte_of = require("ddprt.checkpoint.index").byte_of
local comm = require "ddprt.ffi.comm"
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"
local job = require "ddprt.ffi.job"
local job_record = require "ddprt.resume.job_record"
local load_parts = require "ddprt.host.parts"
local loads = require "ddprt.watch.loads"
local new_memory = require "ddprt.host.memory"
local new_random_state = require "ddprt.resume.random_state"
local new_rows = require "ddprt.host.rows"
local new_stepper = require "ddprt.train.stepper"
local new_upvalues = require "ddprt.resume.upvalues"
local pairs = require "ddprt.base.pairs"
local seed = require "ddprt.train.seed"
local set = require "ddprt.cli.set"
local settings = require "ddprt.settings"
local task = require "ddprt.ffi.task"

--- What the host left out is false.
---@class ddprt.HostOptions
---@field comm number the address of its root communicator
---@field gather number see ddprt.host.memory
---@field lend number likewise
---@field caller "attach"|"comm_hook"|"optimizer"
---@field device string
---@field shares_nccl boolean whether its collectives go through an NCCL communicator that the host's program uses too
---@field parameters ddprt.NamedShape[] that are trained, in model order
---@field facts string[]
---@field hook string|false
---@field policy string|false
---@field method string|false
---@field optimizer string|false
---@field lr number|false
---@field bucket_mb number
---@field seed integer
---@field steps integer|false
---@field steps_per_epoch integer|false
---@field measure_error integer|false
---@field out string|false
---@field overwrite boolean
---@field watch boolean
---@field script string the program's file
---@field id string of this rank's making; rank 0's names a new run
---@field threads integer
---@field args { name: string, value: any }[] for `ddprt.args`
---@field texts table<string, string> by path, in hexadecimal, what to take a user's file to hold

---@class ddprt.HostJob
---@field options ddprt.HostOptions
---@field hook ddprt.Hook
---@field policy ddprt.Policy
---@field optimizer ddprt.Optimizer?
---@field schedule ddprt.Schedule? the optimizer's, which then takes the place of the host's rate
---@field traits table what the host must know of the method
---@field updated integer[] the buckets that the optimizer is to update in this step
---@field spares_gradients boolean? whether the optimizer has left them as they were, in every step so far
---@field memory ddprt.HostMemory
---@field stepper ddprt.Stepper
---@field engine ddprt.Engine
---@field rows ddprt.HostRows
---@field parts ddprt.Parts
---@field record ddprt.JobRecord
---@field started_on string? until the first step, the digest of the weights that the policy's `on_start` left
---@field loss_scale number
---@field world_collectives integer when the step began

local SPELLINGS = {
  ["--hook"] = "hook=",
  ["--policy"] = "policy=",
  ["--method"] = "method=",
  ["--optimizer"] = "optimizer=",
  ["--out"] = "out=",
  ["--overwrite"] = "overwrite=True",
  ["--resume"] = "load()",
  ["--set"] = "args=",
  ["--watch"] = "watch=True",
}
local DEFAULT_BUCKET_MB = 25

--- Stands in for the command line, which a run's description and messages go by.
---@param options ddprt.HostOptions
local function take_settings(options)
  local hook = options.hook or "allreduce"
  local is_plain = options.method and not options.hook or hook == "allreduce" and (options.policy or options.optimizer)
  settings.spellings, settings.flags =
    SPELLINGS, {
      script = options.script,
      hook = not is_plain and hook or nil,
      policy = options.policy or nil,
      method = options.method or nil,
      optimizer = options.optimizer or nil,
      set = options.args,
      watch = options.watch,
      bucket_mb = options.bucket_mb ~= DEFAULT_BUCKET_MB and options.bucket_mb or nil,
    }
  set.apply(settings.flags)
  for path, digits in pairs(options.texts) do
    settings.texts[path] = digits:gsub("%x%x", byte_of)
  end
  device.set_threads(options.threads)
end

--- Notes how the scripts are before the policy starts, since a state holds only what has changed.
---@param self ddprt.HostJob
local function note_start(self)
  local options, engine, watcher = self.options, self.engine, self.stepper.watcher
  local described = { hook = self.hook, policy = self.policy, seed = options.seed, steps = options.steps or nil }
  described.optimizer, described.lr = self.optimizer, self.schedule
  local parts = { job = described, engine = engine, stepper = self.stepper, recorder = self.rows.recorder }
  parts.upvalues, parts.random_state = new_upvalues(parts), new_random_state()
  self.parts, self.record = parts, job_record.of(parts.job, engine.tensors, parts.upvalues)
  if not watcher then return end
  function watcher.on_reload()
    parts.upvalues:walk()
    self.record = job_record.of(parts.job, engine.tensors, parts.upvalues)
  end
end

---@param options ddprt.HostOptions
local function enter_world(options)
  job.adopt(borrowed.pointer("ddprt_comm *", options.comm))
  comm.world()
  device.default, task.SCRIPT.device = options.device, options.device
  device.open()
  if options.device == "cpu" then device.refusals.cuda = "the model is on the CPU, so this job has no GPU" end
  _G.ddprt = ddprt
  rawset(os, "exit", function()
    blame.raise "os.exit would end the whole program: raise an error, or have a policy call run.stop"
  end)
end

--- Every rank calls it.
---@param options ddprt.HostOptions
---@return ddprt.HostJob
return function(options)
  enter_world(options)
  take_settings(options)
  if options.watch then loads.track() end
  local self = { options = options, loss_scale = 1, world_collectives = 0 }
  local chosen = seed.run_script(options.seed, function()
    return load_parts(options)
  end, ddprt)
  self.hook, self.policy, self.optimizer = chosen.hook, chosen.policy or {}, chosen.optimizer
  self.schedule = type(chosen.lr) ~= "number" and chosen.lr or nil
  self.traits = {
    has_policy = chosen.policy ~= nil,
    has_optimizer = chosen.optimizer ~= nil,
    has_schedule = self.schedule ~= nil,
    refuses_clipping = chosen.refuses_clipping,
    lr = ("%.17g"):format(self.schedule and (chosen.peak_lr or 0) or chosen.lr or 0),
  }
  self.memory = new_memory(options.parameters, options.bucket_mb, options.gather, options.lend)
  self.stepper = new_stepper {
    parameters = options.parameters,
    bucket_mb = options.bucket_mb,
    tensors = self.memory.tensors,
    host_weights = self.memory.weights,
    hook = self.hook,
    policy = self.policy,
    optimizer = self.optimizer,
    clip_norm = chosen.clip_norm,
    measure_error = options.measure_error or nil,
    facts = options.facts,
    checks_replicas = true,
    listener = function() end,
  }
  set.warn_of_unmentioned()
  self.engine = self.stepper.engine
  local run, context = self.engine.run, self.engine.context
  context.peak_lr, context.optimizer_state = chosen.peak_lr, context.optimizer_state or self.memory.optimizer_state
  run.planned_steps, run.steps_per_epoch = options.steps or math.huge, options.steps_per_epoch or math.huge
  self.rows = new_rows(options)
  note_start(self)
  return self
end

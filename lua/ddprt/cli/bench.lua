local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local collector = require "ddprt.ffi.collector"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local generator = require "ddprt.ffi.generator"
local jobs = require "ddprt.train.job"
local known_shapes = require "ddprt.cli.shapes"
local method = require "ddprt.declare.method"
local new_durations = require "ddprt.train.durations"
local new_recorder = require "ddprt.train.recorder"
local new_stepper = require "ddprt.train.stepper"
local placement = require "ddprt.train.placement"
local profiles = require "ddprt.cli.profile"
local rate = require "ddprt.declare.rate"
local scripts = require "ddprt.cli.scripts"
local seconds = require("ddprt.ffi.job").seconds
local set = require "ddprt.cli.set"
local settings = require "ddprt.settings"
local show = require "ddprt.show"
local tensor = require "ddprt.ffi.tensor"

---@class ddprt.Summary
---@field optimizer_ms number?
---@field mean_optimizer_ms number?

local STEPS, GRADIENT_SIZE = 20, 0.01

local EPILOG = [[
Examples:
  ddprt bench -n 2 --shapes resnet18 --hook 'powersgd{rank=4}'
  ddprt bench -n 2 --shapes job.lua --hook my_hook.lua
  ddprt bench -n 2 --hook my_hook.lua --profile
  ddprt bench --optimizer adamw]]

--- The parameters, and the hook, policy and layout: those of the flags, else of the job file, else the defaults.
--- It has an optimizer only if that is a flag's or a method's.
---@param shapes string
---@return table options for the stepper
local function subject_of(shapes)
  if shapes:lower():find "%.lua$" then
    local job = jobs.read(scripts.run_file(shapes), { "model", "optimizer" })
    local has_optimizer = settings.overrides.optimizer or job.method and job.method.optimizer
    return {
      parameters = placement.plan(job, {}).trained,
      hook = job.hook,
      policy = job.policy,
      optimizer = has_optimizer and job.optimizer or nil,
      lr = has_optimizer and job.lr or nil,
      clip_norm = job.clip_norm,
      bucket_mb = job.bucket_mb,
      bucket_of = job.bucket_of,
    }
  end
  if not known_shapes[shapes] then
    blame.raise(
      "--shapes: '%s' is neither a job's .lua file nor a known model; %s",
      shapes,
      check.suggest(shapes, known_shapes)
    )
  end
  local chosen, parameters = settings.overrides, known_shapes[shapes]()
  local options = method.alone(chosen.method, chosen, parameters)
  options.hook, options.policy = options.hook or require("ddprt.hooks").allreduce(), options.policy or {}
  options.parameters, options.bucket_mb = parameters, chosen.bucket_mb or jobs.BUCKET_MB
  return options
end

--- Times each of an optimizer's steps, with its collectives.
---@param runner ddprt.OptimizerRunner
---@return ddprt.Durations
local function time_updates(runner)
  local update, durations = runner.update, new_durations()
  rawset(runner, "update", function(...)
    device.synchronize()
    local started = seconds()
    update(...)
    device.synchronize()
    durations:add(1e3 * (seconds() - started))
  end)
  return durations
end

--- Returns a function that runs so many steps, all on the same random gradients.
---@param stepper ddprt.Stepper
---@param lr ddprt.Rate
---@return fun(steps: integer, profile: ddprt.Profile?)
local function start(stepper, lr)
  local engine, sources, noise = stepper.engine, {}, generator.new "per_rank"
  for index, tensors in ipairs(engine.tensors) do
    sources[index] = noise:normal(tensor.empty_like(tensors.buffer), 0, GRADIENT_SIZE)
  end
  stepper:start(rate.at(lr, 1, engine.run))
  return function(steps, profile)
    for _ = 1, steps do
      for index, tensors in ipairs(engine.tensors) do
        tensors.buffer:copy(sources[index])
      end
      stepper:step_filled(rate.at(lr, engine.run.step + 1, engine.run), profile)
      if stepper.is_stopped then break end
    end
    stepper:flush()
  end
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt bench [OPTION...]"
    parser:description(
      "Times a hook or a method on random gradients of a model's shapes. They are refilled, untimed, each step. The "
        .. "step of --optimizer, or of a method's optimizer, is timed too."
    )
    parser:epilog(EPILOG)
    shared.value(parser, "--shapes", "MODEL", shared.text, "resnet18 (the default), gpt2, or a job's .lua file.")
    shared.value(parser, "--steps", "N", check.count, ("Take the mean of this many steps (default %d)."):format(STEPS))
    parser:flag("--profile", "Run as many steps again, and list the hook's lines by time, to show what to fuse.")
    shared.json(parser)
    shared.ranks(parser)
  end,
  run = function(flags)
    local options = subject_of(flags.shapes or "resnet18")
    set.warn_of_unmentioned()
    local recorder = new_recorder(options.parameters)
    options.measure_error = flags.measure_error
    local profile
    function options.listener(record)
      if not profile then recorder:add(record) end
    end
    local stepper = new_stepper(options)
    local engine, updates = stepper.engine, stepper.optimizer and time_updates(stepper.optimizer)
    if type(options.lr or 1) ~= "number" then engine.run.planned_steps = flags.steps or STEPS end
    engine.context.peak_lr = options.lr and rate.peak(options.lr, options.optimizer)
    local run_steps = start(stepper, options.lr or 1)
    local collecting_seconds = collector.seconds
    run_steps(flags.steps or STEPS)
    stepper:warn_of_idle_hook()
    recorder:add_traffic(engine:take_traffic())
    local summary = recorder:finish {
      buckets = #engine.tensors,
      optimizer_ms = updates and updates:median(),
      mean_optimizer_ms = updates and updates:mean(),
    }
    if flags.profile then
      profile = profiles.new((collector.seconds - collecting_seconds) / summary.steps)
      run_steps(flags.steps or STEPS, profile)
      summary.profile = profile:lines(4 * summary.parameters)
    end
    if comm.world().rank > 0 or flags.json then return summary end
    local buckets, ranks = show.counted(#engine.tensors, "bucket"), show.counted(summary.ranks, "rank")
    print(("%d values in %s on %s"):format(summary.parameters, buckets, ranks))
    local per_step = summary.payload_bytes / summary.steps
    local ratio = per_step > 0 and (", %.1fx less than the gradients"):format(4 * summary.parameters / per_step) or ""
    local format = "%.4g ms a step (the mean of %d; the median is %.4g ms); %s sent a step%s"
    print(format:format(summary.mean_sync_ms, summary.steps, summary.sync_ms, show.bytes(per_step), ratio))
    if summary.optimizer_ms then
      format = "%.4g ms a step in the optimizer, with its collectives (the mean; the median is %.4g ms)"
      print(format:format(summary.mean_optimizer_ms, summary.optimizer_ms))
    end
    if summary.host_bytes > 0 then
      print(("%s left each host a step"):format(show.bytes(summary.host_bytes / summary.steps)))
    end
    if summary.compression_error then print(("relative error %.3g"):format(summary.compression_error)) end
    if summary.profile then print("\n" .. profiles.show(summary.profile)) end
    return summary
  end,
}

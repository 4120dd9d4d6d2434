local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local files = require "ddprt.ffi.files"
local jobs = require "ddprt.train.job"
local method = require "ddprt.declare.method"
local new_recorder = require "ddprt.train.recorder"
local new_stepper = require "ddprt.train.stepper"
local optimizers = require "ddprt.declare.optimizers"
local out_lock = require "ddprt.out_lock"
local rate = require "ddprt.declare.rate"
local rows = require "ddprt.cli.rows"
local say = require "ddprt.say"
local scripts = require "ddprt.cli.scripts"
local sgd = require "ddprt.optim.sgd"
local show = require "ddprt.show"
local together = require "ddprt.checkpoint.together"
local trace = require "ddprt.train.trace"

local EPILOG = [[
Examples:
  ddprt train -n 2 job.lua --steps 20 --record 20 --out run
  ddprt replay run/trace --hook my_hook.lua --hook 'powersgd{rank=2}' --hook allreduce
  ddprt replay run/trace --method demo --lr 0.001 --out replayed

The error is the distance from the ranks' exact mean, relative to that mean, averaged over the steps.]]

--- Locks `--out`, and clears it of an earlier trace. Every rank calls it, and rank 0 gets the lock.
---@param flags table
---@return ddprt.OutLock?
local function take_out(flags)
  local lock
  together.on_first(comm.world(), "the folder for the results", function()
    lock = out_lock.take(flags.out)
    if not trace.exists(flags.out) then return end
    if flags.overwrite then return trace.remove(flags.out) end
    blame.raise_at(nil, "%s holds a trace, which this would replace: give another --out, or --overwrite", flags.out)
  end)
  return lock
end

--- The files get their names at the end, by when the folder's may be another job's.
---@param lock ddprt.OutLock?
local function expect_in_place(lock)
  together.on_first(comm.world(), "the folder for the results", function()
    if lock and lock:find() ~= lock.out then
      blame.raise_at(nil, "%s was moved or removed during the replay", lock.out)
    end
  end)
end

---@type ddprt.TypedFlag[]
local typed

--- Each row loads its parts afresh, since they may keep state in their upvalues.
---@param row ddprt.Row
---@param flags table
---@param parameters ddprt.NamedShape[]
---@return table job
local function load_row(row, flags, parameters)
  local parts = {
    hook = row.hook and scripts.hook(row.hook),
    policy = flags.policy and scripts.policy(flags.policy),
    optimizer = flags.optimizer and scripts.optimizer(flags.optimizer),
  }
  local job = method.alone(row.method and scripts.method(row.method), parts, parameters)
  local main = optimizers.main(job.optimizer)
  if flags.lr and main and main.given_lr and main.given_lr ~= flags.lr then say("--lr replaces %s's lr", main.name) end
  job.hook, job.optimizer, job.lr =
    job.hook or scripts.hook "allreduce", job.optimizer or sgd(), flags.lr or job.lr or 1
  return job
end

---@param recorded ddprt.Trace
---@param row ddprt.Row
---@param flags table
---@return ddprt.Summary
local function replay(recorded, row, flags)
  local recorder, job = new_recorder(recorded.parameters), load_row(row, flags, recorded.parameters)
  local options = {
    parameters = recorded.parameters,
    hook = job.hook,
    policy = job.policy or {},
    optimizer = job.optimizer,
    clip_norm = job.clip_norm,
    bucket_mb = flags.bucket_mb or jobs.BUCKET_MB,
    measure_error = flags.measure_error or 1,
    facts = { ("%d steps"):format(recorded.steps) },
    listener = function(record)
      recorder:add(record)
    end,
  }
  blame.fallback = recorded.path
  local stepper = new_stepper(options)
  local engine = stepper.engine
  blame.fallback, engine.run.planned_steps = nil, recorded.steps
  local lock = flags.out and take_out(flags)
  local results = flags.out and trace.create(flags.out, recorded.parameters, engine.tensors, recorded.steps, true)
  local function write_results()
    if results then results:advance(#recorded.parameters) end
  end
  engine.context.observers.reduced = write_results
  engine.context.peak_lr = rate.peak(job.lr, job.optimizer)
  stepper:start(rate.at(job.lr, 1, engine.run))
  for step = 1, recorded.steps do
    for _, tensors in ipairs(engine.tensors) do
      for position, name in ipairs(tensors.names) do
        recorded.read(step, name, tensors.gradients[position])
      end
    end
    stepper:step_filled(rate.at(job.lr, step, engine.run))
    write_results()
    if stepper.is_stopped then break end
  end
  stepper:flush()
  stepper:warn_of_idle_hook()
  recorder:add_traffic(engine:take_traffic())
  if results then
    expect_in_place(lock)
    results:close()
  end
  return recorder:finish { hook = not row.method and (row.hook or "allreduce") or nil, method = row.method }
end

---@param summaries table[]
local function print_table(summaries)
  local lines = { { "hook", "sent a step", "less by", "mean ms a step", "error", "skipped" } }
  for _, summary in ipairs(summaries) do
    local per_step = summary.payload_bytes / summary.steps
    if summary.method then lines[1][1] = "method" end
    table.insert(lines, {
      show.plain(summary.hook or summary.method),
      show.bytes(per_step),
      per_step > 0 and ("%.1fx"):format(4 * summary.parameters / per_step) or "-",
      ("%.3g"):format(summary.mean_sync_ms),
      summary.compression_error and ("%.3g"):format(summary.compression_error) or "-",
      tostring(summary.skipped_steps),
    })
  end
  local first = summaries[1]
  print(("%d steps of %d values on %s"):format(first.steps, first.parameters, show.counted(first.ranks, "rank")))
  print(show.table(lines))
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt replay TRACE [OPTION...]"
    parser:description(
      "Runs each hook and each method over recorded gradients; --policy and --optimizer apply to all. Weights start "
        .. "at zero, by default under plain SGD."
    )
    parser:epilog(EPILOG)
    parser:argument("trace", "A folder with rank0.safetensors, rank1.safetensors, ...: a rank is started for each.")
    shared.value(parser, "--lr", "RATE", check.not_negative, "The learning rate (default: the optimizer's, or 1).")
    shared.value(
      parser,
      "--out",
      "DIR",
      shared.text,
      "Write each step's reduced gradients and weights there, as a trace."
    )
    shared.overwrite(parser, "the trace in --out")
    shared.json(parser)
    shared.ranks(parser, { hooks = true, methods = true })
    typed = shared.typed
  end,
  ranks = function(flags)
    local count = trace.rank_count(flags.trace)
    if (flags.ranks or count) ~= count then
      blame.raise("-n is %d, but %s has %s", flags.ranks, flags.trace, show.counted(count, "rank"))
    end
    if flags.overwrite and not flags.out then blame.raise "--overwrite needs --out" end
    if flags.out and #flags.hooks + #flags.methods > 1 then
      blame.raise "--out holds one hook's results: give one --hook or one --method"
    end
    if flags.out and files.is_same(flags.out, flags.trace) then
      blame.raise "--out would overwrite the trace: use another folder"
    end
    return count
  end,
  run = function(flags)
    local recorded, summaries = trace.open(flags.trace), {}
    for index, row in ipairs(rows.of(flags, typed)) do
      summaries[index] = replay(recorded, row, flags)
    end
    if comm.world().rank == 0 and not flags.json then print_table(summaries) end
    return #summaries == 1 and summaries[1] or { runs = summaries }
  end,
}

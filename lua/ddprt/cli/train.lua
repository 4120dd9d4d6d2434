local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local scripts = require "ddprt.cli.scripts"
local set = require "ddprt.cli.set"
local unused = require "ddprt.cli.unused"

local EPILOG = [[
A job file returns a table:
  local nn = ddprt.nn
  return {
    model = nn.sequential { nn.flatten(), nn.linear(784, 128), nn.relu(), nn.linear(128, 10) },
    data = ddprt.data.fashion_mnist(),
    optimizer = ddprt.optim.sgd { lr = 0.02, momentum = 0.9 },
    epochs = 3,
    batch_size = 64,
  }

Examples:
  ddprt train -n 2 job.lua --hook 'powersgd{rank=2, warmup=10}'
  ddprt train -n 4 job.lua --hook my_hook.lua --steps 200 --out runs/first]]

local command = {}

--- The flags that `compare` has too, besides those of ranks and checkpoints.
---@param parser any
---@param shared ddprt.SharedFlags
function command.declare_job(parser, shared)
  local value = shared.value
  parser:argument("job", "A Lua file that returns the job.")
  value(parser, "--epochs", "N", check.count, "Train for this many epochs.")
  value(parser, "--steps", "N", check.count, "Train for this many steps.")
  value(parser, "--evaluate-every", "N", check.count, "Also evaluate on the test data every N steps.")
  value(parser, "--record", "N", check.count, "Keep the first N steps' gradients in DIR/trace, for `ddprt replay`.")
end

---@param parser any
---@param shared ddprt.SharedFlags
function command.declare(parser, shared)
  parser:usage "Usage: ddprt train JOB.lua [OPTION...]"
  parser:description("Trains the model that a job file describes. Options replace the job's own keys."):epilog(EPILOG)
  command.declare_job(parser, shared)
  shared.value(parser, "--out", "DIR", shared.text, "Write metrics.jsonl, summary.json and model.safetensors there.")
  shared.overwrite(parser, "the finished run, model or checkpoints in --out")
  -- These four are for `compare`.
  parser:option("--optional-set"):count("*"):hidden(true) -- a name that another run reads
  parser:option("--swept"):count("*"):hidden(true)
  parser:flag("--note-reads"):hidden(true)
  parser:flag("--shared-machine"):hidden(true)
  shared.json(parser)
  shared.watch(parser)
  shared.checkpoints(parser)
  shared.ranks(parser)
end

---@param flags table
---@return ddprt.Summary
function command.run(flags)
  local job = scripts.run_file(flags.job)
  if job == nil then
    blame.raise "the file returns no job: end it with `return { model = ..., ... }`, or use `ddprt run`"
  end
  if type(job) == "table" and not (flags.out or job.out) then unused.expect_none_for_folder(flags) end
  set.warn_of_unmentioned()
  return require "ddprt.train.loop"(job)
end

return command

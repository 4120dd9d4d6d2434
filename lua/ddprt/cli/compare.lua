local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local job = require "ddprt.ffi.job"
local report_command = require "ddprt.cli.report"
local sweep = require "ddprt.cli.sweep"
local train = require "ddprt.cli.train"

local DESCRIPTION = "Trains a job once for each method, and once for each hook under each policy, from the same seed; "
  .. "and all of those with each optimizer and each swept value. Then prints a table and writes report.html. The "
  .. "others are compared with the first. The options of `ddprt train` go to every run. "
  .. "With --resume, it keeps what finished in --out, and runs the rest, which may be more than before."

local EPILOG = [[
Examples:
  ddprt compare -n 2 job.lua --hook allreduce --hook fp16 --hook 'powersgd{rank=2, warmup=10}'
  ddprt compare -n 2 job.lua --policy every_step --policy 'local_sgd{period=8}' --seeds 3
  ddprt compare -n 2 job.lua --method allreduce --method 'diloco{period=16}' --method demo
  ddprt compare job.lua --method 'diloco{period=$p}' --sweep p=16,64 --sweep n=2,4
  ddprt compare -n 2 job.lua --method 'demo{lr=$lr}' --sweep lr=1e-3,3e-3 --network 100mbit,50ms]]

local SWEEP = "Make a run for each value, which an expression reads as $NAME and a script as ddprt.args.NAME. "
  .. "The name n is the rank count. Repeat it for all combinations."
local JOBS = "Make up to N runs at once, or with auto as many as the cores or GPUs allow. Their times are marked."

---@type ddprt.TypedFlag[]
local typed

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser
      :usage(
        "Usage: ddprt compare JOB.lua [--method X]... [--hook X]... [--policy X]... [--sweep NAME=A,B]... [OPTION...]"
      )
      :description(DESCRIPTION)
    parser:epilog(EPILOG)
    train.declare_job(parser, shared)
    local value = shared.value
    value(parser, "--out", "DIR", shared.text, "For report.html and a folder for each run (default runs/compare-N).")
    value(
      parser,
      "--seeds",
      "N",
      check.whole_between(1, 1000),
      "Run each with N seeds, from --seed, to show the spread."
    )
    parser:option("--sweep", SWEEP):argname("NAME=A,B"):count("*"):target("sweeps"):convert(sweep.parse)
    value(parser, "--jobs", "N", check.either(check.count, check.one_of { "auto" }), JOBS)
    report_command.declare_target(parser, shared)
    shared.overwrite(parser, "the comparison in --out")
    parser:flag("--watch"):hidden(true) -- to say why not
    shared.json(parser)
    shared.checkpoints(parser)
    shared.ranks(parser, { hooks = true, policies = true, methods = true, optimizers = true })
    typed = shared.typed
  end,
  main = function(flags, executable)
    job.expect_mpi()
    if job.is_launched() then blame.raise "compare starts its own ranks: run it with -n, not under mpirun or srun" end
    if flags.watch then blame.raise "compare cannot --watch, since a run's code must stay the same: use train" end
    if flags.overwrite and not flags.out then blame.raise "--overwrite needs --out, the comparison's folder" end
    if flags.resume and not flags.out then blame.raise "--resume needs --out, the comparison's folder" end
    local code, lock, mistake = require("ddprt.cli.comparison").run(executable, flags, typed)
    if not lock then return code end
    local out = lock:path()
    local report = require "ddprt.report"
    local findings = report.read({ out }, { tolerant = true, networks = flags.networks })
    report.publish(findings, out .. "/report.html", flags.json)
    local problem = lock:problem() or mistake
    if problem then blame.raise("%s", problem) end
    for _, variant in ipairs(findings.variants) do
      for _, run in ipairs(variant.runs) do
        if code == 0 and run.state ~= "finished" then code = 1 end
      end
    end
    return code
  end,
}

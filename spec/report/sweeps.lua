--- Runs `ddprt compare` for the specs of sweeps.
local dkjson = require "dkjson"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local sweeps = {}

--- The command's result, with the table's `rows`, their `names`, and the `started` runs' folders.
function sweeps.read(result)
  result.rows, result.started = (dkjson.decode(result.stdout) or {}).results or {}, {}
  result.names = jobs.column(result.rows, "name")
  for folder in result.stderr:gmatch "%[%d+/%d+%] [^\n,]*/([^\n,]*)" do
    table.insert(result.started, folder)
  end
  return result
end

--- Each run has 4 steps, and one thread a rank.
function sweeps.try(job, out, ...)
  return sweeps.read(process.ddprt { "compare", job, "--threads", 1, "--steps", 4, "--json", "--out", out, ... })
end

function sweeps.run(...)
  return process.expect_success(sweeps.try(...))
end

return sweeps

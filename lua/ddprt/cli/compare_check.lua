--- `ddprt compare` runs this on its ranks first, so that a mistake in the last hook does not wait for the first's run.
--- The first argument is a file. It gets the place of each `--set` that a hook or a policy reads, which the runs of the
--- others need not. Each further argument is KIND=TEXT.
local job = require "ddprt.ffi.job"
local later_code = require "ddprt.cli.later_code"
local output = require "ddprt.output"
local scripts = require "ddprt.cli.scripts"
local settings = require "ddprt.settings"

local loaded, places = {}, {}
for _, argument in ipairs { select(2, ...) } do
  local kind, given = argument:match "^(%a+)=(.*)$"
  if kind ~= "job" then
    table.insert(loaded, scripts[kind](given))
  else
    local chunk, problem = loadfile(given) -- running it would load its data once more
    if not chunk then error(problem, 0) end
  end
end
local outlook = later_code.outlook(loaded)
for place, setting in ipairs(settings.flags.set) do
  local name = setting.name
  if not settings.unread[name] or (outlook.may_read_args and outlook.was_named[name]) then
    table.insert(places, place)
  end
end
if places[1] and job.rank() == 0 then
  local file = output.open((...))
  file:write(table.concat(places, " "))
  file:close()
end
settings.unread = {} -- the job has not had its turn to read them

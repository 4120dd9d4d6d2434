--- `ddprt compare` runs this on its ranks first, so that a mistake in the last hook does not wait for the first's run.
--- The arguments are a file to write, the job's file, and then KIND=TEXT for each --hook, --method and so on. The file
--- gets the index of each `--set` that one of those reads or mentions, which the runs of the others need not read.
local job = require "ddprt.ffi.job"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local scripts = require "ddprt.cli.scripts"
local settings = require "ddprt.settings"

local answer, job_file = ...
local chunk, problem = loadfile(job_file) -- running it would load its data once more
if not chunk then error(problem, 0) end
for _, setting in pairs(settings.unread) do
  setting.is_mentioned = false -- by the job, or by this file
end
for _, argument in ipairs { select(3, ...) } do
  local kind, given = argument:match "^(%a+)=(.*)$"
  scripts[kind](given)
end
local indices = {}
for index, setting in ipairs(settings.flags.set) do
  local unread = settings.unread[setting.name]
  if not unread or unread.is_mentioned then table.insert(indices, index) end
end
if indices[1] and job.rank() == 0 then output.write_whole(answer, table.concat(indices, " ")) end
settings.unread = {} -- the job has not had its turn to read them

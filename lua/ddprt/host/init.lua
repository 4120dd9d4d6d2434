--- What a program in another language calls, through runtime/host. Each job has a Lua state of its own, so `comm.world`
--- is that job's. The first verb is "open", with the options; the others are the functions of the modules below.
local blame = require "ddprt.base.blame"
local json = require "ddprt.json"
local pairs = require "ddprt.base.pairs"
local set_up = require "ddprt.host.setup"
local task = require "ddprt.ffi.task"
local training = require "ddprt.ffi.training"

---@type ddprt.HostJob
local job

---@type table<string, fun(job: ddprt.HostJob, text: string, ...: number): any>
local verbs = {
  open = function(_, text)
    job = set_up((json.decode(text)))
    return job.traits
  end,
}
for _, module in ipairs { require "ddprt.host.steps", require "ddprt.host.records", require "ddprt.host.state" } do
  for name, verb in pairs(module) do
    verbs[name] = verb
  end
end

--- A table is returned as JSON.
---@param verb string
---@param ... any
---@return string?
return function(verb, ...)
  local is_sound, result = xpcall(verbs[verb], blame.explain, job, ...)
  task.switch(task.SCRIPT) -- libddprt has one current journal and stream for all the process's jobs
  training.finish_deferred_check() -- a hook's error can leave one waiting, on memory that the host may then free
  if not is_sound then
    training.drop_deferred_divisions()
    error(result, 0)
  end
  return type(result) == "table" and json.encode(result) or result
end

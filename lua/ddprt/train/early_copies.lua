--- When a script's later job has another seed, weights that were read before it are drawn again. A copy that the script
--- has made of them would keep the old values, so it is refused.
local blame = require "ddprt.base.blame"
local graphs = require "ddprt.checkpoint.graph"
local paths = require "ddprt.checkpoint.paths"
local storage = require "ddprt.ffi.storage"
local value = require "ddprt.nn.value"

local COPIED = "the job's seed is %d, but %s is a copy of '%s' as it was drawn under the seed %d: call ddprt.seed(%d) "
  .. "before making the model"

--- The locals of the user's functions that are running, and the job.
---@param job ddprt.Job
---@return { [1]: string, [2]: any }[]
local function roots_of(job)
  local roots = {}
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "S")
    if not frame then break end
    for index = 1, blame.is_ours(frame.source) and 0 or math.huge do
      local name, held = debug.getlocal(level, index)
      if not name then break end
      roots[#roots + 1] = { name, held }
    end
  end
  roots[#roots + 1] = { "job", job }
  return roots
end

--- Raises if the script holds such a copy.
---@param job ddprt.Job
---@param parameters ddprt.NamedParameter[]
return function(job, parameters)
  local by_digest, is_own = {}, {}
  for _, parameter in ipairs(parameters) do
    if value.has_missed_seed(parameter.value, parameter.name, job.seed) then
      local weights = value.data(parameter.value)
      by_digest[storage.digest(weights)], is_own[storage.placement(weights) or false] = parameter, true
    end
  end
  if not next(by_digest) then return end
  for _, reached in ipairs(graphs.new(roots_of(job)).list) do
    local parameter = by_digest[graphs.digest(reached.object, is_own)]
    if parameter then
      blame.raise(COPIED, job.seed, paths.of(reached), parameter.name, value.early_seed(parameter.value), job.seed)
    end
  end
end

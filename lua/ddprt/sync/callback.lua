--- Calling users' hooks, policies and optimizers, so that errors and timeouts name them.
local blame = require "ddprt.base.blame"
local task = require "ddprt.ffi.task"

local callback = {}

---@type table<function|table, { text: string, site: string? }>
local descriptions = setmetatable({}, { __mode = "k" })

--- Says that a function starts. Hand both results to `leave` when it has returned.
---@param role string
---@param callee function|table
---@return string?
---@return string?
function callback.enter(role, callee)
  local known = descriptions[callee]
  if not known then
    local site = blame.origin(callee) or task.current.site
    known = { site = site, text = site and ("the %s at %s"):format(role, site) or "the " .. role }
    descriptions[callee] = known
  end
  return task.set_activity(known.text, known.site)
end

callback.leave = task.set_activity

--- Calls a function from outside a task's coroutine, where no handler would add the user's line to an error.
---@param role string
---@param callee function|table
---@param ... any
function callback.call(role, callee, ...)
  local outer, outer_site = callback.enter(role, callee)
  local ok, problem = xpcall(callee --[[@as function]], blame.explain, ...)
  callback.leave(outer, outer_site) -- or a script that catches the error would later be taken for stuck
  if not ok then error(problem, 0) end
end

return callback

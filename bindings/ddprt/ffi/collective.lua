--- Starting a collective, and waiting for it.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local ffi = require "ffi"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local spans = require "ddprt.ffi.spans"
local suspend = require "ddprt.ffi.suspend"

local C, try = library.C, library.try

local collective = {}

--- A collective in flight. It owns its tensors; using one of them waits for it.
---@class ddprt.Handle
---@field package _work ffi.cdata*?
---@field package _is_allreduce boolean?
---@field package _is_later boolean?
---@field package _result any
---@field package _finish? fun(result: any): any
local Handle = {}
Handle.__index = Handle

---@class ddprt.CollectiveOptions
---@field async? boolean return a handle at once
---@field exact? boolean never send it in 16 bits

collective.options = { async = { kind = check.boolean }, exact = { kind = check.boolean } }

--- While it is a number, the time in starting and waiting for collectives is added to it.
---@type number?
collective.seconds = nil

--- While it is set, it is told of each wait for a handle from `later`.
---@type fun()?
collective.on_late_wait = nil

local slot = library.new "ddprt_work *[1]"

---@param work ffi.cdata*
---@return boolean
local function is_done(work)
  return C.ddprt_work_poll(work)
end

--- Returns what the call would have returned without `async`. Safe to repeat.
---@return any
function Handle:wait()
  check.self(self, Handle, "wait")
  if self._is_later and collective.on_late_wait then collective.on_late_wait() end
  if self._work and suspend.is_in_background() then
    C.ddprt_work_poll(self._work)
    coroutine.yield(self)
  end
  local work = self._work
  if work then
    local suspended = suspend.task and not is_done(work) and spans.now() or nil
    suspend.until_done(is_done, work)
    spans.add("suspended", job.bucket, suspended)
    local started = collective.seconds and job.seconds()
    try("wait", C.ddprt_work_wait(work))
    if started then collective.seconds = collective.seconds + job.seconds() - started end
    self._work = nil
  end
  local finish = self._finish
  if finish then
    self._finish = nil
    self._result = finish(self._result)
  end
  return self._result
end

Handle.wait = check.limited("wait", Handle.wait)

--- A handle whose first `wait` calls `finish`.
---@param finish fun(): any
---@param result any what that will return, if it is known
---@return ddprt.Handle
function collective.later(finish, result)
  return setmetatable({ _finish = finish, _result = result, _is_later = true }, Handle)
end

---@param value any
---@return boolean
function collective.is_handle(value)
  return getmetatable(value) == Handle
end

---@class ddprt.Subject
---@field text string what the call is known by in messages; the ranks must agree on it
---@field is_overhead boolean? it is the runtime's own, and no payload

local info = library.new "ddprt_call_info"

---@type table<string, fun(slot: any, comm: any, info: any, ...: any): integer>
local STARTERS = {}
for kind in ("allreduce reduce broadcast allgather reduce_scatter alltoall sendrecv barrier split"):gmatch "%S+" do
  STARTERS[kind] = C["ddprt_comm_" .. kind .. "_with"]
end

--- Queues a collective.
---@param what string
---@param subject ddprt.Subject?
---@param kind string names the C function, which takes `...` after the info
---@param comm ffi.cdata*
---@param ... any
---@return ddprt.Handle
function collective.start(what, subject, kind, comm, ...)
  if suspend.settle then suspend.settle() end
  local site = blame.site() -- the local keeps the string alive while `info` points to it
  local started = collective.seconds and job.seconds()
  info.site, info.step, info.bucket, info.flag, info.is_unchecked =
    site, job.step, job.bucket, job.flag, not job.is_checked
  info.subject, info.is_overhead = subject and subject.text, subject and subject.is_overhead or false
  try(what, STARTERS[kind](slot, comm, info, ...))
  if started then collective.seconds = collective.seconds + job.seconds() - started end
  return setmetatable({ _work = ffi.gc(slot[0], C.ddprt_work_free), _is_allreduce = what == "allreduce" }, Handle)
end

--- Waits for a split, and returns this rank's group.
---@param handle ddprt.Handle
---@return ffi.cdata*?
function collective.group_of(handle)
  local work = handle._work
  handle:wait()
  local group = C.ddprt_work_group(work)
  return group ~= nil and group or nil
end

--- Returns `finish(result)` once the work is done; with `async`, returns the handle now.
---@param handle ddprt.Handle
---@param async boolean?
---@param result any
---@param finish? fun(result: any): any
---@return any
function collective.deliver(handle, async, result, finish)
  handle._result, handle._finish = result, finish
  local work = handle._work
  if async then
    C.ddprt_work_poll(work)
    return handle
  end
  local finished = handle:wait()
  -- The transport has looked at the result while it was in cache.
  if handle._is_allreduce and C.ddprt_work_is_known_finite(work) then C.ddprt_tensor_note_finite(result) end
  return finished
end

return collective

--- Starting a collective, and waiting for it.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local ffi = require "ffi"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"

local C, try, integer = library.C, library.try, library.integer

local collective = {}

--- A collective that has started. It owns its tensors; using one of them waits for it.
---@class ddprt.Handle
---@field package _work ffi.cdata*?
---@field package _idle? fun()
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

local slot = library.new "ddprt_work *[1]"

--- Returns what the call would have returned without `async`. Safe to repeat.
---@return any
function Handle:wait()
  check.self(self, Handle, "wait")
  local caller = task.current
  if self._is_later and not caller.is_reducing then caller.has_waited = true end
  if self._work and caller.stops_at_waits and task.can_pause() then
    C.ddprt_work_poll(self._work)
    task.pause(self)
  end
  local work = self._work
  if work then
    C.ddprt_work_record_suspension(work)
    local suspended = caller.may_suspend and not C.ddprt_work_poll(work) and spans.now() or nil
    local started = caller.seconds and job.seconds()
    task.wait_until(C.ddprt_work_poll, work, self._idle)
    spans.add("suspended", caller.bucket, suspended)
    try("wait", C.ddprt_work_wait(work))
    if started then caller.seconds = caller.seconds + job.seconds() - started end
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

--- Adds what the last collective has added to a rank's totals to the task that made it.
---@param caller ddprt.Task
---@param rank_state ddprt.RankState
local function count(caller, rank_state)
  local totals, traffic = rank_state.totals, caller.traffic
  local payload, link, host = integer(totals.payload_nbytes), integer(totals.link_nbytes), integer(totals.host_nbytes)
  local world = integer(totals.world_collectives)
  if traffic then
    traffic.payload = traffic.payload + payload - rank_state.payload
    traffic.link, traffic.host = traffic.link + link - rank_state.link, traffic.host + host - rank_state.host
  end
  caller.world_collectives = caller.world_collectives + world - rank_state.world_collectives
  rank_state.payload, rank_state.link, rank_state.host, rank_state.world_collectives = payload, link, host, world
end

--- Queues a collective, with the current task's step, bucket and flag.
---@param what string
---@param subject ddprt.Subject?
---@param kind string names the C function, which takes `...` after the info
---@param comm ddprt.Comm
---@param ... any
---@return ddprt.Handle
function collective.start(what, subject, kind, comm, ...)
  local caller, rank_state = task.current, comm._rank_state
  if rank_state.drain then rank_state.drain() end
  local site = blame.site() -- the local keeps the string alive while `info` points to it
  local started = caller.seconds and job.seconds()
  info.site, info.step, info.bucket, info.is_unchecked = site, caller.step, caller.bucket, not job.is_checked
  info.flag = caller.rank_state == rank_state and caller.flag or nil
  info.subject, info.is_overhead = subject and subject.text, subject and subject.is_overhead or false
  try(what, STARTERS[kind](slot, comm._handle, info, ...))
  count(caller, rank_state)
  if started then caller.seconds = caller.seconds + job.seconds() - started end
  local work = ffi.gc(slot[0], C.ddprt_work_free)
  return setmetatable({ _work = work, _idle = rank_state.idle, _is_allreduce = what == "allreduce" }, Handle)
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

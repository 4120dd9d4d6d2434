--- The journal of a step's writes to tensors. See internal/journal.h.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"

local C, try = library.C, library.try

local journal = {}

---@alias ddprt.Journal ffi.cdata*

---@return ddprt.Journal
function journal.new()
  local slot = library.new "ddprt_journal *[1]"
  try(nil, C.ddprt_journal_new(slot))
  return ffi.gc(slot[0], C.ddprt_journal_free)
end

--- Says which journal, if any, covers writes from now on.
---@param self ddprt.Journal?
---@param is_recording boolean?
function journal.use(self, is_recording)
  C.ddprt_journal_use(self, is_recording == true)
end

---@type fun(self: ddprt.Journal)
journal.begin = C.ddprt_journal_begin

--- From now until the next `begin`, it keeps only the tensors that it always covers.
---@type fun(self: ddprt.Journal)
journal.stop_recording = C.ddprt_journal_stop_recording

---@type fun(self: ddprt.Journal)
journal.finish = C.ddprt_journal_end

--- Undoes the recorded writes, or else those to the tensors that it always covers.
---@param self ddprt.Journal
---@param which "recorded"|"always"
function journal.undo(self, which)
  local when = which == "always" and C.DDPRT_ALWAYS or C.DDPRT_WHILE_RECORDING
  try("the undoing of a skipped step", C.ddprt_journal_undo(self, when))
end

---@type fun(self: ddprt.Journal, flag: ddprt.Tensor)
journal.guard = C.ddprt_journal_guard

--- Queues the undoing of the writes to tensors on the flag's device, if the flag is up.
---@param self ddprt.Journal
---@param flag ddprt.Tensor
---@param with_recorded boolean or else only of those that it always covers
function journal.undo_if(self, flag, with_recorded)
  try("the undoing of a skipped step", C.ddprt_journal_undo_if(self, flag, with_recorded))
end

--- Returns whether `settle` has values to put back, and not only closed handles.
---@type fun(self: ddprt.Journal): boolean
journal.postpone = C.ddprt_journal_postpone

---@param self ddprt.Journal
---@param undoes boolean
function journal.settle(self, undoes)
  try("the undoing of a skipped step", C.ddprt_journal_settle(self, undoes))
end

---@param t ddprt.Tensor whose writes are never undone
function journal.never_cover(t)
  C.ddprt_journal_cover(t, C.DDPRT_NEVER)
end

---@param t ddprt.Tensor whose writes are journaled in all of a step
function journal.always_cover(t)
  C.ddprt_journal_cover(t, C.DDPRT_ALWAYS)
end

---@param t ddprt.Tensor which the caller holds until `finish`
function journal.keep(t)
  try("the copy of a hook's state", C.ddprt_journal_keep(t))
end

--- A number that rises whenever the tensor's storage is written.
---@type fun(t: ddprt.Tensor): number
journal.version = C.ddprt_tensor_version

--- A number that rises whenever it is read.
---@type fun(t: ddprt.Tensor): number
journal.reads = C.ddprt_tensor_reads

return journal

--- The journal of a step's writes to tensors, and what is known of a tensor's contents. See internal/journal.h.
local library = require "ddprt.ffi.library"

local C, try = library.C, library.try

local journal = {}

function journal.begin()
  C.ddprt_journal_begin()
end

---@param is_recording boolean
function journal.record(is_recording)
  C.ddprt_journal_record(is_recording)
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

function journal.undo_recorded()
  try("the undoing of a skipped step", C.ddprt_journal_undo(C.DDPRT_WHILE_RECORDING))
end

function journal.undo_always_covered()
  try("the undoing of a skipped step", C.ddprt_journal_undo(C.DDPRT_ALWAYS))
end

function journal.finish()
  C.ddprt_journal_end()
end

---@param t ddprt.Tensor
---@return number
function journal.version(t)
  return C.ddprt_tensor_version(t)
end

---@param t ddprt.Tensor
---@return boolean
function journal.is_known_finite(t)
  return C.ddprt_tensor_is_known_finite(t)
end

return journal

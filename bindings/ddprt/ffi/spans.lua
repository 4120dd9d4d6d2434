--- Recording this rank's spans for the timeline. Until `open`, `now` and `add` do nothing.
local library = require "ddprt.ffi.library"
local task = require "ddprt.ffi.task"
local tensor = require "ddprt.ffi.tensor"

local C = library.C

local spans = {}

local is_open = false

---@param rank integer
---@param origin number the timeline's zero, on this rank's clock
---@param most_nbytes integer of text that has not been taken
function spans.open(rank, origin, most_nbytes)
  library.try("--timeline", C.ddprt_timeline_open(rank, origin, most_nbytes))
  is_open = true
end

---@return integer dropped how many spans there was no room for
function spans.close()
  is_open = false
  return library.integer(C.ddprt_timeline_close())
end

--- The start of a span.
---@return number?
function spans.now()
  return is_open and C.ddprt_seconds() or nil
end

--- Adds a span that ends now.
---@param name string
---@param bucket integer 0 for the step as a whole
---@param started number?
function spans.add(name, bucket, started)
  if is_open and started then C.ddprt_timeline_add(name, task.current.step, bucket, started) end
end

--- The text of the spans since the last call: JSON objects, each after a comma.
---@return ddprt.Tensor
function spans.take()
  local nbytes = library.integer(C.ddprt_timeline_nbytes())
  local text = tensor.empty(nbytes, "u8", "cpu")
  C.ddprt_timeline_take(tensor.address(text), nbytes)
  return text
end

return spans

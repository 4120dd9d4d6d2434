--- This rank's part in the job: launching, ending, and what the watchdog and the cross-rank check are told.
local library = require "ddprt.ffi.library"

local C, try, integer = library.C, library.try, library.integer

local job = {}

--- Where the run is. 0 is "none".
job.step, job.bucket = 0, 0

local world_slot = library.new "ddprt_comm *[1]"

---@return ffi.cdata*
function job.world()
  try(nil, C.ddprt_world(world_slot))
  return world_slot[0]
end

---@return integer
function job.rank()
  return C.ddprt_comm_rank(job.world())
end

---@return boolean
function job.is_launched()
  return C.ddprt_job_is_launched()
end

--- Runs a command on `ranks` ranks, and returns its exit code.
---@param ranks integer
---@param command string[]
---@return integer
function job.launch(ranks, command)
  local code, words = library.new "int[1]", library.new("const char *[?]", #command + 1)
  for index, word in ipairs(command) do
    words[index - 1] = word
  end
  try(nil, C.ddprt_job_launch(code, ranks, words))
  return code[0]
end

--- Ends every rank, with one message.
---@param message string
function job.abort(message)
  C.ddprt_job_abort(message)
end

---@param seconds number
function job.set_timeout(seconds)
  try("--timeout", C.ddprt_job_set_timeout(seconds))
end

---@param checked boolean
function job.set_checked(checked)
  C.ddprt_job_set_checked(checked)
end

---@param step integer
---@param bucket integer
function job.set_position(step, bucket)
  job.step, job.bucket = step, bucket
  C.ddprt_job_set_position(step, bucket)
end

--- Names what runs now, which must end within the timeout; nil when it has.
---@param activity string?
function job.watch(activity)
  C.ddprt_job_watch(activity)
end

--- Has collectives carry a flag round, until it is set to nil.
---@param flag ddprt.Tensor?
function job.carry_flag(flag)
  try(nil, C.ddprt_job_carry_flag(flag))
end

local traffic = C.ddprt_job_traffic()

--- So far: the bytes that this rank has handed to collectives, how many collectives it has made, the runtime's own
--- included, and how many of all ranks, the runtime's own left out.
---@return integer payload_bytes
---@return integer collectives
---@return integer world_collectives
function job.traffic()
  return integer(traffic.payload_nbytes), integer(traffic.collectives), integer(traffic.world_collectives)
end

--- 0 if stderr is not a terminal.
---@return integer
function job.terminal_columns()
  return C.ddprt_job_terminal_columns()
end

--- Seconds on a monotonic clock.
---@return number
function job.seconds()
  return C.ddprt_seconds()
end

return job

local job = require "ddprt.ffi.job"
local show = require "ddprt.show"
local task = require "ddprt.ffi.task"

--- Prints a message on rank 0, over the progress bar if there is one.
---@param format string
---@param ... any
return function(format, ...)
  if (task.current.rank_state.rank or job.rank()) > 0 then return end
  local message = format:format(...):gsub("[^\n]+", show.plain)
  io.stderr:write((job.terminal_columns() > 0 and "\r\27[K" or "") .. "ddprt: " .. message .. "\n")
end

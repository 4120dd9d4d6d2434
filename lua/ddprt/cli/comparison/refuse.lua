local text = require "ddprt.report.text"

--- Raises a message that may hold users' text.
---@param format string
---@param ... any
return function(format, ...)
  error(text.clean(format:format(...)), 0)
end

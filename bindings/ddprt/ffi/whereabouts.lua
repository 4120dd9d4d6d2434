--- Lets the watchdog name the line that a stuck rank is running.
local blame = require "ddprt.base.blame"
local ffi = require "ffi"
local jit_util = require "jit.util"
local library = require "ddprt.ffi.library"

local C = library.C

local whereabouts = {}

local LIBRARY = blame.LIBRARY

---@type string?
local compiling

--- It must call no Lua function that the JIT may have compiled: that would run a trace while another is recorded.
---@param event string
---@param trace any its number
---@param start_function function
---@param start_position integer
local function on_trace(event, trace, start_function, start_position)
  if event == "start" then
    local info = jit_util.funcinfo(start_function, start_position) --[[@as { source: string?, currentline: integer? }]]
    local source = info.source or ""
    local is_users = source:sub(1, 1) == "@" and source:sub(1, #LIBRARY) ~= LIBRARY
    compiling = is_users and info.currentline and source:sub(2) .. ":" .. info.currentline or nil
  elseif event == "stop" and compiling then
    local code, address = jit_util.tracemc(trace)
    if code then C.ddprt_job_note_code(ffi.cast("void *", address), #code, compiling) end
  elseif event == "flush" then
    C.ddprt_job_forget_code()
  end
end
-- Compiled code that runs inside the compiler's own event corrupts the Lua stack. So this function, and every Lua
-- function that it calls, must stay in the interpreter.
jit.off(on_trace)

--- Only in the ddprt command, whose main.c has the other half.
function whereabouts.track()
  local registry = debug.getregistry()
  registry["ddprt.tell_line"] = function()
    C.ddprt_job_tell_line(blame.site())
  end
  C.ddprt_job_on_stall(registry["ddprt.ask_for_line"])
  jit.attach(on_trace, "trace") ---@diagnostic disable-line: undefined-field
end

return whereabouts

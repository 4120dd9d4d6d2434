--- Prints the hooks to time, one a line: "built-in" or "other", a tab, and an expression or a file.
local hooks = require("ddprt").hooks

--- For the built-ins that need arguments.
local CALLS = {
  error_feedback = "error_feedback(quantize{bits=4})",
  per_parameter = "per_parameter{{'.', powersgd{rank=4}}}",
  warmup = "warmup(1, powersgd{rank=4})",
}

local built_in = {}
for name in pairs(hooks) do
  built_in[#built_in + 1] = CALLS[name] or name
end
table.sort(built_in)
table.insert(built_in, 1, "powersgd{rank=4}") -- it has targets of its own, so a deadline must not cut it off
for _, hook in ipairs(built_in) do
  print("built-in\t" .. hook)
end
print "other\tpowersgd{rank=32}" -- bound by arithmetic, not by memory
for path in assert(io.popen "ls examples/hooks/*.lua"):lines() do
  print("other\t" .. path)
end

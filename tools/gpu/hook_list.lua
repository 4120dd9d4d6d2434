--- Prints an expression for each built-in hook, one a line. A hook that needs arguments has its example here.
local hooks = require("ddprt").hooks

local EXAMPLES = {
  error_feedback = "error_feedback(quantize{bits=4})",
  per_parameter = "per_parameter{ {'.', powersgd{rank=4}} }",
  warmup = "warmup(1, powersgd{rank=4})",
}

local list = { "powersgd{rank=4}" }
for name in pairs(hooks) do
  list[#list + 1] = EXAMPLES[name] or name
end
table.sort(list)
print(table.concat(list, "\n"))

--- `fp16` and `bf16`: hand the inner hook a communicator on which f32 travels in 16 bits.
local allreduce = require "ddprt.hooks.allreduce"
local blame = require "ddprt.base.blame"
local builtin = require "ddprt.builtin"
local communicator = require "ddprt.ffi.communicator"
local screen = require "ddprt.sync.screen"

---@param name string
---@param wire "f16"|"bf16"
---@param help string
---@return fun(inner: ddprt.Hook?): ddprt.Hook
local function declare(name, wire, help)
  return builtin.declare {
    name = name,
    role = "hook",
    help = help,
    arguments = "([inner])",
    make = function(inner)
      if type(inner) == "table" and not next(inner) then inner = nil end -- fp16{}, like the hooks that take options
      inner = builtin.as_hook(name .. ": the inner hook", inner == nil and allreduce or inner)
      local function hook(bucket)
        if bucket:comm()._wire then blame.raise("%s is inside another fp16 or bf16: keep one of them", name) end
        bucket:call("inner", inner, { comm = communicator.with_wire(bucket:comm(), wire) })
      end
      builtin.refuses_feedback[hook] = ("it cannot see what %s rounds away: put %s outermost"):format(name, name)
      screen.is_left_to[hook] = screen.is_left_to[inner]
      return hook
    end,
  }
end

return {
  fp16 = declare("fp16", "f16", "sends another hook's floats, by default the gradients, as scaled f16"),
  bf16 = declare("bf16", "bf16", "sends another hook's floats, by default the gradients, as bf16"),
}

--- `fp16` and `bf16`: hand the inner hook a communicator on which f32 travels in 16 bits.
local allreduce = require "ddprt.hooks.allreduce"
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"
local communicator = require "ddprt.ffi.communicator"

---@param name string
---@param wire "f16"|"bf16"
---@param help string
---@return fun(inner: ddprt.Hook?): ddprt.Hook
local function new(name, wire, help)
  return declare.hook {
    name = name,
    help = help,
    arguments = "([inner])",
    refuses_feedback = ("it cannot see what %s rounds away: put %s outermost"):format(name, name),
    make = function(inner)
      if type(inner) == "table" and not next(inner) then inner = nil end -- fp16{}, like the hooks that take options
      inner = declare.as_hook(name .. ": the inner hook", inner == nil and allreduce or inner)
      local function hook(bucket)
        if bucket:comm()._wire then blame.raise("%s is inside another fp16 or bf16: keep one of them", name) end
        bucket:call("inner", inner, { comm = communicator.with_wire(bucket:comm(), wire) })
      end
      return hook
    end,
  }
end

return {
  fp16 = new("fp16", "f16", "sends another hook's floats, by default the gradients, as scaled f16"),
  bf16 = new("bf16", "bf16", "sends another hook's floats, by default the gradients, as bf16"),
}

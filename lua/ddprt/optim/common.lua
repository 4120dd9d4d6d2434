--- The old way to an optimizer's options, until its callers have moved to `declare.made(optimizer).options`.
return {
  options_of = setmetatable({}, {
    __index = function(_, optimizer)
      return (require("ddprt.declare").made(optimizer) or {}).options
    end,
  }),
}

--- The old names of ddprt.declare, until their callers have moved.
local blame = require "ddprt.base.blame"
local declare = require "ddprt.declare"

local builtin = { as_hook = declare.as_hook, as_policy = declare.as_policy, as_optimizer = declare.as_optimizer }

require("ddprt.base.check").callable.test = declare.CALLABLE.test -- for the option `hook` in sync/reduce.lua

local function view(read)
  return setmetatable({}, {
    __index = function(_, value)
      return read(value)
    end,
    __newindex = function() end,
  })
end

builtin.declarations = view(function(value)
  return declare.is_constructor(value) and value or nil
end)

builtin.recipes = view(function(value)
  local made = declare.made(value)
  if not made then return nil end
  local arguments = { unpack(made.arguments) }
  if not blame.is_ours(debug.getinfo(made.constructor.make, "S").source) then table.insert(arguments, made.body) end
  return {
    declaration = made.constructor,
    arguments = arguments,
    replicas_differ = made.replicas_differ,
    has_rollback = made.rollback,
  }
end)

builtin.refuses_feedback = view(function() end)
builtin.catch_ups = setmetatable({}, { __mode = "k" })

function builtin.only_reduce(bucket)
  bucket:reduce()
end

function builtin.only_reduces(policy)
  return not policy.on_gradients
end

return builtin

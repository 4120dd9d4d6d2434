--- `ddprt.hook`: a user's hook with options, help and properties, as the built-ins have.
local blame = require "ddprt.base.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"

---@class ddprt.HookOption
---@field default? any
---@field help? string
---@field check? fun(value: any): any whether a value will do; by default, whether it has the default's type
---@field expected? string what `check` lets through, for the message

---@class ddprt.HookDeclaration
---@field name string
---@field help? string
---@field options? table<string, ddprt.HookOption>
---@field make fun(options: table): ddprt.Hook
---@field error_feedback? boolean it keeps what it drops, so the wrapper of that name refuses it
---@field replicas_differ? boolean it leaves the ranks with different results on purpose
---@field rollback? boolean false if a skipped step need not undo what it wrote

local ANY = check.kind("anything", function()
  return true
end)
local STRING, BOOLEAN, FUNCTION = { kind = check.string }, { kind = check.boolean }, { kind = check.callable }
local OPTION = { default = { kind = ANY }, help = STRING, check = FUNCTION, expected = STRING }
local DECLARATION = {
  name = STRING,
  help = STRING,
  options = { kind = check.table },
  make = FUNCTION,
  error_feedback = BOOLEAN,
  replicas_differ = BOOLEAN,
  rollback = BOOLEAN,
}
local OF_TYPE = { number = check.number, string = check.string, boolean = check.boolean, table = check.table }
OF_TYPE["function"] = check.callable

local AN_OPTION = check.kind("a table such as { default = 0.01, help = '...' }", check.table.test)

---@param owner string
---@param given any
---@return ddprt.Option
local function read_option(owner, given)
  local option = check.options(owner, check.value(owner, given, AN_OPTION), OPTION)
  if option.expected and not option.check then blame.raise("%s: expected describes a check, so give one", owner) end
  local kind = option.check and check.kind(option.expected or "a value that passes its check", option.check)
    or OF_TYPE[type(option.default)]
    or ANY
  if option.default ~= nil then check.value(owner .. ": the default", option.default, kind) end
  return { kind = kind, default = option.default, help = option.help }
end

--- Returns a function that makes the hook from a table of options.
---@param given ddprt.HookDeclaration
---@return fun(options: table?): ddprt.Hook
return function(given)
  local declared = check.options("ddprt.hook", check.value("ddprt.hook: the argument", given, check.table), DECLARATION)
  if not declared.name then blame.raise "ddprt.hook needs a name" end
  if not declared.make then blame.raise "ddprt.hook needs make, a function(options) that returns the hook" end
  local name, options = declared.name, {}
  for _, key in ipairs(check.sorted_keys(declared.options or {})) do
    check.value(name .. ": an option's name", key, check.string)
    options[key] = read_option(("%s: the option %s"):format(name, key), declared.options[key])
  end
  return builtin.declare {
    name = name,
    role = "hook",
    help = declared.help or "",
    options = options,
    replicas_differ = declared.replicas_differ,
    rollback = declared.rollback,
    make = function(chosen)
      local inner = declared.make(chosen)
      if type(inner) ~= "function" then
        local format = "%s: make must return a function(bucket, state), not %s"
        blame.raise_at(blame.origin(declared.make), format, name, check.show(inner))
      end
      inner = builtin.as_hook(name .. ": what make returns", inner)
      -- A new function, since `make` may return one that has other properties elsewhere.
      local function hook(bucket, state)
        return inner(bucket, state)
      end
      builtin.refuses_feedback[hook] = declared.error_feedback and name .. " has error feedback of its own"
        or builtin.refuses_feedback[inner]
      return hook, inner
    end,
  }
end

--- `ddprt.hook`, `ddprt.policy`, `ddprt.optimizer`, `ddprt.method` and `ddprt.schedule`. Each returns a constructor,
--- and calling that makes the object. Both are tables that carry their own description. A plain function or table needs
--- neither.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local options = require "ddprt.declare.options"

local declare = {}

--- Leaves the ranks' average, or an estimate of it, in `bucket:buffer()`.
---@alias ddprt.Hook fun(bucket: ddprt.Bucket, state: table): any

--- Updates `bucket:weights()` from `bucket:buffer()`.
---@alias ddprt.Optimizer fun(bucket: ddprt.Bucket, state: table)

---@class ddprt.Policy
---@field on_start? fun(run: ddprt.Run, state: table)
---@field on_gradients? fun(bucket: ddprt.Bucket, state: table)
---@field on_weights? fun(bucket: ddprt.Bucket, state: table)
---@field on_step? fun(run: ddprt.Run, state: table)
---@field on_finish? fun(run: ddprt.Run, state: table)
---@field on_resize? fun(run: ddprt.Run, state: table, differed: any[][]): any[][]?
---@field on_extend? fun(run: ddprt.Run, state: table)

--- Returns a step's learning rate.
---@alias ddprt.Schedule fun(step: integer, run: ddprt.Run): number

--- What it has replaces the job's.
---@class ddprt.Method
---@field hook? ddprt.Hook
---@field policy? ddprt.Policy
---@field optimizer? ddprt.Optimizer
---@field clip_norm? number|false

---@alias ddprt.Role "hook"|"policy"|"optimizer"|"method"|"schedule"

---@class ddprt.Declaration
---@field name string
---@field help? string
---@field options? table<string, ddprt.DeclaredOption> `make` gets one table of their values
---@field arguments? string how positional arguments are written; `make` then gets them as they come
---@field make fun(...: any): any, table? a policy's or an optimizer's may also return a table of its properties
---@field error_feedback? boolean the hook keeps what it drops; by default, the value of its option of that name
---@field refuses_feedback? string any other reason why the hook cannot go inside `error_feedback`
---@field replicas_differ? boolean the hook leaves the ranks with different results on purpose
---@field returns_update? boolean the hook's result is a step to take, and no estimate of the mean gradient
---@field rollback? boolean false if a skipped step need not undo what the hook wrote
---@field starts_apart? boolean the policy does not average a copy of the gradients in its first step
---@field guarded? boolean the optimizer may run in a step that turns out to be skipped, which then undoes it

---@class ddprt.Constructor: ddprt.Declaration
---@field role ddprt.Role
---@field options table<string, ddprt.DeclaredOption>
---@overload fun(...: any): any
local Constructor = {}

--- The fields of what a constructor has made.
---@class ddprt.Made
---@field role ddprt.Role
---@field name string
---@field constructor ddprt.Constructor
---@field options table<string, any> the chosen values
---@field arguments any[] what `make` got
---@field body any what `make` returned
---@field origin string? the user's file and line that made it
---@field error_feedback boolean
---@field refuses_feedback string?
---@field replicas_differ boolean
---@field returns_update boolean
---@field rollback boolean
---@field starts_apart boolean?
---@field guarded boolean?
---@field check_run function? raises if the policy does not fit a run
---@field given_lr any the option `lr`, unless it was left to its default
---@field wraps ddprt.Optimizer[]? the optimizers that this one runs; the last one's `lr` is the job's
---@field check_parameters function? raises if the optimizer does not fit a model
---@field parameters table[]? what that got
---@field layout string? what that returned: how the state is laid out, which a resume cannot change
---@field prepare ddprt.Optimizer? makes the optimizer's state without an update; it is safe to repeat

---@param value any
---@return boolean
function declare.is_constructor(value)
  return getmetatable(value) == Constructor
end

--- Returns nil for anything that no constructor made.
---@param value any
---@return ddprt.Made?
function declare.made(value)
  local class = type(value) == "table" and debug.getmetatable(value)
  return class and rawget(class, "_made") or nil
end

declare.CALLABLE = check.kind("a function", function(value)
  if type(value) == "function" or declare.is_constructor(value) then return true end
  local made = declare.made(value)
  return made ~= nil and made.role ~= "policy" and made.role ~= "method"
end)

declare.POLICY_FUNCTIONS =
  { "on_start", "on_gradients", "on_weights", "on_step", "on_finish", "on_resize", "on_extend" }

local POLICY = {}
for _, name in ipairs(declare.POLICY_FUNCTIONS) do
  POLICY[name] = { kind = declare.CALLABLE }
end

local OF_POLICY = { starts_apart = { kind = check.boolean }, check_run = { kind = check.callable } }

local OF_OPTIMIZER =
  { wraps = { kind = check.table }, check_parameters = { kind = check.callable }, prepare = { kind = check.callable } }

local PART = {
  kind = check.kind("a function or a table", function(value)
    return type(value) == "function" or type(value) == "table"
  end),
}
local CLIP_NORM = check.kind("a positive number, or false", function(value)
  return value == false or check.positive.test(value)
end)
local METHOD = { hook = PART, policy = PART, optimizer = PART, clip_norm = { kind = CLIP_NORM } }

local A_ROLE =
  { hook = "a hook", policy = "a policy", optimizer = "an optimizer", method = "a method", schedule = "a schedule" }
local OF_A_BUCKET = check.kind("a function(bucket, state)", declare.CALLABLE.test)
local KINDS = {
  hook = OF_A_BUCKET,
  optimizer = OF_A_BUCKET,
  policy = check.kind("a table of functions", check.table.test),
  method = check.kind("a table of a hook, a policy and an optimizer", PART.kind.test),
  schedule = check.kind("a function(step, run)", declare.CALLABLE.test),
}

--- Returns the check of a user's value for a role. A constructor that was not called stands for its defaults.
---@param role ddprt.Role
---@return fun(what: string, value: any): any
local function checker(role)
  return function(what, value)
    local is_constructor = declare.is_constructor(value)
    local known = is_constructor and value or declare.made(value)
    if known and known.role ~= role then
      local hint = known.role == "method" and METHOD[role] and ": give it as the method"
      blame.raise("%s must be %s, but %s is %s%s", what, A_ROLE[role], known.name, A_ROLE[known.role], hint or "")
    end
    if is_constructor then return (value()) end
    check.value(what, value, KINDS[role])
    if role ~= "policy" then return value end
    check.options(what, value, POLICY, function(name)
      return type(value[name]) == "function" and blame.origin(value[name]) or nil
    end)
    return value
  end
end

declare.as_hook, declare.as_policy, declare.as_optimizer = checker "hook", checker "policy", checker "optimizer"

--- The part of a method that a value is, if it is not a whole one.
---@param value any
---@return ddprt.Role?
local function part_of_method(value)
  local known = declare.is_constructor(value) and value or declare.made(value)
  if known then return METHOD[known.role] and known.role end
  if type(value) ~= "table" then return type(value) == "function" and "hook" or nil end
  for _, key in ipairs(check.sorted_keys(value)) do
    if tostring(key):find "^on_" then return "policy" end
  end
end

--- A hook, a policy or an optimizer stands for the method that has nothing else.
---@param what string
---@param value any
---@return ddprt.Method
function declare.as_method(what, value)
  local part = part_of_method(value)
  if part then return { [part] = checker(part)(what, value) } end
  value = checker "method"(what, value)
  if declare.made(value) then return value end
  local method = check.options(what, value, METHOD)
  for _, role in ipairs { "hook", "policy", "optimizer" } do
    method[role] = method[role] and checker(role)(what .. ": the " .. role, method[role])
  end
  return method
end

--- The properties that a declaration gives a hook with these options.
---@param constructor ddprt.Constructor
---@param chosen table<string, any>
---@return table
local function own_properties(constructor, chosen)
  local has_feedback = constructor.error_feedback or chosen.error_feedback == true
  local reason = constructor.refuses_feedback
  if has_feedback and not reason then
    local advice = constructor.error_feedback and "" or ": give it error_feedback = false"
    reason = constructor.name .. " has error feedback of its own" .. advice
  end
  return {
    error_feedback = has_feedback,
    refuses_feedback = reason,
    replicas_differ = constructor.replicas_differ == true,
    returns_update = constructor.returns_update == true,
  }
end

--- Gives a wrapper the properties of each hook in `value`, down to `depth` tables.
---@param wrapper ddprt.Made
---@param value any
---@param depth integer
local function inherit(wrapper, value, depth)
  local inner = declare.made(value)
  if declare.is_constructor(value) then inner = own_properties(value, check.options(value.name, nil, value.options)) end
  if inner then
    for _, property in ipairs { "error_feedback", "refuses_feedback", "replicas_differ", "returns_update" } do
      wrapper[property] = wrapper[property] or inner[property]
    end
  elseif type(value) == "table" and depth > 0 then
    for _, key in ipairs(check.sorted_keys(value)) do
      inherit(wrapper, value[key], depth - 1)
    end
  end
end

--- Returns the checked arguments for `make`, and the chosen options.
---@param constructor ddprt.Constructor
---@param ... any
---@return any[]
---@return table<string, any>
local function read_arguments(constructor, ...)
  if constructor.arguments then
    local info = debug.getinfo(constructor.make, "u")
    if not info.isvararg then check.no_more(constructor.name, info.nparams, "leave it out", ...) end
    return { ... }, {}
  end
  if select("#", ...) > 1 then blame.raise("%s takes one table of options", constructor.name) end
  local chosen = options.read(constructor.name, (...), constructor.options)
  return { chosen }, chosen
end

---@param self table
---@return string
local function describe(self)
  return self.role .. " " .. self.name
end
Constructor.__tostring = describe

--- The fields hang on the object's own metatable, so that a policy's or a method's only keys are its parts.
---@param ... any
---@return any
function Constructor:__call(...)
  local arguments, chosen = read_arguments(self, ...)
  local body, properties = self.make(unpack(arguments, 1, table.maxn(arguments)))
  if not (KINDS[self.role].test(body) or declare.is_constructor(body)) then
    local format = "%s: make must return %s, not %s"
    blame.raise_at(blame.origin(self.make), format, self.name, KINDS[self.role].expected, check.show(body))
  end
  local what = self.name .. ": what make returns"
  body = (self.role == "method" and declare.as_method or checker(self.role))(what, body)

  local made = own_properties(self, chosen)
  made.role, made.name, made.constructor, made.origin = self.role, self.name, self, blame.site()
  made.options, made.arguments, made.body = chosen, arguments, body
  if chosen.lr and (...) and (...).lr then made.given_lr = chosen.lr end
  made.rollback = self.rollback ~= false and (declare.made(body) or {}).rollback ~= false
  if self.role == "hook" then
    inherit(made, body, 0)
    inherit(made, arguments, 3)
  elseif self.role == "policy" then
    local own = type(properties) == "table" and check.options(what, properties, OF_POLICY) or declare.made(body) or {}
    made.starts_apart, made.check_run = self.starts_apart or own.starts_apart, own.check_run
  elseif self.role == "optimizer" then
    local own = type(properties) == "table" and check.options(what, properties, OF_OPTIMIZER) or {}
    made.wraps, made.check_parameters = own.wraps or declare.made(body) and { body }, own.check_parameters
    local last = made.wraps and declare.made(made.wraps[#made.wraps])
    if last and not self.options.lr then made.given_lr = last.given_lr end
    made.guarded = self.guarded or self.guarded == nil and declare.made(body) ~= nil
    for _, inner in ipairs(made.wraps or {}) do
      made.guarded = made.guarded and (declare.made(inner) or {}).guarded == true
    end
    made.prepare = own.prepare or (declare.made(body) or {}).prepare
  end

  local class = { _made = made, __index = made, __tostring = describe }
  local parts = self.role == "policy" and POLICY or self.role == "method" and METHOD
  if parts then return (blame.note_origin(setmetatable(check.options(what, body, parts), class))) end
  function class.__call(_, first, second)
    return body(first, second)
  end
  return (blame.note_origin(setmetatable({}, class)))
end

local STRING, BOOLEAN = { kind = check.string }, { kind = check.boolean }
local KEYS = {
  name = { kind = check.string, required = true },
  help = { kind = check.string, default = "" },
  options = { kind = check.table },
  arguments = STRING,
  make = { kind = check.callable },
}
local HOOK_KEYS = {
  error_feedback = BOOLEAN,
  refuses_feedback = STRING,
  replicas_differ = BOOLEAN,
  returns_update = BOOLEAN,
  rollback = BOOLEAN,
}
local POLICY_KEYS, OPTIMIZER_KEYS = { starts_apart = BOOLEAN }, { guarded = BOOLEAN }
for _, key in ipairs(check.sorted_keys(KEYS)) do
  HOOK_KEYS[key], POLICY_KEYS[key], OPTIMIZER_KEYS[key] = KEYS[key], KEYS[key], KEYS[key]
end

---@param role ddprt.Role
---@param keys table<string, ddprt.DeclaredOption>
---@return fun(declaration: ddprt.Declaration): ddprt.Constructor
local function declarer(role, keys)
  local owner = "ddprt." .. role
  return function(declaration)
    local self = options.read(owner, check.value(owner .. ": the argument", declaration, check.table), keys)
    if not self.make then blame.raise("%s needs make, a function(options) that returns the %s", owner, role) end
    if self.options and self.arguments then blame.raise("%s: give options or arguments, not both", self.name) end
    self.role, self.options = role, options.declare(self.name, self.options or {}, declare.CALLABLE)
    return setmetatable(self, Constructor --[[@as table]])
  end
end

declare.hook, declare.policy = declarer("hook", HOOK_KEYS), declarer("policy", POLICY_KEYS)
declare.optimizer, declare.schedule = declarer("optimizer", OPTIMIZER_KEYS), declarer("schedule", KEYS)
declare.method = declarer("method", KEYS)

return declare

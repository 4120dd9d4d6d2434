--- Checks of arguments and options, with messages that say what was expected and suggest what was meant.
local arity = require "ddprt.base.arity"
local blame = require "ddprt.base.blame"
local ffi = require "ffi"
local next = require("ddprt.base.next").standard
local pairs = require "ddprt.base.pairs"

local check = {}

---@class ddprt.Kind
---@field test fun(value: any): any
---@field expected string

---@class ddprt.Option
---@field kind ddprt.Kind
---@field default any
---@field help string?

---@param value any
---@return string
function check.show(value)
  if type(value) == "string" then return ("'%s'"):format(#value > 60 and value:sub(1, 60) .. "..." or value) end
  if type(value) == "cdata" and tostring(ffi.typeof(value)):find "ddprt_tensor" then return "a tensor" end
  if type(value) == "table" or type(value) == "function" then return "a " .. type(value) end
  return tostring(value)
end

--- Numbers first, then strings: `pairs` has another order in every process.
---@param map table
---@return any[]
function check.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then return type(a) < type(b) end
    if type(a) == "number" then return a < b end
    return tostring(a) < tostring(b)
  end)
  return keys
end

--- Edits from `a` to `b`, a swap of neighbours counting as one.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    rows[i] = { [0] = i }
    for j = 1, #b do
      local best = j
      if i > 0 then
        local replaced = rows[i - 1][j - 1] + (a:byte(i) == b:byte(j) and 0 or 1)
        best = math.min(rows[i - 1][j] + 1, rows[i][j - 1] + 1, replaced)
      end
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        best = math.min(best, rows[i - 2][j - 2] + 1)
      end
      rows[i][j] = best
    end
  end
  return rows[#a][#b]
end

--- "did you mean 'x'?", or else the whole choice.
---@param name any
---@param known table<string, any>
---@return string
function check.suggest(name, known)
  local names, typed = {}, tostring(name):sub(1, 40):lower()
  local nearest, least = nil, math.max(2, math.floor(#typed / 3)) + 1
  for _, candidate in ipairs(check.sorted_keys(known)) do
    if type(candidate) == "string" and candidate:sub(1, 1) ~= "_" then
      names[#names + 1] = candidate
      local is_part = #candidate > 3 and typed:find(candidate, 1, true) or candidate == "is_" .. typed
      local edits = is_part and 2 or distance(typed, candidate)
      if edits < least and edits < #typed then
        nearest, least = candidate, edits
      end
    end
  end
  if nearest then return ("did you mean '%s'?"):format(nearest) end
  return #names == 0 and "there are none" or "the choices are " .. table.concat(names, ", ")
end

---@param expected string
---@param test fun(value: any): any
---@return ddprt.Kind
function check.kind(expected, test)
  return { expected = expected, test = test }
end

---@param least number
---@param most number
---@param expected string?
---@return ddprt.Kind
function check.whole_between(least, most, expected)
  return check.kind(expected or ("a whole number from %d to %d"):format(least, most), function(value)
    return type(value) == "number" and value % 1 == 0 and value >= least and value <= most
  end)
end

---@param first ddprt.Kind
---@param second ddprt.Kind
---@return ddprt.Kind
function check.either(first, second)
  return check.kind(first.expected .. " or " .. second.expected, function(value)
    return first.test(value) or second.test(value)
  end)
end

---@param names string[]
---@return ddprt.Kind
function check.one_of(names)
  local allowed = {}
  for _, name in ipairs(names) do
    allowed[name] = true
  end
  return check.kind("one of " .. table.concat(names, ", "), function(value)
    return allowed[value]
  end)
end

---@param expected string
---@param test fun(value: number): boolean
---@return ddprt.Kind
function check.finite(expected, test)
  return check.kind(expected, function(value)
    return type(value) == "number" and math.abs(value) < math.huge and test(value)
  end)
end

check.count = check.whole_between(1, 2 ^ 53, "a whole number of 1 or more")
check.whole = check.whole_between(0, 2 ^ 53, "a whole number of 0 or more")
check.integer = check.whole_between(-2 ^ 53, 2 ^ 53, "a whole number")
check.positive = check.finite("a number over 0", function(value)
  return value > 0
end)
check.not_negative = check.finite("a number of 0 or more", function(value)
  return value >= 0
end)
check.share = check.finite("a number from 0 to 1", function(value)
  return value >= 0 and value <= 1
end)
check.under_one = check.finite("a number from 0 to under 1", function(value)
  return value >= 0 and value < 1
end)

---@param name string
---@param expected string?
---@return ddprt.Kind
local function of_type(name, expected)
  return check.kind(expected or ("a " .. name), function(value)
    return type(value) == name
  end)
end

check.number, check.string, check.table = of_type "number", of_type "string", of_type "table"
check.boolean, check.callable = of_type("boolean", "true or false"), of_type "function"

--- Raises unless the table's keys are 1 to its length: an option put inside a list would otherwise be ignored.
---@param owner string
---@param what string
---@param list any
function check.only_list(owner, what, list)
  if type(list) ~= "table" then blame.raise("%s: %s must be a list, not %s", owner, what, check.show(list)) end
  local length = #list
  for key in next, list do
    if type(key) ~= "number" or key < 1 or key > length or key % 1 ~= 0 then
      blame.raise("%s: %s must be a plain list, without the key %s", owner, what, check.show(key))
    end
  end
end
jit.off(check.only_list) -- as for check.options

local DEEPEST = 200

--- For a function that recurses into users' tables, well before Lua's stack is full.
---@param what string
---@param depth integer of the table that it is about to enter, from 1
function check.depth(what, depth)
  if depth > DEEPEST then blame.raise("%s is nested more than %d tables deep", what, DEEPEST) end
end

--- Shows a refused value. Some kinds' descriptions leave out their upper limit.
---@param value any
---@param kind ddprt.Kind
---@return string
local function show_refused(value, kind)
  local is_too_large = kind == check.count or kind == check.whole or kind == check.integer
  is_too_large = is_too_large and type(value) == "number" and value > 2 ^ 53 and value < math.huge
  return check.show(value) .. (is_too_large and ", which is over the limit of 2^53" or "")
end

---@generic T
---@param what string such as "narrow: the offset"
---@param value T
---@param kind ddprt.Kind
---@return T
function check.value(what, value, kind)
  if not kind.test(value) then blame.raise("%s must be %s, not %s", what, kind.expected, show_refused(value, kind)) end
  return value
end

--- Raises for the first bad option in sorted order, so that every rank names the same one.
---@param owner string
---@param given table
---@param declared table<string, ddprt.Option>
---@param site_of? fun(key: any): string?
local function refuse_options(owner, given, declared, site_of)
  for _, name in ipairs(check.sorted_keys(given)) do
    local option, value = declared[name], given[name]
    if not (option and option.kind.test(value)) then
      local site = site_of and site_of(name) or blame.site()
      if option then
        local shown = show_refused(value, option.kind)
        blame.raise_at(site, "%s: %s must be %s, not %s", owner, name, option.kind.expected, shown)
      elseif type(name) ~= "string" then
        blame.raise_at(site, "%s: options need names, as in name = value; %s", owner, check.suggest("", declared))
      end
      blame.raise_at(site, "%s: there is no option '%s'; %s", owner, name, check.suggest(name, declared))
    end
  end
end

--- A plain copy of a table, with the options that it inherits through its metatable.
---@param given table
---@param declared table<string, ddprt.Option>
---@return table
local function with_inherited(given, declared)
  local all = {}
  local function read(name)
    all[name] = given[name]
  end
  for name in pairs(declared) do
    pcall(read, name) -- a table may raise for a name that it lacks
  end
  for name, value in pairs(given) do
    all[name] = value
  end
  return all
end

--- Returns the options given, with defaults for the rest.
---@param owner string
---@param given any
---@param declared table<string, ddprt.Option>
---@param site_of? fun(key: any): string? where to point, if not at the caller
---@return table<string, any>
function check.options(owner, given, declared, site_of)
  local options = {}
  for name, option in next, declared do
    options[name] = option.default
  end
  if given == nil then return options end
  if type(given) ~= "table" then blame.raise("%s: the options must be a table, not %s", owner, check.show(given)) end
  if getmetatable(given) then given = with_inherited(given, declared) end
  for name, value in next, given do
    if not (declared[name] and declared[name].kind.test(value)) then refuse_options(owner, given, declared, site_of) end
    options[name] = value
  end
  return options
end
jit.off(check.options) -- see base/next.lua; here the interpreter's own loop is the quicker way

--- Raises for the first argument that is not nil, of those past the `most` that `name` takes.
---@param name string
---@param most integer
---@param advice string
---@param ... any all its arguments
function check.no_more(name, most, advice, ...)
  for position = most + 1, select("#", ...) do
    local extra = select(position, ...)
    if extra ~= nil then
      local takes = most == 0 and "no arguments"
        or most == 1 and "one argument"
        or ("at most %d arguments"):format(most)
      local format = "%s takes %s, but argument %d is %s: %s. If that is a call's second result, put the call in ()"
      blame.raise(format, name, takes, position, check.show(extra), advice)
    end
  end
end

--- Returns a function of ddprt's in a form that refuses extra arguments. Any other value, a function with `...` too,
--- comes back as it is.
---@generic T
---@param name string
---@param callee T
---@param home table? the public table or class that holds it
---@param expect_self ddprt.ExpectSelf? for a class's method, in place of `check.self`
---@return T
function check.limited(name, callee, home, expect_self)
  if not arity.is_unchecked(callee) then return callee end
  local count = debug.getinfo(callee, "u").nparams
  local is_method, has_options = debug.getlocal(callee, 1) == "self", debug.getlocal(callee, count) == "options"
  local advice = has_options and "options go in one table, as in { name = value }" or "leave it out"
  return arity.wrap(callee, function(first, ...)
    -- A user may hand it to ddprt as a hook or another callback, and it then gets more than it reads.
    if home and arity.is_own_call() then return end
    if is_method then check.no_more(name, count - 1, advice, ...) end
    if home and rawequal(first, home) then blame.raise("call %s with a dot, not a colon", name) end
    check.no_more(name, count, advice, first, ...)
  end, is_method and home and { expect_self = expect_self or check.self, class = home, name = name } or nil)
end

--- For a public table or class. Reading a name that it lacks is an error, and so is an extra argument of any of its
--- functions, those that are added later too. Its methods check `self`, but one that takes `...` must do so itself.
---@generic T: table
---@param owner string
---@param names T
---@param lazy table<string, any>? has a key for each name that is added when it is first read
---@param load_name? fun(name: string): any gives such a name's value
---@param expect_self ddprt.ExpectSelf?
---@return T
function check.strict(owner, names, lazy, load_name, expect_self)
  local prefix = owner:find "^ddprt" and owner .. "." or ""
  local function add(_, name, member)
    local is_public = type(name) == "string" and name:sub(1, 1) ~= "_"
    rawset(names, name, is_public and check.limited(prefix .. name, member, names, expect_self) or member)
  end
  for name, member in pairs(names) do
    add(names, name, member)
  end
  return setmetatable(names, {
    lazy = lazy,
    __newindex = add,
    __index = function(_, name)
      if load_name and assert(lazy)[name] then
        add(names, name, load_name(name))
        return rawget(names, name)
      end
      local known = {}
      for _, some in ipairs { names, lazy } do
        for each in pairs(some) do
          known[each] = true
        end
      end
      blame.raise("%s has no '%s'; %s", owner, tostring(name), check.suggest(name, known))
    end,
  })
end

--- Raises unless a method was called on an object of its class, which a dot in place of the colon fails to do.
---@param self any
---@param class table
---@param method string
function check.self(self, class, method)
  if getmetatable(self) ~= class then blame.raise("call %s with a colon, as in x:%s(...)", method, method) end
end

return check

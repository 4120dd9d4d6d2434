--- Under `--watch`: records each load of users' Lua that returns a method or a part of one, and how to repeat it. The
--- script gets a stand-in for a hook or an optimizer, which calls its newest version. A policy's table is refilled.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local declare = require "ddprt.declare"
local job = require "ddprt.ffi.job"
local method = require "ddprt.declare.method"
local next = require("ddprt.base.next").interpreted
local optimizers = require "ddprt.declare.optimizers"
local pairs = require "ddprt.base.pairs"
local reflection = require "ddprt.script.reflection"
local script = require "ddprt.script"
local sources = require "ddprt.watch.sources"
local task = require "ddprt.ffi.task"
local texts = require "ddprt.ffi.comm_texts"

local loads = { are_tracked = false }

---@class ddprt.Load
---@field role? ddprt.Role nil for a file that returned something else
---@field read ddprt.Texts what the running version came from
---@field package run fun(): any
---@field value any what the script got
---@field package switch_to fun(newest: any) makes `value` act as another version
---@field package as_loaded table? a policy's functions
---@field package parts table<ddprt.Role, ddprt.Load>? a method's
---@field package is_of_flag boolean?
---@field package outer ddprt.Load? the load that made this one

---@type ddprt.Load[]
local all = {}

---@type ddprt.Load?
local under_way

--- The files that each of users' modules has read.
---@type table<string, ddprt.Texts>
local modules = {}

--- The stand-ins that were called before any step, which a hook is not.
---@type table<any, boolean>
local makes_hooks = {}

local plain_dofile, plain_require = dofile, require

---@generic T: table
---@param target T
---@param source table
---@return T target
local function refill(target, source)
  if rawequal(target, source) then return target end
  for _, key in ipairs(check.sorted_keys(target)) do
    target[key] = nil
  end
  for key, value in pairs(source) do
    target[key] = value
  end
  return setmetatable(target, getmetatable(source))
end

local WATCHED = {
  name = "watched",
  arguments = "(body)",
  make = function(body)
    return body
  end,
}

--- Each makes an object of a plain function, with that function's file and line.
local AS_OBJECT = { hook = declare.hook(WATCHED), optimizer = declare.optimizer(WATCHED) }

--- Gives a load a stand-in for its hook or optimizer. What a job's file returns as a function may be anything, so it
--- stays one.
---@param load ddprt.Load
---@param first any
local function add_stand_in(load, first)
  local newest
  local function stand_in(...) -- a skipped step's rollback visits its upvalues, so `load` must not be one
    if task.current.step == 0 then makes_hooks[stand_in] = true end
    return newest(...)
  end
  load.value = (load.is_of_flag or declare.made(first)) and {} or stand_in
  function load.switch_to(hook)
    reflection.stands_for[load.value], newest = hook, hook
    if type(load.value) == "function" then return end
    local object = declare.made(hook) and hook or AS_OBJECT[load.role](hook)
    declare.made(object).origin = blame.origin(hook)
    setmetatable(load.value, getmetatable(object))
  end
  load.switch_to(first)
  blame.note_origin(load.value)
end

--- Gives a load its `value`, and a way to switch that.
---@param load ddprt.Load
---@param value any
local function make_switchable(load, value)
  if AS_OBJECT[load.role] then
    add_stand_in(load, value)
  elseif load.role == "method" then
    load.value, load.parts = refill({}, value), {}
    for _, role in ipairs(method.PARTS) do
      if value[role] then
        local part = { role = role, is_of_flag = load.is_of_flag or role == "policy" }
        load.parts[role] = part --[[@as any]]
        make_switchable(load.parts[role], value[role])
        load.value[role] = load.parts[role].value
      end
    end
    function load.switch_to(newest)
      for role, part in pairs(load.parts) do
        part.switch_to(newest[role])
      end
    end
  else
    -- Refilling a table that came from a module would change that module too.
    load.value = load.is_of_flag and {} or value
    for _, earlier in ipairs(all) do
      if rawequal(earlier.value, value) then load.value = {} end
    end
    function load.switch_to(policy)
      load.as_loaded = refill({}, policy)
      refill(load.value, policy)
    end
    load.switch_to(value)
  end
end

--- Records a load, and returns what the script is to get.
---@param load ddprt.Load
---@param value any
---@return any
local function keep(load, value)
  make_switchable(load, value)
  table.insert(all, load)
  return load.value
end

--- What a job could use a file's result as.
---@param value any
---@return ddprt.Role?
local function role_of(value)
  if declare.is_constructor(value) then return nil end
  for _, role in ipairs { "hook", "policy", "optimizer" } do
    if pcall(declare["as_" .. role], "", value) then return role end
  end
  if type(value) ~= "table" then return nil end
  for _, role in ipairs(method.PARTS) do
    if declare.is_constructor(rawget(value, role)) then return nil end -- the script may mean to call it
  end
  return pcall(declare.as_method, "", value) and "method" or nil
end

---@param read ddprt.Texts gets what it reads
---@param path string
---@param again fun(): any
---@param ... string for the file
---@return any ...
local function run_file(read, path, again, ...)
  local load, arguments = { read = read, run = again, outer = under_way }, { ... }
  under_way = load
  local results = sources.reading(read, function()
    local text, problem = sources.read(path)
    if not text then return blame.raise("cannot open %s", problem) end
    local chunk, mistake = script.load(text, "@" .. path)
    if not chunk then error(mistake, 0) end
    return chunk(unpack(arguments))
  end, function(problem)
    return type(problem) == "string" and blame.explain(problem) or problem
  end)
  under_way = load.outer
  if not results[1] then error(results[2], 0) end
  load.role = task.current.step == 0 and not sources.are_shared() and role_of(results[2]) or nil
  if load.role then results[2] = keep(load, results[2]) end
  return unpack(results, 2, table.maxn(results))
end

---@param path any
---@return any ...
local function tracked_dofile(path)
  if type(path) ~= "string" then return plain_dofile(path) end
  return run_file({}, path, function()
    return tracked_dofile(path)
  end)
end

--- A module runs again only if its files have changed, so the others keep what they hold.
---@param name any
---@return any
local function tracked_require(name)
  local known = modules[name]
  if package.loaded[name] and not (known and sources.have_changed(known)) then
    if known then sources.note(known) end
    return plain_require(name)
  end
  local path, read = type(name) == "string" and sources.find(name), {}
  if not path then return plain_require(name) end
  package.loaded[name] = nil
  local value = run_file(read, path, function()
    return tracked_require(name)
  end, name)
  if value == nil then value = package.loaded[name] or true end
  modules[name], package.loaded[name] = read, value
  return value
end

--- From now on `dofile` and `require` record what they read. A searcher in `package.loaders` would not do: it is not
--- asked for a module that is loaded already, and a hook depends on that module's file all the same.
function loads.track()
  loads.are_tracked = true
  rawset(_G, "dofile", tracked_dofile)
  rawset(_G, "require", tracked_require)
end

--- Runs a load on rank 0's files.
---@param load ddprt.Load
---@param known ddprt.Texts
---@param check_result fun(result: any): any
---@return boolean is_sound
---@return any result or the problem
---@return ddprt.Texts read
local function run_shared(load, known, check_result)
  local read, fallback, results = {}, blame.fallback, {}
  sources.shared(known, function()
    results = sources.reading(read, function()
      return check_result((load.run()))
    end, blame.explain)
  end)
  blame.fallback = fallback
  return results[1], results[2], read
end

--- Returns the method, or the part of one, that `run` gives, for a flag. Every rank calls it.
---@param role ddprt.Role
---@param run fun(): any
---@return any
function loads.of_flag(role, run)
  if not loads.are_tracked then return run() end
  local load = { role = role, run = run, read = {}, is_of_flag = true }
  local is_sound, result, read = run_shared(load, {}, assert)
  if not is_sound then error(result, 0) end
  load.read = read
  return keep(load, result)
end

---@param part table
---@param whole table
---@return boolean
local function is_within(part, whole)
  for key, value in pairs(part) do
    if whole[key] ~= value then return false end
  end
  return true
end

--- The outermost loads whose results the hook, the policy or the optimizer holds.
---@param is_held table<any, any> all that the three reach, as keys
---@param policy ddprt.Policy
---@param optimizer ddprt.Optimizer?
---@return ddprt.Load[]
function loads.to_watch(is_held, policy, optimizer)
  local found = {}
  ---@param load ddprt.Load
  local function is_in_use(load)
    for _, part in pairs(load.parts or {}) do
      if is_in_use(part) then return true end
    end
    if load.parts or not is_held[load.value] then return false end
    if rawequal(load.value, optimizer) then load.role = "optimizer" end -- a plain function passes for a hook
    if AS_OBJECT[load.role] then return not makes_hooks[load.value] end
    -- A reload would undo what the job has done to the table.
    if not (is_within(load.value, load.as_loaded) and is_within(load.as_loaded, load.value)) then return false end
    return load.value == policy or next(load.value) ~= nil
  end
  local function is_watched(load)
    return next(load.read) ~= nil and is_in_use(load)
  end
  local function is_inside_watched(load)
    return load.outer ~= nil and (is_watched(load.outer) or is_inside_watched(load.outer))
  end
  for _, load in ipairs(all) do
    if is_watched(load) and not is_inside_watched(load) then table.insert(found, load) end
  end
  return found
end

--- The name of the declared policy whose `on_start` makes the state.
---@param policy ddprt.Policy
---@return string?
local function owner_of_state(policy)
  local made = declare.made(policy)
  return made and policy.on_start and made.name or nil
end

--- What the run has taken from an optimizer for good: the form of its state, and its rate.
---@param optimizer ddprt.Optimizer
---@return string
local function fixed_part(optimizer)
  local main = optimizers.main(optimizer)
  local lr = main and main.options.lr
  return optimizers.form(optimizer, function()
    return "a function"
  end) .. (type(lr) == "number" and (" at an lr of %g"):format(lr) or "")
end

---@param load ddprt.Load
---@param result any
---@return any
local function expect_fit(load, result)
  if load.role == "hook" then return declare.as_hook("what it returns", result) end
  if load.role == "optimizer" then
    local optimizer = declare.as_optimizer("what it returns", result)
    local old, new = fixed_part(load.value), fixed_part(optimizer)
    if old ~= new then blame.raise("%s cannot go on from %s: start a new run", new, old) end
    if optimizers.is_guarded(load.value) and not optimizers.is_guarded(optimizer) then
      blame.raise "it cannot stop being guarded: start a new run"
    end
    optimizers.check_successor(load.value, optimizer)
    return optimizer
  elseif load.role == "method" then
    local newest, parts = declare.as_method("what it returns", result), {}
    for _, role in ipairs(method.PARTS) do
      if (newest[role] == nil) ~= (load.parts[role] == nil) then
        blame.raise("the method cannot gain or lose its %s: start a new run", role)
      end
      parts[role] = newest[role] and expect_fit(load.parts[role], newest[role])
    end
    if newest.clip_norm ~= load.value.clip_norm then blame.raise "its clip_norm cannot change: start a new run" end
    return parts
  end
  local policy = declare.as_policy("what it returns", result)
  local old, new = owner_of_state(load.value), owner_of_state(policy)
  if old ~= new then
    blame.raise("%s cannot go on from the state of %s: start a new run", new or "this policy", old or "the old one")
  end
  return policy
end

--- The first rank's problem, if any has one.
---@param mine string
---@return string?
local function agree_on_problem(mine)
  for index, problem in ipairs(texts.allgather(comm.world(), sources.PURPOSE, mine)) do
    if problem ~= "" then return (index > 1 and ("rank %d: "):format(index - 1) or "") .. problem end
  end
end

--- Loads it again on every rank, and switches on all of them or on none.
---@param load ddprt.Load
---@param known ddprt.Texts rank 0's files
---@return string? problem
---@return ddprt.Texts read
function loads.again(load, known)
  local old_modules, old_values = refill({}, modules), refill({}, package.loaded)
  job.watch("the reloading of the " .. load.role)
  local is_sound, result, read = run_shared(load, known, function(result)
    return expect_fit(load, result)
  end)
  job.watch(nil)
  local problem = agree_on_problem(is_sound and "" or result ~= "" and tostring(result) or "an error")
  if problem then
    for name in pairs(modules) do
      package.loaded[name] = old_values[name]
    end
    modules = old_modules
    return problem, read
  end
  load.read = read
  load.switch_to(result)
  return nil, read
end

return loads

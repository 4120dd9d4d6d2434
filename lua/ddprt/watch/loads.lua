--- Under `--watch`: each load of users' Lua that may have given a hook or a policy, and how to do it again. A function
--- is handed on as a stand-in that calls its newest version; a policy's table is refilled in place.
local blame = require "ddprt.base.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local job = require "ddprt.ffi.job"
local reachable_from = require "ddprt.watch.reachable"
local script = require "ddprt.script"
local sources = require "ddprt.watch.sources"
local texts = require "ddprt.ffi.comm_texts"

local loads = { are_tracked = false, were_watched = false }

---@class ddprt.Load
---@field role "hook"|"policy"
---@field read ddprt.Texts what the running version came from
---@field package run fun(): any
---@field value any what the script got
---@field package as_loaded table? a policy's functions
---@field package is_of_flag boolean?
---@field package outer ddprt.Load? the load that made this one
---@field package is_used_early boolean? it was called before any step, so it makes hooks and is not one

--- The newest function, by stand-in.
---@type table<function, function>
loads.newest = {}

---@type ddprt.Load[]
local all = {}

---@type ddprt.Load?
local under_way

--- What each of users' modules has read.
---@type table<string, ddprt.Texts>
local modules = {}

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

--- A checkpoint knows a built-in policy by its recipe, so that goes with the functions.
---@param target table
---@param source ddprt.Policy
---@return ddprt.Policy target
local function refill_policy(target, source)
  builtin.recipes[target] = builtin.recipes[source]
  return refill(target, source)
end

---@param value any
---@return boolean
local function is_kept(value)
  for _, load in ipairs(all) do
    if rawequal(load.value, value) then return true end
  end
  return false
end

---@param load ddprt.Load
---@param value any
---@return any
local function keep(load, value)
  load.value = value
  if load.role == "hook" then
    local function stand_in(...)
      load.is_used_early = load.is_used_early or job.step == 0
      return loads.newest[stand_in](...)
    end
    loads.newest[stand_in], builtin.refuses_feedback[stand_in] = value, builtin.refuses_feedback[value]
    load.value = blame.note_origin(stand_in)
  else
    load.as_loaded = refill({}, value)
    -- Refilling a table that came from a module would change that module too.
    if load.is_of_flag or is_kept(value) then load.value = refill_policy({}, value) end
  end
  table.insert(all, load)
  return load.value
end

---@param fields table
---@return boolean
local function has_policy_keys(fields)
  for key in pairs(fields) do
    if not tostring(key):find "^on_" then return false end
  end
  return true
end

---@param value any
---@return "hook"|"policy"|nil
local function role_of(value)
  local recipe = builtin.recipes[value]
  if builtin.declarations[value] or (recipe and recipe.declaration.role == "optimizer") then return nil end
  if type(value) == "function" then return "hook" end
  return type(value) == "table" and has_policy_keys(value) and "policy" or nil
end

---@param load ddprt.Load
---@param is_sound boolean
---@param value any
---@param ... any
---@return any ...
local function after_file(load, is_sound, value, ...)
  under_way = load.outer
  if not is_sound then error(value, 0) end
  local role = job.step == 0 and not sources.are_shared() and role_of(value)
  if not role then return value, ... end
  load.role = role
  return keep(load, value), ...
end

---@param read ddprt.Texts gets what it reads
---@param path string
---@param again fun(): any
---@param ... string for the file
---@return any ...
local function run_file(read, path, again, ...)
  local load, arguments = { read = read, run = again, outer = under_way }, { ... }
  under_way = load
  return after_file(
    load,
    sources.reading(read, function()
      local text, problem = sources.read(path)
      if not text then return blame.raise("cannot open %s", problem) end
      local chunk, mistake = script.load(text, "@" .. path)
      if not chunk then error(mistake, 0) end
      return chunk(unpack(arguments))
    end, function(problem)
      return type(problem) == "string" and blame.explain(problem) or problem
    end)
  )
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

--- From now on `dofile` and `require` note what they read.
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
  local read, fallback, is_sound, result = {}, blame.fallback, false, nil
  sources.shared(known, function()
    is_sound, result = sources.reading(read, function()
      return check_result((load.run()))
    end, blame.explain)
  end)
  blame.fallback = fallback
  return is_sound, result, read
end

--- Returns the hook or the policy that `run` gives, for a flag. Every rank calls it.
---@param role "hook"|"policy"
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

--- The outermost loads whose results the hook or the policy holds.
---@param hook ddprt.Hook
---@param policy ddprt.Policy
---@return ddprt.Load[]
function loads.behind(hook, policy)
  loads.were_watched = true
  local is_held, found = reachable_from({ hook, policy }, loads.newest), {}
  ---@param load ddprt.Load
  local function is_watched(load)
    if not (is_held[load.value] and next(load.read)) then return false end
    if load.role == "hook" then return not load.is_used_early end
    -- A reload would undo what the job has done to the table.
    if not (is_within(load.value, load.as_loaded) and is_within(load.as_loaded, load.value)) then return false end
    return load.value == policy or next(load.value) ~= nil
  end
  local function is_inside_watched(load)
    return load.outer ~= nil and (is_watched(load.outer) or is_inside_watched(load.outer))
  end
  for _, load in ipairs(all) do
    if is_watched(load) and not is_inside_watched(load) then table.insert(found, load) end
  end
  return found
end

--- The file of the built-in whose `on_start` makes this policy's state.
---@param policy ddprt.Policy
---@return string?
local function built_in_of(policy)
  return type(policy.on_start) == "function"
      and debug.getinfo(policy.on_start, "S").source:match "/ddprt/policies/(.*)%.lua$"
    or nil
end

---@param load ddprt.Load
---@param result any
---@return any
local function expect_fit(load, result)
  if load.role == "hook" then return builtin.as_hook("what it returns", result) end
  local policy = builtin.as_policy("what it returns", result)
  local old, new = built_in_of(load.value), built_in_of(policy)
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
  if load.role == "hook" then
    loads.newest[load.value] = result
  else
    load.as_loaded = refill({}, result)
    refill_policy(load.value, result)
  end
  return nil, read
end

return loads

--- `ddprt compare` runs this on its ranks first, so that a mistake in the last hook does not wait for the first's run.
--- The arguments are a file to write, and then KIND=TEXT for the job and for each --sweep, --hook, --method and so on.
--- The file gets a `ddprt.Loading` for each of them but the sweeps.
local blame = require "ddprt.base.blame"
local comm = require "ddprt.ffi.comm"
local ffi = require "ffi"
local job = require "ddprt.ffi.job"
local json = require "ddprt.json"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local placeholders = require "ddprt.report.placeholders"
local read_file = require "ddprt.read_file"
local rerun = require "ddprt.train.rerun"
local scripts = require "ddprt.cli.scripts"
local settings = require "ddprt.settings"
local sweep = require "ddprt.cli.sweep"
local texts = require "ddprt.ffi.comm_texts"

--- What a job or an expression does with `ddprt.args` as it loads.
---@class ddprt.Loading
---@field loads { values: ddprt.Combination, read: string[] }[] one for each way that it can load
---@field mentioned string[] the names that its text has, which it may read later

local answer, sweeps, sources, names = ..., {}, {}, {}
for _, argument in ipairs { select(2, ...) } do
  local kind, given = argument:match "^(%a+)=(.*)$"
  if kind == "sweep" then
    table.insert(sweeps, (assert(sweep.parse(given))))
  else
    table.insert(sources, { kind = kind, given = given })
  end
end
for _, list in ipairs { sweeps, settings.flags.set } do
  for _, each in ipairs(list) do
    table.insert(names, each.name)
  end
end

--- The names that pass a test on any rank, so that all ranks go on to the same load.
---@param test fun(setting: table?): any gets the name's entry in `settings.unread`
---@return string[]
local function names_that(test)
  local signs, found = {}, {}
  for index, name in ipairs(names) do
    signs[index] = test(settings.unread[name]) and "+" or "-"
  end
  local all = names[1] and texts.allgather(comm.world(), "the check of --sweep", table.concat(signs)) or {}
  for index, name in ipairs(names) do
    local passes = false
    for _, of_rank in ipairs(all) do
      passes = passes or of_rank:sub(index, index) == "+"
    end
    if passes then table.insert(found, name) end
  end
  return found
end

---@param combination ddprt.Combination
local function give(combination)
  for _, name in ipairs(names) do
    settings.args[name] = nil
  end
  for _, setting in ipairs(settings.flags.set) do
    settings.unread[setting.name] = { value = setting.value }
  end
  for name, each in pairs(combination) do
    settings.unread[name] = { value = sweep.value_of(each.text) }
  end
end

--- A run loads a file once, so it must be no mistake here that the FFI cannot forget a declaration.
local function allow_repeated_declarations()
  local cdef, metatype, is_declared = ffi.cdef, ffi.metatype, {}
  rawset(ffi, "cdef", function(source, ...)
    if not is_declared[source] or ... then cdef(source, ...) end
    is_declared[source] = true
  end)
  rawset(ffi, "metatype", function(ctype, metatable)
    local type_name = tostring(ffi.typeof(ctype))
    is_declared[type_name] = is_declared[type_name] or metatype(ctype, metatable)
    return is_declared[type_name]
  end)
end

local has_values = #sweeps > 1 or sweeps[1] and sweeps[1].name ~= "n"

---@param source { kind: string, given: string }
local function load_source(source)
  if source.kind ~= "job" then
    scripts[source.kind](placeholders.to_lua(source.given))
  elseif has_values or not read_file(source.given) then
    scripts.run_file(source.given)
  else
    local chunk, problem = loadfile(source.given) -- running it would load its data once more, to no purpose
    if not chunk then error(problem, 0) end
  end
end

---@param problem string
---@param combination ddprt.Combination
local function fail(problem, combination)
  local read = {}
  for _, each in ipairs(sweeps) do
    if each.name == "n" or not settings.unread[each.name] then table.insert(read, combination[each.name]) end
  end
  if read[1] then
    local first, rest = problem:gsub("%(ddprt%.args%.([%w_]+)%)", "$%1"):match "^([^\n]*)(.*)$"
    problem = ("%s (with %s)%s"):format(first, sweep.describe(read), rest)
  end
  blame.fallback = nil -- the message has it already
  error(problem, 0)
end

settings.unread = {}
-- A module that stayed loaded would not read the next value.
local unload = has_values and rerun.undoing(require "ddprt")
if has_values then allow_repeated_declarations() end

---@param source { kind: string, given: string }
---@return ddprt.Loading
local function try_all_values(source)
  local loading = { loads = {}, mentioned = {} }
  for _, combination in ipairs(sweep.combinations(sweeps)) do
    local is_tried = false
    for _, earlier in ipairs(loading.loads) do
      is_tried = is_tried or sweep.agree(earlier.values, combination, earlier.read)
    end
    if not is_tried then
      give(combination)
      local is_sound, problem = xpcall(load_source, blame.explain, source)
      if not is_sound then fail(tostring(problem), combination) end
      local read = names_that(function(unread)
        return not unread
      end)
      table.insert(loading.loads, { values = combination, read = read })
      local mentioned = names_that(function(unread)
        return unread and unread.is_mentioned
      end)
      for _, name in ipairs(mentioned) do
        table.insert(loading.mentioned, name)
      end
      if unload then unload() end
    end
  end
  return loading
end

local loadings = {}
for index, source in ipairs(sources) do
  loadings[index] = try_all_values(source)
end
if job.rank() == 0 then output.write_whole(answer, json.encode(loadings)) end
settings.unread, blame.fallback = {}, nil -- the runs have not had their turn to read them

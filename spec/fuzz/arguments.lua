--- Wrong arguments for every function in the `ddprt` table, and every method of the live objects. A call whose outcome
--- is new is kept and varied further, and the names of options are learnt from `check.options`.
local calls = require "spec.fuzz.calls"
local check = require "ddprt.base.check"
local pick = require("spec.fuzz.round").pick

local build, copy, split = calls.build, calls.copy, calls.split

local VALUES = split(
  [[
  nil | nil | true | false | 0 | 1 | 1 | 2 | 2 | 3 | 4 | 4 | 16 | -1 | -2 | 0.5 | 0.5 | 1e-320 | 0/0 | 1/0 | -1/0
  1e300 | -2^31 | 2^63 | 2^31 | 2^32 + 1 | 2^40 | 2^53 | 1LL | require("ffi").new("int[1]") | io.stdin
  coroutine.create(nothing) | nothing | forward | "" | "x" | "x" | "1" | "%s%" | "[" | "a\0b" | ("x"):rep(5000) | "sum"
  "f16" | "i32" | "cpu" | "shared" | "weight" | "sheet.csv" | {} | {} | { 1 } | { 0 } | { 4, 4 } | { 2, 1 } | { -1 }
  { 0/0 } | { "x" } | { {} } | { true } | { 1, nil, 3 } | { x = 1 } | { [{}] = 1 } | { 2^40, 2^40 } | { 0, 2^53 }
  { 2^31 } | { T(4) } | { T(4, 4), T(4) } | { nothing } | { nn.relu() } | cycle() | { shallow } | { deep } | T() | T(0)
  T(1) | T(4) | T(4) | T(16) | T(4, 4) | T(4, 4) | T(4, 0) | T(2, 4, 4, 4) | T(4, 4):transpose() | T(1):expand(4, 4)
  T(4):fill(0/0) | T(1):expand(2^40) | T(0, 2^40) | T(4, 4):to("f16") | closed() | I("i32", 4) | I("i32", 4):fill(-1)
  I("i64", 4):fill(2^40) | I("i32", 0) | I("u8", 16) | I("u8", 4, 4) | nn.parameter(T(4, 4)) | nn.linear(4, 4) | set()
  ddprt.world() | ddprt.generator("shared", 1) | ddprt.policies.every_step() | ddprt
]],
  "|"
)

--- A job that is told to be long is no fault.
local LENGTHS = { steps = true, epochs = true, accumulate = true }

--- An argument is source, or a table of it.
local function spell(argument)
  if type(argument) == "string" then return argument end
  local fields = {}
  for index, key in ipairs(check.sorted_keys(argument)) do
    fields[index] = ("[%q] = %s"):format(key, argument[key])
  end
  return "{ " .. table.concat(fields, ", ") .. " }"
end

local on_options = function(_, _) end
local usual_options = check.options
function check.options(owner, given, declared, ...)
  on_options(given, declared)
  return usual_options(owner, given, declared, ...)
end

local SAMPLES, passing = {}, setmetatable({}, { __mode = "k" })
for index, source in ipairs(VALUES) do
  SAMPLES[index] = build(source)
end

--- Mostly a value that passes the option's own check, so that it gets further.
local function value_for(key, kind)
  if not passing[kind] then
    passing[kind] = { "nil" }
    for index, source in ipairs(VALUES) do
      local ok, passes = pcall(kind.test, SAMPLES[index])
      if not ok or passes then table.insert(passing[kind], source) end
    end
  end
  local source = pick(pick { VALUES, passing[kind], passing[kind] })
  return LENGTHS[key] and source:find "^2^" and "3" or source
end

--- `declared` holds the options that the function takes, by their place. Place 0 is a wrong `self`.
local function vary(arguments, declared, is_method)
  local varied, places = copy(arguments), check.sorted_keys(declared)
  local place = math.random(math.min(#arguments + 1, 6))
  if #places > 0 and math.random(3) > 1 then
    place = pick(places)
    local key = pick(check.sorted_keys(declared[place]))
    for before = #varied + 1, place - 1 do
      varied[before] = "nil"
    end
    varied[place] = type(varied[place]) == "table" and copy(varied[place]) or {}
    varied[place][key] = value_for(key, declared[place][key].kind)
  elseif is_method and math.random(12) == 1 then
    varied[0] = pick { "nil", "1", '"x"', "{}", "T(4)" }
  else
    varied[place] = math.random(6) == 1 and {} or pick(VALUES)
  end
  return varied
end

local targets, is_known = {}, {}

local function add(name, called, with, use_result)
  local kept, outcomes, declared, waiting = {}, {}, {}, { {}, calls.valid(name) or { {} } }
  local is_method, usual = name:find ":", nil
  local function call(arguments, object)
    local values = {}
    for place, argument in ipairs(arguments) do
      values[place] = build(argument)
    end
    on_options = function(given, options)
      for place = 1, #arguments do
        if given and rawequal(given, values[place]) and next(options) then declared[place] = options end
      end
    end
    if not is_method then return called(unpack(values, 1, #arguments)) end
    if arguments[0] then object = build(arguments[0]) end
    return called(object, unpack(values, 1, #arguments))
  end
  local function try(attempt)
    local arguments, spelled =
      table.remove(waiting) or vary(
        pick { usual or pick(kept), pick(kept) },
        declared,
        is_method and not name:find ":__"
      ),
      {}
    for place, argument in ipairs(arguments) do
      spelled[place] = spell(argument)
    end
    local description = ("(%s)%s"):format(table.concat(spelled, ", "), arguments[0] and " on " .. arguments[0] or "")
    local ok, problem = attempt(description, function()
      with(function(object)
        local result = call(arguments, object)
        if use_result then use_result(result) end
        return result
      end)
    end)
    local outcome = ok and description or tostring(problem):gsub(", not .*", ""):gsub("%b''", ""):gsub("[^%a]", "")
    if not arguments[0] and not outcomes[outcome] then table.insert(kept, arguments) end
    if ok and #waiting > 0 then usual = arguments end
    outcomes[outcome] = true
  end
  table.insert(targets, { name = name, tries = is_known[called] and 3 or 16, try = try })
  is_known[called] = true
end

calls.each(add)
return targets

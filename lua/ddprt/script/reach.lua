--- Finds the tensors that a user's function can still reach, so that a fused call need not write its other temporaries.
--- The call begins by listing the tables and functions that it can reach, since it may store a temporary in one and
--- then let go of that. If it can reach what cannot be seen into, such as a bucket or a coroutine, there is no search.
local blame = require "ddprt.base.blame"
local generator = require "ddprt.ffi.generator"
local globals = require "ddprt.script.globals"
local next = require("ddprt.base.next").standard
local pairs = require "ddprt.base.pairs"
local reflection = require "ddprt.script.reflection"
local tensor = require "ddprt.ffi.tensor"

local reach = {}

local ddprt = package.loaded.ddprt
local IS_LAZY = getmetatable(ddprt).lazy

--- Of these, only the fields that a function names are visited.
local IS_NAMESPACE = { [ddprt] = true, [math] = true, [string] = true, [table] = true, [bit] = true, [os] = true }

--- What can hide a value, or reach any.
local IS_OPAQUE = { [_G] = true, [package] = true, [package.loaded] = true }
for _, name in ipairs { "require", "getfenv", "setfenv", "load", "loadstring", "loadfile", "dofile", "module" } do
  IS_OPAQUE[rawget(_G, name) or _G] = true
end
for _, library in ipairs { coroutine, debug } do
  for _, member in pairs(library) do
    IS_OPAQUE[member] = true
  end
end

--- ddprt's own functions that keep no tensor.
local IS_HARMLESS = {}
for _, name in ipairs { "tensor", "zeros", "zeros_like", "is_tensor", "next", "pairs", "generator", "seconds" } do
  IS_HARMLESS[ddprt[name]] = true
end
for _, class in ipairs { tensor.methods, getmetatable(generator.with_key("shared", 0)) } do
  for _, method in pairs(class) do
    IS_HARMLESS[method] = true
  end
end

local HOLDS = { table = true, ["function"] = true, thread = true, userdata = true }
local NOTHING = {}

--- The strings in a function's code, its number of upvalues, and any globals of its own. For one of ddprt's, false.
---@type table<function, false|{ [integer]: string, upvalues: integer, environment: table? }>
local names_of = setmetatable({}, {
  __mode = "k",
  __index = function(known, callee)
    local info, environment, set = debug.getinfo(callee, "Su"), getfenv(callee), {}
    local names = { upvalues = info.nups }
    if environment ~= _G and environment ~= globals.environment then names.environment = environment end
    if info.what ~= "C" then reflection.add_names(callee, set) end
    for name in pairs(set) do
      names[#names + 1] = name
    end
    known[callee] = not blame.is_ours(info.source) and names
    return known[callee]
  end,
})

--- `queue` holds all that has been seen, in order. Only a search has a `found`.
local seen, queue, count, budget, found = {}, {}, 0, 0, nil

---@param value any
local function add(value)
  local kind = type(value)
  if kind == "cdata" then
    -- A stack's spare slots may hold a NULL pointer, or the type itself, which passes for a tensor.
    if found and tensor.is(value) and value ~= nil then pcall(found, value) end
  elseif HOLDS[kind] and not seen[value] then
    count = count + 1
    seen[value], queue[count] = true, value
  end
end

---@param value any
---@param names string[]
local function add_as_named(value, names)
  if not IS_NAMESPACE[value] then return add(value) end
  for index = 1, #names do
    local name = names[index]
    add(rawget(value, name) or value == ddprt and IS_LAZY[name] and _G) -- a part that is not loaded could be anything
  end
end

---@param callee function
---@return boolean is_clear
local function visit_function(callee)
  local names = names_of[callee]
  if not names then
    add(reflection.stands_for[callee])
    return IS_HARMLESS[callee] or reflection.stands_for[callee] ~= nil
  end
  for index = 1, names.upvalues do
    local _, value = debug.getupvalue(callee, index)
    add_as_named(value, names)
  end
  add(names.environment)
  for index = 1, #names do
    local value = rawget(_G, names[index])
    if value ~= nil then add_as_named(value, names) end
  end
  return true
end

---@param fields table
local function add_fields(fields)
  for key, value in next, fields do
    budget = budget - 1
    if budget < 0 then break end
    add(key)
    add(value)
  end
end
jit.off(add_fields) -- see base/next.lua

---@param holder any
---@return boolean is_clear
local function visit(holder)
  local kind = type(holder)
  if IS_OPAQUE[holder] or kind == "thread" then return false end
  if kind == "function" then return visit_function(holder) end
  if generator.kind.test(holder) then return true end
  add(debug.getmetatable(holder))
  if kind == "table" then add_fields(holder) end
  return true
end

local function forget()
  for index = 1, count do
    seen[queue[index]], queue[index] = nil, false
  end
  count, found = 0, nil
end

--- The tables and the other functions that a call can reach. nil if it can reach more, or over `most_fields` of tables.
---@param most_fields number
---@param ... any the function and its arguments
---@return any[]?
function reach.holders(most_fields, ...)
  for index = 1, select("#", ...) do
    local value = select(index, ...)
    if HOLDS[type(value)] then add(value) end
  end
  local visited = 0
  budget = most_fields
  while visited < count and visit(queue[visited + 1]) and budget >= 0 do
    visited = visited + 1
  end
  local holders = visited == count and (count == 1 and NOTHING or {}) or nil
  for index = 2, holders and count or 0 do
    holders[index - 1] = queue[index]
  end
  forget()
  return holders
end

--- Adds what the running functions hold, from `level` of the caller's stack up to the function `last`.
--- Returns false if that is not on the stack.
---@param level integer
---@param last function
---@return boolean
local function add_stack(level, last)
  for at = level + 1, math.huge do
    local frame = debug.getinfo(at, "f")
    if not frame then return false end
    if frame.func == last then break end
    add(frame.func)
    for step = -1, 1, 2 do -- the `...` count down
      for index = step, step * math.huge, step do
        local name, value = debug.getlocal(at, index)
        if not name then break end
        add(value)
      end
    end
  end
  return true
end
jit.off(add_stack)

--- Calls `visit_tensor` on each tensor that the holders, the `...` or, with a `level`, the running functions reach.
--- Returns false if it gives up. What it cannot see into is left over from ddprt's own calls, and holds no temporary.
---@param visit_tensor fun(t: ddprt.Tensor)
---@param most_fields number
---@param holders any[]
---@param level integer? of the caller's stack
---@param last function? the first on the stack that does not count
---@param ... any
---@return boolean
function reach.search(visit_tensor, most_fields, holders, level, last, ...)
  found, budget = visit_tensor, most_fields
  for index = 1, #holders do
    add(holders[index])
  end
  for index = 1, select("#", ...) do
    add((select(index, ...)))
  end
  local visited, is_complete = 0, not (level and last) or add_stack(level + 1, last)
  while visited < count and budget >= 0 do
    visited = visited + 1
    visit(queue[visited])
  end
  forget()
  return is_complete and budget >= 0
end

return reach

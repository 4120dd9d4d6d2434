--- Loading users' Lua files and expressions.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local declare = require "ddprt.declare"
local files = require "ddprt.ffi.files"
local globals = require "ddprt.script.globals"
local loads = require "ddprt.watch.loads"
local pairs = require "ddprt.base.pairs"
local script = require "ddprt.script"
local sources = require "ddprt.watch.sources"

local scripts = {}

--- Runs a file, with its folder on the module path, and returns what it returns. Until the next one runs, errors with
--- no line of their own point at its last `return`: that is where the table that it returned came from.
---@param path string
---@param ... string
---@return any
function scripts.run_file(path, ...)
  blame.fallback = nil
  local source, problem = sources.read(path)
  if not source then return blame.raise("cannot read %s", problem) end
  local chunk, mistake = script.load(source, "@" .. path, "t")
  if not chunk then error(source:byte(1) == 27 and path .. " is bytecode, not Lua source" or mistake, 0) end
  local before_return = ("\n" .. source):match "^(.*\n)return%f[^%w_]"
  blame.fallback = path .. ":" .. (before_return and select(2, before_return:gsub("\n", "")) or 1)
  script.install()
  script.add_folder(path:match "^(.*)/" or ".")
  return chunk(...)
end

--- For each role, the tables of `ddprt` whose names an expression sees. The first that has a name wins.
local SCOPES = {
  hook = { "hooks", "policies", "optim", "methods" },
  policy = { "policies", "hooks", "optim", "methods" },
  optimizer = { "optim", "hooks", "policies", "methods" },
  method = { "methods", "hooks", "policies", "optim" },
}
local IS_TABLE = { hooks = true, policies = true, optim = true, methods = true, schedules = true }

--- The value of a flag: a file, or an expression that sees the built-ins by their bare names.
---@param role ddprt.Role
---@param flag string
---@param text string
---@return any
local function evaluate(role, flag, text)
  if text:lower():find "%.lua$" then return scripts.run_file(text) end
  local ddprt, names = require "ddprt", {}
  for _, source in ipairs(SCOPES[role]) do
    for name, constructor in
      pairs(ddprt[source] --[[@as table]])
    do
      names[name] = names[name] or constructor
    end
  end
  blame.fallback = ("%s '%s'"):format(flag, text)
  local scope = setmetatable({}, {
    __index = function(_, name)
      local found = IS_TABLE[name] and ddprt[name] or names[name] or _G[name]
      if found == nil then
        local hint = text:find "^[%w_./-]*/" and "a file's name must end in .lua"
          or files.exists(text .. ".lua") and ("did you mean the file %s?"):format(check.show(text .. ".lua"))
          or check.suggest(name, role == "method" and names or ddprt[SCOPES[role][1]] --[[@as table]])
        blame.raise("there is no built-in '%s'; %s", name, hint)
      end
      return found
    end,
    __newindex = globals.assign,
  })
  local chunk, mistake = script.load("return " .. text, "=" .. flag, "t", scope)
  if not chunk then
    blame.raise("this is neither a .lua file nor an expression: %s", (assert(mistake):gsub("^.-:%d+: ", "")))
  end
  script.install()
  local results = { assert(chunk)() }
  if table.maxn(results) > 1 then
    blame.raise("this is a list, and %s takes one: to try several, repeat it in `ddprt compare`", flag)
  end
  local result = results[1]
  -- A function that is written in the expression has no file, so its errors name the option.
  local parts = type(result) == "table" and result or { result }
  for _, part in pairs(parts) do
    if type(part) == "function" and debug.getinfo(part, "S").source == "=" .. flag then blame.note_origin(part) end
  end
  return result
end

---@param role ddprt.Role
---@param what string
---@return fun(text: string, flag: string?): any load `flag` is what the user gave it as
local function loader(role, what)
  return function(text, flag)
    local loaded = loads.of_flag(role, function()
      return declare["as_" .. role](what, evaluate(role, flag or ("--" .. role), text))
    end)
    blame.fallback = nil
    return loaded
  end
end

scripts.hook, scripts.policy = loader("hook", "what it returns"), loader("policy", "the policy")
scripts.optimizer, scripts.method = loader("optimizer", "the optimizer"), loader("method", "the method")

return scripts

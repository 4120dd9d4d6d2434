--- Picks parameters: by Lua patterns, which are sought anywhere in their names, or by a function of name and shape.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

---@alias ddprt.Selector string|string[]|fun(name: string, shape: integer[], role: ddprt.ParameterRole?): any
---@alias ddprt.ParameterRole "embedding"|"output"

local selector = {}

local NAMES_SHOWN = 8

selector.kind = check.kind("a name pattern, a list of them, or a function(name, shape)", function(given)
  if type(given) ~= "table" then return type(given) == "string" or type(given) == "function" end
  for _, pattern in ipairs(given) do
    if type(pattern) ~= "string" then return false end
  end
  return #check.sorted_keys(given) == #given
end)

---@param what string
---@param test any a pattern or a function
---@param name string
---@param shape integer[]
---@param role ddprt.ParameterRole?
---@return boolean
local function passes(what, test, name, shape, role)
  if type(test) == "function" then return test(name, { unpack(shape) }, role) and true or false end
  local ok, found = pcall(string.find, name, test)
  if not ok then blame.raise("%s: %s is not a Lua pattern: %s", what, check.show(test), found) end
  return found ~= nil
end

---@param what string
---@param given ddprt.Selector?
---@param name string
---@param shape integer[]
---@param role ddprt.ParameterRole?
---@return boolean
function selector.picks(what, given, name, shape, role)
  for _, test in ipairs(type(given) == "table" and given or { given }) do
    if passes(what, test, name, shape, role) then return true end
  end
  return false
end

--- `ddprt.picks`
---@param given ddprt.Selector?
---@param name string
---@param shape integer[]
---@param role ddprt.ParameterRole?
---@return boolean
function selector.public_picks(given, name, shape, role)
  if given ~= nil then check.value("picks: the selector", given, selector.kind) end
  check.value("picks: the name", name, check.string)
  check.only_list("picks", "the shape", shape)
  if role ~= nil then check.value("picks: the role", role, check.string) end
  return (selector.picks("picks", given, name, shape, role))
end

local TIED = "%s: the Lua pattern %s matches '%s', which is tied to '%s' and goes by that name: pick both or neither"

--- Raises if a pattern picks nothing, which is what a misspelt one does, or only a later name of a tied parameter.
---@param what string
---@param given ddprt.Selector?
---@param parameters ddprt.NamedParameter[]
function selector.expect_matches(what, given, parameters)
  if type(given) == "function" then return end
  for _, test in ipairs(type(given) == "table" and given or { given }) do
    local names, has_matched = {}, false
    for index, parameter in ipairs(parameters) do
      for _, name in ipairs(parameter.names or { parameter.name }) do
        local is_match = passes(what, test, name, parameter.shape)
        if is_match and not selector.picks(what, given, parameter.name, parameter.shape) then
          blame.raise(TIED, what, check.show(test), name, parameter.name)
        end
        has_matched = has_matched or is_match
      end
      if index <= NAMES_SHOWN + 1 then names[index] = index <= NAMES_SHOWN and parameter.name or "..." end
    end
    if not has_matched then
      local format = "%s: the Lua pattern %s matches no parameter; their names are %s"
      blame.raise(format, what, check.show(test), table.concat(names, ", "))
    end
  end
end

return selector

--- The command line as plain data, for completion and the man page. argparse has no public way to read it back.

---@class ddprt.OutlineEntry an option or an argument
---@field names string[]
---@field placeholder? string for its value; a flag has none
---@field choices? string[]
---@field repeats boolean whether it takes any number of words
---@field help string

---@class ddprt.CommandOutline
---@field name string
---@field usage string
---@field summary string
---@field description string
---@field epilog? string
---@field arguments ddprt.OutlineEntry[]
---@field options ddprt.OutlineEntry[]
---@field commands ddprt.CommandOutline[]

---@param elements any[]
---@return ddprt.OutlineEntry[]
local function entries_of(elements)
  local entries = {}
  for _, element in ipairs(elements) do
    local placeholder = element._maxargs > 0 and (element._argname or element._name:gsub("^%-+", ""):upper()) or nil
    local choices = {}
    for choice in (placeholder or ""):gmatch "[^|]+" do
      table.insert(choices, choice)
    end
    if not element._hidden then
      table.insert(entries, {
        names = element._aliases or { element._name },
        placeholder = placeholder,
        choices = choices[2] and choices,
        repeats = element._maxargs > 1,
        help = element._description or "",
      })
    end
  end
  return entries
end

---@param parser any
---@return ddprt.CommandOutline
local function outline_of(parser)
  local commands = {}
  for _, command in ipairs(parser._commands) do
    if not command._hidden then table.insert(commands, outline_of(command)) end
  end
  return {
    name = parser._name,
    usage = (parser:get_usage():gsub("^Usage: ", "")),
    summary = parser._description or "",
    description = parser._description or "",
    epilog = parser._epilog,
    arguments = entries_of(parser._arguments),
    options = entries_of(parser._options),
    commands = commands,
  }
end

return outline_of

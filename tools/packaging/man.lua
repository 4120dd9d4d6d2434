--- Prints ddprt(1), from the declarations that parse the command line. Run it with `ddprt run`.
local ddprt = require "ddprt"
local whole = require("ddprt.cli.arguments").outline()

local ESCAPES = { ["\\"] = "\\e", ["-"] = "\\-", ["'"] = "\\(aq", ["`"] = "\\(ga", ['"'] = "\\(dq" }

---@param text string
---@return string
local function roff(text)
  return (text:gsub("[\\'`\"-]", ESCAPES):gsub("^%.", "\\&."):gsub("\n%.", "\n\\&."))
end

---@param head string
---@param text string
local function item(head, text)
  print((".TP\n%s\n%s"):format(head, roff(text)))
end

--- Help text, in which indented lines are code.
---@param text string
local function paragraphs(text)
  local is_code = false
  print ".PP"
  for line in (text .. "\n"):gmatch "(.-)\n" do
    if is_code ~= (line:sub(1, 2) == "  ") then
      is_code = not is_code
      print(is_code and ".EX" or ".EE")
    end
    print(line == "" and ".PP" or roff(line))
  end
  if is_code then print ".EE" end
end

---@param command ddprt.CommandOutline
local function describe(command)
  paragraphs(command.description)
  for _, argument in ipairs(command.arguments) do
    item(("\\fI%s\\fR"):format(roff(assert(argument.placeholder))), argument.help)
  end
  for _, option in ipairs(command.options) do
    local value = option.placeholder and (" \\fI%s\\fR"):format(roff(option.placeholder)) or ""
    if option.names[1] ~= "-h" or command == whole then
      item(("\\fB%s\\fR%s"):format(roff(table.concat(option.names, ", ")), value), option.help)
    end
  end
  if command.epilog then paragraphs(command.epilog) end
end

print(('.TH DDPRT 1 "" "ddprt %s" "User Commands"\n.nh\n.ad l'):format(ddprt.version))
print(".SH NAME\nddprt \\- " .. roff((whole.summary:gsub("^%u", string.lower):gsub("%.$", ""))))
print ".SH SYNOPSIS"
for _, command in ipairs(whole.commands) do
  print(roff(command.usage) .. "\n.br")
end
print ".SH DESCRIPTION"
describe(whole)
print ".SH COMMANDS"
for _, command in ipairs(whole.commands) do
  print((".SS %s"):format(roff(command.usage)))
  describe(command)
end
print '.SH "EXIT STATUS"'
item("0", "Success.")
item("1", "A failure.")
item("2", "The command line cannot be parsed.")
item("128 + N", "Signal N stopped the job or killed a rank.")
print ".SH FILES"
item("\\fIPREFIX\\fR/share/doc/ddprt", "The manual. It starts at README.md.")
item("\\fIPREFIX\\fR/share/ddprt/examples", "The jobs, hooks and policies that this page names under examples/.")
print '.SH "SEE ALSO"\n.BR mpirun (1),\n.BR luajit (1)'

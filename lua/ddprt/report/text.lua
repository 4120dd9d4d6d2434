--- Users' text, made safe for a terminal or a page.
local utf8 = require "ddprt.utf8"

local text = {}

local REPLACEMENT = "\239\191\189"

--- The C1 controls, what turns the direction of the text around it, and the two characters that XML forbids.
local UNWANTED = { "\194[\128-\159]", "\226\128[\170-\174]", "\226\129[\166-\169]", "\239\191[\190\191]" }

--- One line of valid UTF-8, with nothing in it that a terminal would obey.
---@param given string
---@return string
function text.clean(given)
  local clean = utf8.repair(given:gsub("%s+", " "):gsub("[%z\1-\31\127]", "?"), REPLACEMENT)
  for _, unwanted in ipairs(UNWANTED) do
    clean = clean:gsub(unwanted, REPLACEMENT)
  end
  return clean
end

---@param given string UTF-8
---@return integer characters
function text.length(given)
  return select(2, given:gsub("[^\128-\191]", ""))
end

--- Clean, and no longer than `most` characters.
---@param given string
---@param most integer
---@return string
function text.shortened(given, most)
  local characters = {}
  for character in text.clean(given):gmatch "[^\128-\191][\128-\191]*" do
    if #characters == most then return table.concat(characters, "", 1, most - 1) .. "…" end
    characters[#characters + 1] = character
  end
  return table.concat(characters)
end

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

--- For HTML or SVG, between tags or in a quoted attribute.
---@param given string
---@param most integer characters
---@return string
function text.escaped(given, most)
  return (text.shortened(given, most):gsub("[&<>\"']", ENTITIES))
end

return text

--- Makes any bytes valid UTF-8.
local utf8 = {}

--- The well-formed sequences of more than one byte.
local SEQUENCES = {
  "^[\194-\223][\128-\191]",
  "^\224[\160-\191][\128-\191]",
  "^[\225-\236\238\239][\128-\191][\128-\191]",
  "^\237[\128-\159][\128-\191]",
  "^\240[\144-\191][\128-\191][\128-\191]",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]",
  "^\244[\128-\143][\128-\191][\128-\191]",
}

--- Replaces each byte that is part of no character.
---@param text string
---@param replacement string|fun(byte: string): string as for `gsub`
---@return string
function utf8.repair(text, replacement)
  return (
    text:gsub("[\128-\255][\128-\191]*", function(bytes)
      local character = ""
      for _, sequence in ipairs(SEQUENCES) do
        character = bytes:match(sequence) or character
      end
      return character .. bytes:sub(#character + 1):gsub(".", replacement)
    end)
  )
end

return utf8

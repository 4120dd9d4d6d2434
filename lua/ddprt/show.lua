--- Numbers and text for people.
local show = {}

---@param bytes number
---@return string
function show.bytes(bytes)
  for _, unit in ipairs { "B", "kB", "MB", "GB" } do
    if bytes < 999.5 then return ("%.3g %s"):format(bytes, unit) end
    bytes = bytes / 1000
  end
  return ("%.4g TB"):format(bytes)
end

---@param seconds number
---@return string
function show.duration(seconds)
  if seconds < 59.5 then return (seconds < 10 and "%.1f s" or "%.0f s"):format(seconds) end
  local whole = math.floor(seconds + 0.5)
  if whole < 3600 then return ("%d min %02d s"):format(math.floor(whole / 60), whole % 60) end
  return ("%d h %02d min"):format(math.floor(whole / 3600), math.floor(whole / 60) % 60)
end

--- Users' text, with nothing in it that a terminal would obey.
---@param text string
---@return string
function show.plain(text)
  return (text:gsub("%c", "?"))
end

return show

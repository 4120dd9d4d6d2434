--- Rates and latencies as people type them, for `--link` and `--network`.
local units = {}

local PREFIXES = { [""] = 1, k = 1e3, m = 1e6, g = 1e9, t = 1e12 }
local SECONDS =
  { s = 1, sec = 1, ms = 1e-3, msec = 1e-3, us = 1e-6, usec = 1e-6, ["µs"] = 1e-6, ["μs"] = 1e-6, ns = 1e-9 }

--- A capital B, as in MB/s, means bytes to some and bits to others. So it counts only where "bit" is spelt out.
local IS_BITS = { bit = true, bits = true, ["bit/s"] = true, ["bits/s"] = true }
local IS_SHORT_FOR_BITS = { bps = true, ["b/s"] = true }

units.RATE = "a rate from 1kbit to 1000gbit, such as 100mbit"
units.LATENCY = "a one-way latency of up to 60s, such as 50ms or 20us"

---@param text string
---@return number?
---@return string unit
local function split(text)
  local digits, unit = text:match "^%s*([%d.]+[eE][-+]?%d+)%s*(.-)%s*$"
  if not digits then
    digits, unit = text:match "^%s*([%d.]+)%s*(.-)%s*$"
  end
  return tonumber(digits), unit or ""
end

--- nil unless the text is `units.RATE`.
---@param text string
---@return number?
function units.bits_per_second(text)
  local number, unit = split(text)
  local prefix, rest = unit:match "^([kKmMgGtT]?)(.*)$"
  if not (number and (IS_BITS[rest:lower()] or IS_SHORT_FOR_BITS[rest])) then return nil end
  local bits = number * PREFIXES[prefix:lower()]
  return bits >= 1e3 and bits <= 1e12 and bits or nil
end

--- nil unless the text is `units.LATENCY`. Only zero may go without a unit.
---@param text string
---@return number?
function units.seconds(text)
  local number, unit = split(text)
  if number == 0 and unit == "" then return 0 end
  local scale = SECONDS[unit:lower()]
  return number and scale and number * scale <= 60 and number * scale or nil
end

---@param bits_per_second number
---@return string
function units.show_rate(bits_per_second)
  local prefix = bits_per_second >= 1e9 and "G" or bits_per_second >= 1e6 and "M" or "k"
  return ("%.9g %sbit/s"):format(bits_per_second / PREFIXES[prefix:lower()], prefix)
end

---@param seconds number
---@return string
function units.show_seconds(seconds)
  local unit = seconds >= 1 and "s" or seconds >= 1e-4 and "ms" or "us"
  return ("%.9g %s"):format(seconds / SECONDS[unit], unit)
end

return units

--- The files beside a report's page. People edit and copy them, and have a report.tex of their own, so a hidden list of
--- checksums says which are still as ddprt wrote them. Only those are ever replaced or removed.
local check = require "ddprt.base.check"
local folders = require "ddprt.ffi.folders"
local next = require("ddprt.base.next").interpreted
local output = require "ddprt.output"
local read_file = require "ddprt.read_file"
local storage = require "ddprt.ffi.storage"
local text = require "ddprt.report.text"

local companions = {}

local PLOTS = "-plots"
local KEPT = "ddprt: warning: %s was not written, since what is there is not as ddprt left it: "
  .. "move that, or give another --out\n"

---@param page string
---@return string stem that a file's ending, such as .csv, is added to
---@return string list
local function paths_of(page)
  local stem = page:gsub("%.[^./]*$", "")
  local folder, name = stem:match "^(.-)([^/]*)$"
  return stem, ("%s.%s.checksums"):format(folder, name)
end

---@param path string
---@return string|false
local function contents_of(path)
  return folders.type_of(path) == "file" and (read_file(path))
end

--- The checksums of the listed files that are unchanged, by their endings.
---@param stem string
---@param list string
---@return table<string, string>
local function unchanged(stem, list)
  local found = {}
  for checksum, ending in (contents_of(list) or ""):gmatch "(%x+) (%S+)" do
    local is_beside = ending:find "^%.%a+$" or ending:find "^%-plots/[%w_-]+%.svg$"
    local contents = is_beside and contents_of(stem .. ending)
    if contents and storage.checksum(contents) == checksum then found[ending] = checksum end
  end
  return found
end

--- Writes the files, and removes those of an earlier report that this one lacks.
---@param page string
---@param files table<string, string> the contents, by what follows the page's name: ".csv", or "-plots/NAME.svg"
function companions.write(page, files)
  local stem, list = paths_of(page)
  local old, old_lines, lines, changed = unchanged(stem, list), {}, {}, {}
  for _, ending in ipairs(check.sorted_keys(old)) do
    table.insert(old_lines, ("%s %s\n"):format(old[ending], ending))
    if not files[ending] then output.remove(stem .. ending) end
  end
  local has_room = (folders.type_of(stem .. PLOTS) or "folder") == "folder"
  if not has_room and next(files) then io.stderr:write(KEPT:format(text.clean(stem .. PLOTS))) end
  for _, ending in ipairs(check.sorted_keys(files)) do
    local path, is_plot = stem .. ending, ending:find "/"
    if has_room or not is_plot then
      local is_current = contents_of(path) == files[ending]
      if is_current or old[ending] or not folders.type_of(path) then
        table.insert(lines, ("%s %s\n"):format(storage.checksum(files[ending]), ending))
        if not is_current then table.insert(changed, ending) end
      else
        io.stderr:write(KEPT:format(text.clean(path)))
      end
    end
  end
  -- Both versions are listed meanwhile, so that a report which is cut short leaves nothing that looks edited.
  if changed[1] then output.write_whole(list, table.concat(old_lines) .. table.concat(lines)) end
  for _, ending in ipairs(changed) do
    if ending:find "/" then folders.make(stem .. PLOTS) end
    output.write_whole(stem .. ending, files[ending])
  end
  if lines[1] then
    output.write_whole(list, table.concat(lines))
  elseif folders.type_of(list) then
    output.remove(list)
    folders.remove_if_empty(stem .. PLOTS)
  end
end

---@param page string which need not exist
function companions.remove(page)
  companions.write(page, {})
end

return companions

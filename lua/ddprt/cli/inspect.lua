--- `ddprt inspect`: describes a checkpoint, or a run's folder of them, and verifies every byte.
local check = require "ddprt.base.check"
local folder = require "ddprt.checkpoint.folder"
local folders = require "ddprt.ffi.folders"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local paths = require "ddprt.checkpoint.paths"
local show = require "ddprt.show"
local staging = require "ddprt.checkpoint.staging"
local stored = require "ddprt.checkpoint.stored"
local tensor = require "ddprt.ffi.tensor"
local together = require "ddprt.checkpoint.together"

local MOST_SHOWN, WIDEST_PATH = 60, 70

---@param node ddprt.Node
---@return string
local function describe_node(node)
  local kind = node.kind
  if kind == "value" then return type(node.value) == "string" and check.show(node.value) or tostring(node.value) end
  if kind == "string" then return "a string of " .. show.bytes(node.nbytes) end
  if kind == "alias" then return "the same as " .. paths.of(node.base) end
  if kind == "generator" then
    return ("a %s generator, after %s"):format(node.state.kind, show.counted(node.state.draws, "draw"))
  end
  if kind == "comm" then
    return "a communicator of " .. (node.members:find "^%[" and "ranks " .. node.members or "all ranks")
  end
  if kind == "handle" then return "a completed handle" end
  if kind == "table" then return "an empty table" end
  local text = node.dtype .. " " .. tensor.show_shape(node.shape)
  if kind == "sharded" then return text .. " in " .. show.counted(#node.blocks, "shard") end
  return kind == "view" and text .. ", a view" .. (node.base.parent and " of " .. paths.of(node.base) or "") or text
end

--- Every rank's entries by path, each with the description that the first rank to have it gives.
---@param opened ddprt.Stored
---@return table[]
local function entries_of(opened)
  local entries, by_path, ranks = {}, {}, opened.manifest.ranks
  for rank = 0, ranks - 1 do
    for _, node in ipairs(opened:index(rank)) do
      if node.parent and not (node.kind == "table" and #node.keys > 0) then
        local path = paths.of(node)
        if not by_path[path] then
          by_path[path] = { text = node.text, alike = 0 }
          entries[#entries + 1] =
            { path = path, kind = node.kind, dtype = node.dtype, shape = node.shape, description = describe_node(node) }
        end
        if by_path[path].text == node.text then by_path[path].alike = by_path[path].alike + 1 end
      end
    end
  end
  for _, entry in ipairs(entries) do
    entry.differs = by_path[entry.path].alike < ranks
  end
  table.sort(entries, function(a, b)
    return a.path < b.path
  end)
  return entries
end

--- `status` is "sound", "damaged", or "unreadable" for one that may be sound, such as a newer format's.
---@param path string
---@return table
local function examine(path)
  local report = { path = path, status = "sound", problems = {} }
  local function attempt(action, ...)
    local ok, result = pcall(action, ...)
    if ok then return result end
    local message, is_damage = together.explain(result)
    table.insert(report.problems, message)
    report.status = (is_damage or report.status == "damaged") and "damaged" or "unreadable"
  end
  local opened = attempt(stored.open, path)
  if not opened then return report end
  local saved = opened.manifest
  report.version, report.ranks, report.environment, report.nbytes = saved.version, saved.ranks, saved.environment, 0
  report.metadata = next(saved.metadata) and saved.metadata or nil
  for index, file in ipairs(saved.files) do
    report.nbytes = report.nbytes + file.nbytes
    attempt(opened.verify, opened, index - 1, true)
  end
  if report.status == "sound" then report.entries = attempt(entries_of, opened) end
  opened:close()
  return report
end

---@param fields table
---@return string
local function show_fields(fields)
  local parts = {}
  for index, name in ipairs(check.sorted_keys(fields)) do
    parts[index] = ("%s %s"):format(name, type(fields[name]) == "table" and json.encode(fields[name]) or fields[name])
  end
  return table.concat(parts, ", ")
end

---@param report table
---@param most_entries number
local function print_report(report, most_entries)
  local size = report.ranks and (", %s from %s"):format(show.bytes(report.nbytes), show.counted(report.ranks, "rank"))
  print(show.plain(("%s: %s%s"):format(report.path, report.status, size or "")))
  for _, problem in ipairs(report.problems) do
    print("  " .. show.plain(problem))
  end
  if most_entries == 0 or not report.entries then return end
  print(show.plain(("  format version %d; saved with %s"):format(report.version, show_fields(report.environment))))
  if report.metadata then print("  " .. show.plain(show_fields(report.metadata))) end
  local rows = {}
  for index = 1, math.min(#report.entries, most_entries) do
    local entry = report.entries[index]
    local path = #entry.path > WIDEST_PATH and "..." .. entry.path:sub(3 - WIDEST_PATH) or entry.path
    rows[index] =
      { "  " .. path, show.plain(entry.description) .. (entry.differs and " (differs between ranks)" or "") }
  end
  if #rows > 0 then print("\n" .. show.table(rows, true)) end
  if #rows < #report.entries then print(("  and %d more, which --all lists"):format(#report.entries - #rows)) end
end

--- The checkpoints that a path stands for, newest first.
---@param path string
---@return { path: string, step: integer? }[]
local function find(path)
  if folders.type_of(path) == "file" then path = path:match "^(.*)/[^/]*$" or "." end
  if staging.examine(path) then return { { path = path } } end
  local listed = folder.list(path .. "/checkpoints")
  return #listed > 0 and listed or folder.list(path)
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt inspect FOLDER [--all] [--json]"
    parser:description "Describes a checkpoint and verifies every byte of it. Exits with 1 unless it is sound."
    parser:argument("folder", "A checkpoint, or a run's --out folder for all of its checkpoints."):argname "FOLDER"
    parser:flag("--all", "List every entry of every checkpoint.")
    shared.json(parser)
  end,
  main = function(flags)
    local reports, is_sound = {}, true
    for index, found in ipairs(find((flags.folder:gsub("(.)/+$", "%1")))) do
      reports[index] = examine(found.path)
      reports[index].step, is_sound = found.step, is_sound and reports[index].status == "sound"
      if not flags.json then print_report(reports[index], flags.all and math.huge or found.step and 0 or MOST_SHOWN) end
    end
    if #reports == 0 then error(("there is no checkpoint in %s"):format(flags.folder), 0) end
    if flags.json then print(json.encode { sound = is_sound, checkpoints = reports }) end
    return is_sound and 0 or 1
  end,
}

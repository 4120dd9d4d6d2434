local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local job = require "ddprt.ffi.job"
local library = require "ddprt.ffi.library"
local shell = require "ddprt.base.shell"
local show = require "ddprt.show"
local starters = require "ddprt.cli.starters"

local DESCRIPTION = "Writes NAME.lua, a short hook, policy, optimizer, method or job that runs as it is, and never "
  .. "replaces a file. If no .luarc.json is there or above, it writes one too, which gives editors completion."

local EPILOG = [[
Examples:
  ddprt new hook sparse
  ddprt new job experiments/wide]]

local EDITOR_SETTINGS = [[
{
  "runtime.version": "LuaJIT",
  "workspace.library": [%s],
  "workspace.checkThirdParty": false
}
]]

local EEXIST = 17

---@param path string
---@param text string
local function create(path, text)
  ---@diagnostic disable-next-line: param-type-mismatch -- "x" is C11's: fail if it exists
  local opened, problem, code = io.open(path, "wx")
  if code == EEXIST then blame.raise("%s exists already: give another name", show.plain(path)) end
  if problem then blame.raise("cannot write %s", show.plain(problem)) end
  local file = opened --[[@as file*]]
  local _, unwritten = file:write(text)
  local _, unsaved = file:close()
  if unwritten or unsaved then
    os.remove(path)
    blame.raise("cannot write %s: %s", show.plain(path), unwritten or unsaved)
  end
end

--- Whether editors find settings for the files in a folder.
---@param folder string? absolute
---@return boolean
local function has_editor_settings(folder)
  if not folder then return false end
  return files.exists(folder .. "/.luarc.json")
    or files.exists(folder .. "/.luarc.jsonc")
    or has_editor_settings(folder:match "^(.*)/")
end

---@param kind string
---@param path string
---@return string
local function command_to_try(kind, path)
  local start, file = shell.show(assert(job.words)[1]) .. " train -n 2", shell.show((path:gsub("^%-", "./-")))
  if kind == "job" then return ("%s %s --steps 200"):format(start, file) end
  if not job.has_mpi() then
    local call = (kind == "hook" or kind == "policy") and "attach(model, optimizer," or "optimizer(model,"
    return ("ddprt.torch.%s %s=%s)"):format(call, kind, require("ddprt.json").encode(path))
  end
  local example = library.folder "examples" .. "/mlp.lua"
  if files.is_same(example, "examples/mlp.lua") then example = "examples/mlp.lua" end
  return ("%s %s --steps 200 --%s %s"):format(start, shell.show(example), kind, file)
end

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt new hook|policy|optimizer|method|job NAME"
    parser:description(DESCRIPTION):epilog(EPILOG)
    shared.choice(parser, "kind", starters, "What to write.")
    parser:argument("name", "The file, with or without .lua. Missing folders are made."):argname "NAME"
  end,
  main = function(flags)
    local path = flags.name:lower():find "%.lua$" and flags.name or flags.name .. ".lua"
    local folder, name = path:match "^(.-)([^/]*)$"
    if name:find "^%.*%.[^.]*$" then blame.raise("NAME must be a file's name, not %s", check.show(flags.name)) end
    if folder ~= "" then folders.make(folder) end
    create(path, starters[flags.kind])
    print("Wrote " .. show.plain(path))
    if not has_editor_settings(library.real_path(folder .. ".")) then
      local modules = require("ddprt.json").encode(library.folder "modules")
      create(folder .. ".luarc.json", EDITOR_SETTINGS:format(modules))
      print(("Wrote %s.luarc.json, for completion in editors"):format(show.plain(folder)))
    end
    print("Try it:\n  " .. command_to_try(flags.kind, path))
    return 0
  end,
}

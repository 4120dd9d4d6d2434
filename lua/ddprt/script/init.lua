--- Finds and compiles users' Lua files, with their tail calls' lines kept and their globals checked.
local globals = require "ddprt.script.globals"
local keep_lines = require "ddprt.script.tail_calls"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local settings = require "ddprt.settings"
local storage = require "ddprt.ffi.storage"

local script = {}

--- By path, the digest of a file's text; of each in turn, if it changed between loads.
---@alias ddprt.Code table<string, string>

--- The files that this process has loaded.
---@type ddprt.Code
script.code = {}

--- Goes up whenever `script.code` changes.
script.revision = 0

---@param path string
---@param source string
local function note_file(path, source)
  local known, digest = script.code[path], storage.digest(source)
  if known and known:sub(-#digest) == digest then return end
  script.code[path], script.revision = known and known .. " " .. digest or digest, script.revision + 1
end

--- A longer file is generated data, whose tokens would take a hundred times its size.
local MOST_REWRITTEN_NBYTES = 2 ^ 19

--- As `load`.
---@param source string
---@param name string "@" and its file's path
---@param mode "b"|"t"|"bt"|nil
---@param environment table?
---@return function?
---@return string? problem
function script.load(source, name, mode, environment)
  environment = environment or globals.environment
  local chunk, problem = load(source, name, mode, environment)
  if not chunk and source:byte(1) ~= 27 and source:sub(1, 8):find "%z" then
    return nil, name:sub(2) .. " is not UTF-8 text, and may be UTF-16: save it as UTF-8"
  end
  if chunk and name:find "^@" then note_file((name:sub(2):gsub("^%./+", "")), source) end
  for unread, setting in pairs(settings.unread) do
    local pattern = "[.'\"]" .. unread:gsub("%p", "%%%0") .. "[^%w_]"
    setting.is_mentioned = setting.is_mentioned or (source .. "\n"):find(pattern) ~= nil
  end
  if not chunk or source:byte(1) == 27 or #source > MOST_REWRITTEN_NBYTES then return chunk, problem end
  -- The added code can take a function past one of LuaJIT's limits, such as the length of a jump.
  return load(keep_lines(source), name, mode, environment) or chunk
end

--- The folders of scripts that `package.path` cannot hold, since ; and ? mean something there.
---@type string[]
local other_folders = {}

--- Lets `require` find the modules in a folder.
---@param folder string
function script.add_folder(folder)
  local entry = (";%s/?.lua"):format(folder)
  if folder:find "[;?]" then
    table.insert(other_folders, folder)
  elseif not package.path:find(entry, 1, true) then
    package.path = package.path .. entry
  end
end

--- The file of a module, unless that is ddprt's or the system's.
---@param name string
---@return string|false
function script.find(name)
  if name == "ddprt" or name:find "^ddprt%." or package.preload[name] then return false end
  local path = package.searchpath(name, package.path)
  if path then return not path:find "^/usr/[%w/]*share/" and path end
  for _, folder in ipairs(other_folders) do
    -- With no separator to replace, the name is taken as it is.
    path = package.searchpath(("%s/%s.lua"):format(folder, (name:gsub("%.", "/"))), "?", "")
    if path then return path end
  end
  return false
end

local plain_dofile, plain_loadfile = dofile, loadfile

---@param path any
---@param mode "b"|"t"|"bt"|nil
---@param environment table?
---@return function?
---@return string? problem
local function load_file(path, mode, environment)
  if type(path) ~= "string" then return plain_loadfile(path, mode, environment) end
  local source, problem = read_file(path)
  if not source then return nil, "cannot open " .. problem end
  return script.load(source, "@" .. path, mode, environment)
end

---@param path any
---@return any ...
local function do_file(path)
  local chunk, problem = load_file(path)
  if not chunk then error(problem, 0) end
  return chunk()
end

---@param name string
---@return function?
local function search(name)
  local path = script.find(name)
  if not path then return nil end
  local chunk, problem = load_file(path)
  if not chunk then error(problem, 0) end
  return chunk
end

--- Prepares a Lua state of ddprt's own for users' scripts: what they load is compiled as they are, and they get the
--- safe `next` and `pairs`. A program that only requires ddprt never calls it. It is safe to repeat.
function script.install()
  if loadfile ~= plain_loadfile then return end
  rawset(_G, "next", next)
  rawset(_G, "pairs", pairs)
  rawset(_G, "loadfile", load_file)
  if dofile == plain_dofile then rawset(_G, "dofile", do_file) end -- --watch has its own
  table.insert(package.loaders, 2, search)
  setmetatable(_G, getmetatable(_G) or { __newindex = globals.assign }) -- for `_G.name = value`, and code from `load`
end

return script

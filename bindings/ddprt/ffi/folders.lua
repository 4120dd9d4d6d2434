--- Listing, syncing and locking folders.
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local storage = require "ddprt.ffi.storage"

local C, try = library.C, storage.try

local folders = {}

local TYPES = { [C.DDPRT_FILE] = "file", [C.DDPRT_FOLDER] = "folder", [C.DDPRT_SPECIAL] = "special" }

--- What has this path, if anything, and its size.
---@param path string
---@return "file"|"folder"|"special"|nil
---@return integer nbytes
function folders.type_of(path)
  local found, nbytes = library.new "int[1]", library.new "uint64_t[1]"
  try(C.ddprt_path_describe(found, nbytes, path))
  return TYPES[found[0]], library.integer(nbytes[0])
end

--- Makes the folder and any that lead to it, and syncs their names, so that a power cut does not lose what is in them.
---@param path string
function folders.make(path)
  local parents, missing = {}, path
  while missing ~= "." and not folders.type_of(missing) do
    missing = missing:match "^(.*[^/])/+[^/]*$" or missing:match "^/" or "."
    table.insert(parents, missing)
  end
  try(C.ddprt_make_folder(path))
  for _, parent in ipairs(parents) do
    pcall(folders.sync, parent) -- a folder that may be written but not read cannot be synced
  end
end

--- The names in a folder, sorted; none if there is no such folder.
---@param path string
---@return string[]
function folders.list(path)
  if folders.type_of(path) ~= "folder" then return {} end
  local slot, name, names = library.new "ddprt_listing *[1]", library.new "const char *[1]", {}
  try(C.ddprt_listing_open(slot, path))
  local status = C.ddprt_listing_next(name, slot[0])
  while status == 0 and name[0] ~= nil do
    names[#names + 1] = ffi.string(name[0])
    status = C.ddprt_listing_next(name, slot[0])
  end
  C.ddprt_listing_free(slot[0])
  if status ~= 0 then error(path .. ": " .. ffi.string(C.ddprt_last_error()), 0) end
  table.sort(names)
  return names
end

--- Anything else of that name stays, as does a link to a folder.
---@param path string
function folders.remove_if_empty(path)
  os.remove(path .. "/")
end

--- Returns when the file's contents, or the folder's names, are on the disk.
---@param path string
function folders.sync(path)
  try(C.ddprt_path_sync(path))
end

--- Renames, and returns when the new name is on the disk.
---@param from string
---@param to string
function folders.rename(from, to)
  local ok, problem = os.rename(from, to)
  if not ok then error(("cannot write %s: %s"):format(to, (tostring(problem):gsub("^.*: ", ""))), 0) end
  folders.sync(to:match "^(.*/)" or ".")
end

--- Locks a folder, or a file that it makes if need be. Returns the function that unlocks it; nil if another holds it.
---@param path string
---@return fun()?
---@return string? link a path that leads to what is locked, even after that is moved
---@return boolean? is_enforced false on a file system that has no locks, which grants them all
function folders.lock(path)
  local slot, is_enforced = library.new "int[1]", library.new "bool[1]"
  try(C.ddprt_lock_take(slot, is_enforced, path))
  if slot[0] < 0 then return nil end
  return function()
    if slot[0] >= 0 then C.ddprt_lock_release(slot[0]) end
    slot[0] = -1
  end,
    "/proc/self/fd/" .. slot[0],
    is_enforced[0]
end

return folders

--- One process's lock on a folder of results. It stays with the folder if that is moved, since another job may then
--- take the name.
local folders = require "ddprt.ffi.folders"
local library = require "ddprt.ffi.library"
local lock_owner = require "ddprt.lock_owner"

local out_lock = { NAME = ".lock" }

---@class ddprt.OutLock
---@field out string the folder's name when it was locked
---@field package home string? its real path then
---@field package link string leads to the lock's file, wherever that is
---@field package unlock fun()? until it is released
---@field package replacement ddprt.OutLock? of the folder that takes the place of a removed one
local Lock = {}
Lock.__index = Lock

---@type table<string, ddprt.OutLock?>
local held = {}

---@param out string
---@return ddprt.OutLock?
local function try_to_take(out)
  folders.make(out)
  local path = out .. "/" .. out_lock.NAME
  if lock_owner.was_requeued(path) then os.remove(path) end -- NFS may still hold it for a lost host
  local unlock, link, is_enforced = folders.lock(path)
  if not (unlock and link) then return nil end
  if is_enforced then
    lock_owner.record(link)
  elseif not lock_owner.claim(link, path) then
    return unlock()
  end
  held[out] = setmetatable({ out = out, home = library.real_path(out), link = link, unlock = unlock }, Lock)
  return held[out]
end

--- Makes the folder and locks it, until `release` or the death of this process. Raises if another job has it.
---@param out string
---@return ddprt.OutLock
function out_lock.take(out)
  local name = out:gsub("(.)/+$", "%1")
  local lock, path = try_to_take(name), name .. "/" .. out_lock.NAME
  if lock then return lock end
  local message = ("another job is using %s: wait for it to end, or give this one another folder"):format(out)
  local owner = lock_owner.find(path)
  if owner and lock_owner.is_elsewhere(owner) then
    local format = "%s. It is process %s on %s; if that has ended or its host is lost, remove %s"
    message = format:format(message, owner.pid, owner.host, path)
  end
  error(message, 0)
end

--- Makes and locks the first of STEM1, STEM2, ... that does not exist.
---@param stem string
---@return ddprt.OutLock
function out_lock.take_unused(stem)
  local number = 0
  while true do
    number = number + 1
    local lock = not folders.type_of(stem .. number) and try_to_take(stem .. number)
    -- Another job may have come and gone between the test and the lock.
    if lock and #folders.list(lock.out) == 1 then return lock end
    if lock then lock:release() end
  end
end

--- Where the folder is now; nil if it has been removed.
---@return string?
function Lock:find()
  local named, own = library.real_path(self.out .. "/" .. out_lock.NAME), library.real_path(self.link)
  if own and own == named then return self.out end
  return own and own:match "^(.*)/%.lock$"
end

--- Where to write now. If the folder has been removed, that is a new folder beside where it was.
---@return string
function Lock:path()
  local found = not self.replacement and self:find()
  if found then return found end
  self.replacement = self.replacement or out_lock.take_unused(self.home .. ".rescued-")
  return self.replacement:path()
end

--- What has become of the folder, as a sentence; nil if it is where it was.
---@return string?
function Lock:problem()
  local path = self:path()
  if self.replacement then
    return ("%s was removed while this job ran, so what it wrote after that is in %s"):format(self.out, path)
  end
  if path == self.out or path == self.home then return nil end
  return ("%s was moved while this job ran, so its files are in %s"):format(self.out, path)
end

--- Safe to repeat.
function Lock:release()
  if self.unlock then
    lock_owner.clear(self.link)
    self.unlock()
    self.unlock = nil
  end
  if self.replacement then self.replacement:release() end
  if held[self.out] == self then held[self.out] = nil end
end

--- Where to write the files of a folder that this process has locked.
---@param out string
---@return string
function out_lock.path_of(out)
  return assert(held[out:gsub("(.)/+$", "%1")]):path()
end

return out_lock

--- The line in a lock's file that says which process has it. Network file systems need it: some have no locks, and some
--- keep the lock of a host that is lost.
local read_file = require "ddprt.read_file"

local lock_owner = {}

---@class ddprt.LockOwner
---@field line string
---@field host string
---@field pid string
---@field started string in clock ticks since the host's boot, which tells the process from a later one with its id
---@field slurm_job string "-" for none
---@field restarts number how often Slurm had requeued that job

---@param pid string
---@return string? pid
---@return string? started nil unless it is running
local function find_process(pid)
  local found, state, started = (read_file("/proc/" .. pid .. "/stat") or ""):match(
    "^(%d+) .*%) (%a)" .. (" %S+"):rep(18) .. " (%d+)"
  )
  return found, state ~= "Z" and started or nil
end

---@return string
local function this_host()
  return (read_file "/proc/sys/kernel/hostname" or ""):match "%S+" or "-"
end

---@return string job
---@return number restarts
local function this_slurm_job()
  return (os.getenv "SLURM_JOB_ID" or ""):match "%S+" or "-", tonumber(os.getenv "SLURM_RESTART_COUNT" or "") or 0
end

---@return string
local function own_line()
  local pid, started = find_process "self"
  return ("%s %s %s %s %d\n"):format(this_host(), pid or 0, started or 0, this_slurm_job())
end

---@param path string
---@return ddprt.LockOwner[]
local function read_owners(path)
  local owners = {}
  for line, host, pid, started, job, restarts in (read_file(path) or ""):gmatch "((%S+) (%d+) (%d+) (%S+) (%d+)\n)" do
    owners[#owners + 1] =
      { line = line, host = host, pid = pid, started = started, slurm_job = job, restarts = tonumber(restarts) }
  end
  return owners
end

--- Slurm starts a job again only once it has ended the earlier attempt, or given its hosts up.
---@param owner ddprt.LockOwner
---@return boolean
local function is_earlier_attempt(owner)
  local job, restarts = this_slurm_job()
  return job ~= "-" and owner.slurm_job == job and owner.restarts < restarts
end

--- The first that is not known to have ended.
---@param path string
---@return ddprt.LockOwner?
function lock_owner.find(path)
  for _, owner in ipairs(read_owners(path)) do
    local has_died = owner.host == this_host() and select(2, find_process(owner.pid)) ~= owner.started
    if not has_died and not is_earlier_attempt(owner) then return owner end
  end
end

---@param owner ddprt.LockOwner
---@return boolean
function lock_owner.is_elsewhere(owner)
  return owner.host ~= this_host()
end

--- Whether the lock is left from an earlier attempt of this Slurm job.
---@param path string
---@return boolean
function lock_owner.was_requeued(path)
  local owners = read_owners(path)
  return #owners == 1 and is_earlier_attempt(owners[1])
end

---@param path string
---@param mode "w"|"a"
---@param text string
---@return boolean? is_written
---@return string? problem
local function write(path, mode, text)
  local file, problem = io.open(path, mode)
  if not file then return nil, problem end
  file:write(text)
  return file:close()
end

--- For a lock that the file system has granted. That holds even if the line cannot be written.
---@param path string
function lock_owner.record(path)
  write(path, "w", own_line())
end

--- Takes the place of a lock, and returns whether this process has it. Among rivals, the first line wins.
---@param path string
---@param name string of the file, for an error
---@return boolean
function lock_owner.claim(path, name)
  if lock_owner.find(path) then return false end
  local is_written, problem = write(path, "a", own_line())
  if not is_written then error(("cannot lock %s: %s"):format(name, (tostring(problem):gsub("^.*: ", ""))), 0) end
  local owner = lock_owner.find(path)
  return owner ~= nil and owner.line == own_line()
end

---@param path string
function lock_owner.clear(path)
  write(path, "w", "")
end

return lock_owner

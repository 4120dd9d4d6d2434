--- `--jobs`: shares out the cores and GPUs, so that no two runs have the same.
local probe = require "ddprt.ffi.probe"
local process = require "ddprt.ffi.process"
local read_file = require "ddprt.read_file"
local refuse = require "ddprt.cli.comparison.refuse"
local show = require "ddprt.show"

local machine = {}

--- What one run gets. It is empty for a run that has the whole machine.
---@class ddprt.Slot
---@field cores integer[]?
---@field gpus string[]?
---@field threads integer? for each rank, unless the user has chosen
---@field is_shared boolean? whether another run is beside it

---@class ddprt.Resources
---@field cores integer[]
---@field quota integer how many of them may be busy at once
---@field gpus string[]? as CUDA_VISIBLE_DEVICES names them; nil unless the runs need them

---@class ddprt.Machine
---@field package whole ddprt.Resources
---@field package free ddprt.Resources
---@field package jobs number
---@field package threads integer? the user's choice
---@field package lent table<ddprt.Slot, integer> each one's part of the quota
---@field package running integer
local Machine = {}
Machine.__index = Machine

---@return string[]
local function visible_gpus()
  local module, problem = probe.module()
  local found, names = module and probe.gpus(module), {}
  if not found then refuse("--jobs cannot count the GPUs: %s", problem or "see `ddprt doctor`") end
  local next_name = (os.getenv "CUDA_VISIBLE_DEVICES" or ""):gmatch "[^,%s]+"
  for index = 1, #found do
    names[index] = next_name() or tostring(index - 1)
  end
  return names
end

---@param flags table
---@return ddprt.Resources
local function resources_of(flags)
  local cores = process.cores()
  -- A container often sees many more cores than it may use.
  local quota, period = (read_file "/sys/fs/cgroup/cpu.max" or ""):match "^(%d+) (%d+)"
  return {
    cores = cores,
    quota = math.min(#cores, quota and math.ceil(quota / period) or #cores),
    gpus = flags.device == "cuda" and visible_gpus() or nil,
  }
end

---@param whole ddprt.Resources
---@param jobs number the most runs at once
---@param threads integer? for each rank
---@return ddprt.Machine
function machine.new(whole, jobs, threads)
  local free = { cores = { unpack(whole.cores) }, quota = whole.quota, gpus = whole.gpus and { unpack(whole.gpus) } }
  return setmetatable({ whole = whole, free = free, jobs = jobs, threads = threads, lent = {}, running = 0 }, Machine)
end

---@param flags table
---@return ddprt.Machine
function machine.of(flags)
  local jobs = math.min(flags.jobs == "auto" and math.huge or flags.jobs or 1, process.most_children())
  if jobs == 1 then return machine.new({ cores = {}, quota = 1 }, 1) end
  local hosts = tonumber(os.getenv "SLURM_JOB_NUM_NODES") or 1
  if hosts > 1 then refuse("--jobs shares out one host, but this allocation has %d: leave it out", hosts) end
  local threads = flags.threads or tonumber((os.getenv "OMP_NUM_THREADS" or ""):match "^%s*([1-9]%d*)")
  return machine.new(resources_of(flags), jobs, threads)
end

--- How many runs of this many ranks go at once.
---@param ranks integer
---@param count integer of all the runs to make
---@return integer
function Machine:at_once(ranks, count)
  local by_cores = self.whole.quota / (ranks * (self.threads or 1))
  local by_gpus = self.whole.gpus and #self.whole.gpus / ranks or math.huge
  return math.max(1, math.floor(math.min(self.jobs, count, by_cores, by_gpus)))
end

--- Says why fewer runs go at once than were asked for; nil if they do not.
---@param ranks integer
---@param count integer
---@return string?
function Machine:shortage(ranks, count)
  local at_once = self:at_once(ranks, count)
  if at_once == math.min(self.jobs, count) then return nil end
  local gpus = self.whole.gpus
  local lacks_gpus = gpus and #gpus < ranks * (at_once + 1)
  local need = lacks_gpus and show.counted(ranks, "GPU") or show.counted(ranks * (self.threads or 1), "core")
  local format = "--jobs: runs of %s go %d at a time, as each needs %s and this machine has %d"
  return format:format(show.counted(ranks, "rank"), at_once, need, lacks_gpus and #gpus or self.whole.quota)
end

---@generic T
---@param list T[]
---@param count integer
---@return T[]
local function take_from(list, count)
  local taken = {}
  for index = 1, count do
    taken[index] = table.remove(list, 1)
  end
  return taken
end

--- Returns nil if the run must wait.
---@param ranks integer
---@param count integer of all the runs to make
---@return ddprt.Slot?
function Machine:take(ranks, count)
  local at_once, whole, free = self:at_once(ranks, count), self.whole, self.free
  local quota, slot = math.floor(whole.quota / at_once), {}
  if self.running == self.jobs or quota > free.quota then return nil end
  if at_once > 1 then
    if free.gpus and #free.gpus < ranks then return nil end
    slot.cores = take_from(free.cores, quota * math.floor(#whole.cores / whole.quota))
    slot.gpus = free.gpus and take_from(free.gpus, ranks)
    slot.threads = not self.threads and math.floor(quota / ranks) or nil
  end
  self.lent[slot], self.running, free.quota = quota, self.running + 1, free.quota - quota
  return slot
end

---@param slot ddprt.Slot
function Machine:give_back(slot)
  local free = self.free
  free.quota, self.running, self.lent[slot] = free.quota + self.lent[slot], self.running - 1, nil
  for _, core in ipairs(slot.cores or {}) do
    table.insert(free.cores, core)
  end
  table.sort(free.cores) -- neighbours are likelier to share a cache
  for _, gpu in ipairs(slot.gpus or {}) do
    table.insert(free.gpus, gpu)
  end
end

return machine

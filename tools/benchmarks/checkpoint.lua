-- Times saving and loading against copying the same files, and prints JSON.
--   build/ddprt run -n 2 tools/benchmarks/checkpoint.lua --set mb=1000 --set tensors=100000 --set folder=/scratch
-- `mb` is the checkpoint's size, half of it equal on all ranks. `folder` is on the disk to try. Times are medians of
-- `rounds`, with a warm page cache, and `extra_mb` is the most that any rank's resident memory rose above its tensors.
local ddprt = require "ddprt"
local json = require "ddprt.json"
local quoted = require("ddprt.base.shell").quote

local world = ddprt.world()
local MB, TENSORS, ROUNDS = ddprt.args.mb or 1000, ddprt.args.tensors or 100000, ddprt.args.rounds or 3
local BUCKETS = 20

local function shell(command)
  if world.rank == 0 then assert(os.execute(command) == 0, command) end
end

local name = ddprt.tensor({ os.time() % 2 ^ 30 }, { dtype = "i32" })
local scratch = ("%s/checkpoint-benchmark-%d"):format(ddprt.args.folder or ".", world:broadcast(name, 0):item())
local saved, copied = scratch .. "/saved", scratch .. "/copied"

local function status_mb(field)
  local file = assert(io.open "/proc/self/status")
  local kilobytes = file:read("*a"):match(field .. ":%s*(%d+)")
  file:close()
  return kilobytes * 1024 / 1e6
end

local function largest(number)
  return world:allreduce(ddprt.tensor { number }, "max"):item()
end

--- Adds a round's time to `result`, and the memory that it took beyond `kept_mb`.
local function measure(result, action, kept_mb)
  collectgarbage()
  local peak = assert(io.open("/proc/self/clear_refs", "w"))
  peak:write "5" -- starts the peak again from what is resident now
  peak:close()
  local resident = status_mb "VmRSS"
  world:barrier()
  local began = ddprt.seconds()
  action()
  table.insert(result, largest(ddprt.seconds() - began))
  result.extra_mb = math.max(result.extra_mb or 0, largest(status_mb "VmHWM" - resident - (kept_mb or 0)))
end

local function median(seconds)
  table.sort(seconds)
  return seconds[math.ceil(#seconds / 2)]
end

local function by_size()
  local tree, count = { equal = {}, own = {} }, math.floor(MB * 1e6 / 2 / 4 / BUCKETS)
  for index = 1, BUCKETS do
    tree.equal[index] = ddprt.generator("shared"):uniform(ddprt.zeros(count))
    tree.own[index] = ddprt.generator("per_rank"):uniform(ddprt.zeros(math.floor(count / world.size)))
  end
  local host_mb = tree.own[1]:device() == "cpu" and MB / 2 * (1 + 1 / world.size) or 0
  local save, load, load_into, cp, cp_sync, loaded = {}, {}, {}, {}, {}, {}
  local copy = ("cp -r --reflink=never %s %s"):format(quoted(saved), quoted(copied))
  for _ = 1, ROUNDS do
    measure(save, function()
      ddprt.checkpoint.save(saved, tree)
    end)
    measure(load, function()
      table.insert(loaded, ddprt.checkpoint.load(saved)) -- kept, so that every round needs fresh memory
    end, host_mb)
    measure(load_into, function()
      ddprt.checkpoint.load(saved, { into = tree })
    end)
    measure(cp, function()
      shell(copy)
    end)
    shell("rm -r " .. quoted(copied))
    measure(cp_sync, function()
      shell(("%s && sync %s/*"):format(copy, quoted(copied)))
    end)
    shell("rm -r " .. quoted(scratch))
  end
  assert(loaded[ROUNDS].own[BUCKETS]:ne(tree.own[BUCKETS]):norm(0) == 0, "what was loaded is not what was saved")
  local report = { mb = MB, cp_seconds = median(cp), cp_sync_seconds = median(cp_sync) }
  for key, result in pairs { save = save, load = load, load_into = load_into } do
    local seconds = median(result)
    report[key] = { seconds = seconds, extra_mb = result.extra_mb }
    report[key].times_cp, report[key].times_cp_sync = seconds / report.cp_seconds, seconds / report.cp_sync_seconds
  end
  return report
end

local function by_count(count)
  local tree, save, load = {}, {}, {}
  for index = 1, count do
    tree["layer" .. index] = ddprt.zeros(4):fill(index + index % 2 * world.rank)
  end
  for _ = 1, ROUNDS do
    measure(save, function()
      ddprt.checkpoint.save(saved, tree)
    end)
    measure(load, function()
      ddprt.checkpoint.load(saved)
    end)
    shell("rm -r " .. quoted(scratch))
  end
  return { tensors = count, save_us_each = median(save) / count * 1e6, load_us_each = median(load) / count * 1e6 }
end

local report = { ranks = world.size, size = by_size(), counts = {} }
for _, share in ipairs { 100, 10, 1 } do
  table.insert(report.counts, by_count(math.ceil(TENSORS / share)))
end
if world.rank == 0 then print(json.encode(report)) end

--- The verbs that save and load a host's job, in the host's own memory or in a checkpoint. A load goes into a job that
--- has just been opened, once the job before it has checked that the state fits.
local borrowed = require "ddprt.ffi.borrowed"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local device = require "ddprt.ffi.device"
local in_memory = require "ddprt.checkpoint.in_memory"
local job_record = require "ddprt.resume.job_record"
local json = require "ddprt.json"
local lists = require "ddprt.resume.lists"
local load = require "ddprt.checkpoint.load"
local open_stored = require("ddprt.checkpoint.stored").open
local pairs = require "ddprt.base.pairs"
local save = require "ddprt.checkpoint.save"
local state = require "ddprt.resume.state"
local storage = require "ddprt.ffi.storage"
local texts = require "ddprt.ffi.comm_texts"
local together = require "ddprt.checkpoint.together"

jit.off(true, true) -- compiled code would keep its closures alive, and the tensors that they hold

local verbs = {}

local PURPOSE = "the saving or loading of the state"

--- A contiguous tensor of the host's, on the CPU.
---@alias ddprt.HostArray { address: number, dtype: string, shape: integer[] }

--- What the host says with each of these verbs. The fields after the first two depend on the verb.
---@class ddprt.StateRequest
---@field described table<string, string> the model's tensors by name: dtype and shape
---@field optimizer string|false what identifies the optimizers, if the state is to have them
---@field folder string|false
---@field index string?
---@field tensors table<string, ddprt.HostArray>?
---@field values string? of the host's, which it puts together with the tensors

--- What the host is about to copy.
---@type table<string, ddprt.Tensor>
local offered = {}

--- What `restore` has left for `resume`.
---@type { ranks: integer, differed: ddprt.Key[][] }
local restored

--- Keeps tensors for `hand_over`, and describes them.
---@param tensors table<string, ddprt.Tensor>
---@return table[]
local function offer(tensors)
  local described = {}
  for position, name in ipairs(check.sorted_keys(tensors)) do
    described[position] = { name = name, dtype = tensors[name]:dtype(), shape = tensors[name]:shape() }
  end
  offered = tensors
  return described
end

--- Copies what was offered.
---@param text string in JSON, the addresses by name
function verbs.hand_over(_, text)
  device.synchronize()
  for name, address in pairs((json.decode(text))) do
    local t = offered[name]
    borrowed.array(address, t:dtype(), t:shape()):copy(t):close()
  end
  device.synchronize()
  offered = {}
  collectgarbage()
end

--- Equal arrays, such as tied weights, become one tensor.
---@param arrays table<string, ddprt.HostArray>
---@return table<string, ddprt.Tensor>
local function borrow(arrays)
  local tensors, known = {}, {}
  for name, array in pairs(arrays) do
    local key = ("%d %s %s"):format(array.address, array.dtype, table.concat(array.shape, " "))
    known[key] = known[key] or borrowed.array(array.address, array.dtype, array.shape)
    tensors[name] = known[key]
  end
  return tensors
end

--- Comes before `start`, or after a verb that has told of `is_optimizer_due`, for whose step the bytes then count. The
--- tensors are averaged in place, and those that this rank lacked are offered. Numbers are text, to keep every digit.
---@param job ddprt.HostJob
---@param text string in JSON, the `numbers` and the float `tensors` of the optimizer's state, by name
---@param is_step_open 0|1
---@return { numbers: [string, string][], added: table[] }
function verbs.average_optimizer(job, text, is_step_open)
  local request, last, numbers, added = json.decode(text), job.rows.last, {}, {}
  local all = borrow(request.tensors) ---@type table<string, any>
  for name, number in pairs(request.numbers) do
    all[name] = tonumber(number)
  end
  job.engine:average_optimizer(all)
  for _, name in ipairs(check.sorted_keys(all)) do
    if type(all[name]) == "number" then
      table.insert(numbers, { name, ("%.17g"):format(all[name]) })
    elseif not request.tensors[name] then
      added[name] = all[name]
    end
  end
  if is_step_open == 0 then
    local payload_bytes, link_bytes, host_bytes = job.engine:take_traffic()
    if last then -- like the first weights, it is otherwise no step's traffic
      last.payload_bytes, last.link_bytes = last.payload_bytes + payload_bytes, last.link_bytes + link_bytes
      last.host_bytes = last.host_bytes + host_bytes
    end
  end
  return { numbers = numbers, added = offer(added) }
end

---@param address number
---@param nbytes integer
---@return string
function verbs.digest(_, _, address, nbytes)
  return storage.digest(borrowed.array(address, "u8", { nbytes }))
end

--- Every rank's text, as a list.
---@param text string
---@return string[]
function verbs.gather(_, text)
  return texts.allgather(comm.world(), PURPOSE, text)
end

--- Completes the asynchronous reductions: all of them, or those that need no other rank. Says whether any are left.
---@param job ddprt.HostJob
---@param is_alone 0|1
---@return table
function verbs.complete(job, _, is_alone)
  if is_alone == 0 then job.engine:complete() end
  local are_done = job.engine:complete_alone()
  job.engine:leave()
  return { are_left = not are_done, step = job.engine.run.step }
end

---@param job ddprt.HostJob
---@param request ddprt.StateRequest
---@return ddprt.JobRecord
local function record_of(job, request)
  local record = job.record
  record.tensors = setmetatable(request.described, nil)
  if job.optimizer then return record end -- it has the Lua optimizer's identity
  record.fixed.optimizer = request.optimizer and { text = request.optimizer, source = "", values = "" } or nil
  return record
end

---@param job ddprt.HostJob
---@param request ddprt.StateRequest
---@param is_alone boolean
---@return table
local function tree_of(job, request, is_alone)
  job.parts.random_state:begin()
  local tree = state.tree(job.parts, record_of(job, request), is_alone)
  tree.host = { started_on = job.started_on }
  tree.host.rows, tree.totals = job.rows:saved()
  job.engine:leave()
  return tree
end

--- Runs an action whose failure leaves the job as it was, and returns its result or why it failed.
---@param action fun(): table
---@return table
local function refusable(action)
  local is_sound, result = pcall(action)
  return is_sound and result or { refused = (together.explain(result)) }
end

---@param job ddprt.HostJob
---@return string[]
local function lost_of(job)
  local names = {}
  for position, name in ipairs(check.sorted_keys(job.record.lost or {})) do
    names[position] = ("%s (%s)"):format(name, job.record.lost[name])
  end
  return names
end

--- This rank's state, after `complete`. It makes no collective.
---@param job ddprt.HostJob
---@param text string a ddprt.StateRequest
---@return table
function verbs.flatten(job, text)
  return refusable(function()
    local tree = tree_of(job, json.decode(text), true)
    local index, tensors = in_memory.flatten(tree, comm.world())
    local news = { index = index, tensors = offer(tensors), lost = lists.of_some(lost_of(job)) }
    news.are_equal, news.is_excused = tree.run.are_replicas_equal, tree.run.is_excused
    return news
  end)
end

--- Saves a checkpoint, after `complete`. Every rank calls it.
---@param job ddprt.HostJob
---@param text string a ddprt.StateRequest
---@return table
function verbs.save(job, text)
  local request, world = json.decode(text), comm.world()
  job.rows:flush()
  local tree = tree_of(job, request, false)
  local last, lost = job.rows.last, lists.of_lost(job.record.lost)
  tree.host.mean_loss = last and job.engine.run.agree(last.loss, "mean")
  tree.host.values, tree.host.tensors = request.values, borrow(request.tensors)
  device.synchronize()
  return refusable(function()
    save(request.folder, tree, world, { step = tree.run.step })
    return { lost = lost or false }
  end)
end

---@param request ddprt.StateRequest
---@return ddprt.Loader
local function loader_of(request)
  local world = comm.world()
  local source = request.folder
    or function()
      return in_memory.open(request.index, borrow(request.tensors), world.size)
    end
  return function(options)
    return load(source, world, options)
  end
end

---@param loader ddprt.Loader
---@param ... string the keys that lead to it
---@return any
local function first_of(loader, ...)
  return (loader {
    subtree = { ... },
    settle = function()
      return "first"
    end,
  })
end

--- Reads every byte of a checkpoint.
---@param folder string
local function verify(folder)
  local world, stored = comm.world(), open_stored(folder)
  local is_sound, problem = pcall(function()
    for rank = world.rank, stored.manifest.ranks - 1, world.size do
      stored:verify(rank, true)
    end
    if not stored:index(0)[1].children.host then error("it is not one that save() wrote", 0) end
  end)
  stored:close()
  if not is_sound then error(problem, 0) end
end

--- Says whether this job can go on from a state, and what has changed. It changes nothing. Every rank calls it.
---@param job ddprt.HostJob
---@param text string a ddprt.StateRequest
---@return table
function verbs.examine(job, text)
  local request, world = json.decode(text), comm.world()
  return refusable(function()
    together.run(world, PURPOSE, function()
      if request.folder then verify(request.folder) end
    end)
    local loader = loader_of(request)
    local saved, changes = first_of(loader, "job"), {}
    together.run(world, PURPOSE, function()
      if saved.version ~= job_record.VERSION then error("it needs a newer ddprt", 0) end
      local found = job_record.compare(saved, record_of(job, request))
      if found.conflicts[1] then error(table.concat(found.conflicts, "; "), 0) end
      changes = found.changes
    end)
    local values = request.folder and first_of(loader, "host", "values")
    return { changes = changes, ranks = saved.ranks, values = values }
  end)
end

--- Lets the collectives end and writes the rows, before the job is closed. Every rank calls it.
---@param job ddprt.HostJob
function verbs.retire(job)
  job.engine:complete()
  job.stepper:flush()
  job.rows:flush()
  job.rows:close()
end

--- A state that one rank took alone has only that rank's wishes to stop.
---@param stop table
local function share_wishes(stop)
  for _, text in ipairs(texts.allgather(comm.world(), PURPOSE, json.encode(stop))) do
    local other = json.decode(text)
    for _, queue in ipairs { "unsent", "in_flight" } do
      for position, count in ipairs(stop[queue]) do
        stop[queue][position] = math.max(count, other[queue][position] or 0)
      end
    end
  end
end

--- Takes the place of `start`. It offers the tensors that the host has saved. Every rank calls it.
---@param job ddprt.HostJob
---@param text string a ddprt.StateRequest
---@return table
function verbs.restore(job, text)
  local request, parts, run = json.decode(text), job.parts, job.engine.run
  local loader, own, planned_steps = loader_of(request), record_of(job, request), run.planned_steps
  local saved = first_of(loader, "job")
  local is_resized = saved.ranks ~= run.comm.size
  for name in pairs(saved.viewed) do
    local index = tonumber(name:match "^weights (%d+)$")
    if index then job.memory.weights.fetch(index) end
  end
  local is_sound, tree, differed, unmerged = pcall(state.load_tree, loader, parts, saved, own)
  if not is_sound then error(together.explain(tree), 0) end
  state.restore_upvalues(parts, tree, saved, unmerged)
  share_wishes(tree.stop)
  if saved.length ~= own.length and tree.stop.is_stopped then tree.stop = nil end
  job.stepper:restore(tree)
  run.planned_steps, job.started_on = planned_steps, tree.host.started_on
  parts.random_state:restore(tree.streams, run.step, is_resized)
  parts.random_state:begin()
  job.rows:restore(tree.host.rows, tree.totals)
  if is_resized and job.rows.last then job.rows.last.loss = tree.host.mean_loss end
  restored = { ranks = saved.ranks, differed = differed }
  job.memory:hand_back_gradients()
  return { tensors = offer(tree.host.tensors or {}), written = job.memory:hand_back_weights() }
end

--- Comes after `restore`, once the host has its weights. Every rank calls it.
---@param job ddprt.HostJob
---@return table
function verbs.resume(job)
  job.stepper:start(nil)
  if restored.ranks ~= comm.world().size then state.adapt(job.parts, restored.differed, restored.ranks) end
  job.engine:leave()
  device.synchronize()
  return { written = job.memory:hand_back_weights(), stopped = job.stepper.is_stopped }
end

return verbs

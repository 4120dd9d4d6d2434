--- The tree that a training run saves, and how a trainer is put back as it was. docs/formats.md has its layout.
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local data = require "ddprt.resume.data"
local held_by = require("ddprt.resume.changes").held_by
local is_plain = require("ddprt.checkpoint.graph").is_plain_table
local job_record = require "ddprt.resume.job_record"
local lists = require "ddprt.resume.lists"
local modules = require "ddprt.checkpoint.modules"
local pairs = require "ddprt.base.pairs"
local paths = require "ddprt.checkpoint.paths"
local say = require "ddprt.say"
local settings = require "ddprt.settings"
local show = require "ddprt.show"
local storage = require "ddprt.ffi.storage"
local tensor = require "ddprt.ffi.tensor"
local together = require "ddprt.checkpoint.together"
local version1 = require "ddprt.resume.version1"

local state = {}

--- What there is to save.
---@class ddprt.Parts
---@field job ddprt.Job in full
---@field engine ddprt.Engine
---@field stepper ddprt.Stepper
---@field recorder ddprt.Recorder
---@field scaling ddprt.TrainerState
---@field feed ddprt.Feed?
---@field upvalues? ddprt.Upvalues this and the next are added by the checkpoints
---@field random_state? ddprt.RandomState

local FLAT_TENSORS = { "weights", "buffer" }
local RESET = "--reset-state"
local REFUSAL = "%s. Give the job that saved it, or %s to keep only the weights, the step and the data's position"
local UNCHECKED =
  "an earlier version of ddprt saved this checkpoint, so an edit since then to the job's %s is not noticed"
local IS_RESET =
  { policy = true, buckets = true, optimizer = true, stop = true, scaling = true, memory = true, upvalues = true }

--- On another rank count, rank 0's value of these will do: clocks, counters and the last loss.
local IS_FIRST_ENOUGH =
  { job = true, run = true, totals = true, scaling = true, model = true, streams = true, host = true }

--- Rank 0's value will also do for these counters in an optimizer's state.
local IS_COUNTER = { steps = true, missed = true }

---@param keys ddprt.Key[] that lead into an optimizer's state
---@return boolean
local function is_counter(keys)
  local depth = 4
  while keys[depth] == "parts" do -- see `bucket:update`
    depth = depth + 2
  end
  return IS_COUNTER[keys[depth]] == true
end

--- The buckets' own tensors that `tree` has views of. They are saved too, so that a resume can make the same views.
---@param tree table
---@param buckets ddprt.BucketTensors[]
---@return table<string, ddprt.Tensor> by names such as "weights 2"
local function viewed_buckets(tree, buckets)
  local is_viewed, viewed = {}, {}
  for held in pairs(held_by(tree)) do
    if tensor.is(held) then is_viewed[storage.placement(held) or false] = true end
  end
  for index, tensors in ipairs(buckets) do
    for _, name in ipairs(FLAT_TENSORS) do
      if is_viewed[storage.placement(tensors[name])] then viewed[name .. " " .. index] = tensors[name] end
    end
  end
  return viewed
end

---@param fields table
---@return table<string, boolean>
local function names_in(fields)
  local names = {}
  for name in pairs(fields) do
    names[name] = true
  end
  return names
end

--- Every rank calls it, between two steps.
---@param parts ddprt.Parts
---@param record ddprt.JobRecord
---@param is_alone boolean? whether the other ranks may not be calling it, so that it must make no collective
---@return table
function state.tree(parts, record, is_alone)
  local tree = parts.stepper:snapshot(is_alone)
  tree.data, tree.state = parts.feed and parts.feed:position(), parts.job.state
  if parts.feed then tree.data.is_untested = parts.feed.is_untested end
  tree.run.planned_epochs = parts.engine.run.planned_epochs
  tree.upvalues, record.lost = parts.upvalues:changes(tree, is_alone)
  tree.memory, tree.streams = viewed_buckets(tree, parts.engine.tensors), parts.random_state:saved()
  record.viewed, record.filled = names_in(tree.memory), names_in(tree.upvalues.numbers)
  tree.job, tree.model, tree.scaling, tree.totals = record, parts.job.model, parts.scaling, parts.recorder:totals()
  return tree
end

--- Gives the user's tables the saved contents, since the loop may hold them in locals.
---@param own table
---@param saved table
---@param keeps_others boolean whether entries that `saved` lacks stay
---@param seen table<table, boolean>
local function adopt(own, saved, keeps_others, seen)
  seen[own] = true
  for key in pairs(own) do
    if saved[key] == nil and not keeps_others then own[key] = nil end
  end
  for key, value in pairs(saved) do
    if not (is_plain(value) and is_plain(own[key])) then
      own[key] = value
    elseif not seen[own[key]] then
      adopt(own[key], value, keeps_others, seen)
    end
  end
end

--- Raises unless this job may go on from the saved one. Returns what differs.
---@param job ddprt.Job
---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@return string[]
local function expect_fit(job, saved, own)
  if saved.version ~= job_record.VERSION and saved.version ~= 1 then
    error(("its training state has version %s, which needs a newer ddprt"):format(saved.version), 0)
  end
  local found = job_record.compare(saved, own)
  local conflicts, changes, unchecked = found.conflicts, found.changes, found.unchecked
  if #conflicts > 0 and not job.reset_state then error(REFUSAL:format(table.concat(conflicts, "; "), RESET), 0) end
  if #unchecked > 0 then say(UNCHECKED, table.concat(unchecked, ", ")) end
  for name, described in pairs(own.tensors) do
    if saved.tensors[name] == described then return table.move(changes, 1, #changes, #conflicts + 1, conflicts) end
  end
  error(("it has none of this model's weights: %s"):format(conflicts[1]), 0)
end

--- Fills the model, and returns the tree and the key paths whose values could not be merged.
---@param load ddprt.Loader
---@param parts ddprt.Parts
---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@return table tree
---@return ddprt.Key[][] differed
---@return table<string, boolean> unmerged the names of the upvalues that are rank 0's
function state.load_tree(load, parts, saved, own)
  local job, differed, unmerged = parts.job, {}, {}
  local into = { model = job.model and modules.tensors_of(job.model), state = job.state, memory = {} }
  into.upvalues = saved.filled and not job.reset_state and { numbers = parts.upvalues:targets(saved.filled) } or nil
  local function settle(keys, is_absent_on_first)
    local root, last, keep_first = keys[1], keys[#keys], is_absent_on_first and "drop" or "first"
    if IS_FIRST_ENOUGH[root] then return "first" end
    if root == "optimizer" and keys[3] == "state" and is_counter(keys) then return keep_first end
    if root == "buckets" and last == "round" and keys[#keys - 2] == "inner" then return "first" end
    if root == "upvalues" then
      local holder = { path = keys[3] }
      if keys[2] ~= "known" then unmerged[paths.of(keys[4] and { parent = holder, key = keys[4] } or holder)] = true end
      return keys[2] == "changed" and keep_first or "first"
    end
    if root == "data" and last == "has_run_out" and #keys == 2 then return "drop" end
    table.insert(differed, keys)
    return root == "policy" and "first" or "drop"
  end
  for index, tensors in ipairs(parts.engine.tensors) do
    for _, name in ipairs(FLAT_TENSORS) do
      local key = name .. " " .. index
      into.memory[key] = saved.viewed[key] and tensors[name]
    end
  end
  local function skip(keys)
    if keys[1] == "model" then return #keys == 2 and saved.tensors[keys[2]] ~= own.tensors[keys[2]] end
    return keys[1] == "job" or (job.reset_state and IS_RESET[keys[1]])
  end
  return load { into = into, skip = skip, settle = settle }, differed, unmerged
end

--- Lets the policy adapt to another rank count, and raises if anything else had to be left out.
---@param parts ddprt.Parts
---@param differed ddprt.Key[][]
---@param ranks integer that saved
function state.adapt(parts, differed, ranks)
  local engine, of_policy, refused = parts.engine, {}, nil
  for _, keys in ipairs(differed) do
    if keys[1] == "policy" then table.insert(of_policy, { unpack(keys, 2) }) end
    refused = refused or keys[1] ~= "policy" and keys
  end
  local on_resize = parts.job.policy.on_resize
  if on_resize and not refused then of_policy = on_resize(engine.run, engine.context.state, of_policy) or {} end
  refused = refused or of_policy[1] and { "policy", unpack(of_policy[1]) }
  if not refused then return end
  local format = "it was saved on %s, where %s was not the same on all, and cannot be merged for %s. Resume on %d%s"
  local now, other_way = show.counted(comm.world().size, "rank"), settings.spellings and "" or ", or with " .. RESET
  error(format:format(show.counted(ranks, "rank"), paths.of(paths.at(refused)), now, ranks, other_way), 0)
end

---@param saved ddprt.JobRecord
---@param own ddprt.JobRecord
---@param differed ddprt.Key[][]
local function tell_dropped(saved, own, differed)
  local dropped = { "the state of the hook, the policy, the optimizer and the loss scale, and the upvalues" }
  for _, keys in ipairs(differed) do
    table.insert(dropped, paths.of(paths.at(keys)))
  end
  local unlike = job_record.unlike_tensors(saved, own)
  if #unlike > 0 then
    table.insert(dropped, "the tensors that the models do not share: " .. table.concat(unlike, ", "))
  end
  say("%s keeps the weights, the step and the data's position, and drops %s", RESET, table.concat(dropped, "; "))
end

---@param job ddprt.Job
---@param tree table
local function expect_within_length(job, tree)
  local position = tree.data
  local epoch = position and position.epoch - (position.samples == 0 and 1 or 0) or 0
  if tree.run.step > (job.steps or math.huge) then
    error(("it is past the end of this run, which has %s"):format(show.counted(job.steps, "step")), 0)
  elseif math.min(epoch, tree.run.epoch) > (job.epochs or math.huge) then
    error(("it is past the end of this run, which has %s"):format(show.counted(job.epochs, "epoch")), 0)
  end
end

--- Gives the functions their upvalues back, and says where that cannot be exact.
---@param parts ddprt.Parts
---@param tree table
---@param saved ddprt.JobRecord
---@param unmerged table<string, boolean>
function state.restore_upvalues(parts, tree, saved, unmerged)
  local lost, missing = lists.of_lost(saved.lost), lists.of_some(lists.union(parts.upvalues:restore(tree)))
  if lost then say("warning: this may not be the same run, since the checkpoint could not hold %s", lost) end
  if missing then say("warning: training had changed %s, which this job does not have, so that is dropped", missing) end
  local first = lists.of_some(check.sorted_keys(unmerged))
  if first then say("warning: %s differed between the ranks that saved, so all ranks now have rank 0's", first) end
end

--- Every rank calls it, from `Folder:resume`. Damage is found before anything has changed. Returns the recorder's
--- totals.
---@param load ddprt.Loader
---@param parts ddprt.Parts
---@param own ddprt.JobRecord
---@return ddprt.Totals
function state.restore(load, parts, own)
  local job, engine, world = parts.job, parts.engine, comm.world()
  local saved = load {
    subtree = { "job" },
    settle = function()
      return "first"
    end,
  }
  if saved.version == 1 then version1.warn_of_early_draws() end
  own.fixed.data = saved.version == 1 and { text = version1.describe_data(parts), source = "", values = "" } or nil
  local changes = together.on_first(world, "the resuming of the run", function()
    return table.concat(expect_fit(job, saved, own), "; ")
  end)
  own.fixed.data = nil
  if saved.data and saved.ranks == world.size and not job.reset_state then
    together.run(world, "the resuming of the run", function() -- a data function may have other tensors on each rank
      local found = { conflicts = {}, changes = {}, unchecked = {} }
      data.compare(saved.data, own.data, false, found)
      if found.conflicts[1] then error(REFUSAL:format(found.conflicts[1], RESET), 0) end
    end)
  end
  local tree, differed, unmerged = state.load_tree(load, parts, saved, own)
  if saved.version == 1 then version1.add_epochs(tree, saved, parts) end
  expect_within_length(job, tree)
  if saved.length ~= own.length and tree.stop and tree.stop.is_stopped then tree.stop = nil end
  if tree.upvalues then state.restore_upvalues(parts, tree, saved, unmerged) end
  parts.stepper:restore(tree)
  engine.run.planned_epochs = tree.run.planned_epochs or math.huge
  parts.random_state:restore(tree.streams, engine.run.step, saved.ranks ~= world.size)
  if saved.ranks ~= world.size and not job.reset_state then state.adapt(parts, differed, saved.ranks) end
  if tree.scaling and saved.free.loss_scale.text == own.free.loss_scale.text then
    adopt(parts.scaling, tree.scaling, true, {})
  elseif tree.scaling then
    adopt(parts.scaling, { seen = tree.scaling.seen }, true, {}) -- of the buffers, whatever the loss scale
  end
  if job.state then adopt(job.state, tree.state or {}, job.reset_state or not tree.state, {}) end
  if parts.feed and tree.data then
    parts.feed:restore(tree.data, engine.run.step)
    parts.feed.is_untested = tree.data.is_untested
  end
  if changes ~= "" then say("warning: the job has changed since step %d: %s", engine.run.step, changes) end
  if saved.ranks ~= world.size and parts.feed and parts.feed.depends_on_ranks then
    say "warning: each rank has data of its own, so the rest of this epoch may repeat or leave out samples"
  end
  if job.reset_state then
    engine.run.average_weights() -- a fresh policy takes the replicas to be equal
    tell_dropped(saved, own, differed)
  end
  return tree.totals
end

return state

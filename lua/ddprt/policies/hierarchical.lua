--- Local SGD in levels: small groups of ranks average often, and wider ones seldom. A level of period 1 averages
--- gradients instead, which makes it post-local SGD (Lin et al., 2020).
local ddprt = require "ddprt"
local periodic = require "ddprt.policies.shared.periodic"
local check, compress = ddprt.check, ddprt.compress

local NODE = check.kind("'node'", function(size)
  return size == "node"
end)
local LEVEL = { period = { kind = check.count, required = true }, size = { kind = check.either(check.count, NODE) } }
local DEFAULT_LEVELS = { { period = 2, size = "node" }, { period = 8 } }

--- Returns the levels, and the warm-up.
---@param given any
---@return { period: integer, size: integer|"node"|nil }[]
---@return integer
local function read(given)
  local levels, named = {}, {}
  for key, value in ddprt.pairs(check.value("hierarchical: the argument", given, check.table)) do
    if not (check.count.test(key) and key <= #given) then named[key] = value end
  end
  if #given == 0 then check.fail "hierarchical needs levels, as in hierarchical{ {period=2, size=2}, {period=8} }" end
  for index = 1, #given do
    local name = "hierarchical: level " .. index
    local level = check.options(name, check.value(name, given[index], check.table), LEVEL)
    for position, earlier in ipairs(levels) do
      if earlier.period % level.period == 0 and (level.period > 1 or earlier.period == 1) then
        local format = "hierarchical: level %d can never average: level %d comes later, and is due whenever it is"
        check.fail(format:format(position, index))
      end
    end
    levels[index] = level
  end
  return levels, check.options("hierarchical", named, { warmup = periodic.WARMUP }).warmup
end

--- Each rank's group, rank 0's first.
---@param run ddprt.Run
---@param size integer|"node"|nil by default all ranks
---@return integer[]
local function groups_of(run, size)
  if size == "node" then return run.nodes() end
  local groups = {}
  for rank = 0, run.comm.size - 1 do
    groups[rank + 1] = math.floor(rank / (size or run.comm.size))
  end
  return groups
end

--- Whether each of the narrow groups lies within a wide one.
---@param narrow integer[]
---@param wide integer[]
---@return boolean
local function lie_within(narrow, wide)
  local around = {}
  for index, group in ipairs(narrow) do
    around[group] = around[group] or wide[index]
    if around[group] ~= wide[index] then return false end
  end
  return true
end

---@param run ddprt.Run
---@param state table
---@param levels table[]
local function make_groups(run, state, levels)
  state.levels = {}
  local groups = {}
  for index, level in ipairs(levels) do
    groups[index] = groups_of(run, level.size)
  end
  for index, level in ipairs(levels) do
    local group, resets = run.comm:split(groups[index][run.comm.rank + 1]), {}
    for other in ipairs(levels) do
      if other ~= index and levels[other].period > 1 and lie_within(groups[other], groups[index]) then
        table.insert(resets, other)
      end
    end
    state.levels[index] = { comm = assert(group).size == run.comm.size and run.comm or group, resets = resets }
    if level.period == 1 then state.gradient_level = index end
  end
end

---@param bucket ddprt.Bucket
---@param state table
---@param index integer the level's
local function average(bucket, state, index)
  local weights, anchors, level = bucket:weights(), bucket:state().anchors, state.levels[index]
  local change = compress.pack_change(weights, anchors[index], { scratch = bucket:buffer() })
  bucket:reduce(change, { comm = level.comm, channel = index })
  compress.apply_change(weights, anchors[index], change)
  for _, narrower in ipairs(level.resets) do
    anchors[narrower]:copy(weights)
  end
end

--- The level of a run's last round: the last that averages the weights of all ranks, or else of any.
---@param run ddprt.Run
---@param state table
---@param levels table[]
---@return integer?
local function last_level(run, state, levels)
  local found
  for index = #levels, 1, -1 do
    if levels[index].period > 1 and state.levels[index].comm.size == run.comm.size then return index end
    found = found or levels[index].period > 1 and index or nil
  end
  return found
end

return ddprt.policy {
  name = "hierarchical",
  starts_apart = true,
  help = "local SGD in which small groups average often, and wider ones seldom",
  arguments = "{ {period, size}, ..., warmup }",
  make = function(given)
    local levels, warmup = read(given == nil and DEFAULT_LEVELS or given)
    local channels = {}
    for index in ipairs(levels) do
      channels[index] = index
    end

    ---@return integer?
    local function due_level(step, state)
      if step <= state.warm_until then return nil end
      for index = #levels, 1, -1 do
        if levels[index].period > 1 and (step - state.warm_until) % levels[index].period == 0 then return index end
      end
    end

    local function anchor(bucket)
      bucket:state().anchors = {}
      for index, level in ipairs(levels) do
        bucket:state().anchors[index] = level.period > 1 and bucket:weights():clone()
      end
    end

    local function check_run(run)
      local ranks, format = run.comm.size, "hierarchical: level %d: groups of %d do not divide %d rank%s"
      for index, level in ipairs(levels) do
        if type(level.size) == "number" and ranks % level.size ~= 0 then
          check.fail(format:format(index, level.size, ranks, ranks == 1 and "" or "s"))
        end
      end
    end

    local policy = {
      on_start = function(run, state)
        run.expect_same("hierarchical", { levels = levels, warmup = warmup })
        state.began, state.warm_until = run.step, run.step + warmup
        check_run(run)
        make_groups(run, state, levels)
        periodic.after_warmup(run, state, anchor)
      end,
      on_gradients = function(bucket, state)
        if periodic.warm_up(bucket, state) or not state.gradient_level then return end
        bucket:reduce { comm = state.levels[state.gradient_level].comm }
      end,
      on_weights = function(bucket, state)
        local index = due_level(bucket:step(), state)
        if index then average(bucket, state, index) end
      end,
      on_step = function(run, state)
        periodic.after_warmup(run, state, anchor)
        local index = due_level(run.step, state) or run.step > state.warm_until and state.gradient_level
        run.log("level", index or 0)
        if index then run.log("period", levels[index].period) end
      end,
      on_finish = function(run, state)
        if not run.is_ending then return run.average_weights(channels) end
        local index = last_level(run, state, levels)
        if not index or run.step <= state.warm_until or due_level(run.step, state) == index then return end
        for _, bucket in ipairs(run.buckets) do
          average(bucket, state, index)
        end
      end,
      -- A resume has replaced the weights and the anchors with their means, so new groups can start from them.
      on_resize = function(run, state)
        check_run(run)
        make_groups(run, state, levels)
      end,
    }
    return policy, { check_run = check_run }
  end,
}

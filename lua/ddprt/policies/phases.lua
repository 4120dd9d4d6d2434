--- One hook and policy after another. A switch leaves the replicas equal, and loses nothing that the old hook owed.
local blame = require "ddprt.base.blame"
local buckets = require "ddprt.sync.bucket"
local declare = require "ddprt.declare"
local check = require "ddprt.base.check"
local resizing = require "ddprt.policies.resizing"
local say = require "ddprt.say"

local PHASE = {
  steps = { kind = check.count },
  epochs = { kind = check.count },
  ends = { kind = check.callable },
  hook = { kind = declare.CALLABLE },
  policy = { kind = check.either(check.table, check.callable), default = {} },
}
local LIST = check.kind("a list of one or more phases", function(given)
  return type(given) == "table" and #given > 0 and #check.sorted_keys(given) == #given
end)

---@class ddprt.Phase
---@field steps integer?
---@field epochs integer?
---@field ends? fun(run: ddprt.Run, state: table): any
---@field hook ddprt.Hook?
---@field policy ddprt.Policy

--- The phases of each of these policies, by its `on_start`.
---@type table<function, ddprt.Phase[]?>
local phases_of = setmetatable({}, { __mode = "kv" })

--- The lists that lie inside another's phase. The outermost checks them all, before its first step.
---@type table<ddprt.Phase[], boolean?>
local is_nested = setmetatable({}, { __mode = "k" })

---@param given any
---@return ddprt.Phase[]
local function read(given)
  local phases = {}
  for index = 1, #check.value("phases: the argument", given, LIST) do
    local name = "phases: phase " .. index
    local phase = check.options(name, check.value(name, given[index], check.table), PHASE)
    phase.hook = phase.hook and declare.as_hook(name .. ": the hook", phase.hook)
    phase.policy = declare.as_policy(name .. ": the policy", phase.policy)
    if index < #given and not (phase.steps or phase.epochs or phase.ends) then
      blame.raise("phases: phase %d can never be reached: give phase %d steps, epochs or ends", index + 1, index)
    end
    local inner = phases_of[phase.policy.on_start]
    if inner then is_nested[inner] = true end
    phases[index] = phase
  end
  return phases
end

--- The most steps that a phase lasts.
---@param phase ddprt.Phase
---@param run ddprt.Run
---@return number
local function length_of(phase, run)
  if phase.epochs and run.steps_per_epoch == math.huge then
    blame.raise "phases: this run has no epochs of a known length: give the phase steps or ends"
  end
  return math.min(phase.steps or math.huge, (phase.epochs or math.huge) * run.steps_per_epoch)
end

---@param phases ddprt.Phase[]
---@param run ddprt.Run
---@param first_step number the earliest that they can start at
---@param prefix string of their numbers
local function expect_reachable(phases, run, first_step, prefix)
  for index, phase in ipairs(phases) do
    if index > 1 and first_step > run.planned_steps then
      local format = "phases: phase %s can never be reached: it starts at step %d or later, and the run has %d"
      blame.raise(format, prefix .. index, first_step, run.planned_steps)
    end
    expect_reachable(phases_of[phase.policy.on_start] or {}, run, first_step, prefix .. index .. ".")
    local length = index < #phases and length_of(phase, run) or 0
    first_step = first_step + (phase.ends and 1 or length)
  end
end

--- Calls a function of the current phase's policy on a run or a bucket. Returns false if there is none.
---@param phases ddprt.Phase[]
---@param name string
---@param subject any
---@param state table
---@return boolean
local function forward(phases, name, subject, state)
  local phase = phases[state.phase]
  if not phase.policy[name] then return false end
  phase.policy[name](phase.hook and subject:with_hook(phase.hook) or subject, state.inner)
  return true
end

---@param phases ddprt.Phase[]
---@param index integer
---@param run ddprt.Run
---@param state table
local function begin(phases, index, run, state)
  state.phase, state.began, state.inner, state.of_ends = index, run.step, {}, {}
  forward(phases, "on_start", run, state)
end

--- Only its policy knows whether another channel's residual belongs to the weights, to the gradients or to neither.
---@param run ddprt.Run
---@param index integer the phase's
local function warn_of_other_channels(run, index)
  local is_owed = {}
  for _, bucket in ipairs(run.buckets) do
    local _, _, memory = buckets.insides(bucket)
    for _, channel in ipairs(check.sorted_keys(memory.inner)) do
      local owed = bucket:take_residual(channel)
      is_owed[channel] = is_owed[channel] or owed and owed:norm(0) > 0 or nil
    end
  end
  for _, channel in ipairs(check.sorted_keys(is_owed)) do
    local format = "warning: phase %d ends with a residual on the channel %s, which is dropped: "
      .. "settle it in on_finish, with bucket:take_residual or run.average_weights"
    say(format, index, check.show(channel))
  end
end

---@param phases ddprt.Phase[]
---@param run ddprt.Run
---@param state table
local function switch(phases, run, state)
  forward(phases, "on_finish", run, state)
  run.average_replicas { "deltas" }
  for _, bucket in ipairs(run.buckets) do
    local owed = bucket:take_residual "gradients"
    if owed then bucket:defer(run.comm:allreduce(owed, "mean")) end
  end
  warn_of_other_channels(run, state.phase)
  for _, bucket in ipairs(run.buckets) do
    bucket:reset()
  end
  begin(phases, state.phase + 1, run, state)
end

---@param phase ddprt.Phase
---@param run ddprt.Run
---@param state table
---@return boolean
local function is_over(phase, run, state)
  if run.step - state.began >= (phase.steps or math.huge) then return true end
  local epochs = run.epochs_at(run.step) - run.epochs_at(state.began)
  if phase.epochs and epochs >= phase.epochs - 0.5 / run.steps_per_epoch then return true end
  return phase.ends ~= nil and run.agree(phase.ends(run, state.of_ends) and 1 or 0, "max") == 1
end

--- Makes the switches that the run's last step put off.
---@param phases ddprt.Phase[]
---@param run ddprt.Run
---@param state table
local function switch_if_due(phases, run, state)
  local phase = phases[state.phase]
  local inner = phases_of[phase.policy.on_start]
  if inner then switch_if_due(inner, phase.hook and run.with_hook(phase.hook) or run, state.inner) end
  if not state.is_switch_due then return end
  state.is_switch_due = nil
  switch(phases, run, state)
end

---@type fun(phases: ddprt.Phase[]): ddprt.Policy
return declare.policy {
  name = "phases",
  help = "one hook and policy after another",
  arguments = "{ {steps, epochs, ends, hook, policy}, ... }",
  make = function(given)
    local phases = read(given)
    local function adapt(run, state, differed)
      local inner = {}
      for _, keys in ipairs(differed) do -- any rank may end a phase, so rank 0's `of_ends` will do for all
        if keys[1] == "inner" then table.insert(inner, { unpack(keys, 2) }) end
      end
      local refused = resizing.adapt(phases[state.phase].policy, run, state.inner, inner)
      return { refused[1] and { "inner", unpack(refused[1]) } }
    end
    local function on_start(run, state)
      run.expect_same("phases", phases)
      if not is_nested[phases] then expect_reachable(phases, run, run.step + 1, "") end
      begin(phases, 1, run, state)
    end
    local function catch_up(run, state)
      switch_if_due(phases, run, state)
    end
    phases_of[on_start], require("ddprt.builtin").catch_ups[on_start] = phases, catch_up
    return resizing.with(adapt, {
      on_start = on_start,
      on_gradients = function(bucket, state)
        if not forward(phases, "on_gradients", bucket, state) then bucket:reduce { hook = phases[state.phase].hook } end
      end,
      on_weights = function(bucket, state)
        forward(phases, "on_weights", bucket, state)
      end,
      on_step = function(run, state)
        forward(phases, "on_step", run, state)
        run.log("phase", state.phase)
        if state.phase == #phases or not is_over(phases[state.phase], run, state) then return end
        local shared = buckets.insides(run.buckets[1]).shared
        if not shared.is_last_step then return switch(phases, run, state) end
        state.is_switch_due, shared.has_put_off = true, true -- a switch would send the whole residual
      end,
      on_finish = function(run, state)
        forward(phases, "on_finish", run, state)
      end,
    })
  end,
}

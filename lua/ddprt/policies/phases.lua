--- One hook and policy after another. A switch leaves the replicas equal, and carries the old hook's residual over.
local ddprt = require "ddprt"
local check = ddprt.check

local PHASE = {
  steps = { kind = check.count },
  epochs = { kind = check.count },
  ends = { kind = check.callable },
  hook = { kind = check.callable },
  policy = { kind = check.either(check.table, check.callable), default = {} },
}
local LIST = check.kind("a list of one or more phases", function(given)
  return check.list.test(given) and #given > 0
end)

---@class ddprt.Phase
---@field steps integer?
---@field epochs integer?
---@field ends? fun(run: ddprt.Run, state: table): any
---@field hook ddprt.Hook?
---@field policy ddprt.Policy|ddprt.Made

---@param given any
---@return ddprt.Phase[]
local function read(given)
  local phases = {}
  for index = 1, #check.value("phases: the argument", given, LIST) do
    local name = "phases: phase " .. index
    local phase = check.options(name, check.value(name, given[index], check.table), PHASE)
    phase.hook = phase.hook and check.hook(name .. ": the hook", phase.hook)
    phase.policy = check.policy(name .. ": the policy", phase.policy)
    if index < #given and not (phase.steps or phase.epochs or phase.ends) then
      local format = "phases: phase %d can never be reached: give phase %d steps, epochs or ends"
      check.fail(format:format(index + 1, index))
    end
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
    check.fail "phases: this run has no epochs of a known length: give the phase steps or ends"
  end
  return math.min(phase.steps or math.huge, (phase.epochs or math.huge) * run.steps_per_epoch)
end

--- Refuses now what would otherwise fail only when its phase begins.
---@param phases ddprt.Phase[]
---@param run ddprt.Run
---@param first_step number the earliest that they can start at
---@param prefix string of their numbers
local function check_phases(phases, run, first_step, prefix)
  for index, phase in ipairs(phases) do
    if index > 1 and first_step > run.planned_steps then
      local format = "phases: phase %s can never be reached: it starts at step %d or later, and the run has %d"
      check.fail(format:format(prefix .. index, first_step, run.planned_steps))
    end
    if phase.policy.check_run then phase.policy.check_run(run, first_step, prefix .. index .. ".") end
    local length = index < #phases and length_of(phase, run) or 0
    first_step = first_step + (phase.ends and 1 or length)
  end
end

--- Calls a function of the current phase's policy on a run or a bucket. Returns false if there is none.
---@param phases ddprt.Phase[]
---@param name string
---@param subject any
---@param state table
---@param ... any
---@return boolean
local function forward(phases, name, subject, state, ...)
  local phase = phases[state.phase]
  if not phase.policy[name] then return false end
  phase.policy[name](phase.hook and subject:with_hook(phase.hook) or subject, state.inner, ...)
  return true
end

---@param phases ddprt.Phase[]
---@param index integer
---@param run ddprt.Run
---@param state table
local function begin(phases, index, run, state)
  state.phase, state.began, state.inner, state.of_ends = index, run.step, {}, {}
  forward(phases, "on_start", run, state, phases[index].policy.check_run and true)
end

--- A residual on another channel is dropped, since only its policy knows whether it belongs to weights or gradients.
---@param run ddprt.Run
---@param index integer the phase's
local function warn_of_other_channels(run, index)
  local has_warned = {}
  for _, bucket in ipairs(run.buckets) do
    for _, channel in ipairs(bucket:channels()) do
      local residual = bucket:take_residual(channel)
      if residual and not has_warned[channel] and residual:norm(0) > 0 then
        has_warned[channel] = true
        local format = "phase %d ends with a residual on the channel %s, which is dropped: "
          .. "settle it in on_finish, with bucket:take_residual or run.average_weights"
        check.warn(format:format(index, check.show(channel)))
      end
    end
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

--- Lets the current phase's policy resume on another rank count. Any rank may end a phase, so all can take rank 0's
--- `of_ends`.
---@param policy ddprt.Policy|ddprt.Made
---@param run ddprt.Run
---@param state table
---@param differed any[][]
---@return any[][] refused
local function resize(policy, run, state, differed)
  local paths = {}
  for _, keys in ipairs(differed) do
    if keys[1] == "inner" then table.insert(paths, { unpack(keys, 2) }) end
  end
  if policy.on_resize then paths = policy.on_resize(run, state.inner, paths) or {} end
  return { paths[1] and { "inner", unpack(paths[1]) } }
end

return ddprt.policy {
  name = "phases",
  help = "one hook and policy after another",
  arguments = "{ {steps, epochs, ends, hook, policy}, ... }",
  make = function(given)
    local phases = read(given == nil and { {} } or given)
    local policy = {
      on_start = function(run, state, is_nested)
        run.expect_same("phases", phases)
        -- The outermost `phases` has checked the nested ones before its first step.
        if not is_nested then check_phases(phases, run, run.step + 1, "") end
        begin(phases, 1, run, state)
      end,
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
        if not run.is_last_step then return switch(phases, run, state) end
        state.is_switch_due = true -- a switch now would send the whole residual, and improve the final result unfairly
      end,
      on_finish = function(run, state)
        forward(phases, "on_finish", run, state)
      end,
      on_extend = function(run, state)
        forward(phases, "on_extend", run, state)
        if not state.is_switch_due then return end
        state.is_switch_due = nil
        switch(phases, run, state)
      end,
      on_resize = function(run, state, differed)
        return resize(phases[state.phase].policy, run, state, differed)
      end,
    }
    local function check_run(run, first_step, prefix)
      check_phases(phases, run, first_step or run.step + 1, prefix or "")
    end
    local first = phases[1].policy
    return policy, { starts_apart = first.starts_apart or not first.on_gradients, check_run = check_run }
  end,
}

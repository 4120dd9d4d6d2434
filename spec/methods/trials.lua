--- Runs on a rank. Trains every built-in method and optimizer on made-up gradients, and says what came of it.
local ddprt = require "ddprt"
local nn, world = ddprt.nn, ddprt.world()

local trials = {}

local SHAPES = {
  { "embedding", { 11, 8 } },
  { "convolution", { 6, 2, 3, 3 } },
  { "vector", { 16 } },
  { "prime", { 13, 7 } },
  { "single", { 1 } },
  { "cell", { 1, 1 } },
  { "wide", { 4, 24 } },
  { "head", { 5, 8 } },
}
local STEPS, SAVED_STEP, BUCKET_MB = 7, 3, 0.0006

--- Values for the options of these names, under which seven steps of a small model do all that a method can.
local SMALL = { period = 2, first = 1, second = 2, tile = 8, k = 6 }

local function is_matrix(_, shape)
  return #shape >= 2
end

--- For the optimizers that need arguments, or take only some shapes.
local OPTIMIZERS = {
  sgd = function()
    return ddprt.optim.sgd { momentum = 0.9 }
  end,
  groups = function()
    local optim = ddprt.optim
    local sgd = optim.sgd { lr = 0.02, momentum = 0.5 }
    return optim.groups { { is_matrix, sgd }, { "single", optim.adam }, optim.adamw }
  end,
  muon = function()
    return ddprt.optim.groups { { is_matrix, ddprt.optim.muon }, ddprt.optim.adamw }
  end,
}

--- The published methods that are only a hook or a policy.
local OTHERS = {
  quantized_allreduce = function()
    return { hook = ddprt.hooks.quantized_allreduce { error_feedback = true } }
  end,
  gift = function()
    return { policy = dofile "examples/policies/gift.lua" { period = 2, window = 1 } }
  end,
  exponential_gossip = function()
    return { policy = dofile "examples/policies/exponential_gossip.lua" {} }
  end,
}

--- By name, functions that make each built-in afresh.
function trials.subjects()
  local subjects = {}
  for name, constructor in pairs(ddprt.methods) do
    subjects["methods." .. name] = function()
      local options = {}
      for option in pairs(constructor.options) do
        options[option] = SMALL[option]
      end
      return constructor(options)
    end
  end
  for name, constructor in pairs(ddprt.optim) do
    subjects["optim." .. name] = OPTIMIZERS[name] or constructor
  end
  for name, make in pairs(OTHERS) do
    subjects[name] = make
  end
  return subjects
end

local function drawn(shape, seed, size)
  local count, values = 1, {}
  for _, side in ipairs(shape) do
    count = count * side
  end
  math.randomseed(seed)
  for index = 1, count do
    values[index] = size * (math.random() < 0.5 and -1 or 1) * (0.5 + math.random())
  end
  return ddprt.tensor(values):view(shape)
end

--- The part of a parameter's gradient that all steps and ranks share, so that downhill has a direction.
local function slope(index)
  return drawn(SHAPES[index][2], index, 1)
end

local function gradient(index, step)
  return slope(index):add(drawn(SHAPES[index][2], 1000 * step + 100 * world.rank + index, 0.2))
end

--- `gradient_of(index, step)` gives each gradient, or nil to leave a parameter unused. `keys` adds to the job.
local function train(make, gradient_of, keys)
  local model, job = {}, { optimizer = ddprt.optim.adamw, lr = 0.01, steps = STEPS, bucket_mb = BUCKET_MB }
  for index, entry in ipairs(SHAPES) do
    model[index] = { [entry[1]] = nn.parameter(drawn(entry[2], -index, 0.1)) }
  end
  job.model, job.method = nn.module { layers = model, forward = error }, make()
  for key, value in pairs(keys or {}) do
    job[key] = value
  end
  local trainer = ddprt.trainer(job)
  for step in trainer:steps() do
    trainer:step(function()
      local loss
      for index, entry in ipairs(SHAPES) do
        local given = gradient_of(index, step)
        local term = given and (model[index][entry[1]] * given):sum()
        loss = loss and term and loss + term or loss or term
      end
      return loss
    end)
  end
  local outcome = { skipped = trainer:finish().skipped_steps, weights = {}, uphill = {}, moved = 0 }
  for index, entry in ipairs(SHAPES) do
    local weights = model[index][entry[1]]:tensor()
    local change = weights:clone():sub(drawn(entry[2], -index, 0.1))
    local rise = change:dot(slope(index))
    outcome.weights[index], outcome.moved = weights:view(-1):totable(), math.max(outcome.moved, change:abs():max())
    if rise >= 0 or rise ~= rise then table.insert(outcome.uphill, entry[1]) end
  end
  return outcome
end

local function scaled(scale)
  return function(index, step)
    return gradient(index, step):mul(scale)
  end
end

--- In step `bad` the parameter `culprit` has `value`, and the others a multiple of their gradients. The steps after it
--- have the gradients of the step before.
local function spoilt(bad, culprit, value, scale)
  return function(index, step)
    if step ~= bad then return gradient(index, step > bad and step - 1 or step) end
    return index == culprit and gradient(index, step):fill(value) or gradient(index, step):mul(scale)
  end
end

--- Whether a method does something every so many steps, among which a skipped one counts.
local function has_period(made)
  return made.policy ~= nil and (made.policy.on_weights or made.policy.on_step) ~= nil
end

local function all_of(make, out, is_brief)
  local outcomes = { plain = train(make, gradient) }
  train(make, gradient, { out = out, steps = SAVED_STEP, checkpoint_every = SAVED_STEP })
  if world.rank == 0 then assert(os.execute(("cp -r '%s' '%s.saved'"):format(out, out))) end
  world:barrier()
  outcomes.resumed = train(make, gradient, { out = out, resume = true })
  outcomes.skipped = train(make, spoilt(3, 1, math.huge, 1))
  outcomes.skipped_again = train(make, spoilt(3, #SHAPES, 0 / 0, -1000))
  if is_brief then return outcomes end
  outcomes.skipped_alone = train(make, world.rank == 0 and spoilt(1, 4, math.huge, 1) or gradient)
  outcomes.late = train(make, function(index, step)
    return gradient(index, step):mul(step <= 2 and 0 or 1)
  end)
  -- No rank uses one matrix, and the ranks take turns to leave out another and a vector.
  outcomes.unused = train(make, function(index, step)
    local is_left_out = index == 2 or (index == 3 or index == 7) and step % world.size == world.rank and step > 2
    return not is_left_out and gradient(index, step) or nil
  end)
  outcomes.unused.start = drawn(SHAPES[2][2], -2, 0.1):view(-1):totable()
  if not has_period(make()) then outcomes.shorter = train(make, gradient, { steps = STEPS - 1 }) end
  outcomes.zero, outcomes.tiny = train(make, scaled(0)), train(make, scaled(1e-30))
  outcomes.huge = train(make, scaled(1e30))
  return outcomes
end

--- By subject and then by trial, the outcomes. `options.earlier` is the folder of a launch on other ranks.
function trials.run(options)
  local subjects, outcomes = trials.subjects(), {}
  for _, name in ipairs(require("ddprt.base.check").sorted_keys(subjects)) do
    local make = subjects[name]
    if world.rank == 0 then io.stderr:write(name, "\n") end -- for an error that does not say whose it is
    local out = options.folder .. "/" .. name
    outcomes[name] = options.is_plain and { plain = train(make, gradient) } or all_of(make, out, options.is_brief)
    if options.earlier then
      local saved = ("%s/%s.saved"):format(options.earlier, name)
      if world.rank == 0 then assert(os.execute(("cp -r '%s' '%s.resized'"):format(saved, out))) end
      world:barrier()
      outcomes[name].resized = train(make, gradient, { out = out .. ".resized", resume = true })
    end
  end
  return outcomes
end

return trials

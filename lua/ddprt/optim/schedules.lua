--- Learning rates that change. A schedule is a function of the step and the run, so it keeps no state.
local ddprt = require "ddprt"
local check = ddprt.check

local schedules = {}

--- Returns the one option that gives a length, if any.
---@param owner string
---@param options table
---@return string?
local function unit_of(owner, options)
  local found
  for _, unit in ipairs { "steps", "epochs", "fraction", "fractions" } do
    if options[unit] and found then check.fail(("%s: give %s or %s, not both"):format(owner, found, unit)) end
    found = options[unit] and unit or found
  end
  return found
end

--- A length in steps of the present size, and whether it follows the epochs.
---@param owner string
---@param amount number
---@param unit string
---@param run ddprt.Run
---@return integer
---@return boolean is_in_epochs
local function in_steps(owner, amount, unit, run)
  if unit == "steps" then return amount, false end
  local each = unit == "epochs" and run.steps_per_epoch or run.planned_steps
  if each == math.huge then
    local unknown = unit == "epochs" and "epochs have no known length" or "length is not known"
    check.fail(("%s: this run's %s, so give the schedule's in steps"):format(owner, unknown))
  end
  local is_of_epochs = unit ~= "epochs" and run.steps_per_epoch < math.huge and run.planned_epochs < math.huge
  if is_of_epochs then each = run.planned_epochs * run.steps_per_epoch end
  return math.floor(amount * each + 0.5), is_of_epochs or unit == "epochs"
end

--- The number that a step would have if all had been of the present size. After a resume with another batch size or
--- rank count, that is what a length in epochs is compared with.
---@param step integer
---@param run ddprt.Run
---@param is_in_epochs boolean
---@return number
local function position_of(step, run, is_in_epochs)
  if not is_in_epochs then return step end
  local position = run.epochs_at(step) * run.steps_per_epoch
  local whole = math.floor(position + 0.5)
  return math.abs(position - whole) < 1e-6 and whole or position -- without the division's rounding
end

--- The first step at or past a position.
---@param position integer
---@param run ddprt.Run
---@param is_in_epochs boolean
---@return integer
local function step_at(position, run, is_in_epochs)
  if position_of(position, run, is_in_epochs) == position then return position end
  local low, high = 0, run.step + position
  while low < high do
    local middle = math.floor((low + high) / 2)
    if position_of(middle, run, is_in_epochs) >= position then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

---@param options table<string, ddprt.DeclaredOption>
---@return table<string, ddprt.DeclaredOption> options with the units of a length
local function with_length(options)
  options.steps, options.epochs, options.fraction =
    { kind = check.whole }, { kind = check.not_negative }, { kind = check.share }
  return options
end

local RATE = check.not_negative

schedules.cosine = ddprt.schedule {
  name = "cosine",
  help = "falls from lr along half a cosine, and is `to` once its length is over: by default the whole run",
  options = with_length { lr = { kind = RATE }, to = { default = 0, kind = RATE } },
  make = function(options)
    local unit = unit_of("schedules.cosine", options)
    if not options.lr then check.fail "schedules.cosine needs lr, the rate that it starts from" end
    return function(step, run, delay) -- a warm-up gives its last step as `delay`
      delay = delay or 0
      local last, is_in_epochs = in_steps("schedules.cosine", unit and options[unit] or 1, unit or "fraction", run)
      if step <= delay then return options.lr end
      local first, now = position_of(delay, run, is_in_epochs), position_of(step, run, is_in_epochs)
      local progress = (now > last or first >= last) and 1 or math.max(now - 1 - first, 0) / (last - first)
      return options.to + (options.lr - options.to) * (1 + math.cos(math.pi * progress)) / 2
    end
  end,
}

---@param kind ddprt.Kind
---@return ddprt.DeclaredOption
local function list_of(kind)
  local function test(list)
    if not check.list.test(list) or #list == 0 then return false end
    for _, entry in ipairs(list) do
      if not kind.test(entry) then return false end
    end
    return true
  end
  return { kind = check.kind("a list in which each is " .. kind.expected, test) }
end

schedules.steps = ddprt.schedule {
  name = "steps",
  help = "lr, multiplied by factor after each of the listed lengths",
  options = {
    lr = { kind = RATE },
    factor = { default = 0.1, kind = RATE },
    steps = list_of(check.whole),
    epochs = list_of(check.not_negative),
    fractions = list_of(check.share),
  },
  make = function(options)
    local unit = unit_of("schedules.steps", options)
    if not options.lr then check.fail "schedules.steps needs lr, the rate that it starts from" end
    if not unit then check.fail "schedules.steps needs a list of when the rate drops: steps, epochs or fractions" end
    return function(step, run)
      local lr = options.lr
      for _, amount in ipairs(options[unit]) do
        local last, is_in_epochs = in_steps("schedules.steps", amount, unit --[[@as string]], run)
        if position_of(step, run, is_in_epochs) > last then lr = lr * options.factor end
      end
      return lr
    end
  end,
}

local WARMUP = with_length { from = { default = 0, kind = RATE } }

schedules.warmup = ddprt.schedule {
  name = "warmup",
  help = "rises in a line from `from`, and meets the inner rate in its last step; a cosine starts to fall only then",
  arguments = "(length, inner)",
  make = function(length, inner)
    check.value("schedules.warmup: the length", length, check.either(check.whole, check.table))
    check.value("schedules.warmup: the rate", inner, check.either(RATE, check.callable))
    local options = check.options("schedules.warmup", type(length) == "number" and { steps = length } or length, WARMUP)
    local unit = unit_of("schedules.warmup", options)
    if not unit then check.fail "schedules.warmup needs a length: steps, epochs or fraction" end
    return function(step, run)
      local last, is_in_epochs = in_steps("schedules.warmup", options[unit], unit --[[@as string]], run)
      local now, lr = position_of(step, run, is_in_epochs), inner
      if type(inner) == "table" and inner.constructor == schedules.cosine then
        lr = inner.body(step, run, step_at(last, run, is_in_epochs))
      elseif type(inner) ~= "number" then
        lr = inner(step, run)
      end
      if now >= last or type(lr) ~= "number" then return lr end -- the trainer refuses a rate that is not a number
      return options.from + (lr - options.from) * now / last
    end
  end,
}

return schedules

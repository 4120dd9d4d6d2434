--- Learning rates that change. A schedule is a function of the step and the run, so it keeps no state.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"

---@alias ddprt.Schedule fun(step: integer, run: ddprt.Run): number

local schedules = {}

local FRACTION = check.finite("a number from 0 to 1", function(value)
  return value >= 0 and value <= 1
end)
local UNITS = { steps = check.whole, epochs = check.not_negative, fraction = FRACTION }

--- For a built-in schedule that starts later inside a warm-up: the same, given that one's last step.
---@type table<ddprt.Schedule, fun(step: integer, run: ddprt.Run, delay: integer): number>
local delayed = setmetatable({}, { __mode = "k" })

--- Reads options of which at most one is a unit. Returns them, and that unit.
---@param owner string
---@param given any
---@param declared table<string, ddprt.Option>
---@return table
---@return string?
local function read(owner, given, declared)
  local options, found = check.options(owner, given, declared), nil
  for _, unit in ipairs { "steps", "epochs", "fraction", "fractions" } do
    if options[unit] and found then blame.raise("%s: give %s or %s, not both", owner, found, unit) end
    found = options[unit] and unit or found
  end
  if declared.lr and not options.lr then blame.raise("%s needs lr, the rate that it starts from", owner) end
  return options, found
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
    blame.raise("%s: this run's %s, so give the schedule's in steps", owner, unknown)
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

---@param options table<string, ddprt.Option>
---@return table<string, ddprt.Option> options with the units of a length
local function with_length(options)
  for unit, kind in pairs(UNITS) do
    options[unit] = { kind = kind }
  end
  return options
end

local RATE = check.not_negative
local COSINE = with_length { lr = { kind = RATE }, to = { kind = RATE, default = 0 } }

--- Falls from `lr` along half a cosine, to be `to` once the length is over: by default the whole run.
---@param given { lr: number, to: number?, steps: integer?, epochs: number?, fraction: number? }
---@return ddprt.Schedule
function schedules.cosine(given)
  local options, unit = read("schedules.cosine", given, COSINE)
  local function rate(step, run, delay)
    local last, is_in_epochs = in_steps("schedules.cosine", unit and options[unit] or 1, unit or "fraction", run)
    if step <= delay then return options.lr end
    local first, now = position_of(delay, run, is_in_epochs), position_of(step, run, is_in_epochs)
    local progress = (now > last or first >= last) and 1 or math.max(now - 1 - first, 0) / (last - first)
    return options.to + (options.lr - options.to) * (1 + math.cos(math.pi * progress)) / 2
  end
  local function schedule(step, run)
    return rate(step, run, 0)
  end
  delayed[schedule] = rate
  return blame.note_origin(schedule)
end

---@param kind ddprt.Kind
---@return ddprt.Option
local function list_of(kind)
  local function test(list)
    if type(list) ~= "table" or #list == 0 or #check.sorted_keys(list) ~= #list then return false end
    for _, entry in ipairs(list) do
      if not kind.test(entry) then return false end
    end
    return true
  end
  return { kind = check.kind("a list in which each is " .. kind.expected, test) }
end

local STEPS = {
  lr = { kind = RATE },
  factor = { kind = RATE, default = 0.1 },
  steps = list_of(UNITS.steps),
  epochs = list_of(UNITS.epochs),
  fractions = list_of(FRACTION),
}

--- `lr`, multiplied by `factor` after each of the listed lengths.
---@param given { lr: number, factor: number?, steps: integer[]?, epochs: number[]?, fractions: number[]? }
---@return ddprt.Schedule
function schedules.steps(given)
  local options, unit = read("schedules.steps", given, STEPS)
  if not unit then blame.raise "schedules.steps needs a list of when the rate drops: steps, epochs or fractions" end
  return blame.note_origin(function(step, run)
    local lr = options.lr
    for _, amount in ipairs(options[unit]) do
      local last, is_in_epochs = in_steps("schedules.steps", amount, unit --[[@as string]], run)
      if position_of(step, run, is_in_epochs) > last then lr = lr * options.factor end
    end
    return lr
  end)
end

local WARMUP = with_length { from = { kind = RATE, default = 0 } }

--- Rises in a line from `from`, to meet `inner` in its last step. A cosine starts to fall only then.
---@param length integer|{ steps: integer?, epochs: number?, fraction: number?, from: number? }
---@param inner number|ddprt.Schedule
---@return ddprt.Schedule
function schedules.warmup(length, inner)
  check.value("schedules.warmup: the length", length, check.either(check.whole, check.table))
  check.value("schedules.warmup: the rate", inner, check.either(RATE, check.callable))
  local options, unit = read("schedules.warmup", type(length) == "number" and { steps = length } or length, WARMUP)
  if not unit then blame.raise "schedules.warmup needs a length: steps, epochs or fraction" end
  return blame.note_origin(function(step, run)
    local last, is_in_epochs = in_steps("schedules.warmup", options[unit], unit --[[@as string]], run)
    local now, lr = position_of(step, run, is_in_epochs), inner
    if type(inner) == "function" then
      lr = delayed[inner] and delayed[inner](step, run, step_at(last, run, is_in_epochs)) or inner(step, run)
    end
    if now >= last or type(lr) ~= "number" then return lr end -- the trainer refuses what is no number
    return options.from + (lr - options.from) * now / last
  end)
end

return check.strict("ddprt.schedules", schedules)

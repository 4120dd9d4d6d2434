--- A job's learning rate, which the job, its optimizer and an optimizer that replaces that may each give.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local declare = require "ddprt.declare"
local optimizers = require "ddprt.declare.optimizers"
local say = require "ddprt.say"

local rate = {}

---@alias ddprt.Rate number|ddprt.Schedule

--- The rate that a schedule is built round: a declared one's option `lr`. A plain function has none.
---@param lr ddprt.Rate?
---@return number?
local function peak_of(lr)
  local made = declare.made(lr)
  if made and made.name == "warmup" and made.constructor.arguments then return peak_of(made.arguments[2]) end
  local peak = made and made.options.lr or lr
  return type(peak) == "number" and peak or nil
end

--- The rate of a step.
---@param lr ddprt.Rate
---@param step integer
---@param run ddprt.Run
---@return number
function rate.at(lr, step, run)
  if type(lr) == "number" then return lr end
  local outer = blame.fallback
  blame.fallback = blame.origin(lr) or outer
  local now = lr(step, run)
  blame.fallback = outer
  if not check.not_negative.test(now) then
    local format = "lr must return %s, but at step %d it returned %s"
    blame.raise_at(blame.origin(lr), format, check.not_negative.expected, step, check.show(now))
  end
  return now
end

local rescaled = declare.schedule {
  name = "rescaled",
  options = { lr = {}, schedule = {} },
  make = function(options)
    local peak = peak_of(options.schedule)
    return function(step, run)
      return options.lr * (options.schedule(step, run) / peak)
    end
  end,
}

--- The rate of a job whose optimizer stays.
---@param lr ddprt.Rate? the job's key
---@param optimizer ddprt.Optimizer?
---@return ddprt.Rate?
function rate.of(lr, optimizer)
  local main = optimizers.main(optimizer)
  return lr or main and main.options.lr
end

--- The rate once `new` has replaced the job's optimizer, and what to tell the user if that is not the job's.
---@param lr ddprt.Rate? the job's key
---@param old ddprt.Optimizer?
---@param new ddprt.Optimizer
---@return ddprt.Rate?
---@return string? change
function rate.after_replacing(lr, old, new)
  local before, was, is = rate.of(lr, old), optimizers.main(old), optimizers.main(new)
  local own = is and is.options.lr
  if not (before and is and own) then return before or own end
  -- A rate that was chosen for another optimizer is a worse guess than the new one's default.
  if not is.given_lr and (lr or was and was.name == is.name) then return before end
  local peak = peak_of(before)
  if type(own) ~= "number" then return own, "its schedule replaces the job's learning rate" end
  if own == peak then return before end
  if type(before) == "number" then return own, ("the learning rate is %g, not %g"):format(own, before) end
  if (peak or 0) == 0 then return own, ("the learning rate is %g throughout, not the job's function"):format(own) end
  return rescaled { lr = own, schedule = before }, ("the job's schedule peaks at %g, not %g"):format(own, peak)
end

--- The job's rate at which a group has its own `lr`. At any other, the group's is in proportion.
---@param lr ddprt.Rate
---@param optimizer ddprt.Optimizer
---@return number?
function rate.peak(lr, optimizer)
  local main = optimizers.main(optimizer)
  local peak = peak_of(lr) or main and peak_of(main.given_lr)
  if peak then return peak > 0 and peak or nil end
  for _, made in ipairs(optimizers.all(optimizer)) do
    if made ~= main and not made.wraps and type(made.given_lr) == "number" then
      local format = "warning: the rate of %s stays %g, as the job's is a function whose peak is not known. For it to "
        .. "follow that, give the peak to the last optimizer as its lr, and the function to the job"
      say(format, made.name, made.given_lr)
    end
  end
end

return rate

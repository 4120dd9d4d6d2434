--- On which links a method reaches the target loss sooner than the first, by more than the seeds' noise.
local modelled = require "ddprt.report.modelled"
local noise = require "ddprt.report.noise"

--- Rates from 1 kbit/s to 1 Tbit/s, as powers of ten.
local SLOWEST, FASTEST, STRIDE, HALVINGS = 3, 12, 0.5, 20

--- A run, and its figures.
---@alias ddprt.Seed { run: ddprt.PastRun, result: ddprt.RunResult }

--- Returns a function that says which of the two is faster at a rate; nil if the model cannot time both.
---@param own ddprt.Seed[]
---@param first ddprt.Seed[]
---@param latency_seconds number
---@return (fun(power: number): "wins"|"loses"|"ties")?
local function judge_of(own, first, latency_seconds)
  local function spreads(power)
    local net = { bits_per_second = 10 ^ power, latency_seconds = latency_seconds }
    local function on_net(seed)
      return (modelled.seconds(seed.run, net, seed.result.steps_to_target))
    end
    return noise.spread(own, on_net), noise.spread(first, on_net)
  end
  local of_own, of_first = spreads(SLOWEST)
  if not (of_own and of_first) then return nil end
  return function(power)
    local mine, theirs = spreads(power)
    return noise.is_lower(mine, theirs) and "wins" or noise.is_lower(theirs, mine) and "loses" or "ties"
  end
end

--- The same, but a win or a loss must hold both with no latency and with this one.
---@param own ddprt.Seed[]
---@param first ddprt.Seed[]
---@param latency_seconds number
---@return (fun(power: number): "wins"|"loses"|"ties")?
local function judge_up_to(own, first, latency_seconds)
  local near = judge_of(own, first, 0)
  if latency_seconds == 0 then return near end
  local far = judge_of(own, first, latency_seconds)
  if not (near and far) then return nil end
  return function(power)
    local outcome = near(power)
    return outcome ~= "ties" and far(power) == outcome and outcome or "ties"
  end
end

--- How far the wins go from one end of the rates; nil if to the other.
---@param judge fun(power: number): string
---@param from number
---@param to number
---@return number? bits_per_second
local function last_win(judge, from, to)
  local stride = from < to and STRIDE or -STRIDE
  for power = from + stride, to, stride do
    if judge(power) ~= "wins" then
      local won, lost = power - stride, power
      for _ = 1, HALVINGS do
        local middle = (won + lost) / 2
        if judge(middle) == "wins" then
          won = middle
        else
          lost = middle
        end
      end
      return 10 ^ won
    end
  end
end

---@class ddprt.Verdict
---@field beats_first "always"|"below"|"above"|"never"|nil
---@field break_even_bits_per_second number?
---@field no_verdict "one seed"|"within noise"|nil

---@param own ddprt.Seed[]
---@param first ddprt.Seed[]
---@param latency_seconds number the greatest that it must hold for
---@return ddprt.Verdict
return function(own, first, latency_seconds)
  local function bytes(seed)
    return not seed.run.has_moved and seed.result.link_bytes_to_target or nil
  end
  local mine, theirs = noise.spread(own, bytes), noise.spread(first, bytes)
  if not (mine and theirs) or mine.mean + theirs.mean == 0 then return {} end
  if #own < 2 or #first < 2 then return { no_verdict = "one seed" } end
  local judge = judge_up_to(own, first, latency_seconds)
  if not judge then return {} end
  if judge(SLOWEST) == "wins" then
    local rate = last_win(judge, SLOWEST, FASTEST)
    return { beats_first = rate and "below" or "always", break_even_bits_per_second = rate }
  end
  if judge(FASTEST) == "wins" then
    return { beats_first = "above", break_even_bits_per_second = last_win(judge, FASTEST, SLOWEST) }
  end
  for power = SLOWEST, FASTEST, STRIDE do
    if judge(power) ~= "loses" then return { no_verdict = "within noise" } end
  end
  return { beats_first = "never" }
end

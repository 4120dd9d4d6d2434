--- The figures of a comparison. docs/experiments.md defines them.
local default_target = require "ddprt.report.target"
local modelled = require "ddprt.report.modelled"
local noise = require "ddprt.report.noise"
local rates = require "ddprt.report.rates"
local text = require "ddprt.report.text"
local verdict_of = require "ddprt.report.verdict"

---@class ddprt.RunResult
---@field folder string
---@field state string
---@field error string?
---@field seed integer?
---@field steps integer
---@field skipped_steps integer?
---@field missing_steps integer?
---@field reloaded_at integer?
---@field apart string?
---@field earlier { last_step: integer, options: string }[]?
---@field diverged true?
---@field tested_at integer? the step of its last test, if that was not its last step
---@field test_accuracy number?
---@field test_loss number?
---@field test_perplexity number?
---@field loss number? smoothed, at the end
---@field payload_bytes number?
---@field link_bytes number?
---@field seconds number?
---@field step_ms number? the median
---@field mean_step_ms number?
---@field steps_to_target integer?
---@field seconds_to_target number?
---@field link_bytes_to_target number?
---@field modelled_seconds number? on the first network
---@field not_modelled string? why it has no time on some network
---@field model_caveat string? what its modelled times leave out

--- It also has the means `modelled_seconds` and `modelled_seconds_to_target`, and their deviations.
---@class ddprt.NetworkResult
---@field network string
---@field bits_per_second number
---@field latency_seconds number
---@field [string] any

--- It also has the figures of ddprt.RunResult as means, and with several seeds their deviations, as NAME_sd.
---@class ddprt.Result: ddprt.Verdict
---@field name string
---@field family string
---@field method string?
---@field optimizer string?
---@field hook string?
---@field policy string?
---@field swept table<string, number|string|boolean>?
---@field same_as string?
---@field best boolean? whether this is its method's best learning rate, if that was swept
---@field best_at_edge string[]? the rates for which no value beyond the best was tried
---@field baseline true?
---@field shared_machine boolean
---@field seeds integer how many runs the figures are of
---@field reached integer how many of those reached the target
---@field networks ddprt.NetworkResult[]?
---@field runs ddprt.RunResult[]
---@field [string] any

local AT_THE_END = {
  "steps",
  "test_accuracy",
  "test_loss",
  "test_perplexity",
  "loss",
  "payload_bytes",
  "link_bytes",
  "seconds",
  "step_ms",
  "mean_step_ms",
}
local AT_THE_TARGET = { "steps_to_target", "seconds_to_target", "link_bytes_to_target" }

---@param given string?
---@return string?
local function clean(given)
  return given and text.clean(given)
end

---@param run ddprt.PastRun
---@return ddprt.RunResult
local function result_of_run(run)
  local losses, total, summary = run.series.loss, run.total, run.summary
  local result = { folder = clean(run.folder), state = run.state, error = clean(run.error), steps = total.step }
  result.seed, result.skipped_steps, result.earlier =
    run.about.seed, summary.skipped_steps, run.earlier[1] and run.earlier
  result.missing_steps, result.reloaded_at = run.missing_steps > 0 and run.missing_steps or nil, run.reloaded_at
  result.apart, result.diverged = clean(run.apart), rates.has_diverged(run) or nil
  if total.step == 0 then return result end
  for _, name in ipairs { "test_accuracy", "test_perplexity", "test_loss" } do
    local tests = run.series[name]
    local last = tests.bins[#tests.bins]
    result[name] = tests.last
    if last and last.step < total.step then result.tested_at = math.min(last.step, result.tested_at or last.step) end
  end
  result.loss = losses:smoothed(#losses.bins)
  result.payload_bytes, result.link_bytes = summary.payload_bytes or total.bytes, summary.link_bytes or total.link_bytes
  result.step_ms, result.mean_step_ms = summary.step_ms, 1e3 * total.seconds / (total.step - run.missing_steps)
  result.seconds = not result.missing_steps and total.seconds or nil
  return result
end

---@param into table
---@param name string
---@param seeds ddprt.Seed[]
---@param figure? fun(seed: ddprt.Seed): number? by default the seed's own of that name
local function add_mean(into, name, seeds, figure)
  local spread = noise.spread(seeds, figure or function(seed)
    return seed.result[name]
  end) or {}
  into[name], into[name .. "_sd"] = spread.mean, spread.deviation
end

---@param variant ddprt.Variant
---@return ddprt.Result
---@return ddprt.Seed[] counted
local function result_of(variant)
  ---@type table<string, any>
  local result = { name = variant.name, family = variant.family, shared_machine = variant.shared_machine }
  result.hook, result.policy = clean(variant.about.hook), clean(variant.about.policy)
  result.method, result.optimizer = clean(variant.about.method), clean(variant.about.optimizer)
  result.runs, result.seeds, result.reached, result.same_as = {}, #variant.counted, 0, variant.same_as
  for _, each in ipairs(variant.swept) do
    result.swept = result.swept or {}
    result.swept[each.name] = each.value
  end
  local by_run, seeds = {}, {}
  for index, run in ipairs(variant.runs) do
    result.runs[index] = result_of_run(run)
    by_run[run] = result.runs[index]
  end
  for index, run in ipairs(variant.counted) do
    seeds[index] = { run = run, result = by_run[run] }
  end
  for _, name in ipairs(AT_THE_END) do
    add_mean(result, name, seeds)
  end
  return result, seeds
end

---@param result ddprt.RunResult
---@param losses ddprt.Series
---@param target number
local function time_to_target(result, losses, target)
  for index, bin in ipairs(losses.bins) do
    if (losses:smoothed(index) or math.huge) <= target then
      result.steps_to_target, result.seconds_to_target, result.link_bytes_to_target =
        bin.step, bin.seconds, bin.link_bytes
      return
    end
  end
end

---@param result ddprt.Result
---@param variant ddprt.Variant
---@param seeds ddprt.Seed[]
---@param target number
local function add_target(result, variant, seeds, target)
  for index, run in ipairs(variant.runs) do
    if result.runs[index].seconds then time_to_target(result.runs[index], run.series.loss, target) end
  end
  for _, seed in ipairs(seeds) do
    result.reached = result.reached + (seed.result.steps_to_target and 1 or 0)
  end
  for _, name in ipairs(AT_THE_TARGET) do
    add_mean(result, name, seeds)
  end
end

---@param result ddprt.Result
---@param seeds ddprt.Seed[]
---@param networks ddprt.Network[]
local function add_networks(result, seeds, networks)
  result.networks = {}
  for index, net in ipairs(networks) do
    local times = { network = net.name, bits_per_second = net.bits_per_second, latency_seconds = net.latency_seconds }
    add_mean(times, "modelled_seconds", seeds, function(seed)
      local seconds, why_not = modelled.seconds(seed.run, net)
      seed.result.not_modelled = seed.result.not_modelled or why_not
      if index == 1 then seed.result.modelled_seconds = seconds end
      return seconds
    end)
    add_mean(times, "modelled_seconds_to_target", seeds, function(seed)
      return seed.result.steps_to_target and (modelled.seconds(seed.run, net, seed.result.steps_to_target))
    end)
    result.networks[index] = times
  end
  local first = result.networks[1]
  result.modelled_seconds, result.modelled_seconds_sd = first.modelled_seconds, first.modelled_seconds_sd
end

--- A method as the report compares it: at its best learning rate, or at its first if none is sound.
---@class ddprt.Compared
---@field variant ddprt.Variant
---@field result ddprt.Result
---@field members integer[] the places of all its learning rates among the variants

---@param variants ddprt.Variant[]
---@param results ddprt.Result[]
---@return ddprt.Compared[]
local function at_best_rates(variants, results)
  local compared = {}
  for place, group in ipairs(rates.groups(variants, results)) do
    local chosen = group.best or group.members[1]
    compared[place] = { variant = variants[chosen], result = results[chosen], members = group.members }
    results[chosen].best_at_edge = group.edges[1] and group.edges
    for _, index in ipairs(group.members) do
      if group.is_swept then results[index].best = index == group.best end
    end
  end
  return compared
end

---@param method ddprt.Compared
---@return boolean
local function is_sound(method)
  return method.result.best ~= false and rates.has_trained(method.variant)
end

---@class ddprt.Findings
---@field variants ddprt.Variant[]
---@field results ddprt.Result[] one for each variant
---@field compared ddprt.Compared[] the first is the baseline
---@field networks ddprt.Network[]
---@field latency_seconds number the greatest of theirs, or 0
---@field target_loss number? nil if no run has a finite loss

---@param variants ddprt.Variant[]
---@param target number?
---@param networks ddprt.Network[]
---@return ddprt.Findings
return function(variants, target, networks)
  local results, seeds_of, chosen = {}, {}, {}
  for index, variant in ipairs(variants) do
    results[index], seeds_of[variant] = result_of(variant)
  end
  local compared = at_best_rates(variants, results)
  for place, method in ipairs(compared) do
    chosen[place] = method.variant
  end
  target = target or default_target(chosen)
  for index, variant in ipairs(variants) do
    if target then add_target(results[index], variant, seeds_of[variant], target) end
    if networks[1] then add_networks(results[index], seeds_of[variant], networks) end
  end
  local first, latency = compared[1], 0
  for _, net in ipairs(networks) do
    latency = math.max(latency, net.latency_seconds)
  end
  first.result.baseline = true
  for place = 2, #compared do
    local result = compared[place].result
    if is_sound(compared[place]) and is_sound(first) then
      local verdict = verdict_of(seeds_of[compared[place].variant], seeds_of[first.variant], latency)
      result.beats_first, result.break_even_bits_per_second, result.no_verdict =
        verdict.beats_first, verdict.break_even_bits_per_second, verdict.no_verdict
    end
  end
  for _, variant in ipairs(variants) do
    for _, seed in ipairs(seeds_of[variant]) do
      seed.result.model_caveat = not seed.result.not_modelled and modelled.caveat(seed.run) or nil
    end
  end
  local findings = { variants = variants, results = results, compared = compared, networks = networks }
  findings.target_loss, findings.latency_seconds = target, latency
  return findings
end

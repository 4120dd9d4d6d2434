--- Reads the folder that `ddprt train --out` leaves, or what a killed run left of it.
local check = require "ddprt.base.check"
local description = require "ddprt.report.description"
local document = require "ddprt.report.document"
local files = require "ddprt.ffi.files"
local new_series = require "ddprt.report.series"
local next = require("ddprt.base.next").standard
local pairs = require "ddprt.base.pairs"
local text = require "ddprt.report.text"

local folder = {}

local LOSS_BINS, OTHER_BINS, MOST_METRICS = 4096, 512, 32

local FINITE = check.finite("a finite number", function()
  return true
end)
local CODE = check.kind("a digest for each file's path", function(code)
  if type(code) ~= "table" then return false end
  for file, digest in pairs(code) do
    if type(file) ~= "string" or type(digest) ~= "string" then return false end
  end
  return true
end)
local DESCRIPTION = {
  job = check.string,
  hook = check.string,
  policy = check.string,
  method = check.string,
  optimizer = check.string,
  set = check.table,
  bucket_mb = check.positive,
  link_bits_per_second = check.positive,
  seed = check.whole,
  ranks = check.count,
  device = check.string,
  code = CODE,
  shared_machine = check.boolean,
  earlier = check.table,
  last_step = check.count,
}
local SUMMARY = {
  steps = check.whole,
  ranks = check.count,
  device = check.string,
  parameters = check.whole,
  step_ms = check.not_negative,
  payload_bytes = check.not_negative,
  link_bytes = check.not_negative,
  skipped_steps = check.whole,
  test_accuracy = FINITE,
  test_loss = FINITE,
  test_perplexity = FINITE,
}
local TESTS = { "test_accuracy", "test_loss", "test_perplexity" }

local NOT_PLOTTED = {
  step = true,
  epoch = true,
  seconds = true,
  sync_ms = true,
  payload_bytes = true,
  link_bytes = true,
  host_bytes = true,
}

---@class ddprt.PastRun
---@field folder string
---@field about ddprt.Description
---@field state "finished"|"interrupted"|"failed"|"not started"
---@field error string?
---@field summary table empty if there is none
---@field total ddprt.Position
---@field series table<string, ddprt.Series> by metric
---@field has_more_metrics boolean? than there are series
---@field missing_steps integer that have no line in the metrics, as after a resume in another folder
---@field reloaded_at integer? the first step of code that --watch switched to
---@field earlier { last_step: integer, options: string }[] the stretches that had other settings than the last
---@field apart string? why it is no seed of a run that has the same settings
---@field has_moved boolean? to another link or rank count
---@field guesses_link_bytes boolean? the metrics do not say, so all bytes count as an all-reduce's

---@param run ddprt.PastRun
---@param line table
local function add_metrics(run, line)
  local all = run.series
  for name, value in next, line do
    if not NOT_PLOTTED[name] and (type(value) == "number" or value == document.null) then
      if not all[name] and not run.has_more_metrics then
        run.has_more_metrics = #check.sorted_keys(all) >= MOST_METRICS
        all[name] = not run.has_more_metrics and new_series(OTHER_BINS) or nil
      end
      if all[name] then all[name]:add(run.total, value == document.null and 0 / 0 or value) end
    end
  end
end
jit.off(add_metrics) -- see base/next.lua

--- Moves the run's totals on by a line, or says what is wrong with it.
---@param run ddprt.PastRun
---@param line table
---@return string? problem
local function advance(run, line)
  local total, ranks = run.total, run.about.ranks or 1
  if not check.count.test(line.step) then return "step must be " .. check.count.expected end
  if line.step <= total.step then return ("step %d comes after step %d"):format(line.step, total.step) end
  if type(line.loss) ~= "number" and line.loss ~= document.null then return "loss must be a number, or null" end
  if not check.not_negative.test(line.step_ms) then return "step_ms must be " .. check.not_negative.expected end
  if not check.whole.test(line.payload_bytes) then return "payload_bytes must be " .. check.whole.expected end
  if line.link_bytes == nil then
    run.guesses_link_bytes = true
  elseif not check.not_negative.test(line.link_bytes) then
    return "link_bytes must be " .. check.not_negative.expected
  end
  run.missing_steps = run.missing_steps + line.step - total.step - 1
  run.reloaded_at = run.reloaded_at or line.reloaded and line.step
  total.step, total.seconds, total.bytes =
    line.step, total.seconds + line.step_ms / 1e3, total.bytes + line.payload_bytes
  total.link_bytes = total.link_bytes + (line.link_bytes or line.payload_bytes * 2 * (ranks - 1) / ranks)
end

---@param run ddprt.PastRun
---@param path string
local function read_metrics(run, path)
  local file, number = document.open(path), 0
  for source in file:lines "*L" do
    number = number + 1
    local line, problem = document.decode(source)
    if line then
      problem = advance(run, line)
      if problem then document.refuse(path, number, "%s", problem) end
      add_metrics(run, line)
    elseif source:find "%S" then
      local is_torn = source:sub(-1) ~= "\n" and run.state ~= "finished" and source:find "^[{%z][^\r]*$"
      if not is_torn then document.refuse(path, number, "this is not a JSON object: %s", problem) end
    end
  end
  file:close()
  if run.total.step < (run.summary.steps or 0) then
    document.refuse(
      path,
      number + 1,
      "it ends at step %d, but summary.json counts %d",
      run.total.step,
      run.summary.steps
    )
  end
end

---@param path string
---@return ddprt.Description
function folder.read_description(path)
  local about = document.read(path, DESCRIPTION) or {}
  for index, listed in ipairs(about.earlier or {}) do
    about.earlier[index] = document.fields(path, listed, DESCRIPTION)
    if not about.earlier[index].last_step then document.refuse(path, nil, "each of earlier needs a last_step") end
  end
  return about
end

--- A run of which nothing is known.
---@param path string
---@return ddprt.PastRun
function folder.blank(path)
  local series = { loss = new_series(LOSS_BINS) }
  -- These are there from the start, so that no number of logged names can crowd them out.
  for _, name in ipairs { "compression_error", "period", "stable_ratio", "step_ms", unpack(TESTS) } do
    series[name] = new_series(OTHER_BINS)
  end
  return {
    folder = path,
    about = {},
    state = "interrupted",
    summary = {},
    missing_steps = 0,
    earlier = {},
    total = { step = 0, seconds = 0, bytes = 0, link_bytes = 0 },
    series = series,
  }
end

---@param path string
---@return boolean
function folder.is_run(path)
  return files.exists(path .. "/metrics.jsonl")
end

--- The summary's test comes after `on_finish`, so it replaces one that the last step made.
---@param run ddprt.PastRun
---@param summary table with its nulls, which are results that were not finite
local function add_last_test(run, summary)
  local at = { step = run.total.step, seconds = run.total.seconds }
  at.bytes, at.link_bytes = run.summary.payload_bytes or run.total.bytes, run.summary.link_bytes or run.total.link_bytes
  for _, name in ipairs(TESTS) do
    local bins = run.series[name].bins
    if summary[name] then
      if bins[1] and bins[#bins].step == at.step then table.remove(bins) end
      run.series[name]:add(at, run.summary[name] or (0 / 0))
    end
  end
end

---@param path string
---@return ddprt.PastRun
function folder.read(path)
  local run = folder.blank(path)
  local summary, whole = document.read(path .. "/summary.json", SUMMARY)
  run.about, run.summary = folder.read_description(path .. "/run.json"), summary or {}
  run.about.ranks, run.about.device = run.about.ranks or run.summary.ranks, run.about.device or run.summary.device
  for index, before in ipairs(run.about.earlier or {}) do
    run.earlier[index] =
      { last_step = before.last_step, options = text.clean(description.differences(before, run.about)) }
    run.has_moved = run.has_moved
      or description.differences(before, run.about, { "link_bits_per_second", "ranks" }) ~= ""
  end
  run.state = summary and "finished" or "interrupted"
  read_metrics(run, path .. "/metrics.jsonl")
  if whole and run.total.step > 0 then add_last_test(run, whole) end
  return run
end

return folder

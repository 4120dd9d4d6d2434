--- The verbs for a host's metrics.
local check = require "ddprt.base.check"
local json = require "ddprt.json"
local pairs = require "ddprt.base.pairs"
local set = require "ddprt.cli.set"

local records = {}

local OWN = {
  "step",
  "epoch",
  "lr",
  "seconds",
  "loss",
  "step_ms",
  "sync_ms",
  "exposed_sync_ms",
  "payload_bytes",
  "link_bytes",
  "host_bytes",
  "compression_error",
}

--- ddprt's own metrics that only the script knows.
local IS_SCRIPTS = { loss = true, test_loss = true, test_accuracy = true, gradient_norm = true }

local NOT_FINITE = { [math.huge] = "Infinity", [-math.huge] = "-Infinity" }

--- As Python reads JSON: with every digit, NaN and Infinity.
---@param fields table<string, any>
---@return string
local function encode(fields)
  local parts = {}
  for name, value in pairs(fields) do
    local number = type(value) == "number"
      and (value ~= value and "NaN" or NOT_FINITE[value] or ("%.17g"):format(value))
    parts[#parts + 1] = json.encode(name) .. ":" .. (number or json.encode(value))
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

--- This rank's record of the last step.
---@param job ddprt.HostJob
---@return string?
function records.metrics(job)
  local last = job.rows.last
  if not last then return nil end
  local record = { skipped = last.skips > 0 }
  for _, name in ipairs(OWN) do
    record[name] = last[name]
  end
  for name, value in pairs(last.logged) do
    record[name] = value
  end
  return encode(record)
end

--- Adds to the record of the step that is open, or else of the last one. If it refuses a value, it adds none.
---@param job ddprt.HostJob
---@param text string a JSON object, in which a number is a list of its text, since JSON has no NaN
---@param is_open 0|1
function records.log(job, text, is_open)
  local engine, more = job.engine, {}
  local coming = engine.logged
  engine.logged = more
  local is_sound, problem = pcall(function()
    for name, value in pairs((json.decode(text))) do
      if type(value) == "table" then value = assert(tonumber(value[1])) end
      if IS_SCRIPTS[name] then
        more[name] = check.value("log: " .. name, value, check.number)
      else
        engine.run.log(name, value)
      end
    end
  end)
  engine.logged = coming
  if not is_sound then error(problem, 0) end
  if is_open == 0 and job.rows.last then return job.rows:log(more) end
  for name, value in pairs(more) do
    coming[name] = value
  end
end

--- Comes after `finish`. It completes the files, and returns the summary.
---@param job ddprt.HostJob
---@return string
function records.sum_up(job)
  if job.traits.has_policy and not job.stepper:has_default_hook() then job.stepper:expect_hook_called "hook=" end
  local summary = encode(job.rows:finish(job.engine:take_traffic()))
  set.expect_all_read()
  return summary
end

--- For a run that ends with no `finish`. It makes no collective.
---@param job ddprt.HostJob? nil if it never opened
function records.close(job)
  if job then job.rows:close() end
end

return records

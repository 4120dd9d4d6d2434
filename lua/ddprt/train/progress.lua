--- Progress on stderr: a bar on a terminal, and otherwise a plain line now and then.
local check = require "ddprt.base.check"
local job = require "ddprt.ffi.job"
local pairs = require "ddprt.base.pairs"
local show = require "ddprt.show"

local REDRAW_SECONDS, LINE_SECONDS = 0.1, 5

---@class ddprt.Progress
---@field steps number infinite if it is not known
---@field package test_lag integer
---@field package evaluate_every integer?
---@field package columns integer 0 without a terminal
---@field package shown_at number
---@field package losses { sum: number, count: integer } since the last showing
---@field package logged table<string, any>
---@field package has_warned boolean
local Progress = {}
Progress.__index = Progress

---@param self ddprt.Progress
---@param text string
local function print_line(self, text)
  io.stderr:write((self.columns > 0 and "\r\27[K" or "") .. text .. "\n")
end

---@param summary ddprt.Summary
---@return string
local function traffic(summary)
  local payload_bytes, exact = summary.payload_bytes, 4 * summary.parameters * summary.steps
  if payload_bytes >= exact then return "sent " .. show.bytes(payload_bytes) end
  local ratio = payload_bytes > 0 and (" (%.1fx less)"):format(exact / payload_bytes) or ""
  return ("sent %s, saved %s%s"):format(show.bytes(payload_bytes), show.bytes(exact - payload_bytes), ratio)
end

---@param self ddprt.Progress
---@param line table
---@param summary ddprt.Summary
local function show_status(self, line, summary)
  local rate = line.step / math.max(line.seconds, 1e-3)
  local steps = self.steps < math.huge and math.max(self.steps, line.step)
  local parts = {
    ("step %d%s"):format(line.step, steps and ("/%d"):format(steps) or ""),
    ("loss %.4g"):format(self.losses.sum / self.losses.count),
    (rate < 10 and "%.2g steps/s" or "%.0f steps/s"):format(rate),
    steps and show.duration((steps - line.step) / rate) .. " left" or ("epoch %d"):format(line.epoch),
    traffic(summary),
  }
  for _, name in ipairs(check.sorted_keys(self.logged)) do
    local logged = self.logged[name]
    parts[#parts + 1] =
      show.plain(name .. " " .. (type(logged) == "number" and ("%.4g"):format(logged) or tostring(logged)))
  end
  local text = table.concat(parts, "  ")
  if self.columns == 0 then return print_line(self, text) end
  local width = steps and math.max(0, math.min(30, self.columns - #text - 4)) or 0
  local filled = math.floor(width * line.step / (steps or 1))
  local bar = width >= 5 and "[" .. ("="):rep(filled) .. (" "):rep(width - filled) .. "] " or ""
  io.stderr:write("\r" .. (bar .. text):sub(1, self.columns - 1) .. "\27[K")
end

---@param result { test_accuracy: number?, test_loss: number?, test_perplexity: number? }
---@return string
local function test_result(result)
  local accuracy = result.test_accuracy and ("test accuracy %.2f%%, "):format(100 * result.test_accuracy) or ""
  local perplexity = result.test_perplexity and (", perplexity %.4g"):format(result.test_perplexity) or ""
  return ("%stest loss %.4g%s"):format(accuracy, result.test_loss, perplexity)
end

---@param line table a step's metrics
---@param record ddprt.StepRecord
---@param summary ddprt.Summary
function Progress:add(line, record, summary)
  self.losses.sum, self.losses.count = self.losses.sum + line.loss, self.losses.count + 1
  for name, value in pairs(record.logged) do
    self.logged[name] = value
  end
  -- A dynamic loss scale finds its level by skipping.
  if record.skips > record.backoffs and not self.has_warned then
    self.has_warned = true
    local format = "ddprt: warning: step %d had a gradient, or a hook's result, that is inf or NaN, so its update was "
      .. "skipped"
    print_line(self, format:format(line.step))
  end
  if line.test_loss then
    local is_of_step = self.evaluate_every and line.step % self.evaluate_every == 0
    local when = is_of_step and ("step %d"):format(line.step) or ("epoch %d"):format(line.epoch - self.test_lag)
    print_line(self, when .. ": " .. test_result(line))
  end
  if line.step == 1 or job.seconds() - self.shown_at >= (self.columns > 0 and REDRAW_SECONDS or LINE_SECONDS) then
    show_status(self, line, summary)
    self.shown_at, self.losses, self.logged = job.seconds(), { sum = 0, count = 0 }, {}
  end
end

---@param summary ddprt.Summary
function Progress:finish(summary)
  local skipped = summary.skipped_steps > 0 and (", %d skipped"):format(summary.skipped_steps) or ""
  local ranks, duration = show.counted(summary.ranks, "rank"), show.duration(summary.seconds)
  local length = ("%d steps%s on %s in %s"):format(summary.steps, skipped, ranks, duration)
  local format = "%s: %.4g ms a step on average, of which %.4g ms went to synchronising; %s"
  print_line(self, format:format(length, summary.mean_step_ms, summary.mean_exposed_sync_ms, traffic(summary)))
  if summary.compression_error then print_line(self, ("compression error %.3g"):format(summary.compression_error)) end
  if summary.test_loss then print_line(self, test_result(summary)) end
end

---@param steps number
---@param is_test_late boolean? whether an epoch's test result comes with the first step of the next
---@param evaluate_every integer?
---@return ddprt.Progress
return function(steps, is_test_late, evaluate_every)
  local fields = {
    steps = steps,
    test_lag = is_test_late and 1 or 0,
    evaluate_every = evaluate_every,
    columns = job.terminal_columns(),
    shown_at = 0,
    losses = { sum = 0, count = 0 },
    logged = {},
    has_warned = false,
  }
  return setmetatable(fields, Progress)
end

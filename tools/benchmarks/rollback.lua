-- What it costs a hook that a skipped step can be undone: it takes turns, step by step, with itself under
-- `rollback = false`, on ResNet-18's gradients. Prints the two median times in ms, and the quartiles of their ratio.
--   ddprt run -n 2 tools/benchmarks/rollback.lua topk
local ddprt = require "ddprt"
local new_stepper = require "ddprt.train.stepper"
local scripts = require "ddprt.cli.scripts"
local shapes = require "ddprt.cli.shapes"

local STEPS = 100
local expression = ...

---@param has_rollback boolean
---@return fun(): number step returns its time
local function timed(has_rollback)
  local hook = ddprt.hook {
    name = "timed",
    rollback = has_rollback,
    make = function()
      return scripts.hook(expression)
    end,
  }
  local record
  local options = { parameters = shapes.resnet18(), hook = hook(), policy = {}, bucket_mb = 25 }
  function options.listener(last)
    record = last
  end
  local stepper, sources, noise = new_stepper(options), {}, ddprt.generator "per_rank"
  for index, tensors in ipairs(stepper.engine.tensors) do
    sources[index] = noise:normal(ddprt.zeros_like(tensors.buffer), 0, 0.01)
  end
  stepper:start(1)
  return function()
    for index, tensors in ipairs(stepper.engine.tensors) do
      tensors.buffer:copy(sources[index])
    end
    stepper:step_filled(1)
    stepper:flush()
    return record.sync_ms
  end
end

local with, without, columns = timed(true), timed(false), { {}, {}, {} }
for step = 1, STEPS do
  columns[1][step], columns[2][step] = without(), with()
  columns[3][step] = columns[2][step] / columns[1][step]
end
for _, column in ipairs(columns) do
  table.sort(column)
end
if ddprt.world().rank == 0 then
  local middle, ratios = STEPS / 2, columns[3]
  local summary = { without_ms = columns[1][middle], with_ms = columns[2][middle], ratio = ratios[middle] }
  summary.low, summary.high = ratios[STEPS / 4], ratios[3 * STEPS / 4]
  print(require("ddprt.json").encode(summary))
end

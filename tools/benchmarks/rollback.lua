-- What it costs a hook that a skipped step can be undone: it takes turns, step by step, with itself under
-- `rollback = false`, on ResNet-18's gradients. Prints the two median times in ms, and the quartiles of their ratio.
--   ddprt run -n 2 tools/benchmarks/rollback.lua topk
local ddprt = require "ddprt"
local new_engine = require "ddprt.sync.engine"
local scripts = require "ddprt.cli.scripts"
local shapes = require "ddprt.cli.shapes"

local STEPS = 100
local expression = ...

---@param has_rollback boolean
---@return fun(): number step returns its time
local function stepper(has_rollback)
  local hook = ddprt.hook {
    name = "timed",
    rollback = has_rollback,
    make = function()
      return scripts.hook(expression)
    end,
  }
  local options =
    { parameters = shapes.resnet18(), hook = hook(), policy = {}, bucket_mb = 25, listener = function() end }
  local engine, sources, noise = new_engine(options), {}, ddprt.generator "per_rank"
  for index, contents in ipairs(engine.contents) do
    sources[index] = noise:normal(ddprt.zeros_like(contents.buffer), 0, 0.01)
  end
  engine:start(1)
  return function()
    for index, contents in ipairs(engine.contents) do
      contents.buffer:copy(sources[index])
    end
    local record = engine.record
    engine:step_filled(1)
    engine:flush()
    return record.sync_ms
  end
end

local with, without, columns = stepper(true), stepper(false), { {}, {}, {} }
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

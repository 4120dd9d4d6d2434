--- Runs a hook on one rank of CUDA, and prints a line of JSON for each model: measure_hook.lua WHAT HOOK MODEL...
--- WHAT is `ms`, for the median time of a step by CUDA events, or `passes`, for the emulation's count of its traffic.
--- The hook `copy` is a device copy of the gradients. The models are those of `ddprt bench`, `tiny` and `square`.
local ddprt = require "ddprt"
local device = require "ddprt.ffi.device"
local ffi = require "ffi"
local jobs = require "ddprt.train.job"
local known_shapes = require "ddprt.cli.shapes"
local library = require "ddprt.ffi.library"
local new_stepper = require "ddprt.train.stepper"
local probe = require "ddprt.ffi.probe"
local scripts = require "ddprt.cli.scripts"

ffi.cdef [[
int ddprt_module_start_stopwatch(void *device);
int ddprt_module_read_stopwatch(float *milliseconds, void *device);
double ddprt_emulation_traffic(void);
]]

local WARM_STEPS, MOST_STEPS, LEAST_STEPS, ENOUGH_MS = 5, 31, 3, 1000
local SIDES = { tiny = 64, square = 768 }

local what, hook = ...
local module = assert(probe.module())

--- Each calls `work`, and returns its figure for so many f32 values.
---@type table<string, fun(work: fun(), count: integer): number>
local measures = {}

function measures.ms(work)
  local elapsed = library.new "float[1]"
  library.try(nil, module.handle.ddprt_module_start_stopwatch(device.open()))
  work()
  library.try(nil, module.handle.ddprt_module_read_stopwatch(elapsed, device.open()))
  return elapsed[0]
end

function measures.passes(work, count)
  device.synchronize()
  local before = module.handle.ddprt_emulation_traffic()
  work()
  device.synchronize()
  return (module.handle.ddprt_emulation_traffic() - before) / (4 * count)
end

---@param model string
---@return ddprt.NamedShape[]
---@return integer count
local function parameters_of(model)
  local side, count = SIDES[model], 0
  local parameters = side and { { name = "weight", shape = { side, side } }, { name = "bias", shape = { side } } }
    or known_shapes[model]()
  for _, parameter in ipairs(parameters) do
    local values = 1
    for _, size in ipairs(parameter.shape) do
      values = values * size
    end
    count = count + values
  end
  return parameters, count
end

---@param count integer
---@return fun(): number step
local function copier(count)
  local from, to = ddprt.zeros(count):fill(1), ddprt.zeros(count)
  return function()
    return measures[what](function()
      to:copy(from)
    end, count)
  end
end

--- A step is all that lies between backward and the optimizer. The gradients are refilled outside it.
---@param parameters ddprt.NamedShape[]
---@param count integer
---@return fun(): number step
---@return fun() finish
local function reducer(parameters, count)
  local stepper = new_stepper {
    parameters = parameters,
    hook = scripts.hook(hook),
    policy = {},
    bucket_mb = jobs.BUCKET_MB,
    listener = function(record)
      assert(record.skips == 0, "a step was skipped, so the hook gave inf or NaN")
    end,
  }
  local buckets, sources, noise = stepper.engine.tensors, {}, ddprt.generator "per_rank"
  for index, tensors in ipairs(buckets) do
    sources[index] = noise:normal(ddprt.zeros_like(tensors.buffer), 0, 0.01)
  end
  stepper:start(1)
  local function reduce()
    stepper:begin_step(1, 1)
    for index = 1, #buckets do
      stepper.engine:bucket_ready(index)
    end
    stepper:update()
  end
  local function step()
    for index, tensors in ipairs(buckets) do
      tensors.buffer:copy(sources[index])
    end
    local figure = measures[what](reduce, count)
    stepper:end_step {}
    return figure
  end
  return step, function()
    stepper:flush()
  end
end

for _, model in ipairs { select(3, ...) } do
  local parameters, count = parameters_of(model)
  local step, finish
  if hook == "copy" then
    step = copier(count)
  else
    step, finish = reducer(parameters, count)
  end
  for _ = 1, module.emulated and 2 or WARM_STEPS do
    step()
  end
  local figures, total = {}, 0
  repeat
    figures[#figures + 1] = step()
    total = total + figures[#figures]
  until module.emulated or #figures == MOST_STEPS or #figures >= LEAST_STEPS and total > ENOUGH_MS
  if finish then finish() end
  table.sort(figures)
  local median = figures[math.ceil(#figures / 2)]
  local figure = median == median and ("%.6g"):format(median) or "null" -- the emulation's events give NaN
  print(('{"model": "%s", "count": %d, "%s": %s}'):format(model, count, what, figure))
  io.stdout:flush()
end

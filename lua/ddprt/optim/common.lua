--- What the built-in optimizers share: their options, the exemption from weight decay, and sharded state.
local check = require "ddprt.base.check"
local selector = require "ddprt.nn.selector"
local shards = require "ddprt.optim.shards"
local values = require "ddprt.ffi.values"

local common = {}

--- What each built-in optimizer was made with. Its `lr` becomes the run's, unless the job has one.
---@type table<ddprt.Optimizer, table?>
common.options_of = setmetatable({}, {
  __index = function(_, optimizer)
    return (require("ddprt.declare").made(optimizer) or {}).options
  end,
})

--- Adds the options that all have.
---@param lr number? the default
---@param options table<string, ddprt.Option>
---@return table<string, ddprt.Option>
function common.with_options(lr, options)
  local rate = check.either(check.not_negative, check.callable)
  options.lr = { kind = rate, default = lr, help = "the learning rate, or a schedule" }
  options.no_decay = { kind = selector.kind, help = "the parameters that weight_decay leaves alone" }
  options.sharded = { kind = check.boolean, default = false, help = "each rank keeps and updates one part (ZeRO-1)" }
  return options
end

--- Neighbouring parameters of a bucket that have the same weight decay, and have missed as many updates.
---@alias ddprt.Stretch { first: integer, stop: integer, decay: number, missed: integer }

--- Leaves out the unused parameters.
---@param bucket ddprt.Bucket
---@param options table
---@param unused table<string, boolean>
---@param missed table<string, integer>
---@return ddprt.Stretch[]
local function find_stretches(bucket, options, unused, missed)
  local stretches, gradients, offset = {}, bucket:gradients(), 0
  for index, name in ipairs(bucket:names()) do
    local stop, last = offset + gradients[index]:numel(), stretches[#stretches]
    if not unused[name] then
      local is_exempt = selector.picks("no_decay", options.no_decay, name, gradients[index]:shape())
      local stretch = { first = offset, decay = is_exempt and 0 or options.weight_decay, missed = missed[name] or 0 }
      local goes_on = last and last.stop == offset and last.decay == stretch.decay and last.missed == stretch.missed
      if not goes_on then table.insert(stretches, stretch) end
      stretches[#stretches].stop = stop
    end
    offset = stop
  end
  return stretches
end

--- Counts an update of the bucket, and that the unused parameters miss it.
---@param state table
---@param unused table<string, boolean>
local function count_step(state, unused)
  state.steps = (state.steps or 0) + 1
  for name in pairs(unused) do
    state.missed = state.missed or {}
    state.missed[name] = (state.missed[name] or 0) + 1
  end
end

---@class ddprt.Part: { [string]: ddprt.Tensor } and a tensor of state under each of its names
---@field weights ddprt.Tensor
---@field gradients ddprt.Tensor

---@param whole ddprt.Part
---@param offset integer
---@param count integer
---@param update fun(part: ddprt.Part, ...: any)
---@param ... any
local function update_range(whole, offset, count, update, ...)
  if count == whole.weights:numel() then return update(whole, ...) end
  local part = {}
  for name, t in pairs(whole) do
    part[name] = t:narrow(1, offset, count)
  end
  update(part, ...)
  for _, t in pairs(part) do
    t:close()
  end
end

--- Makes an optimizer out of a rule that treats every scalar alike.
---@param options table
---@param kept string[] the names of its tensors of state, which start at zero
---@param update fun(part: ddprt.Part, decay: number, lr: number, steps: integer)
---@param counts_steps boolean? whether `update` needs `steps`: the parameter's updates so far, this one included
---@return ddprt.Optimizer
function common.elementwise(options, kept, update, counts_steps)
  local stretches = setmetatable({}, { __mode = "k" })
  local function optimizer(bucket, state)
    local weights = bucket:weights()
    local is_sharded = options.sharded and bucket:comm().size > 1
    local own, first, count = { weights = weights, gradients = bucket:buffer() }, 0, weights:numel()
    local unused = bucket:unused()
    if counts_steps then count_step(state, unused) end
    if is_sharded then
      first, count = shards.begin(bucket, own)
    end
    for _, name in ipairs(kept) do
      state[name] = state[name] or (options.sharded and shards.zeros(bucket) or values.zeros_like(weights))
      own[name] = options.sharded and state[name]:shards()[1].tensor or state[name]
    end
    local is_usual = not (state.missed or next(unused))
    local found = is_usual and stretches[bucket] or find_stretches(bucket, options, unused, state.missed or {})
    if is_usual then stretches[bucket] = found end
    for _, stretch in ipairs(found) do
      local from, stop = math.max(stretch.first - first, 0), math.min(stretch.stop - first, count)
      local steps = state.steps and state.steps - stretch.missed
      if from < stop then update_range(own, from, stop - from, update, stretch.decay, bucket:lr(), steps) end
    end
    if is_sharded then shards.finish(bucket, own) end
  end
  return optimizer
end

return common

--- What the built-in optimizers share: their options, the exemption from weight decay, and sharded state.
local ddprt = require "ddprt"
local shards = require "ddprt.optim.shared.shards"
local check = ddprt.check

local elementwise = {}

--- Adds the options that every built-in optimizer has.
---@param lr number? the default
---@param options table<string, ddprt.DeclaredOption>
---@return table<string, ddprt.DeclaredOption>
function elementwise.with_options(lr, options)
  local rate = check.either(check.not_negative, check.callable)
  options.lr = { kind = rate, default = lr, help = "the learning rate, or a schedule" }
  options.no_decay = { kind = check.selector, help = "the parameters that weight_decay leaves alone" }
  options.sharded = { default = false, help = "each rank keeps and updates one part (ZeRO-1)" }
  return options
end

--- Neighbouring parameters of a bucket that have the same weight decay, and have missed as many updates.
---@alias ddprt.Range { first: integer, stop: integer, decay: number, missed: integer }

--- Leaves out the unused parameters.
---@param bucket ddprt.Bucket
---@param options table
---@param unused table<string, boolean>
---@param missed table<string, integer>
---@return ddprt.Range[]
local function find_ranges(bucket, options, unused, missed)
  local ranges, gradients, roles, offset = {}, bucket:gradients(), bucket:roles(), 0
  for index, name in ipairs(bucket:names()) do
    local stop, last = offset + gradients[index]:numel(), ranges[#ranges]
    if not unused[name] then
      local is_exempt = ddprt.picks(options.no_decay, name, gradients[index]:shape(), roles[name])
      local range = { first = offset, decay = is_exempt and 0 or options.weight_decay, missed = missed[name] or 0 }
      local is_adjacent = last and last.stop == offset and last.decay == range.decay and last.missed == range.missed
      if not is_adjacent then table.insert(ranges, range) end
      ranges[#ranges].stop = stop
    end
    offset = stop
  end
  return ranges
end

--- Counts an update of the bucket, and that the unused parameters miss it.
---@param state table
---@param unused table<string, boolean>
local function count_step(state, unused)
  state.steps = (state.steps or 0) + 1
  for name in ddprt.pairs(unused) do
    state.missed = state.missed or {}
    state.missed[name] = (state.missed[name] or 0) + 1
  end
end

---@class ddprt.Part: { [string]: ddprt.Tensor } also has the optimizer's tensors of state, by name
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
  for name, t in ddprt.pairs(whole) do
    part[name] = t:narrow(1, offset, count)
  end
  update(part, ...)
  for _, t in ddprt.pairs(part) do
    t:close()
  end
end

--- Makes an optimizer out of a rule that treats every scalar alike.
---@param options table
---@param kept string[] the names of its tensors of state, which start at zero
---@param update fun(part: ddprt.Part, decay: number, lr: number, steps: integer)
---@param counts_steps boolean? whether `update` needs `steps`: the parameter's updates so far, this one included
---@return ddprt.Optimizer
---@return table properties
function elementwise.optimizer(options, kept, update, counts_steps)
  local ranges = setmetatable({}, { __mode = "k" })
  local function prepare(bucket, state)
    for _, name in ipairs(kept) do
      state[name] = state[name]
        or options.sharded and ddprt.sharded(bucket:buffer():numel(), { comm = bucket:comm() })
        or ddprt.zeros_like(bucket:weights())
    end
  end
  local function optimizer(bucket, state)
    local weights = bucket:weights()
    local is_sharded = options.sharded and bucket:comm().size > 1
    local own, first, count = { weights = weights, gradients = bucket:buffer() }, 0, weights:numel()
    local unused = bucket:unused()
    if counts_steps then count_step(state, unused) end
    if is_sharded then
      first, count = shards.begin(bucket, own)
    end
    prepare(bucket, state)
    for _, name in ipairs(kept) do
      own[name] = options.sharded and state[name]:shards()[1].tensor or state[name]
    end
    local can_cache = not (state.missed or ddprt.next(unused))
    local found = can_cache and ranges[bucket] or find_ranges(bucket, options, unused, state.missed or {})
    if can_cache then ranges[bucket] = found end
    for _, range in ipairs(found) do
      local from, stop = math.max(range.first - first, 0), math.min(range.stop - first, count)
      local steps = state.steps and state.steps - range.missed
      if from < stop then update_range(own, from, stop - from, update, range.decay, bucket:lr(), steps) end
    end
    if is_sharded then shards.finish(bucket, own) end
  end
  return optimizer, { prepare = prepare }
end

return elementwise

--- The built-in policies in plain Lua, for all ranks at once. Each takes { steps, ranks, count, lr, gradient } and its
--- options, and returns the weights as [step][rank + 1][scalar], and the number of values that a rank sent.
local reference = {}

local function filled(count, value)
  local list = {}
  for index = 1, count do
    list[index] = value
  end
  return list
end

local function rows(setup)
  local all = {}
  for rank = 1, setup.ranks do
    all[rank] = filled(setup.count, 0)
  end
  return all
end

local function snapshot(weights)
  local copy = {}
  for rank, row in ipairs(weights) do
    copy[rank] = { unpack(row) }
  end
  return copy
end

local function column_mean(all, index, first, last)
  first, last = first or 1, last or #all
  local sum = 0
  for rank = first, last do
    sum = sum + all[rank][index]
  end
  return sum / (last - first + 1)
end

local function gradients_at(setup, step)
  local all = rows(setup)
  for rank, row in ipairs(all) do
    for index = 1, setup.count do
      row[index] = setup.gradient(step, rank - 1, index)
    end
  end
  return all
end

local function mean_of(changes)
  local mean = {}
  for index = 1, #changes[1] do
    mean[index] = column_mean(changes, index)
  end
  return mean
end

--- Top-k with error feedback on the active scalars of one bucket.
function reference.topk(setup, ratio)
  local residuals = rows(setup)
  return function(changes, is_active)
    local sent = rows(setup)
    for rank, residual in ipairs(residuals) do
      local order = {}
      for index = 1, setup.count do
        if is_active(index) then
          residual[index], order[#order + 1] = residual[index] + changes[rank][index], index
        end
      end
      table.sort(order, function(a, b)
        local first, second = math.abs(residual[a]), math.abs(residual[b])
        return first > second or first == second and a < b
      end)
      for position = 1, math.min(#order, math.max(1, math.floor(ratio * #order))) do
        sent[rank][order[position]], residual[order[position]] = residual[order[position]], 0
      end
    end
    return mean_of(sent)
  end
end

function reference.stability(count, threshold)
  local self = { threshold = threshold, checks = 0, wake = filled(count, 0) }
  local mean, size, length = filled(count, 0), filled(count, 0), filled(count, 0)
  function self.is_active(index)
    return self.wake[index] <= self.checks
  end
  function self.active_count()
    local active = 0
    for index = 1, count do
      active = active + (self.is_active(index) and 1 or 0)
    end
    return active
  end
  function self.check(change)
    for index = 1, count do
      if self.is_active(index) then
        mean[index] = 0.95 * mean[index] + 0.05 * change[index]
        size[index] = 0.95 * size[index] + 0.05 * math.abs(change[index])
        local is_stable = math.abs(mean[index]) <= self.threshold * size[index]
        length[index] = is_stable and length[index] + 1 or math.floor(length[index] / 2)
        self.wake[index] = self.checks + 1 + length[index]
      end
    end
    self.checks = self.checks + 1
  end
  return self
end

--- local_sgd; with a threshold, freezing; and with a target too, adaptive_frequency.
function reference.periodic(setup, options, reduce)
  local weights, history, sent, count = rows(setup), {}, 0, setup.count
  local anchor, velocity, unchecked = filled(count, 0), filled(count, 0), filled(count, 0)
  local stability, warmup, period = reference.stability(count, options.threshold), options.warmup or 0, options.period
  local due, averagings = warmup + period, 0
  for step = 1, setup.steps do
    local gradients, changes = gradients_at(setup, step), rows(setup)
    for index = 1, count do
      if step <= warmup then anchor[index] = anchor[index] - setup.lr * column_mean(gradients, index) end
      for rank, row in ipairs(weights) do
        local moves = step > warmup and stability.is_active(index)
        row[index] = moves and row[index] - setup.lr * gradients[rank][index] or anchor[index]
        changes[rank][index] = row[index] - anchor[index]
      end
    end
    sent = sent + ((step <= warmup or step == due) and stability.active_count() or 0)
    if step == due then
      for index, change in ipairs((reduce or mean_of)(changes, stability.is_active)) do
        if options.outer then
          velocity[index] = options.outer.momentum * velocity[index] + change
          change = options.outer.lr * (change + options.outer.momentum * velocity[index])
        end
        anchor[index], unchecked[index] = anchor[index] + change, unchecked[index] + change
        for _, row in ipairs(weights) do
          row[index] = anchor[index]
        end
      end
      averagings = averagings + 1
      if options.threshold and averagings % (options.check_every or 1) == 0 then
        stability.check(unchecked)
        unchecked = filled(count, 0)
        local ratio = (count - stability.active_count()) / count
        if ratio >= (options.tighten_at or 0.8) then stability.threshold = stability.threshold / 2 end
        if options.target then
          period = ratio > options.target and math.ceil(period / 2)
            or math.min(period + options.increment, options.max_period)
        end
      end
      due = due + period
    end
    history[step] = snapshot(weights)
  end
  return history, sent
end

--- Under plain SGD, averaging a group's gradients at every step is averaging its weights.
function reference.hierarchical(setup, levels)
  local weights, history, sent, warmup = rows(setup), {}, 0, levels.warmup or 0
  for step = 1, setup.steps do
    local size, gradients = step <= warmup and setup.ranks or 1, gradients_at(setup, step)
    for _, level in ipairs(step > warmup and levels or {}) do
      if (step - warmup) % level.period == 0 then
        size = level.size or setup.ranks
        if level.period == 1 then sent = sent + setup.count end
      end
    end
    if size > 1 and (step <= warmup or levels[1].period > 1 or size ~= levels[1].size) then
      sent = sent + setup.count
    end
    for first = 1, setup.ranks, size do
      local last = first + size - 1
      for index = 1, setup.count do
        local mean = column_mean(weights, index, first, last) - setup.lr * column_mean(gradients, index, first, last)
        for rank = first, last do
          weights[rank][index] = mean
        end
      end
    end
    history[step] = snapshot(weights)
  end
  return history, sent
end

function reference.masked_accumulation(setup, options)
  local weights, sums, history, sent, count = rows(setup), rows(setup), {}, 0, setup.count
  local stability, has_switched = reference.stability(count, options.threshold), false
  for step = 1, setup.steps do
    local used = gradients_at(setup, step)
    local is_due = has_switched or step % options.period == 0
    for rank, row in ipairs(used) do
      for index = 1, count do
        if not (has_switched or stability.is_active(index)) then row[index] = 0 end
        sums[rank][index] = sums[rank][index] + row[index]
      end
    end
    local mean = mean_of(sums)
    for rank, row in ipairs(weights) do
      for index = 1, count do
        row[index] = row[index] - setup.lr * (used[rank][index] + (is_due and mean[index] - sums[rank][index] or 0))
      end
    end
    if is_due then
      sums, sent = rows(setup), sent + (has_switched and count or stability.active_count())
    end
    if is_due and not has_switched then
      stability.check(mean)
      if options.reset_every and stability.checks % options.reset_every == 0 then stability.wake = filled(count, 0) end
      has_switched = stability.active_count() / count <= (options.switch_below or -1)
      if has_switched then sent = sent + count end
    end
    history[step] = snapshot(weights)
  end
  return history, sent
end

return reference

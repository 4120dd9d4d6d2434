--- Small jobs with skipped steps, for guard_spec.lua. It runs on the ranks.
local ddprt = require "ddprt"
local json = require "ddprt.json"
local nn, hooks, optim, policies = ddprt.nn, ddprt.hooks, ddprt.optim, ddprt.policies

local guard_jobs = {}

local IS_BAD = { [3] = true, [4] = true, [7] = true }

--- The last rank's inputs hold inf in some steps. Some labels are ignored, so that the ranks' weights differ.
local function batches(before)
  return function(request)
    if before then before(request.step) end
    local inputs, labels = {}, {}
    for sample = 1, 4 do
      inputs[sample], labels[sample] = {}, (sample + request.index) % 3
      for feature = 1, 6 do
        inputs[sample][feature] = math.sin(sample * feature + request.index + 7 * request.rank)
      end
    end
    if (request.index + request.rank) % 2 == 0 then labels[2] = -100 end
    if IS_BAD[request.step] and request.rank == request.ranks - 1 then inputs[1][1] = math.huge end
    return ddprt.tensor(inputs), ddprt.tensor(labels, { dtype = "i32" })
  end
end

local function mean(bucket)
  bucket:comm():allreduce(bucket:buffer(), "mean")
end

local function guarded(update)
  local function make()
    return update
  end
  return ddprt.optimizer { name = "mine", guarded = true, make = make }
end

--- Each returns what its job adds to the plain one, and perhaps a function that comes before each batch.
guard_jobs.kinds = {
  ["PowerSGD, Adam, clipping, accumulation and a loss scale"] = function()
    local hook = hooks.powersgd { rank = 1, min_compression_rate = 0 }
    return {
      hook = hook,
      optimizer = optim.adam { lr = 0.01, eps = 1e-3 },
      clip_norm = 0.5,
      accumulate = 2,
      loss_scale = { interval = 2 },
    }
  end,
  ["a sharded optimizer in a group"] = function()
    local sharded = optim.adamw { lr = 0.01, eps = 1e-3, sharded = true }
    return { optimizer = optim.groups { { "weight", sharded }, optim.sgd { lr = 0.1, momentum = 0.5 } } }
  end,
  ["a hook that changes its upvalues"] = function()
    local calls, drawn = 0, 0
    local function hook(bucket)
      calls = calls + 1
      bucket:buffer():mul(1 + 1 / calls + drawn)
      mean(bucket)
    end
    return { hook = hook }, function()
      drawn = calls / 100
    end
  end,
  ["a hook and a data function that draw numbers"] = function()
    local drawn
    local function hook(bucket)
      bucket:buffer():mul(math.random() + drawn)
      mean(bucket)
    end
    return { hook = hook }, function()
      drawn = math.random()
    end
  end,
  ["a hook that replaces its state, and whose upvalues the script changes"] = function()
    local share, total = 0, ddprt.zeros(1)
    local function hook(bucket, state)
      local last = state.last
      state.last, state.calls = bucket:buffer():clone(), (state.calls or 0) + 1
      if last then
        bucket:buffer():add(last, share + 1 / state.calls + 1 / bucket:round()):mul(total:add(0.01))
        last:close()
      end
      mean(bucket)
    end
    return { hook = hook }, function()
      share = share + math.random() / 10
    end
  end,
  ["a hook whose state the script can see"] = function()
    local seen, share = {}, 0
    local function hook(bucket, state)
      seen[bucket:index()], state.calls = state, (state.calls or 0) + 1
      bucket:buffer():mul(1 + share)
      mean(bucket)
    end
    return { hook = hook }, function()
      share = seen[2] and seen[2].calls or 0
    end
  end,
  ["a hook with state on the CPU"] = function()
    return {
      hook = function(bucket, state)
        state.calls = (state.calls or ddprt.zeros(1, { device = "cpu" })):add(1)
        bucket:buffer():div(state.calls:item())
        mean(bucket)
      end,
    }
  end,
  ["a guarded optimizer of plain operations"] = function()
    local function update(bucket, state)
      state.steps, state.mean = (state.steps or 0) + 1, state.mean or ddprt.zeros_like(bucket:buffer())
      state.mean:mul(0.5):add(bucket:buffer())
      bucket:comm():allreduce(state.mean, "mean")
      bucket:weights():sub(state.mean, bucket:lr() / state.steps)
      bucket:log("updates", state.steps)
    end
    return { optimizer = guarded(update), lr = 0.1 }
  end,
  ["a guarded optimizer that logs and draws, as its hook and its policy do"] = function()
    local function noise(bucket)
      return ddprt.generator("shared"):uniform(ddprt.zeros_like(bucket:weights()))
    end
    local function hook(bucket)
      bucket:log("last", "hook")
      mean(bucket)
    end
    local function update(bucket)
      bucket:log("last", "optimizer")
      bucket:weights():sub(noise(bucket):mul(bucket:buffer()), bucket:lr())
    end
    local function on_weights(bucket)
      bucket:weights():add(noise(bucket), 0.01)
    end
    return { hook = hook, optimizer = guarded(update), policy = { on_weights = on_weights }, lr = 0.1 }
  end,
  ["an optimizer that is not guarded, in a group"] = function()
    local calls = require("ffi").new "int[1]" -- which nothing undoes
    local function update(bucket)
      calls[0] = calls[0] + 1
      bucket:weights():sub(bucket:buffer(), 1 / calls[0])
    end
    return { optimizer = optim.groups { { "bias", update }, optim.sgd { lr = 0.1 } }, clip_norm = 0.5 }
  end,
  ["a schedule that reads the run, and a policy that stops it"] = function()
    local function lr(step, run)
      return step == 1 and 0.1 or run.skipped and 0.01 or run.agree(run.loss, "mean") / 10
    end
    local function on_step(run)
      if run.step == 7 then run.stop() end
    end
    return { lr = lr, policy = { on_step = on_step } }
  end,
  ["a policy that counts, defers and takes residuals"] = function()
    local policy = {
      on_gradients = function(bucket, state)
        if bucket:step() == 4 or bucket:step() == 6 then state.calls = (state.calls or 0) + 1 end
        bucket:reduce()
      end,
      on_weights = function(bucket)
        if bucket:step() == 2 or bucket:step() == 3 then
          bucket:defer(bucket:comm():allreduce(bucket:take_residual "gradients", "mean"))
        end
      end,
      on_step = function(run, state)
        run.log("calls", state.calls or 0)
      end,
    }
    return { policy = policy, hook = hooks.topk { ratio = 0.5 } }
  end,
  ["local SGD after a warm-up"] = function()
    return { policy = policies.local_sgd { warmup = 3, period = 2 }, hook = hooks.sign() }
  end,
  ["a policy that keeps its updates"] = function()
    return { policy = policies.masked_accumulation { period = 4 } }
  end,
}

local IS_TIME = { seconds = true, step_ms = true, sync_ms = true, exposed_sync_ms = true }

local function rows_in(out)
  local rows = {}
  for line in io.lines(out .. "/metrics.jsonl") do
    table.insert(rows, (json.decode(line)))
    for name in pairs(IS_TIME) do
      rows[#rows][name] = nil
    end
  end
  return rows
end

--- Returns this rank's weights and buffers, and rank 0's rows. With `stop`, the run is resumed from that step.
function guard_jobs.run(name, out, stop)
  local model
  for _, steps in ipairs(stop and { stop, 10 } or { 10 }) do
    ddprt.seed(1)
    model = nn.sequential { nn.linear(6, 8), nn.tanh(), nn.batch_norm1d(8), nn.linear(8, 3) }
    local job, before = guard_jobs.kinds[name]()
    job.model, job.data, job.steps, job.bucket_mb, job.out = model, batches(before), steps, 0.0001, out
    job.optimizer, job.seed, job.resume = job.optimizer or optim.sgd { lr = 0.1, momentum = 0.5 }, 1, stop ~= nil
    ddprt.train(job)
  end
  local module, found = require "ddprt.nn.module", {}
  for _, list in ipairs { module.parameters(model), module.buffers(model) } do
    for _, named in ipairs(list) do
      found[named.name] = require("ddprt.nn.value").data(named.value):totable()
    end
  end
  return { model = found, rows = require("ddprt.ffi.job").rank() == 0 and rows_in(out) or nil }
end

return guard_jobs

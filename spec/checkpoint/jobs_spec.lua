--- What a resume does with another job, a damaged checkpoint and a used folder. One rank, in this process.
local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local kit = require "spec.checkpoint.kit"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"

local hooks, nn, optim = ddprt.hooks, ddprt.nn, ddprt.optim

--- The folder of a run that has saved steps 2 and 4.
local function saved(keys)
  local out = process.folder()
  return out, select(2, runs.train(runs.job(keys), { out = out, steps = 4, checkpoint_every = 2 }))
end

local function resume(out, keys, options)
  options = options or {}
  options.out, options.resume = out, true
  local job = runs.job(keys)
  return select(2, runs.train(job, options)), job
end

local function hook_from(name, text)
  return dofile(process.file(name, text))
end

describe("a resume #cpu", function()
  local seed_before = require("ddprt.ffi.generator").seed
  teardown(function()
    require("ddprt.ffi.generator").seed = seed_before
  end)

  it("refuses a job that the state does not fit, by the difference, and changes nothing", function()
    local out = saved { hook = hooks.warmup(2, hooks.powersgd { rank = 2 }) }
    local files = { kit.list(out), process.read(out .. "/metrics.jsonl") }
    local wider = nn.sequential { nn.linear(12, 16), nn.relu(), nn.linear(16, 4) }
    for message, keys in pairs {
      ["the hook was warmup(2, powersgd{rank=2}), and is topk."] = { hook = hooks.topk },
      ["and is warmup(2, powersgd{rank=4})."] = { hook = hooks.warmup(2, hooks.powersgd { rank = 4 }) },
      ["the policy was every_step, and is local_sgd"] = { policy = ddprt.policies.local_sgd() },
      ["the optimizer was sgd, and is adam"] = { optimizer = optim.adam() },
      ["was sgd, and is sgd{sharded=true}"] = { optimizer = optim.sgd { lr = 0.1, sharded = true } },
      ["the model's '2.bias' was f32 [3], and is f32 [4]"] = { model = wider },
      ["bucket 1 held 2.bias, 2.weight, and holds 2.bias, 2.weight, 0.bias"] = { bucket_mb = 1 },
      ["bucket 2 held 0.bias, 0.weight, and holds 0.weight"] = { frozen = { "0.bias" } },
      ["the seed was 1, and is 2"] = { seed = 2 },
      ["the training data has changed (inputs"] = { data = { train = runs.data(8) } },
    } do
      keys.hook = keys.hook or hooks.warmup(2, hooks.powersgd { rank = 2 })
      kit.refuses({ "step-4", message, "--reset-state" }, resume, out, keys)
    end
    local same = { hook = hooks.warmup(2, hooks.powersgd { rank = 2, warmup = 0 }) }
    kit.refuses({ "past the end of this run, which has 3 steps" }, resume, out, same, { steps = 3 })
    assert.are.same(files, { kit.list(out), process.read(out .. "/metrics.jsonl") })
  end)

  it("tells of the changes that it can go on under", function()
    local said = resume(saved(), { batch_size = 8, optimizer = optim.sgd { lr = 0.2, momentum = 0.9 } })
    expect.mentions(said, "the batch_size was 4, and is 8", "the lr was 0.1, and is 0.2")
    local cosine = ddprt.schedules.cosine
    said = resume(saved { lr = cosine { lr = 0.1 } }, { lr = cosine { lr = 0.2 }, steps = 20 })
    expect.mentions(said, "the lr was cosine{lr=0.1}, and is cosine{lr=0.2}", "planned for 12 steps, and is for 20")
  end)

  it("knows a user's hook with other comments or in another file, and tells of edits", function()
    local text = "local RATE = 1\nreturn function(bucket)\n  bucket:buffer():mul(RATE)\nend"
    local out = saved { hook = hook_from("a.lua", text) }
    local function said_with(name, source)
      return (resume(out, { hook = hook_from(name, source) }, { steps = 4 }))
    end
    assert.is_nil(said_with("a.lua", "-- new\n" .. text:gsub("%)\n", ") -- why\n\n")):find "warning")
    assert.is_nil(said_with("b.lua", text):find "warning")
    expect.mentions(said_with("a.lua", (text:gsub("mul", "div"))), "the code of the hook")
    expect.mentions(said_with("a.lua", (text:gsub("1", "2"))), "the code of the hook")
    local function quoting(factor) -- two dashes in a string start no comment
      return text:gsub("mul%(RATE%)", 'mul(#"--" * ' .. factor .. ")") .. ""
    end
    local other = saved { hook = hook_from("a.lua", quoting(1)) }
    expect.mentions(resume(other, { hook = hook_from("a.lua", quoting(2)) }, { steps = 4 }), "the code of the hook")
    kit.refuses({ "the hook was <a.lua>, and is <b.lua>" }, said_with, "b.lua", (text:gsub("mul", "div")))
  end)

  it("takes an earlier version's record of a schedule for any schedule, but not for other options", function()
    local compare, saved_then = require("ddprt.resume.identity").compare, { text = "adam{lr=<ddprt>, eps=0.1}" }
    for text, verdict in pairs {
      ["adam{lr=warmup(3, cosine{lr=0.01}), eps=0.1}"] = "unknown",
      ["adam{lr=cosine{lr=0.01}, eps=0.2}"] = "other",
      ["adam{lr=0.01, eps=0.1}"] = "other",
    } do
      assert.are.equal(verdict, compare(saved_then, { text = text, source = "", values = "" }), text)
    end
  end)

  it("lets a user's policy gain functions, but for on_start", function()
    local function policy(name, more)
      return { policy = hook_from(name, ("return { on_step = function() end, %s = function() end }"):format(more)) }
    end
    local out = saved(policy("a.lua", "on_finish"))
    expect.mentions(resume(out, policy("a.lua", "on_weights"), { steps = 4 }), "the code of the policy")
    kit.refuses({ "on_start=<a.lua>" }, resume, out, policy("a.lua", "on_start"))
    kit.refuses({ "on_step=<b.lua>" }, resume, out, policy("b.lua", "on_weights"))
  end)

  it("refuses a function in a state at the first save", function()
    local hook = hook_from("a.lua", "return function(_, state) state.mine = { print } end")
    kit.refuses({ "step-2", "buckets[1].inner.gradients.state.mine[1] is a function" }, saved, { hook = hook })
  end)

  it("keeps the weights, the step and the position under --reset-state, and starts the policy", function()
    local out, seen = saved { hook = hooks.sign() }, {}
    local model = nn.sequential { nn.linear(12, 16), nn.relu(), nn.linear(16, 4) }
    local policy = {
      on_start = function(run)
        seen = { run.step, model[1].weight:tensor():totable() }
      end,
    }
    local said = resume(out, { model = model, policy = policy, bucket_mb = 1 }, { reset_state = true, steps = 5 })
    expect.mentions(said, "drops the state of the hook, the policy, the optimizer", "2.bias, 2.weight")
    assert.are.same({ 4, runs.saved(out, 4).model["0.weight"]:totable() }, seen)
    local tree = runs.saved(out, 5)
    assert.are.same({ 20, 1 }, { tree.data.samples, tree.buckets[1].inner.gradients.round })
    kit.refuses({ "none of this model's weights" }, resume, out, { model = nn.linear(12, 3) }, { reset_state = true })
  end)

  it("passes loudly over damage, cuts the metrics back, and stops if nothing is sound", function()
    local out, unbroken = saved(), runs.job()
    runs.train(unbroken)
    local function damage(step)
      local folder = ("%s/checkpoints/step-%d/"):format(out, step)
      local file = kit.manifest(folder).files[1]
      kit.flip(folder .. file.name, file.data_offset)
    end
    damage(4)
    process.write(out .. "/metrics.jsonl", process.read(out .. "/metrics.jsonl") .. '{"step":1')
    local said, job = resume(out)
    expect.mentions(said, "passing over the checkpoint of step 4", "resuming after step 2")
    assert.are.same(runs.bits(unbroken.model), runs.bits(job.model))
    assert.are.same({ 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 }, jobs.column(jobs.metrics(out), "step"))
    damage(2)
    damage(12)
    kit.refuses({ "no checkpoint in", "is sound" }, resume, out)
    assert.are.same({ "step-12", "step-2", "step-4" }, kit.list(out .. "/checkpoints"))
  end)

  it("takes a checkpoint whose files are gone for a damaged one, and not for none", function()
    local out = saved()
    local function purge(step)
      local folder = ("%s/checkpoints/step-%d/"):format(out, step)
      for _, name in ipairs(kit.list(folder)) do
        assert(os.remove(folder .. name))
      end
    end
    purge(4)
    expect.mentions(resume(out, {}, { steps = 4 }), "passing over the checkpoint of step 4", "resuming after step 2")
    purge(4)
    purge(2)
    kit.refuses({ "no checkpoint in", "is sound" }, resume, out)
    assert.are.equal(4, #jobs.metrics(out))
  end)

  it("does not start afresh over a finished run, or inside a run's checkpoints", function()
    local out = process.folder()
    runs.train(runs.job(), { out = out, steps = 3 })
    kit.refuses({ "a finished run that has no checkpoint" }, resume, out)
    assert.are.equal(3, #jobs.metrics(out))
    out = saved()
    for _, part in ipairs { "/checkpoints", "/checkpoints/step-4/" } do
      kit.refuses({ "give --out " .. out }, resume, out .. part)
    end
  end)

  it("finds the last good checkpoint of a run that has diverged", function()
    local out = process.folder()
    local function on_weights(bucket)
      if bucket:step() == 3 then bucket:weights():fill(0 / 0) end
    end
    local job = runs.job { policy = { on_weights = on_weights }, keep_checkpoints = 1, checkpoint_every = 2, steps = 6 }
    kit.refuses({ "diverged" }, runs.train, job, { out = out })
    assert.are.same({ "step-2", "step-4", "step-6" }, kit.list(out .. "/checkpoints"))
  end)

  it("warns that it records no trace, and not of steps that only lower a loss scale", function()
    expect.mentions(resume(saved(), {}, { record = 2 }), "does not go on with its trace")
    local summary, said = runs.train(runs.job { precision = "fp16", loss_scale = { initial = 2 ^ 24 } })
    assert.is_true(summary.skipped_steps > 0 and not said:find "inf or NaN", said)
    expect.mentions(select(2, runs.train(runs.job { precision = "fp16", loss_scale = 2 ^ 24 })), "inf or NaN")
  end)

  it("refuses a policy's endless value or NULL pointer", function()
    local deep = {}
    for _ = 1, 20000 do
      deep = { deep }
    end
    local function on_start(run)
      run.expect_same("deep", deep)
    end
    kit.refuses({ "is nested more than" }, saved, { policy = { on_start = on_start } })
    local function on_gradients(bucket)
      bucket:reduce(require("ffi").new "void *")
    end
    kit.refuses({ "reduce", "tensor" }, saved, { policy = { on_gradients = on_gradients } })
  end)

  it("leaves two trainers that take turns their own new generators", function()
    local drawn = {}
    local function on_step()
      table.insert(drawn, ddprt.generator("shared"):number())
    end
    local models, trainers = { nn.linear(1, 1), nn.linear(1, 1) }, {}
    for index, model in ipairs(models) do
      trainers[index] = ddprt.trainer { model = model, optimizer = optim.adam(), policy = { on_step = on_step } }
    end
    for index, trainer in ipairs(trainers) do
      trainer:step(function()
        return models[index](ddprt.zeros { 1, 1 }):sum()
      end)
    end
    trainers[1]:finish()
    trainers[2]:finish()
    assert.is_true(#drawn == 2 and drawn[1] ~= drawn[2])
  end)

  it("is needed in a folder with checkpoints, of which the newest three are kept", function()
    local out = process.folder()
    runs.train(runs.job(), { out = out, checkpoint_every = 2, steps = 9 })
    assert.are.same({ "step-6", "step-8", "step-9" }, kit.list(out .. "/checkpoints"))
    kit.refuses({ "up to step 9", "--resume" }, runs.train, runs.job(), { out = out })
    assert.are.equal(9, #jobs.metrics(out))
    kit.refuses({ "--resume needs --out" }, runs.train, runs.job { resume = true })
    kit.refuses({ "--checkpoint-every needs --out" }, runs.train, runs.job { checkpoint_every = 1 })
    kit.refuses({ "--reset-state needs --resume" }, runs.train, runs.job { out = out, reset_state = true })
  end)

  it("refuses bucket_mb beside bucket_of", function()
    kit.refuses({ "so bucket_mb would do nothing" }, runs.train, runs.job { bucket_of = string.len })
  end)

  it("leaves a run that its policy stopped, unless it is given another length", function()
    local policy = hook_from("p.lua", "return { on_step = function(run) if run.step == 3 then run.stop() end end }")
    local out = process.folder()
    resume(out, { policy = policy })
    expect.mentions(resume(out, { policy = policy }), "the policy stopped the run")
    assert.are.equal(3, #jobs.metrics(out))
    resume(out, { policy = policy }, { steps = 6 })
    assert.are.equal(6, #jobs.metrics(out))
  end)

  it("inside the second of three epochs sees the same samples, in three orders", function()
    local function seen_in(stops)
      local seen, out = {}, process.folder()
      local data = ddprt.data.dataset(ddprt.zeros { 8, 12 }, kit.counting { 8 })
      local function loss(output, labels)
        table.insert(seen, table.concat(labels:totable(), " "))
        return output:sum()
      end
      for index = 1, #stops + 1 do
        resume(out, { data = { train = data }, loss = loss, steps = false, epochs = 3 }, { steps = stops[index] })
      end
      return seen
    end
    local seen = seen_in { 3 }
    assert.are.same(seen_in {}, seen)
    assert.is_true(#seen == 6 and seen[1] ~= seen[3] and seen[3] ~= seen[5] and seen[1] ~= seen[5])
  end)

  it("gives a loop of the user's its state back, in place", function()
    local function loop(out, last)
      local model, noise = nn.linear(2, 1), ddprt.generator("per_rank", 3)
      local losses = {}
      local job = { model = model, optimizer = optim.adam(), seed = 1, out = out, resume = true }
      job.state = { noise = noise, losses = losses }
      local trainer = ddprt.trainer(job)
      for step in trainer:steps(last) do
        local x = noise:normal(ddprt.zeros { 4, 2 })
        losses[step] = trainer:step(function()
          return model(x):sum()
        end)
      end
      trainer:finish()
      return { losses, runs.bits(model) }
    end
    local out = process.folder()
    runs.quietly(loop, out, 3)
    local resumed = runs.quietly(loop, out, 7)
    assert.are.equal(7, #resumed[1])
    assert.are.same(resumed, (runs.quietly(loop, process.folder(), 7)))
    local job = { model = nn.linear(2, 1), optimizer = optim.adam(), out = process.folder(), checkpoint_every = 1 }
    local trainer = ddprt.trainer(job)
    kit.refuses({ "trainer:steps()" }, trainer.step, trainer, print)
  end)
end)

--- What training changes outside `state`. One rank, in this process, but for the last cases.
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local kit = require "spec.checkpoint.kit"
local process = require "spec.support.process"
local runs = require "spec.checkpoint.runs"

--- Runs the text of a file afresh, as a new process would. It returns keys of a job.
local function keys_of(text)
  rawset(_G, "declared", nil)
  return dofile(process.file("keys.lua", 'local ddprt = require "ddprt"\nlocal nn = ddprt.nn\n' .. text))
end

local function resume(out, text, steps, options)
  local job = runs.job(keys_of(text))
  options = options or {}
  options.out, options.resume, options.steps = out, true, steps
  return select(2, runs.train(job, options)), job
end

--- In each, the weights depend on what is kept.
local CASES = {
  ["a number, a tensor made late, and one that is set to nil"] = [[
    local calls, sums, first = 0, nil, 3
    return { hook = function(bucket)
      calls, sums = calls + 1, sums or ddprt.zeros(1)
      bucket:buffer():mul(1 + sums:add(1):item() / calls ^ 2 + (first or 0))
      first = nil
    end }]],
  ["tables at depth, behind a helper and inside a built-in"] = [[
    local deep = { a = { b = { c = { total = ddprt.zeros(1), list = {} } } } }
    local function scale()
      local c = deep.a.b.c
      table.insert(c.list, { c.total:add(1):item() })
      return 1 / (#c.list + c.list[math.ceil(#c.list / 2)][1])
    end
    return { hook = ddprt.hooks.warmup(1, function(bucket) bucket:buffer():mul(scale()) end) }]],
  ["a function that a built-in policy was given, and one that was added to it"] = [[
    local asked, steps = 0, 0
    local inner = ddprt.policies.phases {
      { ends = function() asked = asked + 1; return asked == 5 end },
      { hook = ddprt.hooks.sign() },
    }
    local policy = ddprt.policies.every_step()
    policy.on_start, policy.on_step, policy.on_gradients = inner.on_start, inner.on_step, inner.on_gradients
    function policy.on_weights(bucket) steps = steps + 1; bucket:weights():mul(1 - 0.1 / steps) end
    return { policy = policy }]],
  ["what an evaluation draws, though a run ends with an epoch"] = [[
    local noise, set = ddprt.generator("shared", 2), require("spec.checkpoint.runs").data()
    local model = nn.module { body = nn.linear(12, 3), forward = function(self, x)
      return self.body(x * noise:number())
    end }
    return { model = model, batch_size = 21, data = { train = set, test = set } }]],
  ["sharded tensors, beside a view that the trainer has retired"] = [[
    local model, early, late = nn.linear(12, 3), ddprt.sharded { 2 }, nil
    local part, retired = early:shards()[1].tensor, nn.parameter(ddprt.zeros(2))
    local view = retired:tensor():narrow(1, 0, 1)
    model.retired = retired
    return { model = model, hook = function(bucket)
      late = late or view and ddprt.sharded { 1 }
      part:add(1)
      bucket:buffer():div(early:gather():sum() + late:shards()[1].tensor:add(1):item())
    end }]],
  ["averages that are keyed by the parameters' tensors"] = [[
    local model, means = nn.linear(12, 3), {}
    for _, parameter in ipairs(nn.parameters(model)) do means[parameter.tensor] = parameter.tensor:fill(0.5):clone() end
    return { model = model, policy = { on_step = function()
      for weights, mean in pairs(means) do weights:add(mean:mul(0.5):add(weights), 0.01) end
    end } }]],
  ["what a declared hook's make keeps, and its options"] = [[
    return { hook = ddprt.hooks.warmup(1, ddprt.hook {
      name = "fading",
      options = { rate = { default = 0.9, help = "of the fading" } },
      make = function(options)
        local calls = 0
        return function(bucket)
          calls, options.rate = calls + 1, options.rate * 0.99
          bucket:buffer():mul(options.rate ^ calls)
        end
      end,
    } { rate = 0.95 }) }]],
  ["a global"] = [[
    declared = 1
    return { lr = function() declared = declared + 1; return 1 / declared end }]],
  ["objects of a class, made early and late"] = [[
    local Mean = {}
    Mean.__index = Mean
    function Mean:add(x) self.value = 0.5 * self.value + x; return self.value end
    local early, late = setmetatable({ value = 0 }, Mean), nil
    return { policy = { on_weights = function(bucket)
      late = late or setmetatable({ value = 1 }, Mean)
      bucket:weights():mul(1 - 0.01 * late:add(early:add(1)))
    end } }]],
  ["a choice between functions, and the run and its buckets from on_start"] = [[
    local function slow() return 0.9 end
    local function fast() return 0.99 end
    local rate, kept, counts = slow, nil, {}
    return { policy = {
      on_start = function(run) kept = run; for _, bucket in ipairs(run.buckets) do counts[bucket] = 0 end end,
      on_step = function(run)
        for _, bucket in ipairs(run.buckets) do
          counts[bucket] = counts[bucket] + 1
          bucket:weights():mul(rate() ^ (counts[bucket] / kept.step ^ 2))
        end
        rate = fast
      end,
    } }]],
  ["a table, a tensor and a generator that a state has too"] = [[
    local counts, total, noise, own = { n = 0 }, ddprt.zeros(2), ddprt.generator("shared", 5), nil
    return { hook = function(bucket, state)
      state.counts, state.part = state.counts or counts, state.part or total:narrow(1, 0, 1)
      state.noise, own = state.noise or noise, own or state
      state.counts.n, own.calls = state.counts.n + 1, (own.calls or 0) + 1
      state.part:add(noise:number())
      bucket:buffer():mul(state.noise:number() + total:sum() / counts.n + 1 / (state.calls or 1))
    end }]],
  ["a view of the weights"] = [[
    local views = {}
    return { hook = function(bucket)
      views[bucket:index()] = views[bucket:index()] or bucket:weights()
      bucket:buffer():add(views[bucket:index()], 0.1)
    end }]],
  ["a module's field, its generator, and a loss's teacher that follows it"] = [[
    local noise, teacher = ddprt.generator("per_rank", 2), nn.linear(3, 3)
    local model = nn.module { body = nn.linear(12, 3), calls = 0, forward = function(self, x)
      self.calls = self.calls + 1
      return self.body(x + noise:normal(ddprt.zeros(x:shape()), 0, 1 / self.calls))
    end }
    return { model = model, loss = function(output, labels)
      local weights = teacher.weight:tensor():mul(0.9):add(model.body.bias:tensor():sum())
      return nn.cross_entropy(output * weights:norm(), labels)
    end }]],
  ["an optimizer's momentum, and a data function's cursor"] = [[
    local moments, cursor, all = {}, 0, ddprt.generator("shared", 3):normal(ddprt.zeros { 60, 12 })
    return {
      lr = 0.1,
      optimizer = function(bucket)
        moments[bucket:index()] = (moments[bucket:index()] or ddprt.zeros_like(bucket:buffer())):add(bucket:buffer())
        bucket:weights():sub(moments[bucket:index()], 0.01)
      end,
      data = function()
        cursor = cursor + 4
        return all:narrow(1, cursor, 4), ddprt.tensor({ 0, 1, 2, 0 }, { dtype = "i32" })
      end,
    }]],
  ["a transform's count, and math.random"] = [[
    math.randomseed(4)
    local calls, x = 0, ddprt.generator("shared", 3):normal(ddprt.zeros { 16, 12 })
    local function transform(inputs)
      calls = calls + 1
      return inputs:add(math.random() / calls)
    end
    return { data = ddprt.data.dataset(x, ddprt.zeros(16, { dtype = "i32" }), { transform = transform }) }]],
}

describe("a resume #cpu", function()
  local seed_before = require("ddprt.ffi.generator").seed
  teardown(function()
    require("ddprt.ffi.generator").seed = seed_before
    rawset(_G, "declared", nil)
  end)

  for name, text in pairs(CASES) do
    it("restores " .. name, function()
      local unbroken, out = runs.job(keys_of(text)), process.folder()
      runs.train(unbroken)
      local job
      for _, steps in ipairs { 3, 3, 7, 12 } do
        local said
        said, job = resume(out, text, steps)
        assert.is_nil(said:find "warning", said)
      end
      assert.are.same(runs.bits(unbroken.model), runs.bits(job.model))
    end)
  end

  it("gives an edited setting its new value, beside what training changed, and saves no constant", function()
    local text = [[
      local settings, large = { rate = %s, calls = 0 }, ddprt.zeros(2 ^ 21):fill(%s)
      local part
      return { lr = function()
        settings.calls, part = settings.calls + 1, large:narrow(1, 0, 1)
        return settings.rate * settings.calls * part:item()
      end }]]
    local out = process.folder()
    resume(out, text:format(0.25, 1), 2)
    resume(out, text:format(0.5, 2), 4)
    resume(out, text:format(0.125, 1), 5)
    -- A run's start asks for the first rate once more.
    assert.are.same({ 0.5, 0.75, 4, 5, 0.75 }, jobs.column(jobs.metrics(out), "lr"))
    assert.is_true(kit.manifest(out .. "/checkpoints/step-5").files[1].nbytes < 2 ^ 16)
  end)

  it("names what it cannot hold, at the first save and at the resume", function()
    local text = [[
      local count, made = coroutine.wrap(function() while true do coroutine.yield() end end), {}
      local counts, log, lines = require("ffi").new "int[2]", io.open(%q, "w"), io.open "README.md"
      local model = nn.module { body = nn.linear(12, 3), forward = function(self, x)
        self.last = self.body(x)
        return self.last
      end }
      return { model = model, checkpoint_every = 1, hook = function()
        count()
        lines:read()
        log:write "a log is no state"
        made.inner, counts[0] = made.inner or { function() end }, counts[0] + 1
      end }]]
    text = text:format(process.folder() .. "/log")
    local out = process.folder()
    local names =
      { "hook.count", "hook.made.inner (a new function)", "hook.counts (cdata)", "hook.lines", "model.last" }
    local said = resume(out, text, 3)
    expect.mentions(said, "a checkpoint cannot hold", unpack(names))
    assert.are.equal(1, select(2, said:gsub("warning", "")), said)
    expect.mentions(resume(out, text, 3), "this may not be the same run", unpack(names))
  end)

  it("names what changes from turn to turn in the forward function of a user's loop, and nothing else", function()
    local loop = keys_of [[return function(out, last)
      local model, noise, state = nn.linear(1, 1), ddprt.generator "per_rank", { seen = 0 }
      local calls, shared, total, unchanged = 0, 0, ddprt.zeros(1), ddprt.zeros(1)
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.adam(), state = state, out = out,
        resume = true, hook = function() shared = shared + 1 end }
      for step in trainer:steps(last) do
        local x, output = ddprt.zeros { 1, 1 }, nil
        trainer:step(function()
          calls, state.seen = calls + 1, state.seen + 1
          output = model(x:add(total:add(step)):add(unchanged):add(shared + noise:number()))
          return output:sum()
        end)
      end
      trainer:finish()
    end]]
    local out, advice = process.folder(), "(the loop's own; keep it in the job's `state` if later steps depend on it)"
    local names = ("hold step.calls %s, step.total %s"):format(advice, advice)
    expect.mentions(select(2, runs.quietly(loop, out, 3)), "a checkpoint cannot " .. names .. ", so")
    expect.mentions(select(2, runs.quietly(loop, out, 3)), "the checkpoint could not " .. names .. "\n")
  end)

  it("names what an edit has removed, refuses another shape, and drops all under --reset-state", function()
    local text = "local %s, t = 0, ddprt.zeros(%d)\nreturn { lr = function() %s = %s + 1; t:add(1); return %s end }"
    local function with(name, size)
      return text:format(name, size, name, name, name .. " / 1024")
    end
    local out = process.folder()
    resume(out, with("calls", 1), 2)
    expect.mentions(resume(out, with("count", 1), 2), "training had changed lr.calls, which this job does not have")
    kit.refuses({ "lr.t", "f32 [1] in the checkpoint, but f32 [2] here" }, resume, out, with("calls", 2), 3)
    expect.mentions(resume(out, with("calls", 2), 3, { reset_state = true }), "and the upvalues")
    assert.are.equal(2 / 1024, jobs.metrics(out)[3].lr)
  end)
end)

local LOOP = [[
local model, noise = ddprt.nn.linear(1, 1), ddprt.generator "per_rank"
local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0.1 }, seed = 3 }
local late, offset = ddprt.generator("shared", 1), math.random()
offset = offset + late:number()
for _ in trainer:steps(ddprt.args.last) do
  local x = noise:normal(ddprt.zeros { 4, 1 }):add(offset + late:number() + math.random())
  trainer:step(function() return model(x):mean() end)
end
trainer:finish()
]]

local OWN = [[
local job, rank = dofile %q, ddprt.world().rank
local calls, mine, total = 0, nil, ddprt.zeros(1)
function job.hook(bucket)
  if bucket:step() == 3 then print(("%%d %%d %%g %%.17g"):format(calls, mine, total:item(), math.random())) end
  calls, mine = calls + 1, 10 + rank
  total:add(rank)
  bucket:comm():allreduce(bucket:buffer(), "mean")
end
return job
]]

describe("a resume on ranks #cpu", function()
  local function run(...)
    return process.expect_success(process.ddprt { ... })
  end

  it("restores math.random and the generators of a loop of the user's", function()
    local script, unbroken, out = process.file("loop.lua", LOOP), process.folder(), process.folder()
    run("run", script, "-n", 2, "--out", unbroken, "--set", "last=6")
    for last = 2, 6, 2 do
      run("run", script, "-n", 2, "--out", out, "--set", "last=" .. last, "--resume")
    end
    assert.are.equal(process.read(unbroken .. "/model.safetensors"), process.read(out .. "/model.safetensors"))
  end)

  it("goes on from the upvalues of a file that --watch has reloaded, with its newest settings", function()
    local text = [[local calls, SCALE = 0, %d
      return function() calls = calls + 1; declared = calls * SCALE end]]
    local hook, out = process.file("hook.lua", text:format(1)), process.folder()
    local job = ([[
      local job = dofile %q
      declared, job.steps = 0, 1e6
      job.policy = { on_step = function(run)
        if run.step == 2 then io.open(%q, "w"):write(%q); collectgarbage() end
        if declared == -3 then run.stop() end
      end }
      function job.after() print(declared) end
      return job]]):format(jobs.small(), hook, text:format(-1))
    local words = { "train", process.file("job.lua", job), "--hook", hook, "--out", out, "--resume" }
    local calls = -tonumber(process.expect_success(process.ddprt(words, { flags = { "--watch" } })).stdout)
    process.write(hook, text:format(10))
    local result = process.expect_success(process.ddprt(words, { flags = { "--steps", #jobs.metrics(out) + 1 } }))
    assert.are.equal(10 * (calls + 1), tonumber(result.stdout))
    assert.is_nil(result.stderr:find "dropped", result.stderr)
  end)

  it("merges upvalues for another rank count, and names those that it takes from one rank", function()
    local job, out = process.file("own.lua", OWN:format(jobs.small())), process.folder()
    run("train", job, "-n", 2, "--out", out, "--resume", "--steps", 2)
    local result, draws = run("train", job, "-n", 3, "--out", out, "--resume", "--steps", 3), {}
    expect.mentions(result.stderr, "hook.mine differed between the ranks that saved")
    for draw in result.stdout:gmatch "2 10 1 (%S+)" do
      draws[draw] = true
    end
    assert.are.equal(3, #require("ddprt.base.check").sorted_keys(draws), result.stdout)
  end)
end)

local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

devices.describe("the policy interface", function(device)
  it("calls each function in its place, with one state for the run and one for each bucket", function()
    local calls = process.ranks(2, function(ddprt)
      local calls, nn = {}, ddprt.nn
      local function note(name)
        return function(subject, state)
          state.count = (state.count or 0) + 1
          if name == "gradients" then subject:state().count = (subject:state().count or 0) + 1 end
          local of_bucket = name == "gradients" or name == "weights"
          table.insert(
            calls,
            ("%s %d"):format(name, state.count)
              .. (of_bucket and (" b%d:%d"):format(subject:index(), subject:state().count) or "")
          )
        end
      end
      local model = nn.sequential { nn.linear(2, 2, { bias = false }), nn.linear(2, 2, { bias = false }) }
      local trainer = ddprt.trainer {
        model = model,
        lr = 1,
        bucket_mb = 1e-6,
        optimizer = function(bucket)
          table.insert(calls, "optimizer " .. bucket:names()[1])
        end,
        policy = {
          on_start = note "start",
          on_gradients = note "gradients",
          on_weights = note "weights",
          on_step = note "step",
          on_finish = note "finish",
        },
      }
      for _ = 1, 2 do
        trainer:step(function()
          return model(ddprt.zeros { 1, 2 }):sum()
        end)
      end
      trainer:finish()
      return table.concat(calls, ", ")
    end, device)[2]
    local wanted = "start 1, gradients 2 b1:1, gradients 3 b2:1, optimizer 1.weight, optimizer 0.weight, "
      .. "weights 4 b1:1, weights 5 b2:1, step 6, gradients 7 b1:2, gradients 8 b2:2, optimizer 1.weight, "
      .. "optimizer 0.weight, weights 9 b1:2, weights 10 b2:2, step 11, finish 12"
    assert.are.equal(wanted, calls)
  end)

  it("runs local SGD with no collective between averagings, and averages what differs at the end", function()
    local results = process.ranks(2, function(ddprt, world)
      local model = ddprt.nn.module { w = ddprt.nn.parameter(ddprt.zeros(2)), forward = function() end }
      local trainer = ddprt.trainer {
        model = model,
        optimizer = ddprt.optim.sgd { lr = 1 },
        policy = {
          on_gradients = function() end,
          on_weights = function(bucket)
            if bucket:step() % 8 == 0 then bucket:comm():allreduce(bucket:weights(), "mean") end
          end,
        },
      }
      local talked = {}
      for step = 1, 19 do
        local _, before = require "spec.support.traffic"()
        trainer:step(function()
          return model.w:sum() * (1 + 2 * world.rank)
        end)
        if select(2, require "spec.support.traffic"()) > before then table.insert(talked, step) end
      end
      local apart = model.w:tensor():max()
      trainer:finish()
      return { talked, apart, model.w:tensor():max() }
    end, device)
    -- A GPU's record of a step is sent during the next, where nothing waits for it.
    local talked = device == devices.cpu and { 8, 16 } or { 8, 9, 16, 17 }
    assert.are.same({ { talked, -35, -38 }, { talked, -41, -38 } }, results)
  end)
end)

describe("a policy", function()
  it("stops every rank at one step when only one asks, whether or not they meet", function()
    local stop = "on_step = function(run) if run.step == 5 and run.comm.rank == 1 then run.stop() end end"
    local meeting = process.summary { "train", "-n", 3, jobs.small(("steps = 500, policy = { %s }"):format(stop)) }
    assert.are.equal(6, meeting.steps)
    local apart = jobs.small(("steps = 500, policy = { on_gradients = function() end, %s }"):format(stop))
    assert.are.equal(100, process.summary({ "train", "-n", 3, apart }).steps)
  end)

  it("adds what it logs to the metrics, as text", function()
    local out = process.folder()
    local policy =
      [[return { on_step = function(run) run.log("twice", 2 * run.step) run:log('say "x"', "a\nb\27[2J") end }]]
    local result =
      process.ddprt { "train", jobs.small(), "--out", out, "--steps", 3, "--policy", process.file("p.lua", policy) }
    assert.are.same({ 2, 4, 6 }, jobs.column(jobs.metrics(out), "twice"))
    assert.are.equal("a\nb\27[2J", jobs.metrics(out)[1]['say "x"'])
    expect.mentions(result.stderr, "twice 2")
    assert.is_nil(result.stderr:find "\27")
  end)
end)

describe("backward", function()
  --- Rank 1 comes to its hook only once rank 0's backward has filled the last bucket, so a blocking hook would hang.
  it("goes on while a hook waits for its collective", function()
    local marker = process.folder() .. "/filled"
    local results = process.ranks(2, function(ddprt, world, path)
      local nn, tape = ddprt.nn, require "ddprt.nn.tape"
      local function announce(x)
        return tape.record(x:tensor():clone(), { x }, function(gradient)
          if world.rank == 0 then io.open(path, "w"):close() end
          tape.add_gradient(x, gradient)
        end)
      end
      local model = nn.sequential { nn.linear(2, 2), announce, nn.linear(2, 2) }
      local trainer = ddprt.trainer {
        model = model,
        optimizer = ddprt.optim.sgd { lr = 1 },
        bucket_mb = 1e-6,
        hook = function(bucket)
          while world.rank == 1 and not io.open(path) do
            os.execute "sleep 0.01"
          end
          bucket:comm():allreduce(bucket:buffer(), "mean")
        end,
      }
      trainer:step(function()
        return model(ddprt.tensor { { world.rank, 1 } }):sum()
      end)
      return model[1].weight:tensor():totable()
    end, { argument = marker, flags = { "--timeout", 20 } })
    assert.are.same(results[1], results[2])
  end)

  it("lays buckets out in reverse, closed by the parameter that fills them, or as bucket_of says", function()
    local layouts = process.ranks(1, function(ddprt)
      local function layout(sizes, keys)
        local model, lists = { forward = function() end }, {}
        for index, size in ipairs(sizes) do
          model[index] = ddprt.nn.parameter(ddprt.zeros(size))
        end
        keys.model, keys.optimizer = ddprt.nn.module(model), ddprt.optim.sgd { lr = 1 }
        for index, bucket in ipairs(ddprt.trainer(keys).run.buckets) do
          lists[index] = table.concat(bucket:names(), " ")
        end
        return lists
      end
      local function parity(name)
        return tonumber(name) % 2
      end
      return {
        layout({ 50, 500, 600, 24, 1000 }, { bucket_mb = 2 ^ -8 }),
        layout({ 2 ^ 18, 2 ^ 18, 1, 2 ^ 18 - 1 }, {}),
        layout({ 1, 1, 1, 1, 1 }, { bucket_of = parity }),
      }
    end)[1]
    assert.are.same({ { "4 3", "2 1", "0" }, { "3 2", "1 0" }, { "4 2 0", "3 1" } }, layouts)
  end)
end)

it("a script that catches a run's error is not later taken for stuck #cpu", function()
  local script = process.file(
    "sweep.lua",
    [[local function fail() error "on purpose" end
    for _, part in ipairs { "hook", "optimizer", "on_start", "on_gradients", "on_weights", "on_step", "on_finish" } do
      local model = ddprt.nn.linear(1, 1)
      local job = { model = model, lr = 1, optimizer = function() end, policy = {} }
      local owner = part:find "^on_" and job.policy or job
      owner[part] = fail
      local ok, problem = pcall(function()
        local trainer = ddprt.trainer(job)
        trainer:step(function() return model(ddprt.zeros { 1, 1 }):sum() end)
        trainer:finish()
      end)
      assert(not ok and problem:find "on purpose", problem)
    end
    os.execute "sleep 2.5"]]
  )
  process.expect_success(process.ddprt { "run", "--timeout", "1", script })
end)

local devices = require "spec.support.devices"
local failing = require "spec.comm.failing"
local process = require "spec.support.process"

-- Two buckets. The hook's own lines are 3 to 5, and the policy prints each step whose weights the host has seen.
local JOB = [[local function hook(bucket) local comm, x, step = bucket:comm(), bucket:buffer(), bucket:round()
  if rank == %d and step == 5 and bucket:index() == %d then %s
  else comm:allreduce(x, "mean") end
end
local inputs = ddprt.generator("shared", 7):normal(zeros { 96, 4 })
ddprt.train {
  model = ddprt.nn.sequential { ddprt.nn.linear(4, 40), ddprt.nn.linear(40, 3) },
  data = ddprt.data.dataset(inputs, zeros({ 96 }, { dtype = "i32" })),
  optimizer = ddprt.optim.sgd { lr = 0.1 }, steps = 7, batch_size = 2, bucket_mb = 0.0004, hook = hook,
  policy = { on_step = function(run)
    assert(#run.buckets == 2 and run.buckets[1]:weights():norm() > 0)
    io.write(run.step); io.flush()
  end },
}]]

describe("a collective that repeats the last step's #emulated", function()
  it("is queued before the other ranks come to it, and suspends no hook", function()
    local seen = process.ranks(2, function(ddprt, world, folder)
      local task, suspensions, was_passed = require "ddprt.ffi.task", {}, false
      local pause = task.pause
      local function hook(bucket)
        local is_steady, deadline = bucket:round() == 4, ddprt.seconds() + 30
        while is_steady and world.rank == 1 and not was_passed and ddprt.seconds() < deadline do
          was_passed = io.open(folder .. "/passed") ~= nil or not os.execute "sleep 0.02"
        end
        suspensions[bucket:round()] = 0
        task.pause = function(value)
          suspensions[bucket:round()] = suspensions[bucket:round()] + 1
          return pause(value)
        end
        bucket:comm():allreduce(bucket:buffer(), "mean")
        bucket:comm():with_wire("f16"):allreduce(bucket:buffer(), "mean")
        bucket:comm():allgather(bucket:buffer(), { equal = true })
        task.pause = pause
        if is_steady and world.rank == 0 then io.open(folder .. "/passed", "w"):close() end
      end
      local samples = ddprt.zeros({ 32, 4 }):fill(1)
      ddprt.train {
        model = ddprt.nn.linear(4, 3),
        data = ddprt.data.dataset(samples, ddprt.zeros({ 32 }, { dtype = "i32" })),
        optimizer = ddprt.optim.sgd { lr = 0.1 },
        hook = hook,
        steps = 5,
        batch_size = 2,
      }
      return { was_passed, unpack(suspensions, 3) }
    end, devices.with(devices.emulated, { argument = process.folder() }))
    assert.are.same({ { false, 0, 0, 0 }, { true, 0, 0, 0 } }, seen)
  end)

  local USUAL = "is at allreduce (mean) of %d f32 on cuda at job.lua:4 (step 5, bucket %d)"
  local FIRST, LAST = USUAL:format(123, 1), USUAL:format(200, 2)
  for _, case in ipairs {
    {
      "of another size",
      { 2, 1, 1, 'comm:allreduce(x:narrow(1, 0, 7), "mean")' },
      { "rank 0: " .. FIRST, "rank 1: is at allreduce (mean) of 7 f32 on cuda at job.lua:3 (step 5, bucket 1)" },
    },
    {
      "of another operation",
      { 3, 0, 2, 'comm:allreduce(x, "sum")' },
      { "ranks 1-2: " .. LAST, "rank 0: is at allreduce (sum) of 200 f32 on cuda at job.lua:3 (step 5, bucket 2)" },
    },
    { "that skips it", { 2, 1, 1, "return" }, { "rank 0: " .. FIRST, "rank 1: " .. LAST } },
    { "that skips the last", { 2, 1, 2, "return" }, { "rank 0: " .. LAST, "rank 1: is at the non-finite check" } },
    {
      "on the host",
      { 2, 1, 2, 'comm:allreduce(x:to "cpu", "mean")' },
      { "rank 0: " .. LAST, "rank 1: is at allreduce (mean) of 200 f32 at job.lua:3" },
    },
  } do
    it(("meets no call %s: both are named, and no rank sees the step's weights"):format(case[1]), function()
      local ranks = case[2][1]
      local result =
        failing.run(ranks, JOB:format(unpack(case[2], 2)), { "the ranks disagree", unpack(case[3]) }, devices.emulated)
      assert.are.same({ ranks, false }, { select(2, result.stdout:gsub("4", "")), result.stdout:find "5" ~= nil })
      assert.is_nil(result.stderr:find "NCCL", result.stderr) -- the emulation complains when unlike calls meet
    end)
  end

  it("is named by the watchdog if another rank never comes", function()
    local parts = { "no progress", "allreduce (mean) of 123 f32 on cuda at job.lua:4 (step 5", "rank 1: is still in" }
    local options = devices.with(devices.emulated, { flags = { "--timeout", 3 } })
    local stdout = failing.run(2, JOB:format(1, 1, "while true do ffi.C.usleep(1e5) end"), parts, options).stdout
    assert.is_nil(stdout:find "5")
  end)
end)

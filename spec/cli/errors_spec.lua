local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

describe("a mistake in a job", function()
  for _, case in ipairs {
    { "a syntax error", "epochs = = 3", "unexpected symbol" },
    { "a misspelt key", "epocs = 3", "there is no option 'epocs'; did you mean 'epochs'?" },
    { "a fractional length", "steps = 2.5", "steps must be a whole number of 1 or more, not 2.5" },
    { "a misspelt option", "hook = ddprt.hooks.powersgd { rnak = 2 }", "did you mean 'rank'?" },
    { "a misspelt hook", "hook = ddprt.hooks.powersdg {}", "did you mean 'powersgd'?" },
    { "a policy for a hook", "hook = ddprt.policies.every_step", "every_step is a policy" },
    { "a misspelt policy function", "policy = { on_gradient = function() end }", "did you mean 'on_gradients'?" },
    { "a layer of the wrong size", "model = nn.sequential { nn.linear(13, 3) }", "nn.linear(13, 3) needs", "[8, 12]" },
    { "a layer that is not called", "model = nn.sequential { nn.relu }", "call it, as in nn.relu()" },
    {
      "a batch larger than the data",
      "batch_size = 150 * ddprt.world().size",
      "600 samples (2 ranks of batch_size 300)",
    },
    { "missing data", "data = ddprt.data.fashion_mnist { folder = '/no/such' }", "/no/such", "dataset-fashion-mnist" },
    { "a loss that is not one number", "loss = function(output) return output end", "the loss must be", "[8, 3]" },
    { "a schedule that returns nothing", "lr = function() end", "at step 1 it returned nil" },
    { "no learning rate", "optimizer = function() end", "there is no learning rate" },
    { "a hook of the wrong shape", "hook = function(b) b:buffer():add(ddprt.zeros(7)) end", "add: ", "shape [7]" },
    { "a wrong dtype", "hook = function(b) b:set_buffer(b:buffer():to 'i32') end", "not i32" },
    { "an index out of range", "hook = function(b) b:buffer():narrow(1, 5000, 1) end", "offset 5000" },
    { "a tail call", "hook = function(b) return b:comm():allreduce(b:buffer(), 'avg') end", "not 'avg'" },
    {
      "a tensor in brackets",
      "hook = function(b) print(b:buffer()[1]) end",
      "cannot be indexed with []: use t:narrow",
    },
    {
      "a tail call in a transform",
      "data = ddprt.data.dataset(inputs, labels, { transform = function(x) return x:view(7) end })",
      "view: ",
    },
    { "a tail call in a schedule", "lr = function() return labels:item() end", "item" },
    { "a dot for a colon", "hook = function(b) b.buffer() end", "with a colon" },
    { "a misspelt method", "hook = function(b) b:bufer() end", "did you mean 'buffer'?" },
    { "an error that is a table", "hook = function() error { message = 'custom' } end", "custom" },
    { "a change to an activation", "loss = function(output) output:tensor():mul(2) end", "read-only" },
    {
      "a parameter outside the model",
      "loss = function(output) return nn.linear(3, 1)(output):sum() end",
      "never be trained",
    },
  } do
    it("names the cause, the ranks and the line of " .. case[1], function()
      local job = jobs.small(case[2])
      local result = process.ddprt { "train", "-n", 2, job }
      expect.failure(result, ("ranks 0-1: %s:%d: "):format(job, jobs.KEYS_LINE), unpack(case, 3))
    end)
  end

  it("names the one rank whose hook raises, and the hook's own file and line", function()
    local source =
      "return function(bucket)\n  if bucket:step() == 3 and bucket:comm().rank == 1 then\n  local x = nil + 1 end\n"
    local hook = process.file("bad.lua", source .. "  bucket:comm():allreduce(bucket:buffer(), 'mean')\nend\n")
    expect.failure(
      process.ddprt { "train", "-n", 3, jobs.small(), "--hook", hook },
      "rank 1: " .. hook .. ":3: attempt to"
    )
  end)

  it("names both ranks when one skips a collective", function()
    local source =
      "return function(b)\n  if b:step() ~= 2 or b:comm().rank == 0 then b:comm():allreduce(b:buffer(), 'mean') end end"
    local hook = process.file("skips.lua", source)
    local result = process.ddprt { "train", "-n", 2, jobs.small(), "--hook", hook }
    expect.failure(
      result,
      "disagree",
      "rank 0: ",
      "allreduce (mean) of 643 f32",
      hook .. ":2 (step 2, bucket 1)",
      "rank 1: is at the non-finite check (step 2)"
    )
  end)

  it("names the hook that never returns, on one rank too", function()
    local hook = process.file("spins.lua", "\nreturn function()\n  while true do end\nend\n")
    local result = process.ddprt({ "train", jobs.small(), "--hook", hook, "--timeout", 0.5 }, { deadline = 20 })
    expect.failure(result, "no progress for 0.5 seconds", "the hook at " .. hook .. ":2 (step 1, bucket 1)")
  end)

  it("refuses ranks whose models or settings differ, at the start", function()
    local extra = jobs.small "model = nn.sequential { nn.linear(12, 3, { bias = ddprt.world().rank == 1 }) }"
    expect.failure(
      process.ddprt { "train", "-n", 2, extra },
      "rank 1: ",
      "'0.bias' of shape [3]",
      "where rank 0 has '0.weight'"
    )
    expect.failure(
      process.ddprt { "train", "-n", 2, jobs.small "seed = ddprt.world().rank" },
      "the seed 1 where rank 0 has the seed 0"
    )
  end)

  it("names a label that the model has no class for", function()
    local job = jobs.small "model = nn.sequential { nn.linear(12, 2) }"
    expect.failure(process.ddprt { "train", job }, job .. ":", "label 2 is out of range: the model has 2 classes")
  end)
end)

describe("a mistake on the command line", function()
  local job = jobs.small()
  local misspelt = process.file("h.lua", "local hooks = ddprt.hooks\n\nreturn hooks.powersgd { rnak = 2 }\n")
  for _, case in ipairs {
    { { "trian", job }, "unknown command 'trian'", "train" },
    { { "train", job, "--hok", "noop" }, "--hok", "--hook" },
    { { "train", job, "--hook", "topk{ratio=0.1,", "x=1}", "-n", 2 }, "single quotes", "'x=1}' is left over" },
    { { "compare", job, "--method", "diloco", "demo" }, "'demo' is left over after 'diloco'" },
    { { "compare", job, "--sweep", "lr=1e-3,", "3e-3" }, "empty value", "leave out the one before '3e-3'" },
    { { "compare", job, "--sweep", "lr=1e-3", "3e-3" }, "Join its values with a comma" },
    { { "report", "runs", "--network", "1gbit,", "50ms" }, "leave out the one before '50ms'" },
    { { "train", job, "--sweep", "lr=1,2" }, "'--sweep'\nIt is an option of `ddprt compare`.\nSee" },
    { { "compare", job, "--lr", "0.1" }, "unknown option '--lr'", "--set lr=" },
    { { "train", job, "-n", "0" }, "-n must be a whole number from 1" },
    { { "train", job, "--steps", "ten" }, "--steps must be a whole number of 1 or more, not 'ten'" },
    { { "train", job, "--set", "lr" }, "NAME=VALUE" },
    { { "train", job, "--record", "2" }, "--record needs --out" },
    { { "train", job, "--out", job }, "cannot make the folder " .. job },
    { { "train", "-n", 2, "nothing.lua" }, "cannot read nothing.lua: No such file" },
    { { "train", "examples" }, "it is a folder" },
    { { "train", process.file("empty.lua", "") }, "returns no job" },
    { { "train", job, "--hook", "powersdg" }, "did you mean 'powersgd'?" },
    { { "train", job, "--hook", "powersgd{rank=0}" }, "--hook 'powersgd{rank=0}'", "rank must be" },
    { { "train", job, "--hook", "powersgd{" }, "neither a .lua file nor an expression" },
    { { "train", job, "--hook", misspelt }, misspelt .. ":3: powersgd: there is no option 'rnak'" },
    { { "train", job, "--hook", process.file("nil.lua", "local x") }, "nil.lua", "must be a function" },
    { { "bench", "--shapes", "resnet" }, "did you mean 'resnet18'?" },
  } do
    it("says " .. case[#case]:gsub("/tmp/%S+", "..."), function()
      expect.failure(process.ddprt(case[1]), unpack(case, 2))
    end)
  end
end)

local expect = require "spec.support.expect"
local hosts = require "spec.support.hosts"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Defines a trainer on `keys`, and `edit`, which has rank 0 save files and then steps until the metrics tell of it.
local PRELUDE = [[
local ffi = require "ffi"
ffi.cdef "int usleep(unsigned);"
local world, model = ddprt.world(), ddprt.nn.linear(64, 64)
local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 0.01 }, out = "out", %s }
local noise, metrics = ddprt.generator "per_rank", world.rank == 0 and io.open "out/metrics.jsonl"
local function step()
  trainer:step(function() return model(noise:normal(ddprt.zeros { 2, 64 })):mean() end)
end
local function save(path, text)
  local file = assert(io.open(path, "w"))
  file:write(text)
  file:close()
end
local function edit(action)
  if metrics then action() end
  repeat
    step()
    ffi.C.usleep(2000)
  until trainer.run.agree(metrics and metrics:read("*a"):find '"reload' and 1 or 0) == 1
end
]]

local function script(keys, body)
  return process.file("loop.lua", PRELUDE:format(keys) .. body .. "\nstep() trainer:finish()")
end

--- A hook that counts its calls in its state, and logs the ranks' sum of its version.
local HOOK = [[
return function(bucket, state)
  state.calls = (state.calls or 0) + 1
  bucket:comm():allreduce(bucket:buffer(), "mean")
  bucket:log("calls", state.calls)
  bucket:log("versions", bucket:comm():allreduce(ddprt.tensor { %s }, "sum"):item())
end
]]

--- What each reload did, and the value of `name` from then on. Raises if that changes at any other step.
local function history(lines, name)
  local events = {}
  for index = 2, #lines do
    local line = lines[index]
    if line.reloaded or line.reload_failed then
      table.insert(events, { line.reloaded or "not " .. line.reload_failed, line[name] })
    end
    if not line.reloaded then assert.are.equal(lines[index - 1][name], line[name]) end
  end
  return events
end

local function run(count, files, ...)
  local result, folders = hosts.ddprt(count, files, { "run", "--watch", ... })
  return process.expect_success(result).stderr, jobs.metrics(folders[1] .. "/out")
end

describe("--watch", function()
  it("switches all ranks at one step, with their state, to files that only rank 0 has; or none of them", function()
    local body = ("local HOOK = %q\n"):format(HOOK)
      .. [[
      edit(function() save("new", HOOK:format(2)) os.remove "h.lua" os.rename("new", "h.lua") end)
      edit(function() save("h.lua", "return function(") end)
      edit(function() save("h.lua", "return 42") end)
      edit(function() save("h.lua", "assert(ddprt.world().rank ~= 2, 'not here') dofile 'b.lua' " .. HOOK:format(9))
                      save("b.lua", "") end)
      edit(function() os.remove "h.lua" end)
      edit(function() save("h.lua", HOOK:format(8)) save("h.lua", HOOK:format(3)) end)
      edit(function() save("h.lua", "local v = require 'helper' " .. HOOK:format "v")
                      save("helper.lua", "return )") end)
      edit(function() save("helper.lua", "return 4") end)
      edit(function() save("helper.lua", "return 5") end)
    ]]
    local said, lines = run(3, { ["h.lua"] = HOOK:format(1) }, script("", body), "--hook", "h.lua")
    assert.are.same({
      { "h.lua", 6 },
      { "not h.lua", 6 },
      { "not h.lua", 6 },
      { "not h.lua", 6 },
      { "not h.lua", 6 },
      { "h.lua", 9 },
      { "not h.lua", 9 },
      { "h.lua", 12 },
      { "./helper.lua", 15 },
    }, history(lines, "versions"))
    assert.are.same(jobs.column(lines, "step"), jobs.column(lines, "calls"))
    expect.mentions(
      said,
      "ddprt: watching h.lua\n",
      "cannot reload h.lua, so the old hook runs on: h.lua:1: <name> or '...' expected",
      "must be a function(bucket, state), not 42",
      "rank 2: h.lua:1: not here",
      "cannot read h.lua",
      "watching ./helper.lua too"
    )
  end)

  it("switches a method's parts together, unless its state or its rate would not fit", function()
    local method = [[
      local function log(name) return function(bucket) bucket:log(name, %s) end end
      local noting = { "bias", log "optimizer" }
      return { hook = log "hook", policy = { on_weights = log "policy" },
               optimizer = ddprt.optim.groups { noting, ddprt.optim.%s } }
    ]]
    local body = ("local METHOD = %q\n"):format(method)
      .. [[
      edit(function() save("m.lua", METHOD:format(2, "adam { eps = 1 }")) end)
      edit(function() save("m.lua", METHOD:format(3, "sgd")) end)
      edit(function() save("m.lua", METHOD:format(4, "adam { lr = 1 }")) end)
      edit(function() save("m.lua", METHOD:format(5, "adam"):gsub('"bias"', '"weight"')) end)
      edit(function() save("m.lua", "return ddprt.hooks.sign") end)
    ]]
    local files = { ["m.lua"] = method:format(1, "adam") }
    local said, lines = run(1, files, script("", body), "--method", "m.lua")
    local failed = { "not m.lua", 2 }
    for _, name in ipairs { "hook", "policy", "optimizer" } do
      assert.are.same({ { "m.lua", 2 }, failed, failed, failed, failed }, history(lines, name))
    end
    expect.mentions(said, "groups(a function, sgd) cannot", "at an lr of 1 cannot", "its state anew", "lose its policy")
    local _, of_key = run(1, files, script("method = dofile 'm.lua'", body))
    assert.are.same(history(lines, "hook"), history(of_key, "optimizer"))
  end)

  it("refuses an optimizer that is no longer guarded, since a GPU would go on running it in skipped steps", function()
    local optimizer = [[
      local function make() return function(bucket) bucket:log("version", %d) end end
      return ddprt.optimizer { name = "mine", guarded = %s, make = make }
    ]]
    local body = ("edit(function() save('o.lua', %q) end)"):format(optimizer:format(2, "false"))
    local said, lines = run(1, { ["o.lua"] = optimizer:format(1, "true") }, script("", body), "--optimizer", "o.lua")
    assert.are.same({ { "not o.lua", 1 } }, history(lines, "version"))
    expect.mentions(said, "it cannot stop being guarded")
  end)

  it("ends a reduction in flight under its old hook, and keeps a policy's state where ranks rarely meet", function()
    local policy = [[
      return {
        on_start = function(run, state) state.steps = 0 end,
        on_gradients = function() end,
        on_weights = function(bucket, state)
          if bucket:step() %% 7 ~= 1 then return end
          if state.handle then
            local sum = state.handle:wait():view(-1):narrow(1, 0, 1):item()
            assert(sum == 0, "one reduction ran two versions")
          end
          state.handle = bucket:reduce(ddprt.zeros_like(bucket:weights()), { async = true })
        end,
        on_step = function(run, state)
          state.steps = state.steps + 1
          run.log("steps", state.steps)
          run.log("version", %d)
        end,
      }]]
    local inner = "return function(b) b:buffer():add(%d * SIGN) end"
    local outer = [[SIGN = 0 local inner = dofile "%s" return function(b)
      SIGN = 1 b:call(1, inner) b:comm():allreduce(b:buffer(), "mean") SIGN = -1 b:call(2, inner) end]]
    local path = process.file("inner.lua", inner:format(1))
    local body = ([[
      edit(function() save(%q, %q) end)
      edit(function() save("p.lua", %q) end)
      edit(function() save("p.lua", "return { on_stpe = print }") end)
      edit(function() save("p.lua", "return ddprt.policies.local_sgd") end)
    ]]):format(path, inner:format(2), policy:format(2))
    local loop = script(("hook = (function() %s end)()"):format(outer:format(path)), body)
    local said, lines = run(2, { ["p.lua"] = policy:format(1) }, loop, "--policy", "p.lua")
    assert.are.same({ { path, 1 }, { "p.lua", 2 }, { "not p.lua", 2 }, { "not p.lua", 2 } }, history(lines, "version"))
    assert.are.same(jobs.column(lines, "step"), jobs.column(lines, "steps"))
    expect.mentions(said, "on_start does not run again", "on_stpe", "local_sgd cannot go on from the state of")
  end)

  it("follows a module inside a wrapper and a phase, and leaves out files that it cannot switch", function()
    local files = {
      ["h.lua"] = HOOK:format(1),
      ["p.lua"] = "return { on_step = function(run) run.log('p', 1) end }",
      ["maker.lua"] = "return function(inner) return ddprt.hooks.warmup(1, inner) end",
      ["size.lua"] = "return 25",
    }
    local keys = [[hook = dofile "maker.lua"(require "h"), bucket_mb = dofile "size.lua",
      policy = ddprt.policies.phases { { policy = dofile "p.lua" } }]]
    local body = ("step() edit(function() save('h.lua', %q) save('p.lua', %q) end)"):format(
      HOOK:format(2),
      (files["p.lua"]:gsub("1", "2"))
    )
    local said, lines = run(1, files, script(keys, body))
    expect.mentions(said, "ddprt: watching ./h.lua, p.lua\n")
    local last = lines[#lines]
    assert.are.same({ 2, 2, last.step - 1 }, { last.versions, last.p, last.calls })
  end)

  it("switches a declared hook inside a wrapper to a plain function, and then to a built-in", function()
    local declared = "return ddprt.hook { name = 'mine', make = function() %s end }()"
    local body = ([[
      edit(function() save("h.lua", %q) end)
      edit(function() save("h.lua", "return ddprt.hooks.noop()") end)
      for _ = 1, 3 do step() end
    ]]):format(HOOK:format(2))
    local files = { ["h.lua"] = declared:format(HOOK:format(1)) }
    local _, lines = run(1, files, script('hook = ddprt.hooks.warmup(0, dofile "h.lua")', body))
    assert.are.same({ { "h.lua", 2 }, { "h.lua" } }, history(lines, "versions"))
    assert.are.equal(1, lines[1].versions)
  end)

  it("carries a built-in's state over to other options in `train`, and stops at the new code's word", function()
    local hook = process.file("h.lua", "return ddprt.hooks.powersgd { rank = 1 }")
    local job = jobs.small(([[steps = 1e6, policy = { on_step = function(run, state)
      if run.step == 3 then
        local file = io.open(%q, "w")
        file:write "local inner = ddprt.hooks.powersgd { rank = 2 } IS_NEW = true return inner"
        file:close()
      end
      if IS_NEW then run.stop() end
    end }]]):format(hook))
    local out = process.folder()
    process.summary { "train", job, "--hook", hook, "--watch", "--out", out, "--threads", 1 }
    local lines = jobs.metrics(out)
    assert.are.equal(hook, lines[#lines].reloaded)
    assert.is_true(lines[#lines].payload_bytes > lines[#lines - 1].payload_bytes)
  end)

  it("refuses a job with no file to watch", function()
    expect.failure(process.ddprt { "train", jobs.small(), "--watch", "--hook", "fp16" }, "--watch has no file to watch")
  end)
end)

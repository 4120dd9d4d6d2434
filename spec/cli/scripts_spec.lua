local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Writes files, given by name, into a new folder of this name, and returns its path.
local function folder_of(files, name)
  local folder = process.folder() .. "/" .. (name or "scripts")
  os.execute("mkdir " .. process.quote(folder))
  for file, text in pairs(files) do
    process.write(folder .. "/" .. file, text)
  end
  return folder
end

local function run(source)
  return process.expect_success(process.ddprt { "run", process.file("script.lua", source) }).stdout
end

describe("a script's encoding", function()
  it("may be UTF-8 with a byte order mark, and is named if it is UTF-16", function()
    local text = 'print "hi"\r\n'
    assert.are.equal("hi\n", run("\239\187\191" .. text))
    for _, wide in ipairs { "\255\254" .. text:gsub(".", "%0\0"), (text:gsub(".", "\0%0")) } do
      local path = process.file("wide.lua", wide)
      expect.failure(process.ddprt { "run", path }, "wide.lua", "UTF-16", "save it as UTF-8")
      expect.failure(process.ddprt { "run", process.file("main.lua", ("dofile %q"):format(path)) }, "UTF-16")
    end
  end)
end)

describe("an error in a tail call", function()
  it("names the line of the call, however the function is written", function()
    local calls = {
      "return t:add('x')",
      "return t:clone():add('x');",
      "return ddprt.zeros 'x'",
      "return ddprt.zeros { 'x' } -- a comment",
      "return alias('x')",
      "return (alias)('x')",
      "return t['add'](t, 'x')",
      "return layer(t, t)",
      "return t:numel(1)",
      "if t then return t:add(function() end) else return t:add(1) end",
      "repeat return t:add('x') until true",
      "return ('%d'):format(t)",
    }
    local source, wanted = "local t, alias, layer, f = ddprt.zeros(2), ddprt.zeros, ddprt.nn.relu(), {}\n", {}
    for index, call in ipairs(calls) do
      source, wanted[index] = source .. ("f[%d] = function()\n%s\nend\n"):format(index, call), 3 * index
    end
    local lines = run(source .. "for _, f in ipairs(f) do io.write(select(2, pcall(f)):match ':(%d+): ', ' ') end")
    assert.equal(table.concat(wanted, " ") .. " ", lines)
  end)

  local HELPER = "return function(x)\n  local unused = 1\n  return x:view(7, 11)\nend\n"
  for _, case in ipairs {
    { "a hook's helper", "hook = function(b) require 'helper'(b:buffer()) end" },
    { "a forward function", "model = nn.sequential { nn.linear(12, 3), (require 'helper') }" },
    { "a loss", "loss = dofile(folder .. '/helper.lua')" },
    { "a loss from loadfile", "loss = loadfile(folder .. '/helper.lua')()" },
  } do
    it("names the line in " .. case[1], function()
      local folder = folder_of { ["helper.lua"] = HELPER }
      local job = ("local folder = %q "):format(folder) .. process.read(jobs.small(case[2]))
      local result = process.ddprt { "train", process.write(folder .. "/job.lua", job) }
      expect.failure(result, "rank 0: " .. folder .. "/helper.lua:3: view: ")
    end)
  end

  it("names the line of an early return from a file", function()
    local path = process.file("early.lua", "if ddprt then\n  return ddprt.zeros 'x'\nend\nreturn 1\n")
    expect.failure(process.ddprt { "run", path }, path .. ":2: zeros: ")
  end)

  it("names each rank's line when they disagree about a collective", function()
    local source = [[
local function reduce(comm, t)
  if comm.rank == 0 then return comm:allreduce(t, "sum") end
  return comm:allreduce(t, "max")
end
reduce(ddprt.world(), ddprt.zeros(2))]]
    local path = process.file("differ.lua", source)
    expect.failure(process.ddprt { "run", "-n", 2, path }, "disagree", path .. ":2", path .. ":3")
  end)

  it("leaves recursion without a limit", function()
    local source = [[
local states, walker = {}, {}
local function count(n) if n == 0 then return "a" end return count(n - 1) end
function states.even(n) if n == 0 then return "b" end return states["odd"](n - 1) end
function states.odd(n) return states.even(n - 1) end
function walker:walk(n, go) if n == 0 then return "c" end return go(self, n) end
local function go(self, n) return self:walk(n - 1, go) end
local heir = setmetatable({ next = "turn", 1 }, { __index = walker })
function walker:turn(n) if n == 0 then return "d" end return self[self.next](self, n - 1) end
states[2] = function(n, i) if n == 0 then return "e" end return states[i + 1](n - 1, i) end
print(count(1e6), states.even(1e6), heir:walk(1e6, go), heir:turn(1e6), states[2](1e6, 1))]]
    assert.equal("a\tb\tc\td\te\n", run(source))
  end)

  it("runs an __index function once", function()
    local source = [[
local looks, named = 0, { print, print, print, print, print }
local lazy = setmetatable({}, { __index = function(_, k) looks = looks + 1 return k == "at" and looks or print end })
for _, f in ipairs {
  function() return lazy.f(looks) end,
  function() return lazy:f() end,
  function() return named[lazy.at](looks) end,
  function() return named[0 + lazy.at](looks) end,
  function() return named[lazy["at"] + 0](looks) end,
} do f() end]]
    assert.matches("^1\ntable: %w+\n3\n4\n5\n$", run(source))
  end)

  it("costs no file its loading, however long the call", function()
    local rows = process.file("rows.lua", "return ddprt.tensor {" .. ("{1,2},"):rep(20000) .. "}")
    assert.equal("60000\n", run(("print(dofile(%q):sum())"):format(rows)))
  end)

  it("changes no result and no line", function()
    local source = "\239\187\191#!/bin/sh it's\n"
      .. [===[
local calls, select, string = 0, nil, nil
local function all(...) return ... end
local function maker() calls = calls + 1 return all end
local object = { all = all, [-1] = all, ["a b"] = all }
local function show(...) io.write(_G.select("#", ...), ":") print(...) end
for _, f in ipairs {
  function() return all() end,
  function() return all(nil, nil) end,
  function() return unpack { 1, nil, 3 } end,
  function() return (all(1, 2)) end,
  function() return all(1, 2), all(3, 4) end,
  function() return all(1) + all(2) end,
  function() return not(all) end,
  function() return maker()(calls) end,
  function() return object[maker() and "all"](calls) end,
  function() return object[- -1 - 2](5) end,
  function() return object [ [[a b]] ] --[=[ return f( ]=] "return f(x) end" end,
  function() return all [==[ ]] return g() ]==] end,
  function() return all('\'', "\\", "\
") end,
  function() return all(function() return all(6) end)() end,
  function() return (function() end) == nil end,
  function() do return end (all)(1) end,
  function() return all(1, -- a comment )
    debug.getinfo(1, "l").currentline) end,
  function() return math.max(0x1p-2, 1e-3, .5)end,
  setfenv(function() return all(7) end, {}),
  function() return coroutine.wrap(function() return coroutine.yield(8) end)() end,
} do show(f()) end
print(calls, debug.getinfo(1, "l").currentline, (debug.getupvalue(function() return print() end, 1)))
return all()]===]
    local plain = process.execute { "luajit", process.file("plain.lua", source) }
    assert.equal(process.expect_success(plain).stdout, run(source))
  end)
end)

describe("an undeclared global", function()
  local REFUSAL = "'total' is assigned as a global"
  local HOOK = "return function(bucket)\n  bucket:comm():allreduce(bucket:buffer(), 'mean')\n  %s\nend\n"

  for _, case in ipairs {
    { "a hook", "hook = function() total = 1 end" },
    { "a function that a hook calls", "hook = function() (function() _G.total = 1 end)() end" },
    { "on_start", "policy = { on_start = function() total = 1 end }" },
    { "on_gradients", "policy = { on_gradients = function(b) b:reduce() total = nil end }" },
    { "on_finish", "policy = { on_finish = function() function total() end end }" },
    { "an optimizer", "lr = 1, optimizer = function() total = 1 end" },
  } do
    it("is an error at its line in " .. case[1], function()
      local job = jobs.small(case[2])
      expect.failure(process.ddprt { "train", job }, ("%s:%d: %s"):format(job, jobs.KEYS_LINE, REFUSAL))
    end)
  end

  it("is one in a file of --hook, after a collective", function()
    local hook = process.file("hook.lua", HOOK:format "total = 1")
    expect.failure(process.ddprt { "train", "-n", 2, jobs.small(), "--hook", hook }, hook .. ":3: " .. REFUSAL)
  end)

  it("is one in a module and in an expression", function()
    local folder = folder_of { ["mine.lua"] = HOOK:format "total = 1", ["hook.lua"] = "return (require 'mine')" }
    local result = process.ddprt { "train", jobs.small(), "--hook", folder .. "/hook.lua" }
    expect.failure(result, folder .. "/mine.lua:3: " .. REFUSAL)
    local expression = "function() total = 1 end"
    result = process.ddprt { "train", jobs.small(), "--hook", expression }
    expect.failure(result, ("--hook '%s': %s"):format(expression, REFUSAL))
  end)

  it("is one under --watch, in a module whose folder has a ;", function()
    local job = process.read(jobs.small "hook = require 'mine'")
    local folder = folder_of({ ["mine.lua"] = HOOK:format "type = 1", ["job.lua"] = job }, "a;b")
    local result = process.ddprt { "train", folder .. "/job.lua", "--watch" }
    expect.failure(result, "watching " .. folder .. "/mine.lua", folder .. "/mine.lua:3: 'type' is assigned")
  end)

  it("cannot replace one of Lua's own", function()
    local hook = process.file("hook.lua", HOOK:format "error = bucket:buffer():norm()")
    expect.failure(process.ddprt { "train", jobs.small(), "--hook", hook }, hook .. ":3: 'error' is assigned")
  end)

  it("still reaches a script's own guard of _G", function()
    local source = [[
setmetatable(_G, { __newindex = function(_, name) error("no " .. name, 2) end })
print(select(2, pcall(function() slip = 1 end)):match ":%d+: .*", rawget(_G, "slip"))]]
    assert.equal(":2: no slip\tnil\n", run(source))
  end)

  it("is none once a file's top level has assigned it", function()
    local folder = folder_of {
      ["late.lua"] = "STRIDE = 2",
      ["hook.lua"] = "total, last = 0, nil\nfunction add(n) total = total + n end\n"
        .. HOOK:format "require 'late' add(STRIDE) last = bucket:step()",
    }
    local job = jobs.small "after = function() print('counted', total, last, _G.total) end"
    local result = process.expect_success(process.ddprt { "train", job, "--hook", folder .. "/hook.lua" })
    expect.mentions(result.stdout, "counted\t24\t12\t24\n")
  end)
end)

describe("require", function()
  for _, name in ipairs { "a;b", "what?", "v1.2;?" } do
    it("finds the modules beside a script in the folder " .. name, function()
      local folder = folder_of({ ["main.lua"] = "print(require 'near', require 'deep.er')" }, name)
      os.execute("mkdir " .. process.quote(folder .. "/deep"))
      process.write(folder .. "/near.lua", "return ...")
      process.write(folder .. "/deep/er.lua", "return 2")
      assert.equal("near\t2\n", process.expect_success(process.ddprt { "run", folder .. "/main.lua" }).stdout)
    end)
  end

  it("names the line of a module's syntax error, and the module that is missing", function()
    local folder = folder_of { ["a.lua"] = "require 'bad'", ["bad.lua"] = "\nx = = 1", ["b.lua"] = "require 'none'" }
    expect.failure(process.ddprt { "run", folder .. "/a.lua" }, folder .. "/bad.lua:2: unexpected symbol")
    expect.failure(process.ddprt { "run", folder .. "/b.lua" }, "module 'none' not found")
  end)
end)

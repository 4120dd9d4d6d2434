local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- Prints in how many rounds a loop over six layers saw another number of them. LuaJIT gives up compiling the outer
--- loop after some 40,000 rounds, and the code that it has compiled by then goes on to end that loop early.
local COUNT_LAYERS = [[
local function busy(...) for _ = 1, 100 do end end
local shapes, wrong = {}, 0
for layer = 1, 6 do shapes["conv" .. layer] = { 64, 64, 3, 3 } end
for _ = 1, 100000 do
  busy()
  local layers = 0
  for _, shape in pairs(shapes) do
    for _ in pairs(shape) do end
    layers = layers + 1
  end
  if layers ~= 6 then wrong = wrong + 1 end
end
print(wrong)
]]

local function luajit(source)
  local env = { LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua;;"):format(process.build, process.build) }
  return process.expect_success(process.execute({ "luajit", process.file("main.lua", source) }, { env = env })).stdout
end

describe("pairs #cpu", function()
  it("stays a program's own when that loads ddprt, as do all its globals and the standard libraries", function()
    local source = [[
      local function listing()
        local lines = {}
        for _, fields in ipairs { _G, string, table, math, io, os, debug, coroutine, package.loaders } do
          for key, held in next, fields do lines[#lines + 1] = tostring(key) .. " " .. tostring(held) end
        end
        table.sort(lines)
        return table.concat(lines, "\n") .. tostring(getmetatable(_G))
      end
      require "table.clear" -- LuaJIT adds this extension to `table`
      local before = listing()
      require "spec.support.load_all"(require "ddprt")
      print(listing() == before)]]
    assert.are.equal("true\n", luajit(source))
  end)

  it("visits every key in ddprt's modules and in the command's scripts, where LuaJIT's own does not", function()
    if luajit(COUNT_LAYERS) == "0\n" then return pending "this LuaJIT does not have the fault" end
    assert.are.equal("0\n", luajit('local pairs = require "ddprt.base.pairs"\n' .. COUNT_LAYERS))
    local script = process.file("main.lua", COUNT_LAYERS)
    assert.are.equal("0\n", process.expect_success(process.ddprt { "run", script }).stdout)
  end)

  it("leaves no call of next in the code that is compiled while a job trains", function()
    local watcher = [[
      local util, vmdef = require "jit.util", require "jit.vmdef"
      local starts, traces, with_next = {}, 0, {}
      local function on_trace(event, trace, func, pc)
        if event == "start" then starts[trace] = util.funcinfo(func, pc).loc end
        if event ~= "stop" then return end
        traces = traces + 1
        for ref = 1, util.traceinfo(trace).nins do
          local _, kind, _, callee = util.traceir(trace, ref)
          local is_call = vmdef.irnames:find("^CALL", 6 * bit.rshift(kind, 8) + 1)
          if is_call and vmdef.ircall[callee] == "lj_vm_next" then table.insert(with_next, starts[trace]) end
        end
      end
      jit.attach(on_trace, "trace")
      local is_empty = load "return next(...) == nil"
      for _ = 1, 1000 do assert(is_empty {}) end
      local job = dofile(%q)
      job.after = function() print(traces > 10, table.concat(with_next, " ")) end
      return job]]
    local job = process.file("watched.lua", watcher:format(jobs.small()))
    local words = { "train", job, "--steps", 300, "--hook", "fp16(topk)", "--out", process.folder() .. "/run" }
    assert.are.equal("true\t", process.expect_success(process.ddprt(words)).stdout:match "[tf]%a+e\t[^\n]*")
  end)

  it("visits every key in the command's scripts with next too", function()
    local with_next = COUNT_LAYERS:gsub("pairs%((%w+)%)", "next, %1")
    if luajit(with_next) == "0\n" then return pending "this LuaJIT does not have the fault" end
    local script = process.file("main.lua", with_next)
    assert.are.equal("0\n", process.expect_success(process.ddprt { "run", script }).stdout)
  end)
end)

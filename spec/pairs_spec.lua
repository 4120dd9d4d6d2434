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

  it("visits every key in the command's scripts with next too", function()
    local with_next = COUNT_LAYERS:gsub("pairs%((%w+)%)", "next, %1")
    if luajit(with_next) == "0\n" then return pending "this LuaJIT does not have the fault" end
    local script = process.file("main.lua", with_next)
    assert.are.equal("0\n", process.expect_success(process.ddprt { "run", script }).stdout)
  end)
end)

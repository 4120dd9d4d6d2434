local process = require "spec.support.process"

describe("require 'ddprt' #cpu", function()
  it("loads a part only when it is first used", function()
    local script = [[
      local ddprt = require "ddprt"
      local function loaded()
        local parts = {}
        for _, name in ipairs { "hooks", "nn", "data", "checkpoint", "sync.engine", "train.trainer" } do
          parts[#parts + 1] = package.loaded["ddprt." .. name] and name or nil
        end
        return table.concat(parts, " ")
      end
      print(ddprt.tensor { 1, 2 }:sum(), loaded())
      ddprt.hooks.topk()
      print(loaded())
      print(select(2, pcall(function() return ddprt.polices end)))
    ]]
    local path = ("%s/lua/?.lua;%s/lua/?/init.lua;;"):format(process.build, process.build)
    local result = process.execute({ "luajit", process.file("lazy.lua", script) }, { env = { LUA_PATH = path } })
    assert.matches("^3\t\nhooks\n.*did you mean 'policies'", process.expect_success(result).stdout)
  end)
end)

-- Ubuntu 22.04 has LuaJIT 2.1.0-beta3, which is older than this module, and argparse 0.6.
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local MODULE = "string" .. ".buffer"

describe("without " .. MODULE .. " #cpu", function()
  it("a watched run trains, saves and resumes on two ranks", function()
    -- Every ddprt process loads argparse as it starts, so a stand-in can take the module away.
    local marks = process.folder()
    local stand_in = ([[
assert(not package.loaded[%q], "it is loaded already")
package.preload[%q] = nil
assert(not pcall(require, %q))
io.open(%q .. (os.getenv "OMPI_COMM_WORLD_RANK" or "launcher"), "w"):close()
return dofile %q]]):format(MODULE, MODULE, MODULE, marks .. "/", package.searchpath("argparse", package.path))
    local folder = process.file("argparse.lua", stand_in):match "^(.*)/"
    local hook =
      process.file("hook.lua", 'return function(bucket) bucket:comm():allreduce(bucket:buffer(), "mean") end')
    local options = {
      env = { LUA_PATH = folder .. "/?.lua;;" },
      flags = { "-n", 2, "--hook", hook, "--watch", "--out", folder .. "/out", "--checkpoint-every", 2, "--resume" },
    }
    local job = jobs.small()
    for _, steps in ipairs { 2, 4 } do
      assert.are.equal(steps, process.summary({ "train", job, "--steps", steps }, options).steps)
    end
    assert.are.equal("0\n1\nlauncher\n", process.execute({ "ls", marks }).stdout)
  end)

  it("nothing is missed, since no source or spec requires it", function()
    local pattern = "require[ (]*['\"]" .. MODULE
    local found = process.execute { "grep", "-rlE", pattern, "lua", "bindings", "examples", "tools", "spec" }
    assert.are.same({ 1, "" }, { found.code, found.stdout })
  end)
end)

it("the command line uses nothing that came with argparse 0.7 #cpu", function()
  local pattern = ":(choices|hidden_name|add_help_command|add_complete)|[.]_(summary|choices|public_aliases)"
  local found = process.execute { "grep", "-rlE", pattern, "lua/ddprt/cli" }
  assert.are.same({ 1, "" }, { found.code, found.stdout })
end)

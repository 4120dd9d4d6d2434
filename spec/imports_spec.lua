local process = require "spec.support.process"

--- What tools/check-imports says of a tree with these files.
local function check(files)
  local root = process.folder()
  process.execute { "mkdir", root .. "/lua", root .. "/bindings", root .. "/runtime", root .. "/kernels" }
  for path, text in pairs(files) do
    process.execute { "mkdir", "-p", root .. "/" .. path:match "^.*/" }
    process.write(root .. "/" .. path, text)
  end
  local result = process.execute { "tools/check-imports", root }
  return result.code, result.stdout
end

describe("tools/check-imports", function()
  it("passes imports that point down", function()
    local code, said = check {
      ["lua/ddprt/train/a.lua"] = 'require "ddprt.sync.b"',
      ["lua/ddprt/sync/b.lua"] = '-- require "ddprt.train.a"',
      ["lua/ddprt/hooks/c.lua"] = 'require "ddprt"',
      ["runtime/comm/a.c"] = '#include "tensor/b.h"',
      ["runtime/tensor/b.h"] = "",
    }
    assert.are.same({ 0, "" }, { code, said })
  end)

  for wanted, files in pairs {
    ["sync/b.lua imports lua/ddprt/train/a.lua, which is above it"] = {
      ["lua/ddprt/train/a.lua"] = "",
      ["lua/ddprt/sync/b.lua"] = 'local a = require("ddprt.train.a").a',
    },
    ["tensor/b.c imports runtime/comm/a.h, which is above it"] = {
      ["runtime/comm/a.h"] = "",
      ["runtime/tensor/b.c"] = '#include "../comm/a.h"',
    },
    ["a circle: lua/ddprt/sync/a.lua -> lua/ddprt/sync/b.lua -> lua/ddprt/sync/a.lua"] = {
      ["lua/ddprt/sync/a.lua"] = 'require "ddprt.sync.b"',
      ["lua/ddprt/sync/b.lua"] = 'require "ddprt.sync.a"',
    },
    ["is a built-in, but requires the private module ddprt.sync.a"] = {
      ["lua/ddprt/sync/a.lua"] = "",
      ["lua/ddprt/policies/b.lua"] = 'require "ddprt.sync.a"',
    },
    ["sync/a.lua requires ddprt, which is above it"] = { ["lua/ddprt/sync/a.lua"] = 'require "ddprt"' },
    ["does not list the folder new"] = {
      ["lua/ddprt/new/a.lua"] = 'require "ddprt.sync.b"',
      ["lua/ddprt/sync/b.lua"] = "",
    },
  } do
    it("says: " .. wanted, function()
      local code, said = check(files)
      assert.equal(1, code)
      assert.matches(wanted, said, 1, true)
    end)
  end
end)

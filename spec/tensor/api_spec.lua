local devices = require "spec.support.devices"
local manual = require "spec.support.manual"
local process = require "spec.support.process"
local suite = require "spec.tensor.suite"

devices.describe("tensors", function(on)
  suite.declare({ "refusals", "lifetime", "fuzz" }, on)
end)

local function free_gib()
  local free = tonumber(process.read("/proc/meminfo"):match "MemAvailable:%s*(%d+)") * 1024
  local is_limited, limit = pcall(process.read, "/sys/fs/cgroup/memory.max")
  return math.min(free, is_limited and tonumber(limit) or free) / 2 ^ 30
end

describe("a tensor past 2^31 bytes and elements #cpu #huge", function()
  if free_gib() < 4 then return pending "needs 4 GiB of free memory" end

  it("is filled, summed, viewed and indexed to its end", function()
    process.ranks(1, function(ddprt)
      local count = 2 ^ 31 + 70
      local x = ddprt.zeros(count, { dtype = "u8" })
      local positions = ddprt.tensor({ 5, 2 ^ 31 - 1, count - 1 }, { dtype = "i64" })
      x:scatter(positions, ddprt.tensor({ 1, 2, 3 }, { dtype = "u8" }))
      x:narrow(1, 2 ^ 31, 1):fill(4)
      assert.are.same({ 5, 2 ^ 31 - 1, 2 ^ 31, count - 1 }, x:nonzero():totable())
      assert.are.equal(count + 10, x:add(1):sum())
      assert.are.same({ 2, 3, 4 }, x:gather(positions):totable())
      assert.are.same({ { 1 }, { 4 } }, x:view(2, -1):narrow(2, count / 2 - 1, 1):totable())
    end)
  end)
end)

describe("docs/tensors.md", function()
  local text = process.read "docs/tensors.md" .. process.read "docs/compress.md"

  it("has snippets that run", function()
    for _, snippet in ipairs(manual.snippets "docs/tensors.md") do
      process.expect_success(process.ddprt { "run", snippet })
    end
  end)

  it("names every method", function()
    local ddprt = require "ddprt"
    local plan, generator = ddprt.compress.low_rank {}, ddprt.generator("shared", 0)
    for _, methods in ipairs { require("ddprt.ffi.tensor").methods, getmetatable(plan), getmetatable(generator) } do
      for name in pairs(methods) do
        assert.is_truthy(name:find "^_" or text:find("[`:]" .. name .. "%("), name)
      end
    end
  end)
end)

describe("a table of options #cpu", function()
  it("gives those that it inherits, which are checked too", function()
    process.ranks(1, function(ddprt)
      local function derived(base, own)
        return setmetatable(own, { __index = base })
      end
      assert.equal("f16", ddprt.zeros(1, derived({ dtype = "f16" }, {})):dtype())
      assert.equal("u8", ddprt.zeros(1, derived({ dtype = "f16" }, { dtype = "u8" })):dtype())
      assert.equal("u8", ddprt.zeros(1, derived(error, { dtype = "u8" })):dtype())
      assert.error_matches(function()
        ddprt.zeros(1, derived({ dtype = "f17" }, {}))
      end, "dtype must be one of")
    end)
  end)
end)

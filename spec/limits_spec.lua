local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local process = require "spec.support.process"
local support = require "spec.data.support"

local function ones(count)
  return ddprt.tensor({ 1 }):expand(count)
end

local function sizes(count)
  return { ("\1"):rep(count):byte(1, -1) }
end

local function read(bytes)
  return ddprt.data.read(support.file("array", bytes))
end

local function run(...)
  local result = process.ddprt { "run", process.file("empty.lua", ""), ... }
  if result.code ~= 0 then error(result.stderr, 0) end
end

--- By the manual's words: what to do with a number, and what the refusal says. A costly one is not tried at its limit.
local LIMITS = {}

local function limit(what, refusal, try, is_costly)
  LIMITS[what] = { refusal = refusal, try = try, is_costly = is_costly }
end

limit("a whole number, such as a size, a count or a seed", "over the limit of 2^53", function(seed)
  ddprt.generator("shared", seed)
end)
limit("a tensor's dimensions", "at most 8 dimensions", function(count)
  ddprt.zeros(sizes(count))
end)
limit("a tensor's elements, not counting dimensions of size 0", "at most 2^48 elements", ones)
limit("values that `totable` lists", "at most 2^26 values", function(count)
  ones(count):totable()
end, true)
limit("values that `topk` chooses among", "too many for i32 positions", function(count)
  ones(count):topk(1)
end, true)
limit("values in a matrix of `qr` or `svd`", "at most 16777216 values", function(count)
  ddprt.tensor({ { 1 } }):expand({ count, 1 }):qr()
end, true)
limit("the population of `sample`", "from 0 to 2147483647", function(count)
  ddprt.generator("shared", 1):sample(count, 1)
end, true)
limit("the population of `positions`", "from 0 to 2147483647", function(count)
  ddprt.generator("shared", 1):positions(count, 1)
end)
limit("the length of a DCT", "at most 4096", function(count)
  ddprt.zeros({ 0, count }):dct()
end)
limit("values in a block of `quantize`", "from 1 to 16777216", function(count)
  ddprt.hooks.quantize { block = count }
end)
limit("values in a block of `quantized_allreduce`", "from 1 to 16777216", function(count)
  ddprt.hooks.quantized_allreduce { block = count }
end)
limit("a window's size, stride or padding", "from 1 to 1048576", ddprt.nn.max_pool2d)
limit("tables inside one another in a model", "nested more than 200 tables deep", function(depth)
  local inner = {}
  for _ = 3, depth do
    inner = { inner }
  end
  ddprt.nn.parameters(ddprt.nn.module { forward = print, inner = inner })
end)

limit("samples in an epoch", "at most 2147483647 samples", function(count)
  ddprt.data.sampler(count, 1)
end)
limit("classes", "from 1 to 16777216", function(count)
  ddprt.data.dataset(ddprt.zeros { 1, 1 }, ddprt.zeros(1, { dtype = "i32" }), { classes = count })
end)
limit("classes under `skew`", "from 0 to 65535", function(count)
  local labels = ddprt.tensor({ 0, count - 1 }, { dtype = "i32" })
  ddprt.data.skew(ddprt.data.dataset(ddprt.zeros { 2, 1 }, labels), { alpha = 1 })
end, true)
limit("dimensions of an array in a file", "at most 8", function(count)
  read(support.npy("|u1", table.concat(sizes(count), ","), "x"))
end)
limit("bytes in the header of a .npy file", "its header claims to be", function(nbytes)
  local text = "{'descr': '|u1', 'fortran_order': False, 'shape': (1,)}"
  read("\147NUMPY\2\0" .. support.packed("uint32_t", { nbytes }) .. text .. (" "):rep(nbytes - #text) .. "x")
end)
limit("bytes in the header of a safetensors file", "its header does not fit", function(nbytes)
  local path = support.file("sparse", support.packed("uint64_t", { nbytes }) .. "{")
  process.expect_success(process.execute { "truncate", "-s", 2 * nbytes, path })
  ddprt.data.read(path)
end, true)

limit("ranks that `-n` starts", "from 1 to 65536", function(count)
  run("-n", count)
end, true)
limit("ranks under `--link`", "at most 1024 ranks", function(count)
  run("-n", count, "--link", "1gbit")
end, true)
limit("`--threads`", "from 1 to 1024", function(count)
  run("--threads", count)
end, true)

describe("the limit #cpu on", function()
  local stated = {}
  for what, most in process.read("docs/limits.md"):gmatch "\n| ([^|]-) | (%d[^|]-) |" do
    stated[what] = assert(loadstring("return " .. most:gsub(",", "")))()
  end

  it("each thing in the manual is tried here", function()
    local keys = require("ddprt.base.check").sorted_keys
    assert.are.same(keys(stated), keys(LIMITS))
  end)

  for what, case in pairs(LIMITS) do
    it(what .. " is the manual's", function()
      local most = stated[what]
      if not case.is_costly then case.try(most) end
      local ok, problem = pcall(case.try, most + (most == 2 ^ 53 and 2 or 1))
      assert.is_false(ok)
      expect.mentions(problem, case.refusal)
    end)
  end
end)

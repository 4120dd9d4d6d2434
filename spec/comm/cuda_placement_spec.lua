local devices = require "spec.support.devices"
local dkjson = require "dkjson"
local hosts = require "spec.support.hosts"

local TENSOR = 48000 -- bytes

--- What spec/comm/cuda_placed.lua's calls take out of a host, as a mean over the hosts. Checks that ddprt counts that.
local function bytes_on(names, host_count, word)
  local words = { "run", "--device", "cuda", "spec/comm/cuda_placed.lua", word }
  local sent, counted, digests = {}, {}, {}
  for text in hosts.named(names, words, devices.emulated.env).stdout:gmatch "%b{}" do
    local line = dkjson.decode(text)
    table.insert(digests, line.digest)
    assert.are.equal(digests[1], line.digest)
    for name, nbytes in pairs(line.sent) do
      sent[name] = (sent[name] or 0) + nbytes / host_count
      counted[name] = (counted[name] or 0) + line.counted[name] / #names
    end
  end
  assert.are.equal(#names, #digests)
  for name, nbytes in pairs(sent) do
    assert.is_near(nbytes, counted[name], 0.002 * nbytes, name) -- for padding, and f16's scale
  end
  return sent
end

describe("collectives over NCCL between hosts #emulated", function()
  if not hosts.can_be_named() then return pending "needs namespaces, which this system forbids" end

  for _, case in ipairs { { "aaabbb", 2 }, { "abcabc", 3 }, { "abaab", 2, "large" }, { "aaab", 2 }, { "abc", 3 } } do
    local names, host_count = unpack(case)
    it(("are right on %s, and 16 bits take at most half of f32's bytes out of a host"):format(names), function()
      local sent, least = bytes_on(unpack(case)), (host_count - 1) / host_count * TENSOR
      assert.is_near(2 * (#names - 1) / #names * TENSOR, sent.allreduce, 1)
      assert.is_near(least, sent.bf16, 1)
      assert.is_near(least, sent.fp16, 9)
      assert.is_true(sent.fp16 <= sent.allreduce / 2 + 9)
      assert.is_near(least, sent.reduce_scatter, 1)
      assert.is_near((#names - 1) * TENSOR, sent.allgather, 1)
    end)
  end
end)

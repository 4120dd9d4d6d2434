-- What the cost model needs to know, as JSON. On one rank: ResNet-18's buckets, and the seconds a value of the work
-- that only comes with other ranks. On two: the seconds to send and receive one small message.
local ddprt = require "ddprt"
local json = require "ddprt.json"
local compress, world = ddprt.compress, ddprt.world()

local COUNT, SENDERS = 2 ^ 22, 16

--- The least, since waiting for a core or for the other rank is no part of the work.
local function least_seconds(rounds, action)
  local least = math.huge
  for _ = 1, rounds do
    local started = ddprt.seconds()
    action()
    least = math.min(least, ddprt.seconds() - started)
  end
  return least
end

if world.size == 2 then
  local one = ddprt.zeros(1)
  local message = least_seconds(1000, function()
    world:allreduce(one, "sum")
  end)
  if world.rank == 0 then print(json.encode { message = message }) end
  return
end

local noise = ddprt.generator "shared"
local gradients, result, halves = ddprt.zeros(COUNT), ddprt.zeros(COUNT), ddprt.zeros(COUNT, { dtype = "f16" })

local function a_value(action)
  return least_seconds(9, action) / COUNT
end

--- What one more sender adds to decoding.
local function a_sender(encode, decode)
  local firsts, seconds = {}, {}
  for sender = 1, SENDERS do
    firsts[sender], seconds[sender] = encode(noise:normal(gradients))
  end
  local one = a_value(function()
    decode({ firsts[1] }, { seconds[1] })
  end)
  local all = a_value(function()
    decode(firsts, seconds)
  end)
  return (all - one) / (SENDERS - 1)
end

local seconds = {
  topk = a_sender(function(buffer)
    return compress.topk_encode(buffer, math.floor(COUNT / 100))
  end, function(values, positions)
    compress.topk_decode(result, values, positions)
  end),
  sum = a_value(function()
    result:add(gradients)
  end),
  narrow = a_value(function()
    result:copy(halves:copy(gradients))
  end),
}
for _, name in ipairs { "sign", "quantize" } do
  seconds[name] = a_sender(compress[name .. "_encode"], function(payloads)
    compress[name .. "_decode"](result, payloads)
  end)
end

local buckets = {}
for index, tensors in ipairs(require "ddprt.sync.layout"(require("ddprt.cli.shapes").resnet18(), 25)) do
  buckets[index] = {}
  for place, gradient in ipairs(tensors.gradients) do
    buckets[index][place] = { gradient:shape()[1], gradient:numel() / gradient:shape()[1] }
  end
end
print(json.encode { seconds = seconds, resnet18 = buckets })

--- For two ranks on CUDA: each kind of collective, against values worked out by hand.
local ddprt = require "ddprt"
local ffi = require "ffi"

local world = ddprt.world()
local mine = world.rank + 1
assert(world.size == 2 and ddprt.zeros(1):device() == "cuda", "run this with -n 2 --device cuda")

---@param what string
---@param t ddprt.Tensor
---@param wanted string
local function expect(what, t, wanted)
  local got = table.concat(t:totable(), " ")
  if got ~= wanted then error(("%s gave %s, not %s"):format(what, got, wanted), 2) end
end

---@param dtype string?
---@return ddprt.Tensor
local function pair(dtype)
  return ddprt.tensor({ mine, 10 * mine }, { dtype = dtype })
end

for _, dtype in ipairs { "f32", "f16", "bf16", "i32", "i64" } do
  expect("a sum of " .. dtype, world:allreduce(pair(dtype), "sum"), "3 30")
end
expect("a mean", world:allreduce(pair(), "mean"), "1.5 15")
expect("a maximum", world:allreduce(pair(), "max"), "2 20")
expect("a broadcast", world:broadcast(pair(), 1), "2 20")
local gathered = world:allgather(pair())
expect("a gather", gathered[1], "1 10")
expect("a gather", gathered[2], "2 20")
local large = world:allreduce(ddprt.zeros(2 ^ 20 + 1):fill(mine), "sum")
expect("a sum of 4 MiB", ddprt.tensor { large:min(), large:max() }, "3 3")

if os.getenv "GPU_CHECK_MODE" == "emulated" then
  ffi.cdef "int ddprt_emulation_count(const char *name);"
  local emulation = ffi.load(os.getenv "DDPRT_CUDA_MODULE" --[[@as string]]) --[[@as any]]
  assert(emulation.ddprt_emulation_count "nccl_calls" > 0, "NCCL was not called")
end

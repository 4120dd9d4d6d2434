--- What the fuzzer of arguments starts from: live objects, and a valid call of each function that random arguments
--- would seldom reach. Arguments are Lua source, so that a fault can be shown as a line to run.
local ddprt = require "ddprt"

local nn = ddprt.nn
local subjects = {}

--- The names that arguments may use.
local scope = setmetatable({ ddprt = ddprt, nn = nn }, { __index = _G })
subjects.scope = scope

function scope.T(...)
  return ddprt.zeros({ ... }):fill(1)
end

function scope.I(dtype, ...)
  return ddprt.zeros({ ... }, { dtype = dtype })
end

function scope.closed()
  local t = scope.T(4)
  t:close()
  return t
end

function scope.cycle()
  local list = {}
  list[1], list.inner = list, list
  return list
end

local function nested(depth)
  local list = { 1 }
  for _ = 2, depth do
    list = { list }
  end
  return list
end

scope.shallow, scope.deep = nested(9), nested(20000)

function scope.set()
  return ddprt.data.dataset(scope.T(8, 4), ddprt.tensor({ 0, 1, 2, 3, 0, 1, 2, 3 }, { dtype = "i32" }))
end

--- The model of the latest trainer.
local trained = nn.linear(4, 4)

function scope.forward()
  return trained(scope.T(2, 4)):sum()
end

function scope.latest()
  trained = nn.linear(4, 4)
  return trained
end

function scope.nothing() end

local function trainer(keys)
  keys.model, keys.optimizer = scope.latest(), keys.optimizer or ddprt.optim.sgd { lr = 0.1 }
  return ddprt.trainer(keys)
end

local function two_steps(keys)
  local running = trainer(keys)
  running:step(scope.forward)
  running:step(scope.forward)
  running:finish()
end

local function through_layer(layer)
  for _, input in ipairs { scope.T(2, 4), scope.T(2, 4, 4), scope.T(2, 4, 4, 4), scope.I("i32", 2, 4) } do
    local model = { layer = layer, one = nn.parameter(scope.T(1)) }
    local ok, problem = pcall(nn.gradients, model, function()
      return (layer(input) * model.one):sum()
    end)
    if not ok and problem:find "ddprt/[%w_/]+%.lua:%d+:" then error(problem, 0) end
  end
end

local function as_key(key)
  return function(made)
    two_steps { [key] = made }
  end
end

--- What is done with the results of a module's functions, since a bad argument may only tell later.
subjects.USES = {
  ["ddprt.hooks"] = as_key "hook",
  ["ddprt.policies"] = as_key "policy",
  ["ddprt.optim"] = function(made)
    two_steps { optimizer = made, frozen = made.name == "muon" and "bias" or nil } -- Muon takes only matrices
  end,
  ["ddprt.methods"] = as_key "method",
  ["ddprt.schedules"] = function(made)
    two_steps { lr = made, steps = 2 }
  end,
  ["ddprt.nn"] = function(made)
    if type(made) == "table" and rawget(getmetatable(made) or {}, "__call") then through_layer(made) end
  end,
}

local function made_by(source)
  local make = setfenv(assert(loadstring("return " .. source)), scope)
  return function(use)
    use(make())
  end
end

local function in_policy(event)
  return function(use)
    local policy = {
      on_gradients = function(bucket)
        bucket:reduce()
      end,
    }
    local usual = policy[event] or scope.nothing
    policy[event] = function(object)
      use(object)
      usual(object)
    end
    trainer({ policy = policy }):step(scope.forward)
  end
end

--- Each calls `use` on a new object, at a moment when its methods may be called.
subjects.OBJECTS = {
  tensor = made_by "T(4, 4)",
  scalar = made_by "T()",
  bytes = made_by "I('u8', 16)",
  generator = made_by "ddprt.generator('shared', 1)",
  world = made_by "ddprt.world()",
  future = made_by "ddprt.world():allreduce(T(4), 'sum', { async = true })",
  plan = made_by "ddprt.compress.low_rank { { rows = 4, columns = 4, rank = 1 } }",
  sharded = made_by "ddprt.sharded({ 4, 4 }, { dim = 1 })",
  dataset = made_by "set()",
  sampler = made_by "ddprt.data.sampler(8, 2)",
  trainer = function(use)
    use(trainer {})
  end,
  value = function(use)
    local model = nn.linear(4, 4)
    nn.gradients(model, function()
      local output = model(scope.T(4, 4))
      local result = use(output)
      return (getmetatable(result) == getmetatable(output) and result or output):sum()
    end)
  end,
  bucket = function(use)
    trainer({
      hook = function(bucket)
        use(bucket)
      end,
    }):step(scope.forward)
  end,
  optimizer_bucket = function(use)
    local function optimizer(bucket)
      use(bucket)
    end
    trainer({ optimizer = optimizer, lr = 0.1 }):step(scope.forward)
  end,
  gradients_bucket = in_policy "on_gradients",
  weights_bucket = in_policy "on_weights",
  run = in_policy "on_step",
}

--- By a function's name, or the end of it. `|` parts the arguments, and `;` the fields of a table of options.
subjects.CALLS = {}
for names, call in
  ([[
train: model = nn.linear(4, 4); optimizer = ddprt.optim.sgd { lr = 0.1 }; data = set(); steps = 2; batch_size = 2
trainer: model = nn.linear(4, 4); optimizer = ddprt.optim.sgd { lr = 0.1 }
ddprt.checkpoint.save: "saved" | { T(4) }
ddprt.checkpoint.load: "checkpoint" | {}
apply_change: T(4) | T(4) | T(4) | {}
pack_change: T(4) | T(4) | {}
check_stability: I("u8", 4):fill(1) | {} | T(4) | {}
quantize_encode scaled_encode sign_encode: T(16) | {}
scaled_decode: T(16) | { ddprt.compress.scaled_encode(T(16)) } | {}
quantize_decode: T(16) | { ddprt.compress.quantize_encode(T(16)) } | {}
sign_decode: T(16) | { ddprt.compress.sign_encode(T(16)) } | {}
topk_encode: T(16) | 2 | {}
topk_decode: T(16) | { T(1) } | { I("i32", 1) }
low_rank: { { rows = 4, columns = 4, rank = 1 } } | {}
cifar10 fashion_mnist: folder = "."
csv: "sheet.csv" | label = "x"
text: "sheet.csv" | context = 2
tokens: "tokens.bin" | context = 2
read: "t10k-images-idx3-ubyte"
dataset: T(4, 4) | I("i32", 4) | {}
ddprt.data.sampler: 16 | 2 | {}
skew: set() | alpha = 0.5
ddprt.data.split normalize evaluate: set()
generator: "shared" | 1
ddprt.hook ddprt.policy ddprt.optimizer ddprt.schedule: name = "h"; make = function() return nothing end
ddprt.check.kind ddprt.check.number: "anything" | nothing
ddprt.check.either: ddprt.check.count | ddprt.check.string
ddprt.check.value: "it" | 1 | ddprt.check.count
ddprt.check.options: "it" | size = 2 | size = { default = 1 }
ddprt.check.hook: "it" | nothing
ddprt.check.optimizer: "it" | nothing
ddprt.check.picks: "it" | "bias" | { { name = "bias", shape = { 4 } } }
ddprt.method: name = "m"; make = function() return {} end
ddprt.optim.groups: { { "bias", ddprt.optim.adam() }, ddprt.optim.sgd { lr = 0.1 } }
update: ddprt.optim.adam() | {}
bucket:split gradients_bucket:split weights_bucket:split optimizer_bucket:split: T(20)
ddprt.check.policy: "it" | on_step = nothing
ddprt.check.show ddprt.check.warn ddprt.check.fail: "x"
ddprt.pairs: { 1 }
ddprt.next: { 1, 2 }, 1
picks: "bias" | "1.bias" | { 4 } | "output"
ddprt.update.sgd: T(4) | T(4) | 0.1 | {}
ddprt.update.adam: T(4) | T(4) | 0.1 | mean = T(4); square = T(4); step = 1
quantize_size: 16 | {}
with_wire: "f16"
mean_of: T() | 2
epochs_at ddprt.seed: 1
ddprt.hooks.allreduce: {}
error_feedback with_hook: ddprt.hooks.allreduce()
ddprt.hooks.warmup: 1 | ddprt.hooks.allreduce()
per_parameter: { { ".", ddprt.hooks.allreduce() } }
batch_norm1d batch_norm2d layer_norm rms_norm max_pool2d avg_pool2d: 4 | {}
linear embedding multihead_attention: 4 | 4 | {}
attention: T(1, 2, 4, 4) | T(1, 1, 4, 4) | T(1, 1, 4, 4) | {}
rotary: T(1, 2, 4, 4) | {}
swiglu: T(4) | T(4)
conv2d: 4 | 4 | 3 | {}
adaptive_avg_pool2d: 2
dropout: 0.5
sequential: { nn.relu() }
ddprt.nn.residual: nn.relu()
module: forward = function(_, x) return x end
operation: "same" | function(x) return x, nothing end
ddprt.nn.buffer parameter zeros_like is_tensor: T(4)
ddprt.nn.buffers ddprt.nn.parameters: nn.linear(4, 4)
ddprt.nn.gradients: latest() | forward
without_gradients ddprt.fuse: nothing
trainer:step: forward | {}
ddprt.nn.save: nn.linear(4, 4) | "saved.safetensors"
ddprt.nn.load: nn.linear(4, 4) | "weight" | {}
cat: { T(4, 4), T(4, 4) } | {}
cross_entropy: T(4, 4) | I("i32", 4)
mse_loss: T(4, 4) | T(4, 4)
sgd cosine: lr = 0.1
ddprt.schedules.steps: lr = 0.1; steps = { 1 }
ddprt.schedules.warmup: steps = 1 | 0.1
hierarchical: { { period = 2 } }
phases: { { steps = 1 }, {} }
local_sgd: period = 2
sharded: { 4, 4 } | dim = 1
reshard: dim = 2
ddprt.tensor zeros: { 4, 4 } | {}
call: "inner" | ddprt.hooks.allreduce() | {}
defer set_buffer sent: T(20)
take_residual positions: 1
bucket:log gradients_bucket:log weights_bucket:log optimizer_bucket:log run.log expect_same: "x" | 1
agree: 1 | "sum"
batch: I("i32", 4) | {}
normal uniform: T(4) | 0 | 1
sample generator:positions: 16 | 4 | {}
project: T(4) | T(16) | T(4) | T(16)
backproject: T(4) | T(16) | T(4)
reconstruct: T(16) | T(4) | T(4)
orthonormalize_p orthonormalize_q: T(4) | 1
add sub: T(4, 4) | 2
mul div fill copy dot __add __sub __mul __div value:matmul: T(4, 4)
__pow: 2
eq ne lt le gt ge tensor:matmul: T(4, 4) | {}
view: 16
expand: { 2, 4, 4 }
permute: 2 | 1
narrow: 1 | 0 | 2
to: "f16"
clamp: 0 | 1
where: I("u8", 4, 4) | 1
pack: I("u8", 4, 4)
unpack: I("u8", 4, 4):fill(1) | T(16)
tensor:gather: I("i32", 4) | {}
scatter scatter_add scatter_mean: I("i32", 4) | 1 | {}
tensor:topk repeat_interleave: 2 | {}
tiles: 2 | 2
tensor:split: { 4, { 3, 4 } }
unpack_bits: 128 | 1
tensor:encode: "e4m3" | {}
bytes:decode: "e4m3"
generator:round: T(4)
allreduce reduce_scatter: T(4) | "sum" | {}
world:reduce: T(4) | "sum" | 0 | {}
broadcast: T(4) | 0 | {}
allgather alltoall: T(4) | {}
sendrecv: T(4) | 0 | T(4) | 0 | {}
reduce_dict: x = 1
world:split: 1
group: { 0 }
]]):gmatch "([^\n]-): ([^\n]*)"
do
  for name in names:gmatch "%S+" do
    subjects.CALLS[name] = call
  end
end

--- The files that those calls name.
function subjects.write_files()
  local write, idx = require("spec.support.process").write, require("spec.data.support").idx
  write("sheet.csv", "a,x\n1,0\n2,1\n3,0\n4,1\n5,0\n")
  write("tokens.bin", ("\1\0\2\0\3\0"):rep(4))
  for _, split in ipairs { "train", "t10k" } do
    write(split .. "-images-idx3-ubyte", idx({ 2, 2, 2 }, "12345678"))
    write(split .. "-labels-idx1-ubyte", idx({ 2 }, "\0\1"))
  end
  for number = 0, 5 do
    write(number == 0 and "test_batch.bin" or ("data_batch_%d.bin"):format(number), ("\1"):rep(3073))
  end
  nn.save(nn.linear(4, 4), "weight")
  ddprt.checkpoint.save("checkpoint", { scope.T(4) })
end

return subjects

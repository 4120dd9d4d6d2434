local devices = require "spec.support.devices"
local manual = require "spec.support.manual"
local process = require "spec.support.process"

local LIBRARY = process.build .. "/emulated/libcuda_emulation.so"
local COLUMNS = { "launches", "host_waits", "nccl_calls" }

--- For each built-in, the most that a steady step counts beyond one with no hook and no optimizer, for each bucket.
local function count_built_ins(ddprt, _, library)
  local ffi, nn, hooks = require "ffi", ddprt.nn, ddprt.hooks
  ffi.cdef "int ddprt_emulation_count(const char *name);"
  local count, BUCKETS, STEADY, STEPS = ffi.load(library).ddprt_emulation_count, 2, 5, 8
  local ARGUMENTS = {
    error_feedback = { hooks.allreduce },
    per_parameter = { { { "weight", hooks.allreduce } } },
    warmup = { 1, hooks.allreduce },
    phases = { { {} } },
    hierarchical = { { { period = 2 } } },
    groups = { { ddprt.optim.sgd { lr = 0.01 } } },
  }
  local OPTIONS = { lr = 0.01, period = 2, increment = 0, first = 1, second = 1 }
  local function made(constructor)
    local options = {}
    for name in pairs(constructor.options) do
      options[name] = OPTIONS[name]
    end
    local object = constructor(unpack(ARGUMENTS[constructor.name] or { options }))
    return constructor.name == "muon" and ddprt.optim.groups { { "bias", ddprt.optim.sgd() }, object } or object
  end
  local function make_nothing()
    return function() end
  end
  local nothing = ddprt.optimizer { name = "nothing", guarded = true, make = make_nothing }
  local function most_in_a_step(job)
    ddprt.seed(1)
    collectgarbage() -- the last job gives its pinned memory back, which waits
    local most, last, inputs = {}, {}, ddprt.generator("shared", 1):normal(ddprt.zeros { 2, 16 })
    job.model, job.steps, job.lr = nn.sequential { nn.linear(16, 16), nn.linear(16, 16) }, STEPS + 1, 0.01
    job.optimizer, job.bucket_mb = job.optimizer or nothing, 0.001
    function job.data(request)
      for _, name in ipairs { "launches", "host_waits", "nccl_calls" } do
        local now = count(name)
        most[name] = request.step > STEADY and math.max(most[name] or 0, now - last[name]) or nil
        last[name] = now
      end
      return inputs, ddprt.tensor({ 1, 2 }, { dtype = "i32" })
    end
    ddprt.train(job)
    return most
  end
  local apart = { on_gradients = function() end }
  local plain = most_in_a_step { policy = apart }
  local found = { plain = plain }
  local KEYS, sorted_keys =
    { hooks = "hook", policies = "policy", optim = "optimizer", methods = "method" },
    require("ddprt.base.check").sorted_keys
  for _, list in ipairs(sorted_keys(KEYS)) do
    local constructors = require("ddprt." .. list)
    for _, name in ipairs(sorted_keys(constructors)) do
      local job = { [KEYS[list]] = made(constructors[name]) }
      if list == "optim" then job.policy = apart end
      local most = most_in_a_step(job)
      for column, total in pairs(most) do
        most[column] = math.ceil((total - plain[column]) / BUCKETS)
      end
      found[list .. "." .. name] = most
    end
  end
  return found
end

--- The manual's table, by the built-ins' names.
local function read_budgets()
  local budgets = {}
  for names, figures in manual.section("docs/gpu.md#what-a-step-costs"):gmatch "\n| (`[^|]+) (|[^\n]+)" do
    local row = { figures:match "| (%d+) | (%d+) | (%d+) |" }
    local list
    for name in names:gmatch "`([^`]+)`" do
      list = name:match "^%a+%." or list
      budgets[list .. name:match "[^.]+$"] = row
    end
  end
  return budgets
end

describe("a steady step on emulated CUDA #emulated", function()
  it("waits once, and keeps each built-in within the manual's budget", function()
    local found = process.ranks(2, count_built_ins, devices.with(devices.emulated, { argument = LIBRARY }))[1]
    assert.are.equal(1, found.plain.host_waits)
    local budgets, problems = read_budgets(), {}
    found.plain = nil
    for name, most in pairs(found) do
      local budget, counts = budgets[name] or { -1, -1, -1 }, {}
      local is_within = true
      for index, column in ipairs(COLUMNS) do
        counts[index], is_within = most[column], is_within and most[column] <= tonumber(budget[index])
      end
      if not is_within then table.insert(problems, ("| `%s` | %s |"):format(name, table.concat(counts, " | "))) end
      budgets[name] = nil
    end
    table.sort(problems)
    assert(#problems == 0, "these have no budget in docs/gpu.md, or are over it:\n" .. table.concat(problems, "\n"))
    assert.are.same({}, budgets)
  end)
end)

local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

--- For each built-in: the arguments that it needs, and the manual's payload for 8 steps on a 20 x 30 matrix.
local ALL = 8 * 4 * 600
local BUILT_INS = {
  hooks = {
    allreduce = { bytes = ALL },
    batched_powersgd = { bytes = 8 * 8 * 25 },
    bf16 = { bytes = ALL / 2 },
    demo = { bytes = 8 * 32 * 44 / 8 },
    error_feedback = { bytes = 8 * (600 + 2 * 8), arguments = "(quantize)" },
    fp16 = { bytes = ALL / 2 },
    noop = { bytes = 0 },
    per_parameter = { bytes = ALL / 2, arguments = "{ { '0', bf16 } }" },
    powersgd = { bytes = 8 * 4 * (20 + 30) },
    quantize = { bytes = 8 * (600 + 2 * 8) },
    quantized_allreduce = { bytes = 8 * (20 + 10) * (4 + 16) },
    sign = { bytes = 8 * 4 * (1 + 19) },
    sparseloco = { bytes = 8 * (64 * 14 / 8 + 16) },
    topk = { bytes = 8 * 8 * 6 },
    warmup = { bytes = ALL / 4, arguments = "(2, noop)" },
  },
  policies = {
    adaptive_frequency = { bytes = ALL / 8 },
    every_step = { bytes = ALL },
    freezing = { bytes = ALL / 8 },
    hierarchical = { bytes = ALL / 2 },
    local_sgd = { bytes = ALL / 8 },
    masked_accumulation = { bytes = ALL / 8 },
    phases = { bytes = ALL },
  },
  optim = {
    adam = { bytes = ALL },
    adamw = { bytes = ALL },
    groups = { bytes = ALL, arguments = "{ { '0', ddprt.optim.adam }, ddprt.optim.sgd }" },
    muon = { bytes = ALL },
    sgd = { bytes = ALL },
  },
}

local function copy_of(folder, name)
  return process.file("copy.lua", process.read(("lua/ddprt/%s/%s.lua"):format(folder, name)))
end

--- Runs on each rank. Returns the bytes of each copy, and whether it trained to the same bits as the original.
local function run_copies(ddprt, _, cases)
  local results = {}
  for index, case in ipairs(cases) do
    local function run(given)
      local keys = { lr = 0.5, optimizer = case.folder == "optim" and given or nil }
      local hook, policy = case.folder == "hooks" and given or nil, case.folder == "policies" and given or nil
      local settings = { steps = 8, shapes = { { 20, 30 } }, hook = hook, policy = policy, keys = keys }
      return require("spec.policies.simulate").run(settings)
    end
    local original, copy
    if case.folder == "optim" then
      local made = assert(loadstring("return (...)" .. (case.arguments or "")))
      original, copy = run(made(ddprt.optim[case.name])), run(made(dofile(case.path)))
    else
      original = run(case.name .. (case.arguments or ""))
      copy = run(case.arguments and ("dofile %q %s"):format(case.path, case.arguments) or case.path)
    end
    results[index] = {
      bytes = ddprt.tensor(copy.payload):sum(),
      is_same = ddprt.tensor(copy.final):eq(ddprt.tensor(original.final)):min() == 1,
    }
  end
  return results
end

describe("a copy of a built-in #cpu", function()
  it("sends the manual's bytes, and trains as the original does", function()
    local cases = {}
    for folder, known in pairs(BUILT_INS) do
      for name in process.execute({ "ls", "lua/ddprt/" .. folder }).stdout:gmatch "([%w_]+)%.lua" do
        if name ~= "init" and name ~= "schedules" then
          local arguments = assert(known[name], name .. " has no case here").arguments
          table.insert(cases, { folder = folder, name = name, arguments = arguments, path = copy_of(folder, name) })
        end
      end
    end
    assert.is_true(#cases >= 26)
    for _, results in ipairs(process.ranks(2, run_copies, { argument = cases })) do
      for index, case in ipairs(cases) do
        assert.are.same({ bytes = BUILT_INS[case.folder][case.name].bytes, is_same = true }, results[index], case.name)
      end
    end
  end)

  it("resumes to the original's losses, with no warning", function()
    local function losses(hook, policy, ...)
      local out = process.folder()
      for _, steps in ipairs { ... } do
        local words = { "train", "-n", 2, jobs.small(), "--out", out, "--resume", "--steps", steps }
        local result = process.ddprt(words, { flags = { "--hook", hook, "--policy", policy } })
        assert.is_nil(process.expect_success(result).stderr:find "warning")
      end
      return jobs.column(jobs.metrics(out), "loss")
    end
    local copied = losses(copy_of("hooks", "powersgd"), copy_of("policies", "freezing"), 9, 20)
    assert.are.same(losses("powersgd", "freezing", 20), copied)
  end)
end)

local devices = require "spec.support.devices"
local process = require "spec.support.process"

--- The emulation is slow, so it takes the cases that between them have every kind of state.
local ON_EMULATION =
  { "^hook = fp16", "^hook = error_f", "^policy = freezing", "streaming", "^sharded", "^a hook with" }

local function run_cases(ddprt, _, given)
  for name, value in pairs { period = 3, delay = 2, warmup = 4, window = 2 } do
    ddprt.args[name] = value -- for the examples
  end
  local runs, cases, results = require "spec.checkpoint.runs", require "spec.checkpoint.resume_cases", {}
  for index, name in ipairs(require("ddprt.base.check").sorted_keys(cases)) do
    for _, pattern in ipairs(given.patterns) do
      if name:find(pattern) then
        io.stderr:write("case: ", name, "\n")
        results[name] = runs.expect_exact(cases[name], given.folder .. "/" .. index, { 2, 4, 7 })
      end
    end
  end
  return results
end

devices.describe("a resumed run", function(device)
  it("has the bits of an unbroken one, with every hook, policy and kind of state", function()
    local is_emulated = device == devices.emulated
    local argument = { folder = process.folder(), patterns = is_emulated and ON_EMULATION or { "" } }
    local options = devices.with(device, { argument = argument, flags = { "--threads", 1 }, deadline = 400 })
    local summaries = process.ranks(is_emulated and 2 or 3, run_cases, options)[1]
    local names = table.concat(require("ddprt.base.check").sorted_keys(summaries), "\n")
    if is_emulated then return assert.are.equal(#ON_EMULATION, select(2, names:gsub("[^\n]+", ""))) end
    for _, built_ins in ipairs { require "ddprt.hooks", require "ddprt.policies" } do
      for name in pairs(built_ins) do
        assert.matches("%f[%w_]" .. name .. " ?[({]", names)
      end
    end
    assert.are.equal(10, summaries["a stop that one rank asks for just before a checkpoint"].steps)
    local skipped = summaries["Adam and a dynamic loss scale that differ between ranks"].skipped_steps
    assert.is_true(skipped > 0 and skipped < 12, skipped)
  end)
end)

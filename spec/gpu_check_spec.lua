local dkjson = require "dkjson"
local process = require "spec.support.process"

describe("tools/gpu-check #emulated", function()
  it("goes on past a failed hook and a failed stage, prints the failure first, and reports no time", function()
    -- The stage that times it has smaller gradients than the one that counts its passes.
    local broken = process.file("broken.lua", "return function(b) assert(b:buffer():numel() > 1e5, 'too few') end")
    local out = process.folder()
    local words = { "tools/gpu-check", "--emulate", "--build", process.build, "--out", out, "--only", "bench,passes" }
    table.move({ "--hook", broken, "--hook", "topk", "--patience", 10 }, 1, 6, #words + 1, words)
    local result = process.execute(words)
    assert.are.equal(1, result.code, result.stderr)
    assert.are.equal(result.stdout, process.read(out .. "/summary.txt"))
    local summary, lines = result.stdout:gsub("%[emulated, no GPU run%] ", "")
    assert.are.equal(lines, select(2, summary:gsub("\n", "")))
    assert.matches("^FAILED +bench [^\n]* 1 of 3 failed: [^\n]*broken.lua;.*too few.*Targets for", summary)
    assert.matches("\npassed +passes ", summary)
    assert.are.equal(4, select(2, summary:gsub("\n  not measured ", "")))
    assert.matches("==== passed +passes", process.read(out .. "/stages.log"))

    local passes = {}
    for _, row in ipairs(dkjson.decode(process.read(out .. "/hooks.json")).hooks) do
      passes[row.hook] = row.passes
      assert.is_nil(row.resnet18.ms or row.gpt2.ms)
    end
    assert.near(1, passes[broken], 0.05) -- the check for inf and NaN
    -- That check, 3 to add the residual, 1 to find the candidates, 1 to clear the result, and at most 1 to check that.
    assert.is_true(passes.topk > 6 and passes.topk < 7.5, passes.topk .. " passes")
  end)
end)

describe("the targets of tools/gpu-check", function()
  local POWERSGD = "powersgd{rank=4}"

  --- The copy moves 1 TB/s, so a pass takes 0.0447 ms on ResNet-18, and 0.498 ms on GPT-2.
  local function outcomes(gpu, mode, more)
    local folder, lines = process.folder(), {}
    for index, finding in ipairs {
      { hook = "copy", model = "gpt2", ms = 0.9955 },
      { hook = POWERSGD, is_built_in = true, passes = 8 },
      { hook = POWERSGD, model = "resnet18", ms = 0.29, pytorch_ms = 2.8 },
      { hook = POWERSGD, model = "gpt2", ms = 7.9 },
      { hook = "example.lua", model = "gpt2", ms = 50, passes = 1 },
      unpack(more or {}),
    } do
      lines[index] = dkjson.encode(finding)
    end
    process.write(folder .. "/findings", table.concat(lines, "\n"))
    process.write(folder .. "/doctor.json", dkjson.encode { gpus = { ok = true, devices = { { name = gpu } } } })
    local words = { "luajit", "tools/gpu/hook_table.lua", folder, folder .. "/hooks.json" }
    local text, found = process.expect_success(process.execute(words, { env = { GPU_CHECK_MODE = mode } })).stdout, {}
    for index, target in ipairs(dkjson.decode(process.read(folder .. "/hooks.json")).targets) do
      found[index] = target.outcome
    end
    return table.concat(found, ", "), text
  end

  it("are met or missed on an H100, and a built-in without a time leaves its target open", function()
    local found, text = outcomes("NVIDIA H100", "gpu")
    assert.are.equal("met, MISSED, met, met", found)
    assert.matches("8.0 | +0.290 +0.358 +0.8x +2.800 | +7.900 +3.982 +2.0x +%-\n", text)
    local slow = { hook = "sign", is_built_in = true, passes = 1, model = "gpt2", ms = 1 }
    assert.are.equal("met, MISSED, not measured, MISSED", (outcomes("NVIDIA H100", "gpu", { slow })))
  end)

  it("are not measured on another GPU, or under the emulation, whose times are not shown", function()
    local none = ("not measured"):rep(4, ", ")
    assert.are.equal(none, (outcomes("Tesla T4", "gpu")))
    local found, text = outcomes("NVIDIA H100", "emulated")
    assert.are.equal(none, found)
    assert.is_nil(text:find "0%.29" or text:find "2%.8" or text:find "7%.9")
  end)
end)

local devices = require "spec.support.devices"
local process = require "spec.support.process"

local RESUMED = "PowerSGD, Adam, clipping, accumulation and a loss scale"

local function run_all(_, _, argument)
  local guard_jobs, results = require "spec.train.guard_jobs", {}
  for index, name in ipairs(require("ddprt.base.check").sorted_keys(guard_jobs.kinds)) do
    results[name] = guard_jobs.run(name, argument.folder .. "/" .. index)
  end
  return { results, guard_jobs.run(argument.resumed, argument.folder .. "/resumed", 4) }
end

-- The devices sum in different orders. A step that is wrongly taken or undone moves a weight by 1e-3 or more.
local TOLERANCE = 2e-5

local function expect_near(expected, found, path)
  if type(expected) == "number" and type(found) == "number" then
    local is_near = math.abs(expected - found) <= TOLERANCE * math.max(1, math.abs(expected))
    return assert(is_near, ("%s is %s, but %s on the CPU"):format(path, found, expected))
  end
  if type(expected) ~= "table" or type(found) ~= "table" then return assert.are.equal(expected, found, path) end
  for _, keys in ipairs { expected, found } do
    for key in pairs(keys) do
      expect_near(expected[key], found[key], path .. "." .. key)
    end
  end
end

devices.describe("steps that the device skips", function(device)
  for ranks = 1, device == devices.cpu and 0 or 2 do
    it(("leave the CPU's weights, buffers and metrics on %d ranks, and resume bit for bit"):format(ranks), function()
      local function results_on(options)
        local argument = { folder = process.folder(), resumed = RESUMED }
        return process.ranks(ranks, run_all, devices.with(options, { argument = argument }))
      end
      local on_cpu = results_on(devices.cpu)
      local rows = on_cpu[1][1][RESUMED].rows
      assert.are.same(
        { false, true, true, false },
        { rows[2].skipped, rows[3].skipped, rows[4].skipped, rows[5].skipped }
      )
      for rank, found in ipairs(results_on(device)) do
        expect_near(on_cpu[rank][1], found[1], "rank " .. rank - 1)
        assert.are.same(found[1][RESUMED], found[2])
      end
    end)
  end
end)

describe("a guarded optimizer", function()
  it("cannot run a hook, on any device", function()
    assert.error_matches(function()
      process.ranks(1, function(ddprt)
        local function make()
          return function(bucket)
            bucket:reduce()
          end
        end
        local model, optimizer = ddprt.nn.linear(1, 1), ddprt.optimizer { name = "mine", guarded = true, make = make }
        ddprt.trainer({ model = model, optimizer = optimizer, lr = 1 }):step(function()
          return model(ddprt.zeros { 1, 1 }):sum()
        end)
      end)
    end, "a guarded optimizer cannot run a hook")
  end)
end)

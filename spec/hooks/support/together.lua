--- Runs many cases in one launch of ranks, and reports each as a spec of its own.
local devices = require "spec.support.devices"
local process = require "spec.support.process"

local function run_all(ddprt, world, dumps)
  local kit, failures = require "spec.hooks.support.kit", {}
  for index, dump in ipairs(dumps) do
    local passed, problem = pcall(loadstring(dump), ddprt, world, kit)
    failures[index] = not passed
      and ("rank %d: %s"):format(world.rank, type(problem) == "table" and problem.message or problem)
    if not passed then io.stderr:write(failures[index], "\n") end -- if the other ranks went on, the job ends here
  end
  return failures
end

--- `list(case)` calls `case(title, function(ddprt, world, kit) ... end)` for each. Those functions have no upvalues.
return function(ranks, device, list)
  local busted, dumps, by_rank = require "busted", {}, nil
  busted.describe(("with %d rank%s"):format(ranks, ranks == 1 and "" or "s"), function()
    busted.lazy_setup(function()
      by_rank = process.ranks(ranks, run_all, devices.with(device, { argument = dumps, flags = { "--timeout", "60" } }))
    end)
    list(function(title, body)
      assert(not debug.getupvalue(body, 1), "a case cannot use the spec's locals: " .. title)
      local index = #dumps + 1
      dumps[index] = string.dump(body)
      busted.it(title, function()
        for _, failures in ipairs(by_rank) do
          if failures[index] then error(failures[index], 0) end
        end
      end)
    end)
  end)
end

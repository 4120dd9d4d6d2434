local process = require "spec.support.process"

describe("a dense matrix product", function()
  for _, threads in ipairs { 1, 3 } do
    it(("survives the signals of LuaJIT's profiler, on %d threads"):format(threads), function()
      local sums = process.ranks(1, function(ddprt)
        local a, b = ddprt.zeros({ 64, 784 }):fill(1), ddprt.zeros({ 256, 784 }):fill(1):transpose()
        local profile, samples, out = require "jit.profile", 0, ddprt.zeros { 64, 256 }
        profile.start("i1", function(_, count)
          samples = samples + count
        end)
        while samples < 100 do
          a:matmul(b, { out = out })
        end
        profile.stop()
        return out:sum()
      end, { flags = { "--threads", threads } })
      assert.are.same({ 64 * 256 * 784 }, sums)
    end)
  end
end)

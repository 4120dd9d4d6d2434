local expect = require "spec.support.expect"
local failing = require "spec.comm.failing"
local process = require "spec.support.process"

describe("--link #cpu", function()
  it("refuses a rate without a unit that it knows, and the user's own mpirun", function()
    local script = failing.script ""
    for _, rate in ipairs { "100", "1gbyte", "0mbit", "1.2.3mbit", "2000gbit" } do
      expect.failure(process.ddprt { "run", script, "--link", rate }, "--link must be a rate", rate)
    end
    local result = failing.mpirun { process.executable, "run", script, "--link", "1gbit" }
    expect.failure(result, "--link needs ranks that ddprt starts itself")
  end)

  if process.execute({ "tools/slow-link", "none", "true" }).code ~= 0 then
    return pending "needs a network namespace, which this system forbids"
  end

  for ranks = 2, 3 do
    it(("gives each of %d ranks a queue of its own, at that rate"):format(ranks), function()
      local results = process.ranks(ranks, function(ddprt, world)
        local seconds, size = require("ddprt.ffi.job").seconds, world.size
        local function megabytes_of(rank)
          return ddprt.zeros { 250000 * (rank % size + 1) }
        end
        local started = seconds()
        world:barrier()
        world:sendrecv(
          megabytes_of(world.rank),
          (world.rank + 1) % size,
          megabytes_of(world.rank - 1),
          (world.rank - 1) % size
        )
        world:allreduce(ddprt.zeros { 60000 }, "sum") -- large enough for shared memory
        world:barrier()
        local took, classes =
          seconds() - started, io.popen("PATH=$PATH:/usr/sbin:/sbin; tc -s class show dev lo"):read "*a"
        local rate, sent = classes:match("class htb 1:" .. world.rank + 1 .. " .-rate (%w+).-Sent (%d+)")
        return { took = took, rate = rate, sent = tonumber(sent), link = require("ddprt.settings").overrides.link }
      end, { flags = { "--link", "80mbit" } })
      for index, result in ipairs(results) do
        local payload = 1e6 * index + 240000 * 2 * (ranks - 1) / ranks
        assert.are.same({ "80Mbit", 80e6 }, { result.rate, result.link })
        -- Headers and acknowledgements add a little.
        assert.is_true(result.sent > payload and result.sent < payload * 1.2, result.sent)
        assert.is_true(result.took > ranks * 1e6 * 8 / 80e6, result.took)
      end
    end)
  end

  it("reports a killed rank in one message", function()
    local text = 'world:barrier()\nif rank == 1 then ffi.C.raise(9) end\nworld:allreduce(zeros { 4 }, "sum")'
    failing.run(3, text, { "rank 1 was killed by signal 9" }, { flags = { "--link", "1gbit" } })
  end)

  it("does so too where the others lose their connections before the rank's parent has seen it die", function()
    local text = [[
      world:barrier()
      if rank == 1 then
        local close_sockets = 'for fd in /proc/$$/fd/*; do eval "exec ${fd##*/}>&-"; done'
        local parent = ffi.C.getppid()
        os.execute(("kill -STOP %d; bash -c '%s; (sleep 0.2; kill -CONT %d) &'"):format(parent, close_sockets, parent))
        ffi.C.raise(9)
      end
      world:allreduce(zeros { 4 }, "sum")]]
    failing.run(3, text, { "rank 1 was killed by signal 9" }, { flags = { "--link", "1gbit" } })
  end)

  it("says so where the system forbids it", function()
    local forbid = 'for kind in user net; do echo 0 >/proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
    local words = { process.executable, "run", "-n", 2, failing.script "", "--link", "1gbit" }
    local result = process.execute { "unshare", "--map-root-user", "sh", "-c", forbid, "sh", unpack(words) }
    expect.failure(result, "--link: this system forbids a private network")
  end)
end)

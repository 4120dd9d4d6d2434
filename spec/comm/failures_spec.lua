local failing = require "spec.comm.failing"
local process = require "spec.support.process"

local DISAGREE, STALLED = "the ranks disagree about a collective", "no progress for 1 seconds"
local IMPATIENT = { flags = { "--timeout", 1 } }

describe("a mismatch #cpu", function() -- nccl#1394
  for _, case in ipairs {
    {
      "counts",
      'allreduce(zeros { 100 }, "sum")',
      'allreduce(zeros { 200 }, "sum")',
      {
        DISAGREE,
        "ranks 0, 2: is at allreduce (sum) of 100 f32 at job.lua:2",
        "rank 1: is at allreduce (sum) of 200 f32 at job.lua:3",
      },
    },
    {
      "dtypes",
      'allreduce(zeros({ 4 }):to "f16", "sum")',
      'allreduce(zeros({ 4 }):to "bf16", "sum")',
      { "4 f16 at job.lua:2", "4 bf16 at job.lua:3" },
    },
    {
      "reductions",
      'allreduce(zeros { 4 }, "sum")',
      'allreduce(zeros { 4 }, "max")',
      { "(sum) of 4 f32 at job.lua:2", "(max) of 4 f32 at job.lua:3" },
    },
    {
      "roots",
      "broadcast(zeros { 4 }, 0)",
      "broadcast(zeros { 4 }, 1)",
      { "from rank 0 at job.lua:2", "from rank 1 at job.lua:3" },
    },
    {
      "collectives",
      "barrier()",
      "allgather(zeros { 4 })",
      { "barrier at job.lua:2", "allgather of f32 at job.lua:3" },
    },
    {
      "keys",
      "reduce_dict { a = 1 }",
      "reduce_dict { b = 1 }",
      { "reduce_dict of {a}", "reduce_dict of {b}", "job.lua:3" },
    },
    {
      "group lists",
      "group { 0, 1 }",
      "group { 1, 2 }",
      { "job.lua:2: group: this rank listed {0, 1}, but rank 1 listed another" },
    },
  } do
    it("of " .. case[1] .. " names each rank's call and line", function()
      failing.run(3, ("if rank ~= 1 then world:%s\nelse world:%s end"):format(case[2], case[3]), case[4])
    end)
  end

  for _, sent in ipairs { "zeros { 200000 }", "zeros { 0 }", 'zeros({ 100 }):to "i32"' } do
    it("of a recv and the send of " .. sent .. " names both", function()
      local text = ("if rank == 0 then world:send(%s, 1)\nelse world:recv(zeros { 100 }, 0) end"):format(sent)
      failing.run(2, text, { "rank 1: recv of 100 f32 from rank 0 at job.lua:3", "rank 0's send of", "job.lua:2" })
    end)
  end
end)

describe("the job ends with one message #cpu", function()
  local function misbehave(culprit, how)
    return ('world:barrier()\nif rank == %d then %s end\nworld:allreduce(zeros { 4 }, "sum")'):format(culprit, how)
  end
  local WAITING = "is at allreduce (sum) of 4 f32 at job.lua:4"

  for _, case in ipairs {
    { "raises", 1, 'error "boom"', { "rank 1: job.lua:3: boom" } },
    {
      "skips a collective",
      1,
      "return",
      { DISAGREE, "ranks 0, 2: " .. WAITING, "rank 1: is at the end of the program" },
    },
    { "exits with 0", 0, "os.exit(0)", { DISAGREE, "ranks 1-2: " .. WAITING, "rank 0: is at the end of the program" } },
    { "exits with 3", 2, "os.exit(3)", { "rank 2: the program exited with status 3", "job.lua:2" } },
    {
      "is killed",
      1,
      "ffi.C.raise(9)",
      { "rank 1 was killed by signal 9", "the last collective was at job.lua:2" },
    },
    { "is stopped", 1, "ffi.C.raise(19)", { STALLED, WAITING, "rank 1: does not answer" }, IMPATIENT },
    { "is stopped, and is rank 0", 0, "ffi.C.raise(19)", { STALLED, WAITING, "rank 0: does not answer" }, IMPATIENT },
    {
      "spins",
      1,
      "while true do end",
      { STALLED, WAITING, "rank 1: is not in a collective", "barrier at job.lua:2" },
      IMPATIENT,
    },
  } do
    it("when a rank " .. case[1], function()
      failing.run(3, misbehave(case[2], case[3]), case[4], case[5])
    end)
  end

  it("when all ranks raise the same error", function()
    failing.run(3, 'world:barrier()\nerror "boom"', { "ranks 0-2: job.lua:3: boom" })
  end)

  it("when a send is never received", function()
    local text = "if rank == 0 then world:send(zeros { 1 }, 1, { async = true }) end"
    failing.run(2, text, { STALLED, "rank 0: is at send of 1 f32 to rank 1 at job.lua:2" }, IMPATIENT)
  end)

  it("when a rank skips a collective under --no-check", function()
    failing.run(2, misbehave(1, "return"), { STALLED, WAITING }, { flags = { "--timeout", 1, "--no-check" } })
  end)

  for name, number in pairs { SIGINT = 2, SIGTERM = 15 } do
    it("when the launcher gets " .. name, function()
      local script =
        failing.script(misbehave(1, ("ffi.C.kill(tonumber(arg[1]), %d); while true do end"):format(number)))
      local result = process.execute { "sh", "-c", 'exec "$0" run -n 2 "$1" $$', process.executable, script }
      failing.expect(result, script, { "stopped by signal " .. number, "1: the last collective was at job.lua:2" })
      assert.are.equal(128 + number, result.code)
    end)
  end
end)

describe("under the user's own mpirun #cpu", function()
  local modules = process.build .. "/lua/?"
  local env = {
    OMPI_ALLOW_RUN_AS_ROOT = 1,
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = 1,
    OMPI_MCA_plm_rsh_agent = "",
    OMPI_MCA_pml = "ob1",
    OMPI_MCA_btl = "self,vader",
    LUA_PATH = ("%s.lua;%s/init.lua;%s"):format(modules, modules, package.path),
  }

  for name, command in pairs { ["ddprt run"] = { process.executable, "run" }, luajit = { "luajit" } } do
    local function mpirun(script)
      local words = { "mpirun", "--oversubscribe", "-n", 2, unpack(command) }
      words[#words + 1] = script
      return process.execute(words, { env = env })
    end

    it(name .. " joins the world", function()
      local script = failing.script 'io.write(world:allreduce(ddprt.tensor { rank + 1 }, "sum"):item())'
      assert.are.equal("33", process.expect_success(mpirun(script)).stdout)
    end)

    it(name .. " reports a mismatch once", function()
      local script = failing.script 'world:allreduce(zeros { rank }, "sum")'
      local result = mpirun(script)
      result.stderr = result.stderr:gsub("%[warn%] Epoll[^\n]*\n", "") -- now and then, from mpirun's own shutdown
      -- Only Open MPI 4 can be kept from adding a notice of its own.
      if not process.execute({ "mpirun", "--version" }).stdout:find "%) 4%." then
        result.stderr = result.stderr:gsub("%-%-%-%-%-.*", "")
      end
      failing.expect(result, script, { DISAGREE, "rank 1: is at allreduce (sum) of 1 f32 at job.lua:2" })
    end)
  end
end)

local failing = require "spec.comm.failing"
local jobs = require "spec.support.jobs"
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

  for _, call in ipairs {
    'allreduce(%s, "sum")',
    'reduce(%s, "sum", 0)',
    "broadcast(%s, 0)",
    'reduce_scatter(%s, "sum")',
    "alltoall(%s)",
    "allgather(%s, { equal = true })",
    "reduce_dict { x = %s }",
  } do
    it("of shapes in " .. call:match "[%w_]+" .. " gives both", function()
      failing.run(2, "world:" .. call:format "zeros(rank == 0 and { 4, 6 } or { 6, 4 })", { "[4, 6]", "[6, 4]" })
    end)
  end

  it("of shapes in a send and a recv gives both, and a flat tensor matches any", function()
    local text = [[
for _, pair in ipairs { { { 24 }, { 4, 6 } }, { { 4, 6 }, { 24 } }, { { 4, 6 }, { 6, 4 } } } do
  if rank == 0 then world:send(zeros(pair[1]), 1) else world:recv(zeros(pair[2]), 0) end
end]]
    failing.run(2, text, { "rank 1: recv of [6, 4] f32 from rank 0", "rank 0's send of [4, 6] f32" })
  end)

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
    { "crashes past its exit handlers", 0, "ffi.C._exit(7)", { "rank 0 ended abruptly, with status 7", "job.lua:2" } },
    { "leaves with 0 past its exit handlers", 2, "ffi.C._exit(0)", { "rank 2 ended abruptly, with status 0" } },
    { "is stopped", 1, "ffi.C.raise(19)", { STALLED, WAITING, "rank 1: does not answer" }, IMPATIENT },
    { "is stopped, and is rank 0", 0, "ffi.C.raise(19)", { STALLED, WAITING, "rank 0: does not answer" }, IMPATIENT },
    {
      "spins, and is rank 0",
      0,
      "while true do end",
      { STALLED, WAITING, "rank 0: is not in a collective; its last collective was barrier at job.lua:2" },
      IMPATIENT,
    },
  } do
    it("when a rank " .. case[1], function()
      failing.run(3, misbehave(case[2], case[3]), case[4], case[5])
    end)
  end

  for fault, said in pairs { ["ffi.C.raise(19)"] = "does not answer", ["ffi.C.usleep(2e7)"] = "is not in a" } do
    it("when the last of more ranks than a message has lines " .. said, function()
      local text = "world:barrier()\nif rank == 17 then " .. fault .. " end\nworld:recv(zeros { 1 }, (rank + 1) % 18)"
      failing.run(18, text, { "rank 17: " .. said, "(and 1 more such line)" }, IMPATIENT)
    end)
  end

  --- Options under which rank 1 runs `text` before it joins the job.
  local function while_loading(text, ...)
    local start = ('if os.getenv "OMPI_COMM_WORLD_RANK" == "1" then %s end\n'):format(text)
    local real = package.searchpath("argparse", package.path)
    local folder = process.file("argparse.lua", start .. ("return dofile %q"):format(real)):match "^(.*)/"
    return { flags = { ... }, env = { LUA_PATH = folder .. "/?.lua;;" } }
  end

  it("when a rank is stuck before it has joined", function()
    local options = while_loading('os.execute "sleep 60"', "--timeout", 0.2)
    failing.run(2, "", { "rank 1 has failed to start for 0.2 seconds" }, options)
  end)

  it("when a rank is killed before it has joined", function()
    failing.run(2, "", { "rank 1 was killed by signal 9" }, while_loading 'os.execute "kill -9 $PPID"')
  end)

  it("when a hook spins, and names the hook's file and line", function()
    local job = jobs.small "hook = function() while true do end end"
    local result = process.ddprt { "train", job, "--timeout", 1 }
    failing.expect(result, job, { STALLED, "rank 0: is still in", "job.lua:" .. jobs.KEYS_LINE })
  end)

  it("when a data file is cut short under all ranks", function()
    local header = "{'descr': '<f4', 'fortran_order': False, 'shape': (4194304,), }"
    local path =
      process.file("x.npy", "\147NUMPY\1\0\118\0" .. ("%-99s%18s\n"):format(header, "") .. ("\0"):rep(2 ^ 24))
    local text = "local x = ddprt.data.read(%q); world:barrier(); io.open(%q, 'w'):close(); x:sum(); world:barrier()"
    failing.run(2, text:format(path, path), { path .. " was cut short" })
  end)

  it("after all that the ranks printed, even where that looks like Open MPI's notices or like ours", function()
    local notice = ("-"):rep(74) .. "\nmpirun noticed that process rank 0 exited on signal 6\nddprt: error: no\n"
    local script = failing.script(([[
if rank == 1 then
  for line = 1, 20000 do print(line) end
  io.stderr:write(%q)
  ffi.C.raise(9)
end
world:barrier()]]):format(notice))
    local result = process.ddprt { "run", "-n", 2, script }
    assert.are.equal(20000, select(2, result.stdout:gsub("%d+\n", "")))
    assert.are.equal(notice, result.stderr:sub(1, #notice))
    result.stderr = result.stderr:sub(#notice + 1)
    failing.expect(result, script, { "rank 1 was killed by signal 9" })
  end)

  it("and with Open MPI's own words, when MPI cannot start", function()
    local result = process.ddprt({ "run", "-n", 2, failing.script "" }, { env = { OMPI_MCA_pml = "nonesuch" } })
    assert.are_not.equal(0, result.code)
    -- Open MPI 4 now and then garbles a rank's notice on its way to mpirun, which then complains of show_help.c.
    local notices = assert(result.stderr:match "^(.*)ddprt: error: ", result.stderr)
    assert(notices:find "nonesuch" or notices:find "show_help%.c", result.stderr)
  end)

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

  for name, number in pairs { SIGINT = 2, SIGUSR1 = 10, SIGTERM = 15 } do
    it("when the launcher gets " .. name, function()
      local script =
        failing.script(misbehave(1, ("ffi.C.kill(tonumber(arg[1]), %d); while true do end"):format(number)))
      local result = process.execute { "sh", "-c", 'exec "$0" run -n 2 "$1" $$', process.executable, script }
      failing.expect(result, script, { "stopped by signal " .. number, "1: the last collective was at job.lua:2" })
      assert.are.equal(128 + number, result.code)
    end)
  end
end)

describe("nothing is left, not even a stopped rank or its child, #cpu", function()
  for victim, pid in pairs { ["the launcher"] = 'tonumber(os.getenv "LAUNCHER")', mpirun = failing.MPIRUN } do
    it("when SIGKILL hits " .. victim, function()
      local script = failing.script(([[
local folder = os.getenv "OMPI_MCA_btl_vader_backing_directory"
if rank == 1 then
  os.execute(("(echo %%s; ls %%s) >%%s"):format(folder, folder, arg[1]))
  os.execute("sh -c 'sleep 60; :' " .. arg[0] .. " &")
end
world:barrier()
if rank == 1 then ffi.C.raise(19) end
ffi.C.usleep(200000)
ffi.C.kill(%s, 9)
world:barrier()]]):format(pid))
      local note = process.folder() .. "/note"
      local result = failing.launch { "run", "-n", 2, script, note }
      assert.are.equal(137, result.code, result.stderr)
      if victim == "mpirun" then failing.expect(result, script, { "mpirun was killed by signal 9" }) end
      failing.expect_no_process(script)
      local folder, files = process.read(note):match "^(.-)\n(.*)$"
      assert.matches("segment", files)
      assert.is_nil(io.open(folder))
    end)
  end
end)

describe("under the user's own mpirun #cpu", function()
  it("the ranks end, and remove its shared memory, when it is killed", function()
    local script = failing.script [[
if rank == 0 then os.execute(("grep -o '/dev/shm/.*_segment.*' /proc/%d/maps >%s"):format(ffi.C.getpid(), arg[1])) end
world:barrier()
if rank == 0 then ffi.C.kill(ffi.C.getppid(), 9) end
ffi.C.usleep(6e7)]]
    local note = process.folder() .. "/note"
    failing.mpirun { process.executable, "run", script, note }
    failing.expect_no_process(script)
    assert.matches("segment", process.read(note))
    for path in io.lines(note) do
      assert.is_nil(io.open(path), path)
    end
  end)

  for name, command in pairs { ["ddprt run"] = { process.executable, "run" }, luajit = { "luajit" } } do
    local function mpirun(script)
      local words = { unpack(command) }
      words[#words + 1] = script
      return failing.mpirun(words)
    end

    it(name .. " joins the world", function()
      local script = failing.script 'io.write(world:allreduce(ddprt.tensor { rank + 1 }, "sum"):item())'
      assert.are.equal("33", process.expect_success(mpirun(script)).stdout)
    end)

    it(name .. " reports a mismatch once", function()
      local script = failing.script 'world:allreduce(zeros { rank }, "sum")'
      local result = mpirun(script)
      failing.expect(result, script, { DISAGREE, "rank 1: is at allreduce (sum) of 1 f32 at job.lua:2" })
    end)
  end
end)

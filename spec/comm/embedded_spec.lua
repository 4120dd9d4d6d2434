-- The core as a host uses it: several roots on one thread, over the specs' own transport, in plain LuaJIT.
local devices = require "spec.support.devices"
local process = require "spec.support.process"

local PREAMBLE = [[
local ddprt, ffi, library = require "ddprt", require "ffi", require "ddprt.ffi.library"
local C, ranks = library.C, require("spec.support.local_transport").ranks
local function message(status)
  return status ~= 0 and ffi.string(C.ddprt_last_error()) or nil
end
local function start(kind, comm, info, ...)
  local work = ffi.new "ddprt_work *[1]"
  local problem = message(C["ddprt_comm_" .. kind .. "_with"](work, comm, ffi.new("ddprt_call_info", info), ...))
  return not problem and ffi.gc(work[0], C.ddprt_work_free), problem
end
local function wait(work)
  return message(C.ddprt_work_wait(work))
end
local function with_wire(comm, wire)
  local narrowed = ffi.new "ddprt_comm *[1]"
  assert(C.ddprt_comm_with_wire(narrowed, comm, wire) == 0)
  return narrowed[0]
end
]]

--- Returns what the text returns, and checks that the process lived to its end without loading MPI.
local function hosted(text, env)
  local script = process.file(
    "host.lua",
    PREAMBLE
      .. ("local result = (function()\n%s\nend)()\n"):format(text)
      .. 'assert(not io.open("/proc/self/maps"):read("*a"):find "libmpi", "MPI was loaded")\n'
      .. 'io.write(require("dkjson").encode(result))'
  )
  local path = ("%s/lua/?.lua;%s/lua/?/init.lua;./?.lua;;"):format(process.build, process.build)
  env = env or {}
  env.LUA_PATH = path
  local result = process.expect_success(process.execute({ "luajit", script }, { env = env }))
  assert.are.equal("", result.stderr)
  return (require("dkjson").decode(result.stdout))
end

describe("roots over a host's transport #cpu", function()
  it("reduce, carry the flag and count their own traffic, with polls that never block", function()
    local result = hosted [[
      local job, other, x, flags, works, early = ranks(3), ranks(2), {}, {}, {}, {}
      for i = 1, 3 do
        x[i], flags[i] = ddprt.tensor { i, 10 * i }, ddprt.tensor({ i == 2 and 1 or 0 }, { dtype = "i32" })
        works[i] = start("allreduce", job[i], { flag = flags[i] }, x[i], C.DDPRT_MEAN)
        early[i] = i < 3 and C.ddprt_work_poll(works[i])
      end
      local result = { early = early }
      for i = 1, 3 do
        result[tostring(i)] = { x[i]:totable(), flags[i]:item() }
      end
      local own, others = C.ddprt_comm_traffic(job[1]), C.ddprt_comm_traffic(other[1])
      result.bytes = { tonumber(own.payload_nbytes), tonumber(others.payload_nbytes) }
      return result]]
    local each = { { 2, 20 }, 1 }
    assert.are.same(
      { early = { false, false, false }, bytes = { 8, 0 }, ["1"] = each, ["2"] = each, ["3"] = each },
      result
    )
  end)

  it("get 16-bit wires, sends and splits from a transport that knows nothing of the first two", function()
    local result = hosted [[
      local job, x, got, splits, result = ranks(3), {}, {}, {}, {}
      for i = 1, 3 do
        x[i], got[i] = ddprt.zeros({ 300000 }):fill(i == 1 and 131072 * 3 or 0), ddprt.zeros { 1 }
        start("allreduce", with_wire(job[i], C.DDPRT_F16), {}, x[i], C.DDPRT_MEAN)
        local sent = ddprt.tensor { 256 * i + 0.5 }
        start("sendrecv", with_wire(job[i], C.DDPRT_BF16), {}, got[i], i % 3, sent, (i + 1) % 3)
        splits[i] = start("split", job[i], {}, i == 2 and -1 or 0, -i)
      end
      for i = 1, 3 do
        assert(not wait(splits[i]))
        local group = C.ddprt_work_group(splits[i])
        result[i] = { x[i]:min(), x[i]:max(), got[i]:item(), group ~= nil and C.ddprt_comm_rank(group) }
      end
      return result]]
    assert.are.same({ { 131072, 131072, 512, 1 }, { 131072, 131072, 768, false }, { 131072, 131072, 256, 0 } }, result)
  end)

  it("count each finite element of a 16-bit all-reduce once, when the transport counts them too", function()
    local result = hosted [[
      local result, round = {}, 2 ^ 18
      for case, late_value in ipairs { 1, 0 / 0 } do
        local job, works = ranks(2), {}
        for i = 1, 2 do
          local x, flag = ddprt.zeros { 2 * round }, ddprt.zeros({ 1 }, { dtype = "i32" })
          x:narrow(1, round, round):fill(late_value)
          works[i] = start("allreduce", with_wire(job[i], C.DDPRT_BF16), { flag = flag }, x, C.DDPRT_SUM)
        end
        assert(not wait(works[1]))
        result[case] = C.ddprt_work_is_known_finite(works[1])
      end
      return result]]
    assert.are.same({ true, false }, result)
  end)

  it("take a NULL info, and leave a call of a negative bucket out of the timeline", function()
    local result = hosted [[
      local job, work = ranks(2), ffi.new "ddprt_work *[1]"
      assert(C.ddprt_timeline_open(0, 0, 2 ^ 16) == 0)
      local works = { start("barrier", job[1], { bucket = -1 }), (start("barrier", job[2], { bucket = -1 })) }
      local before = C.ddprt_timeline_nbytes()
      assert(not wait(works[1]) and not wait(works[2]))
      local is_left_out = C.ddprt_timeline_nbytes() == before
      assert(C.ddprt_comm_barrier_with(work, job[1], nil) == 0)
      start("barrier", job[2], {})
      return { is_left_out, wait(work[0]) or "done" }]]
    assert.are.same({ true, "done" }, result)
  end)

  it("live on when one of their other communicators is given to ddprt_comm_free", function()
    local result = hosted [[
      local job, x = ranks(2), { ddprt.tensor { 1 }, ddprt.tensor { 2 } }
      for i = 1, 2 do
        start("allreduce", job[i], {}, x[i], C.DDPRT_SUM)
      end
      C.ddprt_comm_free(with_wire(job[1], C.DDPRT_BF16))
      return { x[1]:item() }]]
    assert.are.same({ 3 }, result)
  end)

  it("name both calls of a mismatch on every rank, and fail their later calls", function()
    local result = hosted [[
      local job, works, result = ranks(3), {}, {}
      for i = 1, 3 do
        local info = { site = i == 2 and "b.lua:7" or "a.lua:3", step = 4 }
        works[i] = start("allreduce", job[i], info, ddprt.zeros { i == 2 and 200 or 100 }, C.DDPRT_SUM)
      end
      for i = 1, 3 do
        result[i] = { wait(works[i]), (select(2, start("barrier", job[i], {}))) }
      end
      return result]]
    assert.are.equal(3, #result)
    for _, messages in ipairs(result) do
      local both = "the ranks disagree about a collective; all must make the same calls in the same order\n"
        .. "  rank 0: is at allreduce (sum) of 100 f32 at a.lua:3 (step 4)\n"
        .. "  rank 1: is at allreduce (sum) of 200 f32 at b.lua:7 (step 4)"
      assert.are.equal(both, messages[1]:sub(-#both))
      assert.are.equal("an earlier collective failed: " .. messages[1], messages[2])
    end
  end)

  it("report a transport's error for all queued work and on using its tensor, and leave other roots working", function()
    local result = hosted [[
      local job, break_network = ranks(2)
      local other, x, y = ranks(2), ddprt.zeros { 4 }, { ddprt.tensor { 1 }, ddprt.tensor { 2 } }
      local first = start("barrier", job[1], { site = "a.lua:1" })
      start("allreduce", job[1], {}, x, C.DDPRT_SUM)
      assert(not C.ddprt_work_poll(first))
      break_network()
      assert(C.ddprt_work_poll(first))
      for i = 1, 2 do
        start("allreduce", other[i], {}, y[i], C.DDPRT_SUM)
      end
      return { wait(first), select(2, pcall(x.sum, x)), y[1]:item() }]]
    assert.are.equal("barrier at a.lua:1: the network is down", result[1])
    assert.matches("host.lua:%d+: .*barrier at a.lua:1: the network is down", result[2])
    assert.are.equal(3, result[3])
  end)

  it("time out when a rank never comes, in a wait and in polls", function()
    local result = hosted [[
      local waited = start("barrier", ranks(2, 0.05)[1], { site = "a.lua:1" })
      local polled = start("barrier", ranks(2, 0.05)[1], {})
      repeat until C.ddprt_work_poll(polled)
      return { wait(waited), wait(polled) }]]
    assert.matches("^barrier at a.lua:1: no progress for 0.05 seconds", result[1])
    assert.matches("^barrier: no progress for 0.05 seconds", result[2])
  end)

  it("fail their unfinished work, and release its tensors, when they are freed", function()
    local result = hosted [[
      local job, before = ranks(2), C.ddprt_memory_in_use()
      local x = ddprt.zeros { 1000 }
      local work = start("allreduce", job[1], {}, x, C.DDPRT_SUM)
      x:close()
      C.ddprt_work_poll(work)
      local is_held = C.ddprt_memory_in_use() > before
      C.ddprt_comm_free(job[1])
      C.ddprt_comm_free(job[2])
      return { is_held, C.ddprt_memory_in_use() == before, wait(work) }]]
    assert.are.same({ true, true, "allreduce (sum) of 1000 f32: its communicator was freed" }, result)
  end)

  it("leave the signals, the threads' masks, OpenMP's settings and the environment as they were", function()
    local result = hosted [[
      ffi.cdef "extern char **environ; int omp_get_max_threads(void), omp_get_dynamic(void);"
      ffi.cdef "void omp_set_num_threads(int), omp_set_dynamic(int);"
      local omp = ffi.load "libgomp.so.1"
      omp.omp_set_num_threads(3)
      omp.omp_set_dynamic(1)
      local function state()
        local lines, index = { omp.omp_get_max_threads(), omp.omp_get_dynamic() }, 0
        while ffi.C.environ[index] ~= nil do
          lines[#lines + 1], index = ffi.string(ffi.C.environ[index]), index + 1
        end
        local masks = {}
        for file in io.popen("ls /proc/$PPID/task/*/status"):read("*a"):gmatch "%S+" do
          -- The low 32 signals only: glibc takes two of the others when a thread starts.
          for name, mask in io.open(file):read("*a"):gmatch "(Sig[BIC]%a+):%s*%x%x%x%x%x%x%x%x(%x+)" do
            lines[#lines + 1], masks[name .. mask] = not masks[name .. mask] and name .. mask or nil, true
          end
        end
        return table.concat(lines, "\n")
      end
      local before, job, x = state(), ranks(2), {}
      for i = 1, 2 do
        x[i] = ddprt.zeros({ 256, 784 }):fill(1):matmul(ddprt.zeros({ 256, 784 }):fill(1):transpose())
        start("allreduce", job[i], {}, x[i], C.DDPRT_SUM)
      end
      return { x[1]:min(), before, state() }]]
    assert.are.equal(2 * 784, result[1])
    assert.matches("SigBlk", result[2])
    assert.are.equal(result[2], result[3])
  end)
end)

describe("roots over a host's transport #emulated", function()
  it("stage CUDA tensors and their flag through the host", function()
    local text = [[
      local job, x, flags, result = ranks(2), {}, {}, {}
      for i = 1, 2 do
        x[i] = ddprt.tensor({ i, 10 * i }, { device = "cuda" })
        flags[i] = ddprt.tensor({ i - 1 }, { dtype = "i32", device = "cuda" })
        start("allreduce", job[i], { flag = flags[i] }, x[i], C.DDPRT_SUM)
      end
      for i = 1, 2 do
        result[i] = { x[i]:totable(), flags[i]:item() }
      end
      return result]]
    local result = hosted(text, { DDPRT_CUDA_MODULE = devices.emulated.env.DDPRT_CUDA_MODULE })
    assert.are.same({ { { 3, 30 }, 1 }, { { 3, 30 }, 1 } }, result)
  end)

  it("finish a failed call's copies before they release its tensor", function()
    local text = [[
      local function reduce(comm)
        local x = ddprt.zeros({ 1000 }, { device = "cuda" })
        return x, start("allreduce", comm, { is_unchecked = true }, x, C.DDPRT_SUM)
      end
      local job, other = ranks(2), ranks(2)
      start("sendrecv", job[2], {}, nil, 0, ddprt.zeros { 1 }, 0)
      local _, early = reduce(job[2])
      for _ = 1, 10 do
        C.ddprt_work_poll(early)
      end
      local x, work = reduce(job[1])
      -- This receive fails at once, while the result of the all-reduce is on its way back to the device.
      start("sendrecv", job[1], {}, ddprt.zeros { 2 }, 1, nil, 0)
      assert(wait(work):find "does not match")
      x:fill(1):sum()
      reduce(other[2])
      reduce(other[1]):sum() -- runs whatever is left on the communication stream
      return { x:sum() }]]
    assert.are.same({ 1000 }, hosted(text, { DDPRT_CUDA_MODULE = devices.emulated.env.DDPRT_CUDA_MODULE }))
  end)
end)

local devices = require "spec.support.devices"
local process = require "spec.support.process"

local BANNED = [[
  exit _exit _Exit quick_exit abort __assert_fail raise kill pause alarm fork atexit __cxa_atexit on_exit
  signal sigaction sigaltstack setenv putenv unsetenv chdir umask setlocale setrlimit sched_setaffinity]]

describe("libddprt #cpu", function()
  it("marks the functions of its two headers as public, and all its other symbols as internal", function()
    local declared, public = {}, {}
    local headers = process.read "runtime/include/ddprt.h" .. process.read "runtime/include/ddprt_embed.h"
    for name in headers:gmatch "(ddprt_[%w_]+)%(" do
      declared[name] = "DDPRT_0"
    end
    local listing =
      process.expect_success(process.execute { "nm", "-D", "--defined-only", process.build .. "/libddprt.so" })
    for name, version in listing.stdout:gmatch "%x+ [^A] ([^@\n]+)@*([^\n]*)" do
      assert.matches("^ddprt_", name)
      public[name] = version ~= "DDPRT_INTERNAL" and version or nil
    end
    assert.are.same(declared, public)
  end)

  it("links no MPI, and imports nothing that ends the process or changes it as a whole", function()
    local library = process.build .. "/libddprt.so"
    local headers = process.expect_success(process.execute { "objdump", "-p", library }).stdout
    assert.matches("NEEDED%s+libc%.so", headers)
    assert.is_nil(headers:match "NEEDED%s+(%S*mpi%S*)")
    local banned, imported = {}, {}
    for name in BANNED:gmatch "%S+" do
      banned[name] = true
    end
    local listing = process.expect_success(process.execute { "nm", "-D", "--undefined-only", library }).stdout
    assert.matches("U malloc", listing)
    for name in listing:gmatch "[Uw] ([^@\n]+)" do
      imported[#imported + 1] = (banned[name] or name:find "^P?MPI_") and name or nil
    end
    assert.are.same({}, imported)
  end)

  it("exports, with its modules and the command, every function that the bindings declare", function()
    local exported, count = {}, 0
    for _, file in ipairs { "libddprt.so", "libddprt_mpi.so", "libddprt_text.so", "ddprt" } do
      local listing = process.execute { "nm", "-D", "--defined-only", process.build .. "/" .. file }
      for name in process.expect_success(listing).stdout:gmatch " T (ddprt_[%w_]+)" do
        exported[name] = true
      end
    end
    for name in dofile(process.build .. "/lua/ddprt/ffi/generated.lua").declarations:gmatch "(ddprt_[%w_]+)%(" do
      assert(exported[name], name .. " is declared and not exported")
      count = count + 1
    end
    assert.is_true(count > 150)
  end)
end)

devices.describe("freeing a tensor of the caller's memory", function(device)
  it("loses no error of an earlier operation", function()
    process.ranks(1, function(ddprt)
      local ffi, library = require "ffi", require "ddprt.ffi.library"
      local C, tensor = library.C, require "ddprt.ffi.tensor"
      local x, far = ddprt.zeros(4), ddprt.tensor({ 9 }, { dtype = "i32" })
      local on, shape = C.ddprt_tensor_device(x), tensor.c_shape("wrap", 4)
      ffi.cdef "void free(void *);"
      local wrapped = tensor.make(nil, C.ddprt_tensor_wrap, on, C.DDPRT_F32, shape, tensor.address(x), ffi.C.free, nil)
      assert.error_matches(function()
        local picked = x:gather(far)
        wrapped:close()
        picked:totable()
      end, "position 9 is out of range")
    end, device)
  end)
end)

describe("topk_encode, when memory runs out #cpu", function()
  it("leaves the residual as it was", function()
    process.ranks(1, function(ddprt)
      local ffi = require "ffi"
      ffi.cdef "int setrlimit(int, const uint64_t *); int getrlimit(int, uint64_t *);"
      local RLIMIT_AS, count, limits = 9, 2 ^ 22, ffi.new "uint64_t[2]"
      local buffer, residual = ddprt.zeros(count):fill(1), ddprt.zeros(count):fill(2)
      local pages = assert(io.open "/proc/self/statm"):read "*n"
      ffi.C.getrlimit(RLIMIT_AS, limits)
      -- The results take 8 MiB and fit, but the scratch takes 16 MiB more.
      ffi.C.setrlimit(RLIMIT_AS, ffi.new("uint64_t[2]", pages * 4096 + 16 * 2 ^ 20, limits[1]))
      local fits, result = pcall(ddprt.compress.topk_encode, buffer, count / 4, { residual = residual })
      ffi.C.setrlimit(RLIMIT_AS, limits)
      assert.is_false(fits)
      assert.matches("out of memory", result)
      assert.are.same({ 2, 2 }, { residual:min(), residual:max() })
    end, { env = { DDPRT_CPU_PATH = "portable" } })
  end)
end)

-- The other CUDA specs mean something only while the emulation is strict. Its self-test holds the cases.
local emulated = (os.getenv "DDPRT_BUILD" or "build") .. "/emulated"

local function quote(text)
  return "'" .. text:gsub("'", [['\'']]) .. "'"
end

local function selftest(argument, switches)
  local command = "exec 2>&1; unset DDPRT_EMULATE_ORDER DDPRT_EMULATE_GPUS DDPRT_EMULATE_MEMORY_MB"
    .. " DDPRT_EMULATE_NO_DRIVER DDPRT_EMULATE_CAPABILITY; %s %s %s; echo $?"
  local pipe = assert(io.popen(command:format(switches or "", quote(emulated .. "/selftest"), argument)))
  local output, status = pipe:read("*a"):match "^(.-)(%d+)\n$"
  pipe:close()
  return tonumber(status), output
end

local FORWARD, REVERSE = "DDPRT_EMULATE_ORDER=forward", "DDPRT_EMULATE_ORDER=reverse"

-- A case runs under each of its `switches`, by default the two orders. It must exit with `status`, by default 0, and
-- complain as the pattern `says`. Without one it must not complain at all.
local expectations = {
  alternates_by_default = { switches = { "" } },
  shows_unordered_streams_both_ways = { switches = { "" } },
  has_no_driver = { switches = { "DDPRT_EMULATE_NO_DRIVER=1" } },
  has_no_gpu = { switches = { "DDPRT_EMULATE_GPUS=0" } },
  runs_out_of_memory = { switches = { "DDPRT_EMULATE_MEMORY_MB=1" } },

  enforces_launch_bounds = { says = "257 threads exceeds __launch_bounds__%(256%)" },
  faults_when_the_host_reads_device_memory = { status = 128 + 11, says = "host code touched device memory" },
  keeps_a_device_for_each_thread = { says = "the stream is on device 2, not 0" },
  refuses_a_host_pointer_in_a_kernel = { says = "wrote 4 bytes at %w+, in host memory" },
  refuses_a_lane_outside_its_mask = { says = "is not in its own mask 0xffff" },
  refuses_a_load_before_the_start = { says = "read 4 bytes at %w+, outside every allocation" },
  refuses_a_misaligned_load = { says = "not aligned to 16 bytes, at .*memory%.cpp:%d+" },
  refuses_a_misaligned_store = { says = "not aligned to 16 bytes, at .*memory%.cpp:%d+" },
  refuses_a_scan_past_the_end = { says = "read 4 bytes at %w+, outside every allocation" },
  refuses_a_shared_index_past_the_end = { says = "thread 32 .* indexed outside an array" },
  refuses_a_skipped_barrier = { says = "threads%.cpp:%d+: .* at a barrier for thread 37, which has returned" },
  refuses_a_skipped_shuffle = { says = "at a warp operation for thread 20, which waits for something else" },
  refuses_a_split_barrier = { says = "at a barrier for thread 32, which waits for something else" },
  refuses_a_store_past_the_end = { says = "wrote 4 bytes at %w+, outside every allocation" },
  refuses_a_wide_load_across_the_end = { says = "read 16 bytes at %w+, outside every allocation" },
  refuses_bad_copies = { says = "the kind is wrong for a copy from host to device" },
  refuses_bad_launch_sizes = { says = "no GPU launches %(0, 1, 1%) blocks" },
  refuses_bad_products = { says = "the leading dimension of A is 2, but A has 4 rows" },
  refuses_dead_handles = { says = "the stream was destroyed.*the event was destroyed" },
  refuses_freed_memory = { says = "not a live allocation.*outside every allocation" },
  refuses_memory_of_another_gpu = { says = "in another GPU's memory" },
  refuses_too_little_storage_for_cub = { says = "wrote 1 bytes at %w+, outside every allocation" },

  refuses_a_race_between_blocks = { says = "global memory: .* read a value at races.cpp:%d+, and another block wrote" },
  refuses_a_shuffle_in_place_of_a_barrier = { says = "shared memory: .* no barrier between, another thread wrote it" },
  refuses_a_write_after_other_threads_reads = { says = "thread 0 .* wrote a value .* another thread read it" },
  refuses_an_atomic_beside_a_plain_write = { says = "a race on global memory: .*made an atomic" },
  refuses_stores_of_different_values = { says = "wrote a value .* another thread wrote it" },
  refuses_unwritten_shared_memory = { says = "shared memory that its block has not written, at races.cpp:%d+" },

  nccl_refuses_bad_arguments = { says = "the buffers overlap" },
  nccl_refuses_two_ranks_on_one_gpu = { says = "ranks 0 and 2 are both at bus id 1" },
  nccl_reports_a_mismatch = {
    says = "rank 0 called ncclAllReduce %(count 1,[^\n]*rank 1 called ncclAllReduce %(count 2,",
  },
}

describe("the CUDA emulation #emulated", function()
  local list_status, listing = selftest "--list"
  assert(list_status == 0, "cannot run the emulation's self-test; build with -DDDPRT_TESTS=ON\n" .. listing)

  it("has a case for each expectation", function()
    for name in pairs(expectations) do
      assert.matches("\n" .. name .. "\n", "\n" .. listing)
    end
  end)

  for name in listing:gmatch "%S+" do
    local expected = expectations[name] or {}
    local behaviour = name:gsub("_", " "):gsub("^nccl", "has an NCCL that")
    it(behaviour, function()
      for _, switches in ipairs(expected.switches or { FORWARD, REVERSE }) do
        local status, output = selftest(name, switches)
        assert.are.equal(expected.status or 0, status, switches .. "\n" .. output)
        if expected.says then
          assert.matches(expected.says, output)
        else
          assert.are.equal("passed\n", output)
        end
      end
    end)
  end

  it("names a switch that it cannot read", function()
    for _, switch in ipairs { "DDPRT_EMULATE_ORDER", "DDPRT_EMULATE_GPUS" } do
      local status, output = selftest("counts_calls", switch .. "=some")
      assert.are.equal(2, status)
      assert.matches(switch .. " is 'some', but must be", output)
    end
  end)

  it("gives its counters to Lua", function()
    local ffi = require "ffi"
    ffi.cdef [[
      int ddprt_emulation_count(const char *name);
      int cudaDeviceSynchronize(void);
    ]]
    local emulation = ffi.load(emulated .. "/libcuda_emulation.so")
    local before = emulation.ddprt_emulation_count "host_waits"
    assert.are.equal(0, emulation.cudaDeviceSynchronize())
    assert.are.equal(before + 1, emulation.ddprt_emulation_count "host_waits")
  end)
end)

--- What the emulated CUDA and NCCL have been asked to do. It runs on the ranks.
local ffi = require "ffi"

ffi.cdef "int ddprt_emulation_count(const char *name); double ddprt_emulation_count_nccl(const char *name);"

local library = ffi.load(os.getenv "DDPRT_NCCL_LIBRARY")

local counts = {}

--- "launches", or a name in spec/support/cuda/nccl/traffic.h.
function counts.now(name)
  return name == "launches" and library.ddprt_emulation_count(name) or library.ddprt_emulation_count_nccl(name)
end

--- How much `action` adds to each of the counts that are named.
function counts.during(names, action)
  local added = {}
  for index, name in ipairs(names) do
    added[index] = -counts.now(name)
  end
  action()
  for index, name in ipairs(names) do
    added[index] = added[index] + counts.now(name)
  end
  return added
end

return counts

#include "entries.cuh"
#include "launch.cuh"

#define DECLARE_FAMILY(name) extern "C" const ddprt_##name##_kernels ddprt_cuda_##name##_table;
#define ENTRY(name) table.name = name;
#define FAMILY(name) table.name = &ddprt_cuda_##name##_table;

DDPRT_FOR_EACH_FAMILY(DECLARE_FAMILY)

namespace ddprt {
namespace {

__global__ void probe_kernel() {}

// C++17 cannot name the members in an initialiser.
constexpr ddprt_kernels all_entries() {
    ddprt_kernels table = {};
    DDPRT_FOR_EACH_KERNEL(ENTRY)
    DDPRT_FOR_EACH_FAMILY(FAMILY)
    return table;
}

} // namespace
} // namespace ddprt

extern "C" const ddprt_kernels ddprt_cuda_kernels = ddprt::all_entries();

extern "C" void ddprt_cuda_probe(ddprt_stream *stream) {
    ddprt::launch(ddprt::probe_kernel, {1, ddprt::WARP}, stream);
}

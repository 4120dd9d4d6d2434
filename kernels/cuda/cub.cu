#define CCCL_DISABLE_NVTX
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <limits.h>

#include "cub.cuh"
#include "launch.cuh"

namespace ddprt {
namespace {

// Runs call(size of the storage, count, CUDA stream), and records a failure as `launch` does.
template <class Call> void call_cub(size_t count, Temporary &temporary, ddprt_stream *stream, Call call) {
    ddprt_cuda_queue *queue = queue_of(stream);
    if (queue->failure != cudaSuccess)
        return;
    cudaGetLastError(); // CUB would report an earlier call's error as its own
    size_t nbytes = temporary.nbytes;
    queue->failure = count > INT_MAX ? cudaErrorNotSupported : call(nbytes, (int)count, queue->stream);
    if (!temporary.data)
        temporary.nbytes = greater(temporary.nbytes, nbytes);
}

} // namespace

Pairs sort_pairs(Pairs pairs, Pairs spare, size_t count, int key_bits, Temporary &temporary, ddprt_stream *stream) {
    cub::DoubleBuffer<uint64_t> keys(pairs.keys, spare.keys);
    cub::DoubleBuffer<uint32_t> values(pairs.values, spare.values);
    call_cub(count, temporary, stream, [&](size_t &nbytes, int items, cudaStream_t native) {
        return cub::DeviceRadixSort::SortPairs(temporary.data, nbytes, keys, values, items, 0, key_bits, native);
    });
    return {keys.Current(), values.Current()};
}

void exclusive_sum(uint64_t *sums, const uint64_t *terms, size_t count, Temporary &temporary, ddprt_stream *stream) {
    call_cub(count, temporary, stream, [&](size_t &nbytes, int items, cudaStream_t native) {
        return cub::DeviceScan::ExclusiveSum(temporary.data, nbytes, terms, sums, items, native);
    });
}

} // namespace ddprt

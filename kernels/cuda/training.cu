// The kernels that only the training loop needs.
#include "block.cuh"
#include "combine.h"
#include "entries.cuh"

namespace ddprt {
namespace {

using Floats = Span<WIDE<float>>;

// Each block writes a flag of its own, so nothing has to be cleared first.
template <bool Scales>
__global__ void find_nonfinite_kernel(int32_t *block_flags, float *x, float scale, float divisor, Floats span) {
    bool bad = false;
    for_each(span, [&](size_t i, auto width) {
        auto values = load<decltype(width)::value>(x + i);
        for (float &value : values.at) {
            value = Scales ? value * scale / divisor : value;
            bad |= !(fabsf(value) <= FLT_MAX);
        }
        if (Scales)
            store(x + i, values);
    });
    bad = __syncthreads_or(bad);
    if (threadIdx.x == 0)
        block_flags[blockIdx.x] = bad;
}

__global__ void zero_if_flagged_kernel(float *x, int32_t *flag, const int32_t *block_flags, size_t blocks,
                                       Floats span) {
    int32_t bad = 0;
    for (size_t i = threadIdx.x; i < blocks; i += blockDim.x)
        bad |= block_flags[i];
    if (!__syncthreads_or(bad))
        return;
    for_each(span, [&](size_t i, auto width) { store(x + i, Values<float, decltype(width)::value>{}); });
    if (thread_index() == 0)
        *flag = 1;
}

// Returns the index of the first largest logit, among the classes that an i32 label can name.
DDPRT_DEVICE size_t first_largest(const float *logits, size_t classes) {
    uint64_t best = 0;
    for (size_t i = threadIdx.x; i < lesser<size_t>(classes, UINT32_MAX); i += blockDim.x)
        best = greater(best, (uint64_t)ddprt_rank_key(logits[i], false) << 32 | (UINT32_MAX - i));
    return UINT32_MAX - (uint32_t)block_reduce(best, Greatest());
}

DDPRT_DEVICE void count_labels(float *counted, const int32_t *labels, int32_t ignore_index, size_t rows) {
    uint64_t count = 0;
    for (size_t row = threadIdx.x; row < rows; row += blockDim.x)
        count += labels[row] != ignore_index;
    count = block_reduce(count);
    if (threadIdx.x == 0)
        *counted = (float)count;
}

// Each block computes one row at a time. The first block also counts the labels, which saves a launch.
template <bool Smooths>
__global__ void cross_entropy_kernel(float *losses, float *gradients, uint8_t *hits, float *counted,
                                     const float *all_logits, const int32_t *labels,
                                     ddprt_cross_entropy_options options, size_t rows, size_t classes,
                                     ddprt_fault *fault) {
    if (blockIdx.x == 0)
        count_labels(counted, labels, options.ignore_index, rows);
    float smoothing = Smooths ? options.label_smoothing : 0, uniform = smoothing / (float)classes;
    for (size_t row = blockIdx.x; row < rows; row += gridDim.x) {
        float *gradient = gradients + row * classes;
        if (labels[row] == options.ignore_index) {
            for (size_t i = threadIdx.x; i < classes; i += blockDim.x)
                gradient[i] = 0;
            if (threadIdx.x == 0) {
                losses[row] = 0;
                hits[row] = 0;
            }
            continue;
        }
        size_t label = (size_t)labels[row];
        if (label >= classes) {
            if (threadIdx.x == 0)
                note_fault(fault, DDPRT_FAULT_LABEL, labels[row], (int64_t)classes);
            return;
        }
        const float *logits = all_logits + row * classes;
        size_t best = first_largest(logits, classes);
        float largest = logits[best];
        double total = 0, all_below = 0, below = (double)largest - logits[label];
        for (size_t i = threadIdx.x; i < classes; i += blockDim.x) {
            total += expf(logits[i] - largest);
            if (Smooths)
                all_below += (double)largest - logits[i];
        }
        total = block_reduce(total);
        if (Smooths)
            below = (1.0 - smoothing) * below + smoothing * (block_reduce(all_below) / (double)classes);
        float scale = (float)(1 / total);
        for (size_t i = threadIdx.x; i < classes; i += blockDim.x)
            gradient[i] = expf(logits[i] - largest) * scale - (i == label ? 1 - smoothing + uniform : uniform);
        if (threadIdx.x == 0) {
            losses[row] = (float)(log(total) + below);
            hits[row] = best == label && total == total;
        }
    }
}

} // namespace

extern "C" void ddprt_cuda_check_and_divide(float *x, int32_t *flag, float scale, float divisor, size_t count,
                                            ddprt_stream *stream) {
    Floats span = span_of<WIDE<float>>(count, x);
    Grid grid = one_wave(span.tasks(), stream);
    int32_t *block_flags = scratch_of<int32_t>(grid.blocks, stream);
    if (!block_flags)
        return;
    launch(scale == 1 && divisor == 1 ? find_nonfinite_kernel<false> : find_nonfinite_kernel<true>, grid, stream,
           block_flags, x, scale, divisor, span);
    // This kernel nearly always has nothing to do, so it gets a small grid.
    Grid few = {lesser<size_t>(grid.blocks, queue_of(stream)->multiprocessors)};
    launch(zero_if_flagged_kernel, few, stream, x, flag, block_flags, grid.blocks, span);
}

void check_finite(float *x, int32_t *flag, float scale, size_t count, ddprt_stream *stream) {
    ddprt_cuda_check_and_divide(x, flag, scale, 1, count, stream);
}

void cross_entropy(float *losses, float *gradient, uint8_t *hits, float *counted, const float *logits,
                   const int32_t *labels, ddprt_cross_entropy_options options, size_t rows, size_t classes,
                   ddprt_stream *stream) {
    launch(options.label_smoothing > 0 ? cross_entropy_kernel<true> : cross_entropy_kernel<false>,
           block_each(greater<size_t>(rows, 1), stream, whole_warps(classes / 4)), stream, losses, gradient, hits,
           counted, logits, labels, options, rows, classes, stream->fault);
}

} // namespace ddprt

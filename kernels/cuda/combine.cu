// The arithmetic of the reductions that are not left to NCCL.
#include "access.cuh"
#include "combine.h"

namespace ddprt {
namespace {

DDPRT_DEVICE double combined(ddprt_reduction op, double x, double y) {
    switch (op) {
    case DDPRT_PRODUCT: return x * y;
    case DDPRT_MIN: return y < x || y != y ? y : x;
    case DDPRT_MAX: return y > x || y != y ? y : x;
    default: return x + y;
    }
}

DDPRT_DEVICE int64_t combined(ddprt_reduction op, int64_t x, int64_t y) {
    ddprt_binary binary = op == DDPRT_PRODUCT ? DDPRT_MUL
                          : op == DDPRT_MIN   ? DDPRT_MINIMUM
                          : op == DDPRT_MAX   ? DDPRT_MAXIMUM
                                              : DDPRT_ADD;
    return ddprt_binary_integer(binary, x, y, 1);
}

// `Bits` is an unsigned integer of the dtype's size.
template <ddprt_dtype Dtype, class Bits> struct Format {
    static constexpr bool IS_INTEGER = Dtype == DDPRT_I32 || Dtype == DDPRT_I64 || Dtype == DDPRT_U8;
    using Stored = Bits;
    using Wide = std::conditional_t<IS_INTEGER, int64_t, double>;

    static DDPRT_DEVICE Wide widen(Bits bits) {
        if constexpr (IS_INTEGER)
            return Dtype == DDPRT_I32 ? (int32_t)bits : (int64_t)bits;
        else if constexpr (Dtype == DDPRT_F64)
            return put_together<double>(&bits);
        else
            return Dtype == DDPRT_F32   ? ddprt_float_of(bits)
                   : Dtype == DDPRT_F16 ? ddprt_from_f16((uint16_t)bits)
                                        : ddprt_from_bf16((uint16_t)bits);
    }

    static DDPRT_DEVICE Bits narrow(Wide value) {
        if constexpr (IS_INTEGER)
            return (Bits)value;
        else if constexpr (Dtype == DDPRT_F64)
            return put_together<Bits>(&value);
        else
            return (Bits)(Dtype == DDPRT_F32   ? ddprt_bits_of((float)value)
                          : Dtype == DDPRT_F16 ? ddprt_to_f16((float)value)
                                               : ddprt_to_bf16((float)value));
    }
};

constexpr int GROUP = 4;

template <class F>
__global__ void combine_kernel(typename F::Stored *result, ddprt_contributions from, ddprt_reduction op,
                               Span<GROUP> span) {
    using Stored = typename F::Stored;
    for_each(span, [&](size_t i, auto width) {
        constexpr int N = decltype(width)::value;
        Values<typename F::Wide, N> running = {};
        for (int rank = 0; rank < from.size; rank++) {
            const void *source = rank == from.rank ? from.own : from.inbox + rank * from.stride_nbytes;
            Values<Stored, N> next = load<N>((const Stored *)source + i);
#pragma unroll
            for (int e = 0; e < N; e++)
                running.at[e] = rank ? combined(op, running.at[e], F::widen(next.at[e])) : F::widen(next.at[e]);
        }
        Values<Stored, N> rounded;
#pragma unroll
        for (int e = 0; e < N; e++)
            rounded.at[e] = F::narrow(!F::IS_INTEGER && op == DDPRT_MEAN ? running.at[e] / from.size : running.at[e]);
        store(result + i, rounded);
    });
}

template <ddprt_dtype Dtype, class Bits>
void combine(void *result, ddprt_contributions from, ddprt_reduction op, ddprt_stream *stream) {
    auto span = span_of<GROUP>(from.count, (Bits *)result, (const Bits *)from.own, (const Bits *)from.inbox,
                               (const Bits *)(from.inbox + from.stride_nbytes));
    launch(combine_kernel<Format<Dtype, Bits>>, span.grid(stream), stream, result, from, op, span);
}

__global__ void raise_if_kernel(int32_t *flag, const int32_t *condition) {
    if (threadIdx.x == 0 && *condition)
        *flag = 1;
}

} // namespace
} // namespace ddprt

void ddprt_cuda_combine(void *result, ddprt_contributions from, ddprt_reduction op, ddprt_stream *stream) {
    using ddprt::combine;
    switch (from.dtype) {
    case DDPRT_F32: return combine<DDPRT_F32, uint32_t>(result, from, op, stream);
    case DDPRT_F16: return combine<DDPRT_F16, uint16_t>(result, from, op, stream);
    case DDPRT_BF16: return combine<DDPRT_BF16, uint16_t>(result, from, op, stream);
    case DDPRT_I32: return combine<DDPRT_I32, uint32_t>(result, from, op, stream);
    case DDPRT_I64: return combine<DDPRT_I64, uint64_t>(result, from, op, stream);
    case DDPRT_U8: return combine<DDPRT_U8, uint8_t>(result, from, op, stream);
    case DDPRT_F64: return combine<DDPRT_F64, uint64_t>(result, from, op, stream);
    }
}

void ddprt_cuda_raise_if(int32_t *flag, const int32_t *condition, ddprt_stream *stream) {
    ddprt::launch(ddprt::raise_if_kernel, {1, ddprt::WARP}, stream, flag, condition);
}

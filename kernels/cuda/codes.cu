// Packed bits, codes and random rounding.
#include "access.cuh"
#include "code_kernels.h"

namespace ddprt {
namespace {

// At the widths that divide a byte, each thread handles this many unpacked bytes.
constexpr int GROUP = 16;

template <int Bits> __global__ void pack_bits_kernel(uint8_t *packed, const uint8_t *x, size_t count) {
    constexpr int PER_BYTE = 8 / Bits;
    for (size_t first = thread_index() * GROUP; first < count; first += thread_count() * GROUP) {
        Values<uint8_t, GROUP> in = load_before<GROUP>(x, first, count);
        Values<uint8_t, GROUP / PER_BYTE> out = {};
#pragma unroll
        for (int e = 0; e < GROUP; e++)
            out.at[e / PER_BYTE] |= (uint8_t)((in.at[e] & ((1 << Bits) - 1)) << (e % PER_BYTE * Bits));
        store_before(packed, first / PER_BYTE, divide_up(count, PER_BYTE), out);
    }
}

template <int Bits> __global__ void unpack_bits_kernel(uint8_t *x, const uint8_t *packed, size_t count) {
    constexpr int PER_BYTE = 8 / Bits;
    for (size_t first = thread_index() * GROUP; first < count; first += thread_count() * GROUP) {
        auto in = load_before<GROUP / PER_BYTE>(packed, first / PER_BYTE, divide_up(count, PER_BYTE));
        Values<uint8_t, GROUP> out;
#pragma unroll
        for (int e = 0; e < GROUP; e++)
            out.at[e] = (uint8_t)(in.at[e / PER_BYTE] >> (e % PER_BYTE * Bits) & ((1 << Bits) - 1));
        store_before(x, first, count, out);
    }
}

// At any width, each thread fills four bytes from the values that lie in them.
template <class T> __global__ void pack_any_kernel(uint8_t *packed, const T *x, int bits, size_t count) {
    size_t nbytes = ddprt_packed_nbytes(count, bits);
    for (size_t first = thread_index() * 4; first < nbytes; first += thread_count() * 4) {
        size_t i = first * 8 / bits;
        int before = (int)(first * 8 - i * bits);
        uint64_t joined = 0;
        for (int at = 0; at < before + 32 && i < count; at += bits, i++)
            joined |= (uint64_t)((uint32_t)x[i] & ((1U << bits) - 1)) << at;
        Values<uint8_t, 4> out;
        take_apart(out.at, (uint32_t)(joined >> before));
        store_before(packed, first, nbytes, out);
    }
}

template <class T> __global__ void unpack_any_kernel(T *x, const uint8_t *packed, int bits, size_t count) {
    for (size_t first = thread_index() * 4; first < count; first += thread_count() * 4) {
        Values<T, 4> out;
#pragma unroll
        for (int e = 0; e < 4; e++)
            out.at[e] = first + e < count ? (T)ddprt_bits_at(packed, bits, first + e) : T();
        store_before(x, first, count, out);
    }
}

template <class Use> void with_bits(int bits, Use use) {
    switch (bits) {
    case 1: return use(Width<1>());
    case 2: return use(Width<2>());
    case 4: return use(Width<4>());
    default: return use(Width<8>());
    }
}

void pack_bits(uint8_t *packed, const void *x, ddprt_dtype dtype, int bits, size_t count, ddprt_stream *stream) {
    Grid words = thread_each(divide_up(ddprt_packed_nbytes(count, bits), 4), stream);
    if (dtype == DDPRT_I32)
        return launch(pack_any_kernel<int32_t>, words, stream, packed, x, bits, count);
    if (8 % bits)
        return launch(pack_any_kernel<uint8_t>, words, stream, packed, x, bits, count);
    Grid grid = thread_each(divide_up(count, GROUP), stream);
    with_bits(bits,
              [&](auto width) { launch(pack_bits_kernel<decltype(width)::value>, grid, stream, packed, x, count); });
}

void unpack_bits(void *x, const uint8_t *packed, int bits, size_t count, ddprt_stream *stream) {
    Grid fours = thread_each(divide_up(count, 4), stream);
    if (bits > 8)
        return launch(unpack_any_kernel<int32_t>, fours, stream, x, packed, bits, count);
    if (8 % bits)
        return launch(unpack_any_kernel<uint8_t>, fours, stream, x, packed, bits, count);
    Grid grid = thread_each(divide_up(count, GROUP), stream);
    with_bits(bits,
              [&](auto width) { launch(unpack_bits_kernel<decltype(width)::value>, grid, stream, x, packed, count); });
}

template <int Format, bool IsRandom>
__global__ void encode_kernel(uint8_t *codes, const float *x, ddprt_rounding random, Span<4> span) {
    for_each(span, [&](size_t first, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> in = load<N>(x + first);
        Values<uint8_t, N> out;
#pragma unroll
        for (int e = 0; e < N; e++)
            out.at[e] = (uint8_t)ddprt_code_of(Format, in.at[e], IsRandom,
                                               ddprt_noise(random.seed, (uint32_t)(random.first + first + e)));
        store(codes + first, out);
    });
}

template <int Format> __global__ void decode_kernel(float *x, const uint8_t *codes, Span<4> span) {
    for_each(span, [&](size_t first, auto width) {
        constexpr int N = decltype(width)::value;
        Values<uint8_t, N> in = load<N>(codes + first);
        Values<float, N> out;
#pragma unroll
        for (int e = 0; e < N; e++)
            out.at[e] = ddprt_code_value(Format, in.at[e]);
        store(x + first, out);
    });
}

__global__ void round_kernel(float *x, ddprt_rounding random, Span<4> span) {
    for_each(span, [&](size_t first, auto width) {
        constexpr int N = decltype(width)::value;
        Values<float, N> values = load<N>(x + first);
#pragma unroll
        for (int e = 0; e < N; e++)
            values.at[e] =
                ddprt_round_at_random(values.at[e], ddprt_noise(random.seed, (uint32_t)(random.first + first + e)));
        store(x + first, values);
    });
}

template <int Format = 0, class Use> void with_format(int format, Use use) {
    if (format == Format)
        use(std::integral_constant<int, Format>());
    else if constexpr (Format + 1 < DDPRT_FORMAT_COUNT)
        with_format<Format + 1>(format, use);
}

void encode(uint8_t *codes, const float *x, int format, const ddprt_rounding *random, size_t count,
            ddprt_stream *stream) {
    Span<4> span = span_of<4>(count, codes, x);
    with_format(format, [&](auto known) {
        constexpr int FORMAT = decltype(known)::value;
        launch(random ? encode_kernel<FORMAT, true> : encode_kernel<FORMAT, false>, span.grid(stream), stream, codes, x,
               random ? *random : ddprt_rounding(), span);
    });
}

void decode(float *x, const uint8_t *codes, int format, size_t count, ddprt_stream *stream) {
    Span<4> span = span_of<4>(count, x, codes);
    with_format(format, [&](auto known) {
        launch(decode_kernel<decltype(known)::value>, span.grid(stream), stream, x, codes, span);
    });
}

void round_at_random(float *x, const ddprt_rounding *random, size_t count, ddprt_stream *stream) {
    Span<4> span = span_of<4>(count, x);
    launch(round_kernel, span.grid(stream), stream, x, *random, span);
}

} // namespace

// These are in scaled.cu.
std::remove_pointer_t<decltype(ddprt_code_kernels::scaled_encode)> scaled_encode;
std::remove_pointer_t<decltype(ddprt_code_kernels::scaled_decode)> scaled_decode;

} // namespace ddprt

extern "C" const ddprt_code_kernels ddprt_cuda_code_table = {
    ddprt::pack_bits,       ddprt::unpack_bits,   ddprt::encode,       ddprt::decode,
    ddprt::round_at_random, ddprt::scaled_encode, ddprt::scaled_decode};

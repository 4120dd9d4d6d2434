// Packs the low bits of bytes, and unpacks them. Each thread handles 16 unpacked values.
#include "access.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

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

template <class Use> void with_bits(int bits, Use use) {
    switch (bits) {
    case 1: return use(Width<1>());
    case 2: return use(Width<2>());
    case 4: return use(Width<4>());
    default: return use(Width<8>());
    }
}

} // namespace

void pack_bits(uint8_t *packed, const uint8_t *x, int bits, size_t count, ddprt_stream *stream) {
    Grid grid = thread_each(divide_up(count, GROUP), stream);
    with_bits(bits,
              [&](auto width) { launch(pack_bits_kernel<decltype(width)::value>, grid, stream, packed, x, count); });
}

void unpack_bits(uint8_t *x, const uint8_t *packed, int bits, size_t count, ddprt_stream *stream) {
    Grid grid = thread_each(divide_up(count, GROUP), stream);
    with_bits(bits,
              [&](auto width) { launch(unpack_bits_kernel<decltype(width)::value>, grid, stream, x, packed, count); });
}

} // namespace ddprt

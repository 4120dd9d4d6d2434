// Block-scaled codes. A team of threads handles one record at a time, four values to a thread. It is a part of a warp
// for a short record, or else the whole block of threads.
#include "codec.cuh"
#include "scaled.h"

namespace ddprt {
namespace {

struct Teams {
    ddprt_scaled_layout layout;
    size_t record_nbytes;
    unsigned size; // a power of two up to a warp, or BLOCK

    DDPRT_DEVICE size_t own() const {
        return thread_index() / size;
    }

    DDPRT_DEVICE size_t count() const {
        return thread_count() / size;
    }

    // Where this thread's first four values lie in a record, and how far on its next four do.
    DDPRT_DEVICE size_t first_value() const {
        return (size_t)(threadIdx.x % size) * QUAD;
    }

    DDPRT_DEVICE size_t stride() const {
        return (size_t)size * QUAD;
    }

    DDPRT_DEVICE size_t start_of(size_t record) const {
        return lesser(record * layout.block, layout.count);
    }

    DDPRT_DEVICE size_t length_of(size_t record) const {
        return lesser(layout.block, layout.count - start_of(record));
    }

    // The whole block of threads calls it.
    DDPRT_DEVICE int32_t greatest(int32_t value) const {
        if (size == BLOCK)
            return block_reduce(value, Greatest());
        for (int distance = (int)size / 2; distance > 0; distance /= 2)
            value = greater(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    Grid grid(ddprt_stream *stream) const {
        return thread_each(layout.records * size, stream);
    }
};

Teams teams_for(ddprt_scaled_layout layout) {
    unsigned size = 1;
    while (size < WARP && (size_t)size * QUAD < layout.block)
        size *= 2;
    bool is_long = layout.block >= (size_t)BLOCK * QUAD;
    return {layout, ddprt_scaled_record_nbytes(layout.format, layout.block), is_long ? BLOCK : size};
}

// The bytes of four codes.
template <int Format> constexpr int QUAD_NBYTES = Format == DDPRT_INT4 || Format == DDPRT_E2M1 ? 2 : 4;

DDPRT_DEVICE Quad sum_at(const float *x, const float *before, size_t first, size_t end) {
    Quad values = load_before<QUAD>(x, first, end);
    if (!before)
        return values;
    Quad owed = load_before<QUAD>(before, first, end);
#pragma unroll
    for (int e = 0; e < QUAD; e++)
        values.at[e] += owed.at[e];
    return values;
}

template <int Format>
__global__ void scaled_encode_kernel(uint8_t *payload, float *residual, const float *before, const float *x,
                                     Teams teams) {
    constexpr int NBYTES = QUAD_NBYTES<Format>, BITS = 8 * NBYTES / QUAD;
    size_t header = ddprt_scale_nbytes(Format), records = teams.layout.records;
    // Teams past the last record go round too, since they share a warp with the others.
    for (size_t index = teams.own(); index < round_up(records, BLOCK / teams.size); index += teams.count()) {
        size_t start = teams.start_of(index), length = teams.length_of(index), end = start + length;
        int32_t largest = 0;
        for (size_t first = teams.first_value(); first < length; first += teams.stride()) {
            Quad values = sum_at(x, before, start + first, end);
#pragma unroll
            for (int e = 0; e < QUAD; e++)
                largest = greater(largest, ddprt_magnitude_bits(values.at[e]));
        }
        ddprt_block_scale scale = ddprt_block_scale_of(Format, teams.greatest(largest));
        if (index >= records)
            continue;
        uint8_t *record = payload + index * teams.record_nbytes;
        for (size_t byte = 0; teams.first_value() == 0 && byte < header; byte++)
            record[byte] = (uint8_t)(scale.stored >> (8 * byte));
        float decoded_scale = ddprt_scale_value(Format, scale.stored);
        for (size_t first = teams.first_value(); first < teams.layout.block; first += teams.stride()) {
            Quad values = sum_at(x, before, start + first, end);
            uint32_t codes = 0;
#pragma unroll
            for (int e = 0; e < QUAD; e++) {
                uint32_t code = ddprt_scaled_code(Format, values.at[e], scale);
                codes |= code << (e * BITS);
                values.at[e] -= ddprt_scaled_value(Format, code, decoded_scale);
            }
            Values<uint8_t, NBYTES> bytes;
            memcpy(bytes.at, &codes, NBYTES);
            store_before(record, header + first / QUAD * NBYTES, teams.record_nbytes, bytes);
            if (residual)
                store_before(residual, start + first, end, values);
        }
    }
}

template <int Format>
__global__ void scaled_decode_kernel(float *x, const uint8_t *payloads, size_t senders, ddprt_mean_factors mean,
                                     Teams teams) {
    constexpr int NBYTES = QUAD_NBYTES<Format>, BITS = 8 * NBYTES / QUAD;
    constexpr int HEADER = Format == DDPRT_INT8 || Format == DDPRT_INT4 ? 4 : 1;
    for (size_t index = teams.own(); index < teams.layout.records; index += teams.count()) {
        size_t start = teams.start_of(index), length = teams.length_of(index);
        for (size_t first = teams.first_value(); first < length; first += teams.stride()) {
            Quad sums = {{-0.0F, -0.0F, -0.0F, -0.0F}}; // adding to -0 changes no bit of a value
            for (size_t sender = 0; sender < senders; sender++) {
                const uint8_t *record = payloads + (sender * teams.layout.records + index) * teams.record_nbytes;
                auto header = load_before<HEADER>(record, 0, HEADER);
                auto bytes = load_before<NBYTES>(record, HEADER + first / QUAD * NBYTES, teams.record_nbytes);
                uint32_t stored = 0, codes = 0;
                memcpy(&stored, header.at, HEADER);
                memcpy(&codes, bytes.at, NBYTES);
                float scale = ddprt_scale_value(Format, stored) * mean.share;
#pragma unroll
                for (int e = 0; e < QUAD; e++)
                    sums.at[e] += ddprt_scaled_value(Format, codes >> (e * BITS) & ((1U << BITS) - 1), scale);
            }
#pragma unroll
            for (int e = 0; e < QUAD; e++)
                sums.at[e] = mean.divisor == 1 ? sums.at[e] : sums.at[e] / mean.divisor;
            store_before(x, start + first, start + length, sums);
        }
    }
}

template <class Use> void with_scaled_format(int format, Use use) {
    switch (format) {
    case DDPRT_E4M3: return use(Width<DDPRT_E4M3>());
    case DDPRT_E2M1: return use(Width<DDPRT_E2M1>());
    case DDPRT_INT8: return use(Width<DDPRT_INT8>());
    default: return use(Width<DDPRT_INT4>());
    }
}

} // namespace

bool scaled_encode(uint8_t *payload, float *residual, const float *before, const float *x, ddprt_scaled_layout layout,
                   ddprt_stream *stream) {
    Teams teams = teams_for(layout);
    with_scaled_format(layout.format, [&](auto format) {
        launch(scaled_encode_kernel<decltype(format)::value>, teams.grid(stream), stream, payload, residual, before, x,
               teams);
    });
    return false;
}

bool scaled_decode(float *x, const uint8_t *payloads, size_t senders, ddprt_scaled_layout layout,
                   ddprt_stream *stream) {
    Teams teams = teams_for(layout);
    with_scaled_format(layout.format, [&](auto format) {
        launch(scaled_decode_kernel<decltype(format)::value>, teams.grid(stream), stream, x, payloads, senders,
               ddprt_mean_factors_of(senders), teams);
    });
    return false;
}

} // namespace ddprt

// Scaled signs. A block handles one tile of a part at a time, so that one launch covers parts of any sizes.
#include "codec.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

constexpr int STEP = QUAD * BLOCK;

// `begin` and `end` count from the start of the part.
struct SignTile {
    size_t offset, first_word, begin, end;
};

DDPRT_DEVICE SignTile tile_at(const ddprt_sign_parts &parts, size_t tile) {
    size_t low = 0, high = parts.count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (parts.on_device[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    const ddprt_sign_part &part = parts.on_device[low];
    size_t begin = (tile - part.first_tile) * DDPRT_SIGN_TILE;
    return {part.offset, part.first_word, begin, lesser(begin + DDPRT_SIGN_TILE, part.count)};
}

__global__ void sign_sum_kernel(double *partials, float *residual, const float *before, const float *buffer,
                                ddprt_sign_parts parts) {
    for (size_t index = blockIdx.x; index < parts.tiles; index += gridDim.x) {
        SignTile tile = tile_at(parts, index);
        double sum = 0;
        for (size_t first = tile.begin + threadIdx.x * QUAD; first < tile.end; first += STEP) {
            Quad x = load_before<QUAD>(buffer + tile.offset, first, tile.end);
            if (residual) {
                Quad kept = load_before<QUAD>(before + tile.offset, first, tile.end);
#pragma unroll
                for (int e = 0; e < QUAD; e++)
                    x.at[e] += kept.at[e];
                store_before(residual + tile.offset, first, tile.end, x);
            }
#pragma unroll
            for (int e = 0; e < QUAD; e++)
                sum += fabsf(x.at[e]);
        }
        sum = block_reduce(sum);
        if (threadIdx.x == 0)
            partials[index] = sum;
    }
}

__global__ void sign_scale_kernel(uint32_t *payload, const double *partials, ddprt_sign_parts parts) {
    for (size_t index = blockIdx.x; index < parts.count; index += gridDim.x) {
        ddprt_sign_part part = parts.on_device[index];
        double total = block_sum_of(partials + part.first_tile, ddprt_sign_tiles(part.count));
        if (threadIdx.x == 0)
            payload[part.first_word] = ddprt_bits_of((float)(total / (double)part.count));
    }
}

__global__ void sign_pack_kernel(uint32_t *payload, float *residual, const float *buffer, ddprt_sign_parts parts) {
    for (size_t index = blockIdx.x; index < parts.tiles; index += gridDim.x) {
        SignTile tile = tile_at(parts, index);
        uint32_t *record = payload + tile.first_word;
        float scale = ddprt_float_of(record[0]);
        for (size_t start = tile.begin; start < tile.end; start += STEP) {
            size_t first = start + threadIdx.x * QUAD;
            Quad x = load_before<QUAD>((residual ? residual : buffer) + tile.offset, first, tile.end);
            uint32_t codes = 0;
#pragma unroll
            for (int e = 0; e < QUAD; e++) {
                bool code = ddprt_sign_code(x.at[e]);
                codes |= (uint32_t)(code && first + e < tile.end) << e;
                x.at[e] -= ddprt_sign_value(code, scale);
            }
            if (residual)
                store_before(residual + tile.offset, first, tile.end, x);
            store_codes(record + DDPRT_SIGN_HEADER, first, tile.end, 1, codes);
        }
    }
}

__global__ void sign_decode_kernel(float *buffer, const uint32_t *payloads, size_t senders, ddprt_sign_parts parts) {
    float share = 1 / (float)senders;
    for (size_t index = blockIdx.x; index < parts.tiles; index += gridDim.x) {
        SignTile tile = tile_at(parts, index);
        for (size_t first = tile.begin + threadIdx.x * QUAD; first < tile.end; first += STEP) {
            Quad sums = {};
            for (size_t sender = 0; sender < senders; sender++) {
                const uint32_t *record = payloads + sender * parts.words + tile.first_word;
                float scale = ddprt_float_of(record[0]) * share;
                uint32_t codes = load_codes(record + DDPRT_SIGN_HEADER, first, 1);
#pragma unroll
                for (int e = 0; e < QUAD; e++)
                    sums.at[e] += ddprt_sign_value(codes >> e & 1, scale);
            }
            store_before(buffer + tile.offset, first, tile.end, sums);
        }
    }
}

} // namespace

void sign_encode(uint32_t *payload, float *residual, const float *before, const float *buffer, ddprt_sign_parts parts,
                 ddprt_stream *stream) {
    double *partials = scratch_of<double>(parts.tiles, stream);
    if (!partials)
        return;
    launch(sign_sum_kernel, block_each(parts.tiles, stream), stream, partials, residual, before, buffer, parts);
    launch(sign_scale_kernel, block_each(parts.count, stream, whole_warps(parts.tiles)), stream, payload, partials,
           parts);
    launch(sign_pack_kernel, block_each(parts.tiles, stream), stream, payload, residual, buffer, parts);
}

void sign_decode(float *buffer, const uint32_t *payloads, size_t senders, ddprt_sign_parts parts,
                 ddprt_stream *stream) {
    launch(sign_decode_kernel, block_each(parts.tiles, stream), stream, buffer, payloads, senders, parts);
}

} // namespace ddprt

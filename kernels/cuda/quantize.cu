// Block quantisation. A block of threads handles one record at a time; its second reading of the values is from cache.
#include "codec.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

struct Records {
    ddprt_quantizer quantizer;
    size_t values, count, words_each;

    DDPRT_DEVICE size_t length_of(size_t record) const {
        return lesser(quantizer.block, values - record * quantizer.block);
    }

    Grid grid(ddprt_stream *stream) const {
        return block_each(count, stream, whole_warps(quantizer.block / (2 * QUAD)));
    }
};

Records records_of(size_t count, ddprt_quantizer quantizer) {
    return {quantizer, count, divide_up(count, quantizer.block), ddprt_quantized_words(quantizer.block, quantizer)};
}

// The least key in the low half of a word and the greatest in the high half, so that one reduction finds both.
struct Extremes {
    static DDPRT_DEVICE uint64_t of(int32_t low, int32_t high) {
        return (uint64_t)(uint32_t)high << 32 | (uint32_t)low;
    }

    DDPRT_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const {
        return of(lesser((int32_t)a, (int32_t)b), greater((int32_t)(a >> 32), (int32_t)(b >> 32)));
    }
};

DDPRT_DEVICE uint64_t extremes_of(const float *x, size_t length) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (size_t first = threadIdx.x * QUAD; first < length; first += blockDim.x * QUAD) {
        Quad values = load_before<QUAD>(x, first, length);
#pragma unroll
        for (int e = 0; e < QUAD; e++)
            if (first + e < length) {
                int32_t key = ddprt_flip_order(ddprt_bits_of(values.at[e]));
                low = lesser(low, key);
                high = greater(high, key);
            }
    }
    return block_reduce(Extremes::of(low, high), Extremes());
}

__global__ void quantize_encode_kernel(uint32_t *payload, const float *buffer, Records records) {
    ddprt_quantizer quantizer = records.quantizer;
    for (size_t index = blockIdx.x; index < records.count; index += gridDim.x) {
        const float *x = buffer + index * quantizer.block;
        size_t length = records.length_of(index);
        uint64_t extremes = extremes_of(x, length);
        uint32_t low = ddprt_flip_order((uint32_t)extremes), high = ddprt_flip_order((uint32_t)(extremes >> 32));
        uint32_t *record = payload + index * records.words_each, seed = ddprt_dither_seed(quantizer, index);
        if (threadIdx.x == 0) {
            record[0] = low;
            record[1] = high;
        }
        ddprt_levels levels = ddprt_levels_of(low, high, quantizer.bits);
        for (size_t start = 0; start < length; start += blockDim.x * QUAD) {
            size_t first = start + threadIdx.x * QUAD;
            Quad values = load_before<QUAD>(x, first, length);
            uint32_t codes = 0;
#pragma unroll
            for (int e = 0; e < QUAD; e++)
                if (first + e < length) {
                    float dither = quantizer.stochastic ? ddprt_dither(seed, (uint32_t)first + e) : 0.5F;
                    codes |= (uint32_t)ddprt_quantized_code(values.at[e], levels, dither) << (e * quantizer.bits);
                }
            store_codes(record + DDPRT_QUANTIZED_HEADER, first, length, quantizer.bits, codes);
        }
    }
}

__global__ void quantize_decode_kernel(float *buffer, const uint32_t *payloads, size_t words, size_t senders,
                                       Records records) {
    int bits = records.quantizer.bits;
    float twice_share = 2 / (float)senders;
    for (size_t index = blockIdx.x; index < records.count; index += gridDim.x) {
        size_t length = records.length_of(index);
        for (size_t first = threadIdx.x * QUAD; first < length; first += blockDim.x * QUAD) {
            Quad sums = {{-0.0F, -0.0F, -0.0F, -0.0F}}; // adding to -0 changes no bit of a value
            for (size_t sender = 0; sender < senders; sender++) {
                const uint32_t *record = payloads + sender * words + index * records.words_each;
                ddprt_levels levels = ddprt_levels_of(record[0], record[1], bits);
                uint32_t codes = load_codes(record + DDPRT_QUANTIZED_HEADER, first, bits);
#pragma unroll
                for (int e = 0; e < QUAD; e++)
                    sums.at[e] +=
                        ddprt_quantized_share((int32_t)(codes >> (e * bits) & ((1U << bits) - 1)), levels, twice_share);
            }
            store_before(buffer + index * records.quantizer.block, first, length, sums);
        }
    }
}

} // namespace

void quantize_encode(uint32_t *payload, const float *buffer, size_t count, ddprt_quantizer quantizer,
                     ddprt_stream *stream) {
    Records records = records_of(count, quantizer);
    launch(quantize_encode_kernel, records.grid(stream), stream, payload, buffer, records);
}

void quantize_decode(float *buffer, size_t count, const uint32_t *payloads, size_t senders, ddprt_quantizer quantizer,
                     ddprt_stream *stream) {
    Records records = records_of(count, quantizer);
    launch(quantize_decode_kernel, records.grid(stream), stream, buffer, payloads,
           ddprt_quantized_words(count, quantizer), senders, records);
}

} // namespace ddprt

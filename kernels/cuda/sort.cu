// A radix sort from the lowest digit up. For each digit, one launch counts and the next moves; a block has a segment.
#include "block.cuh"
#include "sort.cuh"

namespace ddprt {
namespace {

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;
static_assert(DIGITS == BLOCK, "a thread keeps the books of one digit");

struct Pass {
    Pick *to;
    const Pick *from; // NULL in the first pass, which reads the lookup
    ddprt_lookup lookup;
    size_t count;
    Segments segments;
    size_t *counts; // [segment][digit]
    int shift;

    DDPRT_DEVICE Pick read(size_t i) const {
        if (from)
            return from[i];
        size_t line = i / lookup.picked, inner = lookup.axis.inner;
        size_t entry = lookup.shared ? i : (line / inner * lookup.picked + i % lookup.picked) * inner + line % inner;
        return {(uint64_t)ddprt_load_integer(lookup.positions, lookup.dtype, entry), i};
    }

    DDPRT_DEVICE unsigned digit_of(Pick pick) const {
        return (unsigned)(pick.position >> shift) % DIGITS;
    }
};

__global__ void sort_count_kernel(Pass pass) {
    __shared__ uint32_t counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    size_t begin = blockIdx.x * pass.segments.length, end = lesser(begin + pass.segments.length, pass.count);
    for (size_t i = begin + threadIdx.x; i < end; i += BLOCK)
        atomicAdd(&counts[pass.digit_of(pass.read(i))], 1U);
    __syncthreads();
    pass.counts[blockIdx.x * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// Where this block's first pick of this thread's digit goes.
DDPRT_DEVICE size_t first_place(const Pass &pass) {
    size_t earlier = 0, total = 0;
#pragma unroll 8
    for (size_t segment = 0; segment < pass.segments.count; segment++) {
        size_t count = pass.counts[segment * DIGITS + threadIdx.x];
        earlier += segment < blockIdx.x ? count : 0;
        total += count;
    }
    return block_scan(total).before + earlier;
}

DDPRT_DEVICE unsigned lanes_with_same(unsigned digit, bool present) {
    unsigned lanes = __ballot_sync(ALL_LANES, present);
#pragma unroll
    for (int bit = 0; bit < DIGIT_BITS; bit++) {
        unsigned set = __ballot_sync(ALL_LANES, digit >> bit & 1);
        lanes &= digit >> bit & 1 ? set : ~set;
    }
    return lanes;
}

__global__ void sort_move_kernel(Pass pass) {
    __shared__ size_t of_warp[BLOCK_WARPS * DIGITS]; // first how many picks a warp has of a digit, then where they go
    size_t next = first_place(pass);
    size_t begin = blockIdx.x * pass.segments.length, end = lesser(begin + pass.segments.length, pass.count);
    for (size_t start = begin; start < end; start += BLOCK) {
        bool present = start + threadIdx.x < end;
        Pick pick = present ? pass.read(start + threadIdx.x) : Pick{};
        unsigned digit = pass.digit_of(pick), peers = lanes_with_same(digit, present);
        int ahead = __popc(peers & ((1U << lane_index()) - 1));

        for (int warp = 0; warp < BLOCK_WARPS; warp++)
            of_warp[warp * DIGITS + threadIdx.x] = 0;
        __syncthreads();
        if (present && ahead == 0)
            of_warp[warp_index() * DIGITS + digit] = __popc(peers);
        __syncthreads();
        for (int warp = 0; warp < BLOCK_WARPS; warp++) {
            size_t count = of_warp[warp * DIGITS + threadIdx.x];
            of_warp[warp * DIGITS + threadIdx.x] = next;
            next += count;
        }
        __syncthreads();
        if (present)
            pass.to[of_warp[warp_index() * DIGITS + digit] + ahead] = pick;
        __syncthreads();
    }
}

// Every block reads every segment's counts, so there is no more than one a multiprocessor.
Segments segments_for(size_t count, ddprt_stream *stream) {
    return segments_of(count, 2 * BLOCK, queue_of(stream)->multiprocessors);
}

} // namespace

size_t position_count(const ddprt_lookup &lookup) {
    return lookup.shared ? lookup.picked : lookup.axis.outer * lookup.picked * lookup.axis.inner;
}

size_t sort_nbytes(const ddprt_lookup &lookup, ddprt_stream *stream) {
    size_t count = position_count(lookup);
    return 2 * count * sizeof(Pick) + segments_for(count, stream).count * DIGITS * sizeof(size_t);
}

const Pick *sort_picks(void *memory, const ddprt_lookup &lookup, ddprt_stream *stream) {
    size_t count = position_count(lookup), highest = greater<size_t>(lookup.axis.length, 1) - 1;
    Pick *halves[2] = {(Pick *)memory, (Pick *)memory + count};
    Pass pass = {nullptr, nullptr, lookup, count, segments_for(count, stream), (size_t *)(halves[1] + count), 0};
    do {
        pass.to = halves[pass.shift / DIGIT_BITS % 2];
        launch(sort_count_kernel, {pass.segments.count}, stream, pass);
        launch(sort_move_kernel, {pass.segments.count}, stream, pass);
        pass.from = pass.to;
        pass.shift += DIGIT_BITS;
        highest >>= DIGIT_BITS;
    } while (highest > 0);
    return pass.from;
}

} // namespace ddprt

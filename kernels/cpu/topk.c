/* Top-k by radix selection. On a long row, a sample first gives a bound that few values pass, and the selection
 * looks at those alone. */
#include "bitset.h"

enum { SAMPLES = 16384, SAMPLED_FROM = 16 * SAMPLES };

typedef struct {
    const float *x;
    const int32_t *positions; /* NULL: all of x */
    size_t count;
    bool by_magnitude;
} candidates;

DDPRT_INLINE size_t position_of(candidates of, size_t i) {
    return of.positions ? (size_t)of.positions[i] : i;
}

/* Returns the k-th largest key, and sets `ties` to how many of the top k have it. */
static uint32_t kth_key(size_t *ties, candidates of, size_t k) {
    uint32_t prefix = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint32_t histogram[256] = {0}, digit = 255;
        for (size_t i = 0; i < of.count; i++) {
            uint32_t key = ddprt_rank_key(of.x[position_of(of, i)], of.by_magnitude);
            histogram[(key >> shift) & 255] += (key & known) == prefix;
        }
        for (; histogram[digit] < k; digit--)
            k -= histogram[digit];
        prefix |= digit << shift;
        known |= 255U << shift;
    }
    *ties = k;
    return prefix;
}

static void select_top(float *values, int32_t *positions, candidates of, size_t k) {
    size_t ties;
    uint32_t threshold = kth_key(&ties, of, k);
    for (size_t i = 0, taken = 0; taken < k; i++) {
        size_t position = position_of(of, i);
        uint32_t key = ddprt_rank_key(of.x[position], of.by_magnitude);
        if (key < threshold || (key == threshold && ties == 0))
            continue;
        ties -= key == threshold;
        values[taken] = of.x[position];
        positions[taken++] = (int32_t)position;
    }
}

/* Lists the positions whose key is at least `bound`. Returns 0 if there are more than `room`. */
DDPRT_INLINE size_t list_at_least(int32_t *positions, size_t room, const float *x, size_t count, uint32_t bound,
                                  bool by_magnitude) {
    size_t found = 0;
    for (size_t first = 0; first < count; first += 64) {
        uint8_t passes[64];
        size_t width = least(64, count - first);
        for (size_t i = 0; i < width; i++)
            passes[i] = ddprt_rank_key(x[first + i], by_magnitude) >= bound;
        if (found + 64 > room)
            return 0;
        for (uint64_t bits = bitset_of(passes, width); bits; bits &= bits - 1)
            positions[found++] = (int32_t)(first + __builtin_ctzll(bits));
    }
    return found;
}

/* Returns fewer candidates that hold the top k, or all of them where the sample misleads. */
static candidates shortlist(candidates all, size_t k, int32_t *positions, size_t room) {
    for (size_t i = 0, stride = all.count / SAMPLES; i < SAMPLES; i++) /* jittered, so as not to follow one column */
        positions[i] = (int32_t)(i * stride + (i * 2654435761U >> 8) % stride);
    double expected = (double)k * SAMPLES / (double)all.count;
    size_t ties, with_margin = (size_t)(expected + 4 * sqrt(expected)) + 4;
    uint32_t bound = kth_key(&ties, (candidates){all.x, positions, SAMPLES, all.by_magnitude}, with_margin);
    size_t found = all.by_magnitude ? list_at_least(positions, room, all.x, all.count, bound, true)
                                    : list_at_least(positions, room, all.x, all.count, bound, false);
    return found < k ? all : (candidates){all.x, positions, found, all.by_magnitude};
}

void ON_PATH(topk)(float *values, int32_t *positions, const float *x, size_t rows, size_t length, size_t k,
                   bool by_magnitude, ddprt_stream *stream) {
    if (DDPRT_LANES == 1 || length < SAMPLED_FROM || k > length / 3) {
        THREADED(rows * length)
        for (size_t row = 0; row < rows; row++)
            select_top(values + row * k, positions + row * k,
                       (candidates){x + row * length, NULL, length, by_magnitude}, k);
        return;
    }
    size_t room = 2 * k + length / 256 + SAMPLES;
    int32_t *listed = stream->scratch(stream, room * sizeof(int32_t));
    for (size_t row = 0; listed && row < rows; row++) {
        candidates all = {x + row * length, NULL, length, by_magnitude};
        select_top(values + row * k, positions + row * k, shortlist(all, k, listed, room), k);
    }
}

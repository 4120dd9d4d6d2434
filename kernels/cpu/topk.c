/* Top-k by radix selection, and the encoder that is made of it. On a long row, one pass lists the few values that reach
 * a bound, which a sample has set; the selection then reads only that list. */
#include <omp.h>

#include "bitset.h"
#include "vector.h"

enum { SAMPLES = 8192, SAMPLED_FROM = 8 * SAMPLES, SPARE_ROOM = 2 * SAMPLES, GROUP = 64 };

typedef struct {
    float *values;
    int32_t *positions;
    size_t count;
} entries;

/* Returns the k-th largest key, and sets `ties` to how many of the top k have it. */
static uint32_t kth_key(size_t *ties, const float *x, size_t count, size_t k, bool by_magnitude) {
    uint32_t prefix = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint32_t histogram[256] = {0}, digit = 255;
        for (size_t i = 0; i < count; i++) {
            uint32_t key = ddprt_rank_key(x[i], by_magnitude);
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

static void select_top(entries top, const float *x, size_t count, bool by_magnitude) {
    size_t ties;
    uint32_t threshold = kth_key(&ties, x, count, top.count, by_magnitude);
    for (size_t i = 0, taken = 0; taken < top.count; i++) {
        uint32_t key = ddprt_rank_key(x[i], by_magnitude);
        if (key < threshold || (key == threshold && ties == 0))
            continue;
        ties -= key == threshold;
        top.values[taken] = x[i];
        top.positions[taken++] = (int32_t)i;
    }
}

static void select_listed(entries top, entries listed, bool by_magnitude) {
    select_top(top, listed.values, listed.count, by_magnitude);
    for (size_t i = 0; i < top.count; i++)
        top.positions[i] = listed.positions[top.positions[i]];
}

/* In the order of ddprt_rank_key, but signed, as vectors compare, and with room above the largest. */
DDPRT_INLINE int32_t level_of(float x, bool by_magnitude) {
    int32_t magnitude = (int32_t)(ddprt_bits_of(x) & 0x7fffffffU);
    magnitude = magnitude < 0x7f800001 ? magnitude : 0x7f800001;
    return !by_magnitude && x < 0 ? -magnitude : magnitude;
}

static int32_t least_level(entries of, bool by_magnitude) {
    int32_t lowest = INT32_MAX;
    for (size_t i = 0; i < of.count; i++) {
        int32_t level = level_of(of.values[i], by_magnitude);
        lowest = level < lowest ? level : lowest;
    }
    return lowest;
}

/* A level that a few more than k values reach, nearly always. `added` may be NULL. */
static int32_t sampled_bound(entries room, const float *x, const float *added, size_t count, size_t k,
                             bool by_magnitude) {
    uint64_t stride = count / SAMPLES;
    for (uint32_t i = 0; i < SAMPLES; i++) {
        size_t position = i * stride + ((uint32_t)(i * 2654435761U) * stride >> 32); /* so as not to follow a column */
        room.values[i] = added ? x[position] + added[position] : x[position];
    }
    double expected = (double)k * SAMPLES / (double)count;
    entries top = {room.values + SAMPLES, room.positions, (size_t)(expected + 4 * sqrt(expected)) + 4};
    select_top(top, room.values, SAMPLES, by_magnitude);
    return least_level(top, by_magnitude);
}

/* Whether to write a residual past the cache: where it is large, and does not replace values that were just read. */
DDPRT_INLINE bool is_streamed(const float *residual, const float *before, size_t count) {
    return LANES > 1 && residual != before && count >= 1 << 16 && (uintptr_t)residual % sizeof(vector) == 0;
}

/* `count` is a multiple of LANES. */
DDPRT_INLINE void stream_floats(float *out, const float *values, size_t count) {
    for (size_t i = 0; i < count; i += LANES)
        store(out + i, (const vector *)(values + i), true);
}

/* The values of x, or with `add` those of before + x, which go to `sum`. */
typedef struct {
    float *sum;
    const float *before, *x;
    size_t count;
    bool add, past_cache, by_magnitude;
} source;

/* Also leaves the values in `group`. */
DDPRT_INLINE uint64_t reach_bound(float *group, source of, size_t first, size_t count, int32_t bound) {
    uint8_t reaches[GROUP];
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        group[i] = of.add ? of.before[first + i] + of.x[first + i] : of.x[first + i];
        reaches[i] = level_of(group[i], of.by_magnitude) >= bound;
    }
    if (of.past_cache && count == GROUP)
        stream_floats(of.sum + first, group, GROUP);
    else if (of.add)
        memcpy(of.sum + first, group, count * sizeof *group);
    return bitset_of(reaches, count);
}

/* Lists the values that reach the bound, and returns how many. When the list is full it shrinks to its top k, and later
 * values must beat the least of those. */
DDPRT_INLINE size_t list_large(entries room, entries top, source of, int32_t bound) {
    size_t listed = 0;
    for (size_t first = 0; first < of.count; first += GROUP) {
        if (listed + GROUP > room.count) {
            select_listed(top, (entries){room.values, room.positions, listed}, of.by_magnitude);
            listed = top.count;
            memcpy(room.values, top.values, listed * sizeof *top.values);
            memcpy(room.positions, top.positions, listed * sizeof *top.positions);
            bound = least_level(top, of.by_magnitude) + 1;
        }
        float group[GROUP];
        uint64_t bits = first + GROUP <= of.count ? reach_bound(group, of, first, GROUP, bound)
                                                  : reach_bound(group, of, first, of.count - first, bound);
        for (; bits; bits &= bits - 1) {
            size_t position = first + __builtin_ctzll(bits);
            room.values[listed] = group[position - first];
            room.positions[listed++] = (int32_t)position;
        }
    }
    return listed;
}

static size_t list_as_they_are(entries room, entries top, const float *x, size_t count, bool by_magnitude,
                               int32_t bound) {
    return by_magnitude ? list_large(room, top, (source){.x = x, .count = count, .by_magnitude = true}, bound)
                        : list_large(room, top, (source){.x = x, .count = count}, bound);
}

/* `sum`, unless NULL, has yet to become before + x, and goes by magnitude. */
static void select_by_sample(entries top, entries room, float *sum, const float *before, const float *x, size_t count,
                             bool by_magnitude) {
    int32_t bound = sampled_bound(room, x, sum ? before : NULL, count, top.count, by_magnitude);
    source added = {sum, before, x, count, .add = true, is_streamed(sum, before, count), .by_magnitude = true};
    size_t found =
        sum ? list_large(room, top, added, bound) : list_as_they_are(room, top, x, count, by_magnitude, bound);
    fence_stores();
    if (found < top.count) /* the sample misled */
        found = list_as_they_are(room, top, sum ? sum : x, count, by_magnitude, INT32_MIN);
    select_listed(top, (entries){room.values, room.positions, found}, by_magnitude);
}

static bool is_worth_sampling(size_t count, size_t k) {
    return DDPRT_LANES > 1 && count >= SAMPLED_FROM && k <= count / 3;
}

static bool take_room(entries *room, size_t k, ddprt_stream *stream) {
    room->count = 2 * k + SPARE_ROOM;
    room->values = stream->scratch(stream, room->count * (sizeof(float) + sizeof(int32_t)));
    room->positions = room->values ? (int32_t *)(room->values + room->count) : NULL;
    return room->values;
}

void ON_PATH(topk)(float *values, int32_t *positions, const float *x, size_t rows, size_t length, size_t k,
                   bool by_magnitude, ddprt_stream *stream) {
    entries room;
    if (!is_worth_sampling(length, k)) {
        THREADED(rows * length)
        for (size_t row = 0; row < rows; row++)
            select_top((entries){values + row * k, positions + row * k, k}, x + row * length, length, by_magnitude);
    } else if (take_room(&room, k, stream)) {
        for (size_t row = 0; row < rows; row++)
            select_by_sample((entries){values + row * k, positions + row * k, k}, room, NULL, NULL, x + row * length,
                             length, by_magnitude);
    }
}

static void add_feedback(float *residual, const float *before, const float *buffer, size_t count) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        size_t end = least(first + CHUNK, count);
#pragma omp simd
        for (size_t i = first; i < end; i++)
            residual[i] = before[i] + buffer[i];
    }
}

void ON_PATH(topk_encode)(float *values, int32_t *positions, float *residual, const float *before, const float *buffer,
                          size_t count, size_t k, ddprt_stream *stream) {
    entries top = {values, positions, k}, room;
    bool sampled = is_worth_sampling(count, k);
    if (sampled && !take_room(&room, k, stream)) /* first, so that the call can be tried again */
        return;
    bool fused = residual && sampled && omp_get_max_threads() == 1; /* only a pass of its own can use threads */
    if (residual && !fused)
        add_feedback(residual, before, buffer, count);
    const float *x = residual && !fused ? residual : buffer;
    if (sampled)
        select_by_sample(top, room, fused ? residual : NULL, before, x, count, true);
    else
        select_top(top, x, count, true);
    for (size_t i = 0; residual && i < k; i++)
        residual[positions[i]] = 0;
}

/* The top-k codec. On a long buffer, one pass adds the residual and lists the few values that pass a bound, which a
 * sample has set; the selection then reads only that list. Decoding is one pass too. */
#include <omp.h>

#include "bitset.h"

enum { SAMPLES = 8192, SAMPLED_FROM = 8 * SAMPLES, SPARE_ROOM = 2 * SAMPLES, GROUP = 64 };

typedef struct {
    float *values;
    int32_t *positions;
    size_t count;
} entries;

/* Ordered as ddprt_rank_key is, with all NaNs equal and largest. */
DDPRT_INLINE int32_t magnitude_of(float x) {
    int32_t magnitude = (int32_t)(ddprt_bits_of(x) & 0x7fffffffU);
    return magnitude < 0x7f800001 ? magnitude : 0x7f800001;
}

static int32_t least_magnitude(entries of) {
    int32_t lowest = INT32_MAX;
    for (size_t i = 0; i < of.count; i++)
        lowest = magnitude_of(of.values[i]) < lowest ? magnitude_of(of.values[i]) : lowest;
    return lowest;
}

/* It gives no stream, as the list is in the scratch memory. topk wants none for a short row, or for a third of one. */
static void select_largest(entries top, const float *x, size_t count) {
    ON_PATH(topk)(top.values, top.positions, x, 1, count, top.count, true, NULL);
}

static void select_listed(entries top, entries listed) {
    select_largest(top, listed.values, listed.count);
    for (size_t i = 0; i < top.count; i++)
        top.positions[i] = listed.positions[top.positions[i]];
}

/* A magnitude that a few more than k values reach, nearly always. `added` may be NULL. */
static int32_t sampled_bound(entries room, const float *x, const float *added, size_t count, size_t k) {
    uint64_t stride = count / SAMPLES;
    for (uint32_t i = 0; i < SAMPLES; i++) {
        size_t position = i * stride + ((uint32_t)(i * 2654435761U) * stride >> 32); /* so as not to follow a column */
        room.values[i] = added ? x[position] + added[position] : x[position];
    }
    double expected = (double)k * SAMPLES / (double)count;
    entries top = {room.values + SAMPLES, room.positions, (size_t)(expected + 4 * sqrt(expected)) + 4};
    select_largest(top, room.values, SAMPLES);
    return least_magnitude(top);
}

DDPRT_INLINE uint64_t reach_bound(float *restrict sum, const float *restrict x, bool add, size_t first, size_t count,
                                  int32_t bound) {
    uint8_t reaches[GROUP];
    for (size_t i = 0; i < count; i++)
        reaches[i] = magnitude_of(add ? sum[first + i] += x[first + i] : x[first + i]) >= bound;
    return bitset_of(reaches, count);
}

/* Lists the values of x, or of `sum` once x is added to it, that reach the bound, and returns how many. When the list
 * is full it shrinks to its top k, and later values must beat the least of those. */
DDPRT_INLINE size_t list_large(entries room, entries top, float *sum, const float *x, bool add, size_t count,
                               int32_t bound) {
    size_t listed = 0;
    for (size_t first = 0; first < count; first += GROUP) {
        if (listed + GROUP > room.count) {
            select_listed(top, (entries){room.values, room.positions, listed});
            listed = top.count;
            memcpy(room.values, top.values, listed * sizeof *top.values);
            memcpy(room.positions, top.positions, listed * sizeof *top.positions);
            bound = least_magnitude(top) + 1;
        }
        uint64_t bits = first + GROUP <= count ? reach_bound(sum, x, add, first, GROUP, bound)
                                               : reach_bound(sum, x, add, first, count - first, bound);
        for (; bits; bits &= bits - 1) {
            size_t position = first + __builtin_ctzll(bits);
            room.values[listed] = add ? sum[position] : x[position];
            room.positions[listed++] = (int32_t)position;
        }
    }
    return listed;
}

static size_t list_as_they_are(entries room, entries top, const float *x, size_t count, int32_t bound) {
    return list_large(room, top, NULL, x, false, count, bound);
}

/* `sum`, unless NULL, has yet to get x added. */
static void select_by_sample(entries top, float *sum, const float *x, size_t count, ddprt_stream *stream) {
    entries listed = {.count = 2 * top.count + SPARE_ROOM};
    listed.values = stream->scratch(stream, listed.count * (sizeof(float) + sizeof(int32_t)));
    if (!listed.values)
        return;
    listed.positions = (int32_t *)(listed.values + listed.count);
    int32_t bound = sampled_bound(listed, x, sum, count, top.count);
    size_t found =
        sum ? list_large(listed, top, sum, x, true, count, bound) : list_as_they_are(listed, top, x, count, bound);
    listed.count = found >= top.count ? found : list_as_they_are(listed, top, sum ? sum : x, count, 0);
    select_listed(top, listed);
}

void ON_PATH(topk_encode)(float *values, int32_t *positions, float *residual, const float *buffer, size_t count,
                          size_t k, ddprt_stream *stream) {
    bool sampled = DDPRT_LANES > 1 && count >= SAMPLED_FROM && k <= count / 4;
    bool fused = residual && sampled && omp_get_max_threads() == 1; /* only a pass of its own can use threads */
    if (residual && !fused)
        ON_PATH(binary)(residual, DDPRT_F32, DDPRT_ADD, (ddprt_operand){buffer, 1, 1}, count, stream);
    const float *x = residual && !fused ? residual : buffer;
    entries top = {values, positions, k};
    memset(positions, 0, k * sizeof *positions); /* they are used below, even if there is no scratch memory */
    if (sampled)
        select_by_sample(top, fused ? residual : NULL, x, count, stream);
    else
        ON_PATH(topk)(values, positions, x, 1, count, k, true, stream);
    for (size_t i = 0; residual && i < k; i++)
        residual[positions[i]] = 0;
}

static bool positions_ascend(const int32_t *positions, size_t length, size_t count, ddprt_stream *stream) {
    for (size_t i = 0; i < length; i++) {
        bool fits = (size_t)positions[i] < count;
        if (fits && (i == 0 || positions[i] > positions[i - 1]))
            continue;
        note_fault(stream, fits ? DDPRT_FAULT_ORDER : DDPRT_FAULT_POSITION, positions[i],
                   fits ? (size_t)positions[i - 1] : count);
        return false;
    }
    return true;
}

/* The index of the first position that is `wanted` or more. */
static size_t first_from(const int32_t *positions, size_t length, size_t wanted) {
    size_t low = 0;
    while (length > 0) {
        size_t half = length / 2;
        bool before = (size_t)positions[low + half] < wanted;
        low += before ? length - half : 0;
        length = half;
    }
    return low;
}

void ON_PATH(topk_decode)(float *buffer, size_t count, const float *values, const int32_t *positions,
                          const size_t *lengths, size_t senders, ddprt_stream *stream) {
    for (size_t sender = 0, start = 0; sender < senders; start += lengths[sender++])
        if (!positions_ascend(positions + start, lengths[sender], count, stream))
            return;
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        size_t end = least(first + CHUNK, count);
        memset(buffer + first, 0, (end - first) * sizeof *buffer);
        for (size_t sender = 0, start = 0; sender < senders; start += lengths[sender++])
            for (size_t i = start + first_from(positions + start, lengths[sender], first);
                 i < start + lengths[sender] && (size_t)positions[i] < end; i++)
                buffer[positions[i]] += values[i] / (float)senders;
    }
}

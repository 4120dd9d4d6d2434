/* Choosing positions by magnitude, and at random. */
#include <inttypes.h>

#include "internal/data.h"
#include "philox.h"
#include "tensor/tiles.h"

ddprt_status ddprt_tensor_mask_above(ddprt_tensor **mask, const ddprt_tensor *x, const ddprt_tensor *bound) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "with `above`, the tensor"));
    DDPRT_TRY(ddprt_tensor_expect_float(bound, "`above`"));
    if (bound->count != 1)
        return ddprt_fail(DDPRT_EINVAL, "`above` must have one element, but has shape %s", DDPRT_SHAPE_OF(bound));
    DDPRT_TRY(ddprt_tensor_new(mask, x->device, DDPRT_U8, &x->shape));
    ddprt_operation op = ddprt_operation_begin(x);
    uint8_t *results = ddprt_operation_write(&op, *mask, DDPRT_U8);
    const float *values = ddprt_operation_read(&op, x, DDPRT_F32);
    const float *limit = ddprt_operation_read(&op, bound, DDPRT_F32);
    return ddprt_tensor_deliver(mask, DDPRT_RUN(&op, x->count, tiling->mask_above, results, values, limit, x->count));
}

/* A network with smaller halves than this would need more rounds to mix. */
enum { FEWEST_BITS = 5 };

static ddprt_permutation permutation_of(uint32_t population, uint64_t key, uint64_t draw) {
    ddprt_permutation by = {.population = population, .low_bits = FEWEST_BITS};
    while (1ULL << 2 * by.low_bits < population)
        by.low_bits++;
    by.highs = (population + (1U << by.low_bits) - 1) >> by.low_bits;
    if (by.highs < 1U << FEWEST_BITS)
        by.highs = 1U << FEWEST_BITS;
    for (int round = 0; round < DDPRT_FEISTEL_ROUNDS; round++)
        by.keys[round] = ddprt_philox(key, draw, round).a;
    return by;
}

ddprt_status ddprt_tensor_draw_positions(ddprt_tensor *x, int64_t population, uint64_t key, uint64_t draw) {
    DDPRT_TRY(ddprt_tensor_expect_dtype(x, DDPRT_I32, "the tensor"));
    if (population < (int64_t)x->count || population > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "cannot pick %zu distinct i32 values out of %" PRId64, x->count, population);
    ddprt_permutation by = permutation_of((uint32_t)population, key, draw);
    ddprt_operation op = ddprt_operation_begin(x);
    int32_t *positions = ddprt_operation_write(&op, x, DDPRT_I32);
    return DDPRT_RUN(&op, x->count, tiling->draw_positions, positions, &by, x->count);
}

ddprt_status ddprt_permutation_slice(ddprt_tensor *x, int64_t first, int64_t population, uint64_t key, uint64_t draw) {
    if (first < 0 || first + (int64_t)x->count > population || population > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "an order of %" PRId64 " samples has no %zu from %" PRId64 " on", population,
                          x->count, first);
    DDPRT_TRY(ddprt_tensor_claim(x, true));
    ddprt_permutation by = permutation_of((uint32_t)population, key, draw);
    for (size_t i = 0; i < x->count; i++)
        ((int32_t *)x->data)[i] = (int32_t)ddprt_permuted(&by, (uint32_t)(first + i));
    return DDPRT_OK;
}

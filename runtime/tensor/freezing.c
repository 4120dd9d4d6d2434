/* Changes since an anchor, and their stability. */
#include "internal/training.h"
#include "tensor/operation.h"

static ddprt_status expect_selection(const ddprt_tensor *x, const ddprt_tensor *active, const ddprt_tensor *change) {
    DDPRT_TRY(ddprt_tensor_expect_float(change, "the change"));
    if (!active)
        return ddprt_tensor_match(x, change, "the change");
    if (change->count > x->count)
        return ddprt_fail(DDPRT_EINVAL, "%zu packed elements do not fit into %zu", change->count, x->count);
    return ddprt_tensor_expect_operand(x, active, DDPRT_U8, "the mask");
}

static ddprt_status expect_anchored(const ddprt_tensor *weights, const ddprt_tensor *anchor) {
    DDPRT_TRY(ddprt_tensor_expect_float(weights, "the weights"));
    return ddprt_tensor_expect_floats(weights, anchor, "the anchor");
}

ddprt_status ddprt_pack_change(ddprt_tensor *change, const ddprt_tensor *weights, const ddprt_tensor *anchor,
                               const ddprt_tensor *active) {
    DDPRT_TRY(expect_anchored(weights, anchor));
    DDPRT_TRY(expect_selection(weights, active, change));
    ddprt_operation op = ddprt_operation_begin(weights);
    float *packed = ddprt_operation_write(&op, change, DDPRT_F32);
    const float *now = ddprt_operation_read(&op, weights, DDPRT_F32);
    const float *then = ddprt_operation_read(&op, anchor, DDPRT_F32);
    const uint8_t *chosen = ddprt_operation_read(&op, active, DDPRT_U8);
    return DDPRT_RUN(&op, weights->count, pack_change, packed, now, then, chosen, weights->count, change->count);
}

ddprt_status ddprt_apply_change(ddprt_tensor *weights, ddprt_tensor *anchor, const ddprt_tensor *change,
                                const ddprt_tensor *active) {
    DDPRT_TRY(expect_anchored(weights, anchor));
    DDPRT_TRY(expect_selection(weights, active, change));
    ddprt_operation op = ddprt_operation_begin(weights);
    float *now = ddprt_operation_write(&op, weights, DDPRT_F32);
    float *then = ddprt_operation_update(&op, anchor, DDPRT_F32);
    const float *packed = ddprt_operation_read(&op, change, DDPRT_F32);
    const uint8_t *chosen = ddprt_operation_read(&op, active, DDPRT_U8);
    return DDPRT_RUN(&op, weights->count, apply_change, now, then, packed, chosen, weights->count, change->count);
}

ddprt_status ddprt_check_stability(ddprt_tensor *active, ddprt_tensor *mean, ddprt_tensor *magnitude,
                                   ddprt_tensor *counters, const ddprt_tensor *change, double ema, double threshold) {
    DDPRT_TRY(expect_selection(active, active, change));
    DDPRT_TRY(ddprt_tensor_expect_operand(active, mean, DDPRT_F32, "the mean"));
    DDPRT_TRY(ddprt_tensor_expect_operand(active, magnitude, DDPRT_F32, "the magnitude"));
    DDPRT_TRY(ddprt_tensor_expect_operand(active, counters, DDPRT_I32, "the counters"));
    ddprt_operation op = ddprt_operation_begin(active);
    ddprt_stability stability = {.ema = (float)ema, .threshold = (float)threshold};
    stability.mean = ddprt_operation_update(&op, mean, DDPRT_F32);
    stability.magnitude = ddprt_operation_update(&op, magnitude, DDPRT_F32);
    stability.counters = ddprt_operation_update(&op, counters, DDPRT_I32);
    uint8_t *chosen = ddprt_operation_update(&op, active, DDPRT_U8);
    const float *packed = ddprt_operation_read(&op, change, DDPRT_F32);
    return DDPRT_RUN(&op, active->count, check_stability, stability, chosen, packed, active->count, change->count);
}

ddprt_status ddprt_digest_mask(ddprt_tensor *digest, const ddprt_tensor *mask) {
    DDPRT_TRY(ddprt_tensor_expect_dtype(mask, DDPRT_U8, "the mask"));
    DDPRT_TRY(ddprt_tensor_expect_dtype(digest, DDPRT_I64, "the digest"));
    if (digest->count != 1)
        return ddprt_fail(DDPRT_EINVAL, "the digest must have one element, not %zu", digest->count);
    if (mask->count == 0)
        return ddprt_tensor_binary(digest, DDPRT_ASSIGN, NULL, 0);
    ddprt_operation op = ddprt_operation_begin(mask);
    uint64_t *sum = ddprt_operation_write(&op, digest, DDPRT_I64);
    const uint8_t *truths = ddprt_operation_read(&op, mask, DDPRT_U8);
    return DDPRT_RUN(&op, mask->count, digest_mask, sum, truths, mask->count);
}

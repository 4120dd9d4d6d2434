/* The top-k, sign and quantising codecs. */
#include <inttypes.h>
#include <stdlib.h>

#include "codec.h"
#include "tensor/operation.h"

enum { LARGEST_BLOCK = 1 << 24 };

static ddprt_status expect_buffer(const ddprt_tensor *buffer, const ddprt_tensor *residual) {
    DDPRT_TRY(ddprt_tensor_expect_float(buffer, "the buffer"));
    return ddprt_tensor_expect_floats(buffer, residual, "the residual");
}

static ddprt_status copy_parts(const ddprt_tensor *all, const ddprt_tensor *const *parts, size_t count) {
    ddprt_tensor part_of_all = *all;
    for (size_t i = 0; i < count; i++) {
        part_of_all.count = parts[i]->count;
        ddprt_tensor_lay_out(&part_of_all, &parts[i]->shape);
        DDPRT_TRY(ddprt_tensor_copy(&part_of_all, parts[i]));
        part_of_all.data += part_of_all.count * ddprt_dtype_nbytes(part_of_all.dtype);
    }
    return DDPRT_OK;
}

/* Joins the senders' tensors end to end. An all-gather's results are already adjacent, and are not copied. */
static ddprt_status join(ddprt_tensor **all, const ddprt_tensor *const *parts, size_t senders, ddprt_dtype dtype,
                         const char *name) {
    if (senders == 0)
        return ddprt_fail(DDPRT_EINVAL, "there is no mean of no payloads");
    ddprt_tensor span = *parts[0];
    span.count = 0;
    bool adjacent = true;
    for (size_t i = 0; i < senders; i++) {
        DDPRT_TRY(ddprt_tensor_expect_open(parts[i]));
        DDPRT_TRY(ddprt_tensor_expect_dtype(parts[i], dtype, name));
        adjacent = adjacent && parts[i]->storage == span.storage && ddprt_tensor_is_contiguous(parts[i]) &&
                   parts[i]->data == span.data + span.count * ddprt_dtype_nbytes(dtype);
        span.count += parts[i]->count;
    }
    if (adjacent) {
        ddprt_tensor_lay_out(&span, &(ddprt_shape){1, {(int64_t)span.count}});
        return ddprt_tensor_share(all, &span);
    }
    DDPRT_TRY(ddprt_tensor_new_flat(all, span.device, dtype, span.count));
    return ddprt_tensor_deliver(all, copy_parts(*all, parts, senders));
}

static ddprt_status join_payloads(ddprt_tensor **all, const ddprt_tensor *const *payloads, size_t senders,
                                  size_t words) {
    for (size_t i = 0; i < senders; i++)
        if (payloads[i]->count != words)
            return ddprt_fail(DDPRT_EINVAL, "a payload for this buffer and these options has %zu elements, not %zu",
                              words, payloads[i]->count);
    return join(all, payloads, senders, DDPRT_I32, "a payload");
}

/* ---- Top-k ---- */

static ddprt_status fill_topk(ddprt_tensor *values, ddprt_tensor *positions, ddprt_tensor *residual,
                              const ddprt_tensor *buffer) {
    ddprt_operation op = ddprt_operation_begin(buffer);
    const float *before;
    float *kept = ddprt_operation_rewrite(&op, residual, &before);
    const float *x = ddprt_operation_read(&op, buffer, DDPRT_F32);
    return DDPRT_RUN(&op, values->count, topk_encode, (float *)values->data, (int32_t *)positions->data, kept, before,
                     x, buffer->count, values->count);
}

ddprt_status ddprt_topk_encode(ddprt_tensor **values, ddprt_tensor **positions, ddprt_tensor *residual,
                               const ddprt_tensor *buffer, int64_t k) {
    DDPRT_TRY(expect_buffer(buffer, residual));
    if (k < (buffer->count > 0) || (size_t)k > buffer->count)
        return ddprt_fail(DDPRT_EINVAL, "cannot take the top %" PRId64 " of %zu", k, buffer->count);
    if (buffer->count > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "%zu values are too many for i32 positions: take them in parts", buffer->count);
    *positions = NULL;
    DDPRT_TRY(ddprt_tensor_new_flat(values, buffer->device, DDPRT_F32, k));
    ddprt_status status = ddprt_tensor_new_flat(positions, buffer->device, DDPRT_I32, k);
    if (status == DDPRT_OK)
        status = fill_topk(*values, *positions, residual, buffer);
    return ddprt_tensor_deliver(values, ddprt_tensor_deliver(positions, status));
}

static ddprt_status decode_entries(ddprt_tensor *buffer, const ddprt_tensor *values, const ddprt_tensor *positions,
                                   const size_t *lengths, size_t senders) {
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *mean = ddprt_operation_write(&op, buffer, DDPRT_F32);
    const float *sent = ddprt_operation_read(&op, values, DDPRT_F32);
    const int32_t *indices = ddprt_operation_read(&op, positions, DDPRT_I32);
    if (ddprt_operation_is_due(&op, buffer->count))
        op.kernels->topk_decode(mean, buffer->count, sent, indices, lengths, senders, op.stream);
    return ddprt_operation_end_finite(&op, buffer, ddprt_operation_is_bounded(&op, sent, values->count));
}

ddprt_status ddprt_topk_decode(ddprt_tensor *buffer, const ddprt_tensor *const *values,
                               const ddprt_tensor *const *positions, size_t senders) {
    DDPRT_TRY(expect_buffer(buffer, NULL));
    for (size_t i = 0; i < senders; i++)
        if (values[i]->count != positions[i]->count || values[i]->count > buffer->count)
            return ddprt_fail(DDPRT_EINVAL, "%zu values at %zu positions do not fit a buffer of %zu", values[i]->count,
                              positions[i]->count, buffer->count);
    size_t *lengths = malloc((senders + 1) * sizeof *lengths);
    DDPRT_TRY(ddprt_expect_memory(lengths));
    for (size_t i = 0; i < senders; i++)
        lengths[i] = values[i]->count;
    ddprt_tensor *all_values = NULL, *all_positions = NULL;
    ddprt_status status = join(&all_values, values, senders, DDPRT_F32, "the values");
    if (status == DDPRT_OK)
        status = join(&all_positions, positions, senders, DDPRT_I32, "the positions");
    if (status == DDPRT_OK)
        status = decode_entries(buffer, all_values, all_positions, lengths, senders);
    ddprt_tensor_free(all_values);
    ddprt_tensor_free(all_positions);
    free(lengths);
    return status;
}

/* ---- Signs ---- */

typedef struct {
    ddprt_sign_parts parts;
    ddprt_sign_part *on_host;
    ddprt_tensor *on_device;
} sign_plan;

/* The plan needs free_plan, even after a failure. */
static ddprt_status plan_signs(sign_plan *plan, const ddprt_tensor *buffer, const size_t *counts, size_t part_count) {
    *plan = (sign_plan){.on_host = malloc((part_count + 1) * sizeof *plan->on_host)};
    DDPRT_TRY(ddprt_expect_memory(plan->on_host));
    ddprt_sign_parts *parts = &plan->parts;
    size_t offset = 0;
    for (size_t i = 0; i < part_count; offset += counts[i++]) {
        if (counts[i] > buffer->count - offset)
            return ddprt_fail(DDPRT_EINVAL, "the counts add up to more than the buffer's %zu", buffer->count);
        if (counts[i] == 0)
            continue;
        plan->on_host[parts->count++] = (ddprt_sign_part){counts[i], offset, parts->words, parts->tiles};
        parts->words += DDPRT_SIGN_HEADER + ddprt_code_words(counts[i], 1);
        parts->tiles += ddprt_sign_tiles(counts[i]);
    }
    if (offset != buffer->count)
        return ddprt_fail(DDPRT_EINVAL, "the counts add up to %zu, but the buffer has %zu", offset, buffer->count);
    DDPRT_TRY(ddprt_tensor_new_flat(&plan->on_device, buffer->device, DDPRT_U8, parts->count * sizeof *plan->on_host));
    parts->on_host = plan->on_host;
    parts->on_device = (const ddprt_sign_part *)plan->on_device->data;
    return ddprt_tensor_write(plan->on_device, plan->on_host, DDPRT_U8);
}

static ddprt_status free_plan(sign_plan *plan, ddprt_status status) {
    ddprt_tensor_free(plan->on_device);
    free(plan->on_host);
    return status;
}

static ddprt_status encode_signs(ddprt_tensor **payload, ddprt_tensor *residual, const ddprt_tensor *buffer,
                                 ddprt_sign_parts parts) {
    DDPRT_TRY(ddprt_tensor_new_flat(payload, buffer->device, DDPRT_I32, parts.words));
    ddprt_operation op = ddprt_operation_begin(buffer);
    const float *before;
    float *kept = ddprt_operation_rewrite(&op, residual, &before);
    const float *x = ddprt_operation_read(&op, buffer, DDPRT_F32);
    return ddprt_tensor_deliver(
        payload, DDPRT_RUN(&op, buffer->count, sign_encode, (uint32_t *)(*payload)->data, kept, before, x, parts));
}

ddprt_status ddprt_sign_encode(ddprt_tensor **payload, ddprt_tensor *residual, const ddprt_tensor *buffer,
                               const size_t *counts, size_t part_count) {
    DDPRT_TRY(expect_buffer(buffer, residual));
    sign_plan plan;
    ddprt_status status = plan_signs(&plan, buffer, counts, part_count);
    return free_plan(&plan, status == DDPRT_OK ? encode_signs(payload, residual, buffer, plan.parts) : status);
}

static ddprt_status decode_signs(ddprt_tensor *buffer, const ddprt_tensor *const *payloads, size_t senders,
                                 ddprt_sign_parts parts) {
    ddprt_tensor *all = NULL;
    DDPRT_TRY(join_payloads(&all, payloads, senders, parts.words));
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *mean = ddprt_operation_write(&op, buffer, DDPRT_F32);
    const uint32_t *words = ddprt_operation_read(&op, all, DDPRT_I32);
    if (ddprt_operation_is_due(&op, buffer->count))
        op.kernels->sign_decode(mean, words, senders, parts, op.stream);
    bool is_finite = op.status == DDPRT_OK;
    for (size_t i = 0; is_finite && i < senders * parts.count; i++) {
        size_t record = i / parts.count * parts.words + parts.on_host[i % parts.count].first_word;
        is_finite = ddprt_operation_is_bounded(&op, words + record, DDPRT_SIGN_HEADER);
    }
    ddprt_status status = ddprt_operation_end_finite(&op, buffer, is_finite);
    ddprt_tensor_free(all);
    return status;
}

ddprt_status ddprt_sign_decode(ddprt_tensor *buffer, const ddprt_tensor *const *payloads, size_t senders,
                               const size_t *counts, size_t part_count) {
    DDPRT_TRY(expect_buffer(buffer, NULL));
    sign_plan plan;
    ddprt_status status = plan_signs(&plan, buffer, counts, part_count);
    return free_plan(&plan, status == DDPRT_OK ? decode_signs(buffer, payloads, senders, plan.parts) : status);
}

/* ---- Quantisation ---- */

static ddprt_status expect_quantizer(const ddprt_quantizer *quantizer) {
    if (quantizer->bits != 2 && quantizer->bits != 4 && quantizer->bits != 8)
        return ddprt_fail(DDPRT_EINVAL, "bits must be 2, 4 or 8, not %d", quantizer->bits);
    if (quantizer->block < 1 || quantizer->block > LARGEST_BLOCK)
        return ddprt_fail(DDPRT_EINVAL, "a block has from 1 to %d values, not %zu", LARGEST_BLOCK, quantizer->block);
    return DDPRT_OK;
}

size_t ddprt_quantize_size(size_t count, const ddprt_quantizer *quantizer) {
    return ddprt_quantized_words(count, *quantizer);
}

ddprt_status ddprt_quantize_encode(ddprt_tensor **payload, const ddprt_tensor *buffer,
                                   const ddprt_quantizer *quantizer) {
    DDPRT_TRY(expect_buffer(buffer, NULL));
    DDPRT_TRY(expect_quantizer(quantizer));
    DDPRT_TRY(
        ddprt_tensor_new_flat(payload, buffer->device, DDPRT_I32, ddprt_quantized_words(buffer->count, *quantizer)));
    ddprt_operation op = ddprt_operation_begin(buffer);
    const float *x = ddprt_operation_read(&op, buffer, DDPRT_F32);
    return ddprt_tensor_deliver(payload, DDPRT_RUN(&op, buffer->count, quantize_encode, (uint32_t *)(*payload)->data, x,
                                                   buffer->count, *quantizer));
}

ddprt_status ddprt_quantize_decode(ddprt_tensor *buffer, const ddprt_tensor *const *payloads, size_t senders,
                                   const ddprt_quantizer *quantizer) {
    DDPRT_TRY(expect_buffer(buffer, NULL));
    DDPRT_TRY(expect_quantizer(quantizer));
    ddprt_tensor *all = NULL;
    DDPRT_TRY(join_payloads(&all, payloads, senders, ddprt_quantized_words(buffer->count, *quantizer)));
    ddprt_operation op = ddprt_operation_begin(buffer);
    float *mean = ddprt_operation_write(&op, buffer, DDPRT_F32);
    const uint32_t *words = ddprt_operation_read(&op, all, DDPRT_I32);
    if (ddprt_operation_is_due(&op, buffer->count))
        op.kernels->quantize_decode(mean, buffer->count, words, senders, *quantizer, op.stream);
    size_t each = all->count / senders, record_words = ddprt_quantized_words(quantizer->block, *quantizer);
    bool is_finite = op.status == DDPRT_OK;
    for (size_t sender = 0; sender < senders; sender++)
        for (size_t record = 0; is_finite && record < each; record += record_words)
            is_finite = ddprt_operation_is_bounded(&op, words + sender * each + record, DDPRT_QUANTIZED_HEADER);
    ddprt_status status = ddprt_operation_end_finite(&op, buffer, is_finite);
    ddprt_tensor_free(all);
    return status;
}

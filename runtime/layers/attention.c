/* Attention with grouped heads. The kernels follow each layout's strides, so nothing is transposed. */
#include "internal/sequence.h"
#include "sequence.h"
#include "tensor/operation.h"

/* A tensor of three dimensions holds `parts` arrays side by side. If it is not whole heads, the layout has none. */
static ddprt_head_layout layout_of(const ddprt_tensor *x, size_t depth, size_t parts) {
    const int64_t *sizes = x->shape.sizes;
    if (x->shape.ndim == 4 && parts == 1 && (size_t)sizes[3] == depth)
        return (ddprt_head_layout){sizes[1], sizes[2], sizes[1] * sizes[2] * depth, sizes[2] * depth, depth};
    if (x->shape.ndim == 3 && depth > 0 && (size_t)sizes[2] % (parts * depth) == 0)
        return (ddprt_head_layout){sizes[2] / (parts * depth), sizes[1], sizes[1] * sizes[2], depth, sizes[2]};
    return (ddprt_head_layout){0};
}

static ddprt_status describe(ddprt_attention_input *input, const ddprt_tensor *y, const ddprt_tensor *log_sums,
                             const ddprt_tensor *q, const ddprt_tensor *k, const ddprt_tensor *v, float scale,
                             const ddprt_attention *settings) {
    size_t heads = settings->heads, parts = k ? 1 : 3;
    const int64_t *sizes = q->shape.sizes;
    size_t depth = q->shape.ndim == 4 ? (size_t)sizes[3] : q->shape.ndim == 3 && heads ? sizes[2] / parts / heads : 0;
    const ddprt_tensor *keys = k ? k : q, *values = v ? v : q;
    *input = (ddprt_attention_input){.queries = layout_of(q, depth, parts),
                                     .keys = layout_of(keys, depth, parts),
                                     .results = layout_of(y, depth, 1),
                                     .batch = sizes[0],
                                     .depth = depth,
                                     .scale = scale,
                                     .causal = settings->causal,
                                     .dropout = settings->dropout};
    size_t length = input->queries.length;
    if (depth == 0 || heads == 0 || input->queries.heads != heads || input->keys.heads == 0 ||
        heads % input->keys.heads != 0 || (input->keys.length == 0 && length > 0) || keys->shape.sizes[0] != sizes[0] ||
        !k != !v || !ddprt_shape_equals(&keys->shape, &values->shape))
        return ddprt_fail(DDPRT_EINVAL, "the shapes %s, %s and %s are not the queries, keys and values of %zu heads",
                          DDPRT_SHAPE_OF(q), DDPRT_SHAPE_OF(keys), DDPRT_SHAPE_OF(values), heads);
    if (y->count != q->count / parts || input->results.heads != heads || input->results.length != length ||
        log_sums->count != y->count / depth)
        return ddprt_fail(DDPRT_EINVAL, "the results do not fit an input of shape %s", DDPRT_SHAPE_OF(q));
    if (!(settings->dropout.rate >= 0 && settings->dropout.rate <= 1))
        return ddprt_fail(DDPRT_EINVAL, "the rate of dropout must be from 0 to 1, not %g", settings->dropout.rate);
    return DDPRT_OK;
}

static void read_inputs(ddprt_attention_input *input, ddprt_operation *op, const ddprt_tensor *q, const ddprt_tensor *k,
                        const ddprt_tensor *v) {
    input->q = ddprt_operation_read_factor(op, q);
    input->k = ddprt_operation_read_factor(op, k);
    input->v = ddprt_operation_read_factor(op, v);
    if (!k && ddprt_operation_is_due(op, q->count)) {
        input->k = input->q + input->results.position_stride;
        input->v = input->k + input->results.position_stride;
    }
}

ddprt_status ddprt_attend(ddprt_tensor *y, ddprt_tensor *log_sums, const ddprt_tensor *q, const ddprt_tensor *k,
                          const ddprt_tensor *v, float scale, const ddprt_attention *settings) {
    ddprt_attention_input input;
    DDPRT_TRY(describe(&input, y, log_sums, q, k, v, scale, settings));
    ddprt_operation op = ddprt_operation_begin(q);
    float *results = ddprt_operation_write(&op, y, DDPRT_F32);
    float *logs = ddprt_operation_write(&op, log_sums, DDPRT_F32);
    read_inputs(&input, &op, q, k, v);
    return DDPRT_RUN(&op, q->count, sequence->attend, results, logs, &input);
}

ddprt_status ddprt_attend_backward(ddprt_tensor *grad_q, ddprt_tensor *grad_k, ddprt_tensor *grad_v,
                                   const ddprt_tensor *grad_output, const ddprt_tensor *y, const ddprt_tensor *log_sums,
                                   const ddprt_tensor *q, const ddprt_tensor *k, const ddprt_tensor *v, float scale,
                                   const ddprt_attention *settings) {
    ddprt_attention_input input;
    DDPRT_TRY(describe(&input, y, log_sums, q, k, v, scale, settings));
    DDPRT_TRY(ddprt_tensor_match(y, grad_output, "its gradient"));
    DDPRT_TRY(ddprt_tensor_match(q, grad_q, "its gradient"));
    if (k) {
        DDPRT_TRY(ddprt_tensor_match(k, grad_k, "its gradient"));
        DDPRT_TRY(ddprt_tensor_match(v, grad_v, "its gradient"));
    }
    ddprt_operation op = ddprt_operation_begin(q);
    ddprt_attention_gradients grads;
    grads.q = ddprt_operation_write(&op, grad_q, DDPRT_F32);
    grads.k = ddprt_operation_write(&op, grad_k, DDPRT_F32);
    grads.v = ddprt_operation_write(&op, grad_v, DDPRT_F32);
    if (!k && ddprt_operation_is_due(&op, q->count)) {
        grads.k = grads.q + input.results.position_stride;
        grads.v = grads.k + input.results.position_stride;
    }
    const float *output_grads = ddprt_operation_read_factor(&op, grad_output);
    const float *outputs = ddprt_operation_read(&op, y, DDPRT_F32);
    const float *logs = ddprt_operation_read(&op, log_sums, DDPRT_F32);
    read_inputs(&input, &op, q, k, v);
    return DDPRT_RUN(&op, q->count, sequence->attend_backward, grads, output_grads, outputs, logs, &input);
}

/* Kernels take dense arrays of a few dtypes. An operation gives them that for any tensor: one that is strided, of
 * another dtype, or overlaps an output goes through a temporary. The first failure sticks, and `end` returns it.
 *
 *     ddprt_operation op = ddprt_operation_begin(x);
 *     float *values = ddprt_operation_update(&op, x, DDPRT_F32);         outputs come first
 *     const float *added = ddprt_operation_read(&op, y, DDPRT_F32);
 *     return DDPRT_RUN(&op, x->count, some_kernel, values, added, x->count);
 */
#pragma once

#include "tensor/tensor.h"

enum { DDPRT_MOST_OPERANDS = 9 };

typedef struct {
    ddprt_status status;
    ddprt_device *device;
    const ddprt_kernels *kernels;
    ddprt_stream *stream;
    int operand_count;
    struct {
        const ddprt_tensor *output; /* NULL for an input */
        ddprt_tensor *temporary;
    } operands[DDPRT_MOST_OPERANDS];
    const ddprt_tensor *moved; /* by `rewrite`; its values are still at `moved_from` */
    const void *moved_from;
} ddprt_operation;

ddprt_operation ddprt_operation_begin(const ddprt_tensor *on_its_device);

/* Each returns NULL for a NULL tensor. */
void *ddprt_operation_write(ddprt_operation *op, const ddprt_tensor *tensor, ddprt_dtype dtype);
void *ddprt_operation_update(ddprt_operation *op, const ddprt_tensor *tensor, ddprt_dtype dtype);
const void *ddprt_operation_read(ddprt_operation *op, const ddprt_tensor *tensor, ddprt_dtype dtype);
/* Updates an f32 tensor by a kernel that reads it at `*before`, and writes every element. The two places differ where
 * that spares the journal a copy. At most one for each operation. */
float *ddprt_operation_rewrite(ddprt_operation *op, ddprt_tensor *tensor, const float **before);
/* Reads a factor of a product, as f32 values that are rounded to the stream's precision. */
const float *ddprt_operation_read_factor(ddprt_operation *op, const ddprt_tensor *tensor);

static inline bool ddprt_operation_is_due(const ddprt_operation *op, size_t count) {
    return op->status == DDPRT_OK && count > 0;
}

ddprt_status ddprt_operation_end(ddprt_operation *op);

/* Calls the kernel with the arguments and the stream, unless `count` is 0 or an operand failed. Then it ends `op`. */
#define DDPRT_RUN(op, count, kernel, ...)                                                                              \
    (ddprt_operation_is_due(op, count) ? (op)->kernels->kernel(__VA_ARGS__, (op)->stream) : (void)0,                   \
     ddprt_operation_end(op))

/* For a decoder's inputs, after it has run: whether all are so small that sums of their products are finite. It is
 * false on a device, whose memory the host cannot read. */
bool ddprt_operation_is_bounded(const ddprt_operation *op, const void *floats, size_t count);
/* `end`, which then notes that `result` is finite if `is_finite`, so that the non-finite check need not read it. */
ddprt_status ddprt_operation_end_finite(ddprt_operation *op, const ddprt_tensor *result, bool is_finite);

/* The dtype that kernels compute a tensor's values in. */
ddprt_status ddprt_arithmetic_dtype(ddprt_dtype *dtype, const ddprt_tensor *x);
/* Floats take any float or a mask as their operand; integers take only their own dtype. */
ddprt_status ddprt_expect_operand_dtype(const ddprt_tensor *x, const ddprt_tensor *other);
/* Checks x's second operand, `other` or else `number`, and finds the dtype to compute in. */
ddprt_status ddprt_expect_operand(ddprt_dtype *dtype, const ddprt_tensor *x, const ddprt_tensor *other, double number,
                                  bool added);
ddprt_status ddprt_expect_distribution(ddprt_distribution distribution, double a, double b);

/* The smallest i64 wraps to itself. */
static inline double ddprt_negated(double number, ddprt_dtype dtype) {
    return number == -0x1p63 && dtype == DDPRT_I64 ? number : -number;
}

/* Operations on each element alone. */
#include <inttypes.h>

#include "cpu/cpu.h"
#include "element.h"
#include "tensor/tiles.h"

static ddprt_status expect_whole(double number, ddprt_dtype dtype, bool negative_too) {
    double limit = dtype == DDPRT_U8 ? 256 : dtype == DDPRT_I32 ? 0x1p31 : 0x1p63;
    double lowest = dtype != DDPRT_U8 ? -limit : negative_too ? -255 : 0;
    if (number == floor(number) && number >= lowest && number < limit)
        return DDPRT_OK;
    return ddprt_fail(DDPRT_EINVAL, "the tensor is %s, which cannot hold %.15g", ddprt_dtype_name(dtype), number);
}

ddprt_status ddprt_expect_operand(ddprt_dtype *dtype, const ddprt_tensor *x, const ddprt_tensor *other, double number,
                                  bool added) {
    DDPRT_TRY(ddprt_arithmetic_dtype(dtype, x));
    if (ddprt_is_integer(x->dtype) && (!other || added))
        DDPRT_TRY(expect_whole(number, x->dtype, added));
    if (other && other->count != 1)
        DDPRT_TRY(ddprt_tensor_match(x, other, "its operand"));
    return other ? ddprt_expect_operand_dtype(x, other) : DDPRT_OK;
}

static ddprt_operand read_operand(ddprt_operation *op, const ddprt_tensor *other, ddprt_dtype dtype, double number) {
    return (ddprt_operand){ddprt_operation_read(op, other, dtype), other && other->count != 1, number};
}

ddprt_status ddprt_tensor_unary(ddprt_tensor *x, ddprt_unary unary) {
    ddprt_dtype dtype;
    DDPRT_TRY(ddprt_arithmetic_dtype(&dtype, x));
    if (ddprt_is_integer(dtype) && (unary == DDPRT_ROUND || unary == DDPRT_FLOOR))
        return ddprt_tensor_claim(x, true);
    if (unary != DDPRT_ABS && unary != DDPRT_SIGN)
        DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    ddprt_operation op = ddprt_operation_begin(x);
    void *values = ddprt_operation_update(&op, x, dtype);
    return DDPRT_RUN(&op, x->count, unary, values, dtype, unary, x->count);
}

ddprt_status ddprt_tensor_binary(ddprt_tensor *x, ddprt_binary binary, const ddprt_tensor *other, double number) {
    ddprt_dtype dtype;
    bool added = binary == DDPRT_ADD || binary == DDPRT_SUB;
    DDPRT_TRY(ddprt_expect_operand(&dtype, x, other, number, added));
    if (binary == DDPRT_SUB)
        number = ddprt_negated(number, dtype);
    if (ddprt_tensor_is_broadcast(x, other))
        return ddprt_tensor_broadcast(x, added ? DDPRT_ADD : binary, other, added ? number : 1);
    ddprt_operation op = ddprt_operation_begin(x);
    void *values =
        binary == DDPRT_ASSIGN ? ddprt_operation_write(&op, x, dtype) : ddprt_operation_update(&op, x, dtype);
    ddprt_operand operand = read_operand(&op, other, dtype, other && !added ? 1 : number);
    DDPRT_TRY(DDPRT_RUN(&op, x->count, binary, values, dtype, added ? DDPRT_ADD : binary, operand, x->count));
    if (binary == DDPRT_ASSIGN && !other && number == 0 && x->device->backend.is_host) /* a sparse result starts so */
        ddprt_tensor_note_finite(x);
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_compare(ddprt_tensor *mask, const ddprt_tensor *x, ddprt_comparison comparison,
                                  const ddprt_tensor *other, double number) {
    ddprt_dtype dtype;
    DDPRT_TRY(ddprt_expect_operand(&dtype, x, other, number, false));
    DDPRT_TRY(ddprt_tensor_expect_operand(x, mask, DDPRT_U8, "the mask"));
    ddprt_operation op = ddprt_operation_begin(x);
    uint8_t *results = ddprt_operation_write(&op, mask, DDPRT_U8);
    const void *values = ddprt_operation_read(&op, x, dtype);
    ddprt_operand operand = read_operand(&op, other, dtype, other ? 1 : number);
    return DDPRT_RUN(&op, x->count, compare, results, values, dtype, comparison, operand, x->count);
}

ddprt_status ddprt_tensor_where(ddprt_tensor *x, const ddprt_tensor *mask, const ddprt_tensor *other, double number) {
    ddprt_dtype dtype;
    DDPRT_TRY(ddprt_expect_operand(&dtype, x, other, number, false));
    DDPRT_TRY(ddprt_tensor_expect_operand(x, mask, DDPRT_U8, "the mask"));
    ddprt_operation op = ddprt_operation_begin(x);
    void *values = ddprt_operation_update(&op, x, dtype);
    const uint8_t *kept = ddprt_operation_read(&op, mask, DDPRT_U8);
    ddprt_operand operand = read_operand(&op, other, dtype, other ? 1 : number);
    return DDPRT_RUN(&op, x->count, where, values, dtype, kept, operand, x->count);
}

ddprt_status ddprt_expect_distribution(ddprt_distribution distribution, double a, double b) {
    double width = distribution == DDPRT_UNIFORM ? b - a : b;
    if (!(fabs(a) <= FLT_MAX && fabs(b) <= FLT_MAX && width >= 0 && width <= FLT_MAX))
        return ddprt_fail(DDPRT_EINVAL, "%g and %g are not %s", a, b,
                          distribution == DDPRT_UNIFORM ? "a lower and an upper bound" : "a mean and a deviation");
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_random(ddprt_tensor *x, ddprt_distribution distribution, double a, double b, uint64_t key,
                                 uint64_t draw) {
    DDPRT_TRY(ddprt_tensor_expect_float(x, "the tensor"));
    DDPRT_TRY(ddprt_expect_distribution(distribution, a, b));
    ddprt_operation op = ddprt_operation_begin(x);
    float *values = ddprt_operation_write(&op, x, DDPRT_F32);
    return DDPRT_RUN(&op, x->count, random, values, distribution, (float)a, (float)b, key, draw, x->count);
}

/* A shuffle is sequential, so the host makes it for every device. */
ddprt_status ddprt_tensor_sample(ddprt_tensor *x, int64_t population, uint64_t key, uint64_t draw) {
    DDPRT_TRY(ddprt_tensor_expect_dtype(x, DDPRT_I32, "the tensor"));
    if (population < (int64_t)x->count || population > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "cannot pick %zu distinct i32 values out of %" PRId64, x->count, population);
    ddprt_device *cpu;
    ddprt_tensor *pool;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    DDPRT_TRY(ddprt_tensor_new_flat(&pool, cpu, DDPRT_I32, ddprt_cpu_sample_room(x->count, population)));
    ddprt_cpu_sample((int32_t *)pool->data, x->count, population, key, draw);
    ddprt_status status = ddprt_tensor_write(x, pool->data, DDPRT_I32);
    ddprt_tensor_free(pool);
    return status;
}

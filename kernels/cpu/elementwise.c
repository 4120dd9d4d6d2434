/* Elementwise operations. These are plain loops, which the compiler vectorises for each path. */
#include "activation.h"
#include "path.h"
#include "philox.h"

/* An operand that is the same for all elements is read once, outside the loop. */
typedef struct {
    const void *each;
    float one_float, float_scale;
    int64_t one_integer, integer_scale;
} operand;

static operand read_operand(ddprt_operand other, ddprt_dtype dtype) {
    operand result = {.each = other.step ? other.data : NULL};
    double one = other.data ? 0 : other.number, scale = other.data ? other.number : 1;
    if (dtype == DDPRT_F32) {
        result.one_float = other.data ? *(const float *)other.data : (float)one;
        result.float_scale = (float)scale;
    } else {
        result.one_integer = other.data ? ddprt_load_integer(other.data, dtype, 0) : (int64_t)one;
        result.integer_scale = (int64_t)scale;
    }
    return result;
}

DDPRT_INLINE float float_at(operand y, bool each, size_t i) {
    return each ? ((const float *)y.each)[i] : y.one_float;
}

DDPRT_INLINE int64_t integer_at(operand y, bool each, ddprt_dtype dtype, size_t i) {
    return each ? ddprt_load_integer(y.each, dtype, i) : y.one_integer;
}

/* Runs the statement with the constants T, the dtype, and EACH, whether the operand has a value for each element. */
#define FOR_OPERAND(dtype, y, ...)                                                                                     \
    switch ((y).each ? 1 : 0) {                                                                                        \
        CASE(EACH, 1, FOR_ARITHMETIC_DTYPE(T, dtype, __VA_ARGS__));                                                    \
    default: CASE(EACH, 0, FOR_ARITHMETIC_DTYPE(T, dtype, __VA_ARGS__));                                               \
    }

DDPRT_INLINE float unary_float(ddprt_unary op, float x) {
    return op == DDPRT_EXP ? ddprt_exp(x) : op == DDPRT_LOG ? ddprt_log(x) : ddprt_unary_float(op, x);
}

DDPRT_INLINE void unary_loop(void *x, ddprt_dtype dtype, ddprt_unary op, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        if (dtype == DDPRT_F32)
            ((float *)x)[i] = unary_float(op, ((float *)x)[i]);
        else
            ddprt_store_integer(x, dtype, i, ddprt_unary_integer(op, ddprt_load_integer(x, dtype, i)));
}

static void unary_chunk(void *x, ddprt_dtype dtype, ddprt_unary op, size_t first, size_t end) {
    switch (op) {
        CASE(OP, DDPRT_ABS, FOR_ARITHMETIC_DTYPE(T, dtype, unary_loop(x, T, OP, first, end)));
        CASE(OP, DDPRT_SIGN, FOR_ARITHMETIC_DTYPE(T, dtype, unary_loop(x, T, OP, first, end)));
        CASE(OP, DDPRT_SQRT, unary_loop(x, DDPRT_F32, OP, first, end));
        CASE(OP, DDPRT_ROUND, unary_loop(x, DDPRT_F32, OP, first, end));
        CASE(OP, DDPRT_FLOOR, unary_loop(x, DDPRT_F32, OP, first, end));
        CASE(OP, DDPRT_EXP, unary_loop(x, DDPRT_F32, OP, first, end));
        CASE(OP, DDPRT_LOG, unary_loop(x, DDPRT_F32, OP, first, end));
    }
}

void ON_PATH(unary)(void *x, ddprt_dtype dtype, ddprt_unary op, size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        unary_chunk(x, dtype, op, first, least(first + CHUNK, count));
}

DDPRT_INLINE void binary_loop(void *x, ddprt_dtype dtype, ddprt_binary op, operand y, bool each, size_t first,
                              size_t end) {
    for (size_t i = first; i < end; i++)
        if (dtype == DDPRT_F32)
            ((float *)x)[i] = ddprt_binary_float(op, ((float *)x)[i], float_at(y, each, i), y.float_scale);
        else
            ddprt_store_integer(x, dtype, i,
                                ddprt_binary_integer(op, ddprt_load_integer(x, dtype, i), integer_at(y, each, dtype, i),
                                                     y.integer_scale));
}

static void binary_chunk(void *x, ddprt_dtype dtype, ddprt_binary op, operand y, size_t first, size_t end) {
    switch (op) {
        CASE(OP, DDPRT_ADD, FOR_OPERAND(dtype, y, binary_loop(x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_MUL, FOR_OPERAND(dtype, y, binary_loop(x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_DIV, FOR_OPERAND(dtype, y, binary_loop(x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_MINIMUM, FOR_OPERAND(dtype, y, binary_loop(x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_MAXIMUM, FOR_OPERAND(dtype, y, binary_loop(x, T, OP, y, EACH, first, end)));
    default: FOR_OPERAND(dtype, y, binary_loop(x, T, DDPRT_ASSIGN, y, EACH, first, end))
    }
}

void ON_PATH(binary)(void *x, ddprt_dtype dtype, ddprt_binary op, ddprt_operand other, size_t count,
                     ddprt_stream *stream) {
    operand y = read_operand(other, dtype);
    if (op == DDPRT_DIV && dtype != DDPRT_F32)
        for (size_t i = 0; i < (y.each ? count : 1); i++)
            if (integer_at(y, y.each, dtype, i) == 0) {
                note_fault(stream, DDPRT_FAULT_DIVISION, 0, 0);
                return;
            }
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        binary_chunk(x, dtype, op, y, first, least(first + CHUNK, count));
}

DDPRT_INLINE void compare_loop(uint8_t *restrict mask, const void *x, ddprt_dtype dtype, ddprt_comparison op, operand y,
                               bool each, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        if (dtype == DDPRT_F32)
            mask[i] = DDPRT_COMPARE(op, ((const float *)x)[i], float_at(y, each, i));
        else
            mask[i] = DDPRT_COMPARE(op, ddprt_load_integer(x, dtype, i), integer_at(y, each, dtype, i));
}

static void compare_chunk(uint8_t *mask, const void *x, ddprt_dtype dtype, ddprt_comparison op, operand y, size_t first,
                          size_t end) {
    switch (op) {
        CASE(OP, DDPRT_EQ, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_NE, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_LT, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_LE, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_GT, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
        CASE(OP, DDPRT_GE, FOR_OPERAND(dtype, y, compare_loop(mask, x, T, OP, y, EACH, first, end)));
    }
}

void ON_PATH(compare)(uint8_t *mask, const void *x, ddprt_dtype dtype, ddprt_comparison op, ddprt_operand other,
                      size_t count, ddprt_stream *stream) {
    operand y = read_operand(other, dtype);
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        compare_chunk(mask, x, dtype, op, y, first, least(first + CHUNK, count));
}

DDPRT_INLINE void where_loop(void *x, ddprt_dtype dtype, const uint8_t *restrict mask, operand y, bool each,
                             size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        if (dtype == DDPRT_F32) {
            /* The compiler would turn `?:` into a conditional store, which it does not vectorise. */
            uint32_t keep = mask[i] ? UINT32_MAX : 0;
            ((float *)x)[i] =
                ddprt_float_of((ddprt_bits_of(((float *)x)[i]) & keep) | (ddprt_bits_of(float_at(y, each, i)) & ~keep));
        } else {
            int64_t keep = mask[i] ? -1 : 0;
            ddprt_store_integer(x, dtype, i,
                                (ddprt_load_integer(x, dtype, i) & keep) | (integer_at(y, each, dtype, i) & ~keep));
        }
}

void ON_PATH(where)(void *x, ddprt_dtype dtype, const uint8_t *mask, ddprt_operand other, size_t count,
                    ddprt_stream *stream) {
    operand y = read_operand(other, dtype);
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        FOR_OPERAND(dtype, y, where_loop(x, T, mask, y, EACH, first, least(first + CHUNK, count)))
}

void ON_PATH(random)(float *x, ddprt_distribution distribution, float a, float b, uint64_t key, uint64_t draw,
                     size_t count, ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK) {
        size_t end = least(first + CHUNK, count);
        switch (distribution) {
            CASE(D, DDPRT_UNIFORM,
                 for (size_t i = first; i < end; i++) x[i] = ddprt_random_value(D, a, b, key, draw, i));
            CASE(D, DDPRT_NORMAL,
                 for (size_t i = first; i < end; i++) x[i] = ddprt_random_value(D, a, b, key, draw, i));
        }
    }
}

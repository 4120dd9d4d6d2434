/* The files that include this are compiled once for each path, with DDPRT_PATH its name and DDPRT_LANES the floats
 * in its vector. The scalar path, which has one lane and the vectoriser off, defines the answers. */
#pragma once

#include "cpu.h"
#include "element.h"

#define PATH_PASTE(path, name) ddprt_##path##_##name
#define PATH_EXPAND(path, name) PATH_PASTE(path, name)
#define ON_PATH(name) PATH_EXPAND(DDPRT_PATH, name)

/* Threads share out chunks whose size is fixed, so that no result depends on how many threads there are. */
enum { CHUNK = 16384, THREADED_FROM = 4 * CHUNK };

#define PRAGMA(text) _Pragma(#text)
#define THREADED(elements) PRAGMA(omp parallel for schedule(static) if ((elements) >= THREADED_FROM))

/* Runs the statement with `name` a constant, so that the compiler makes a tight loop for each value. */
#define CASE(name, value, ...)                                                                                         \
    case value: {                                                                                                      \
        const int name = value;                                                                                        \
        __VA_ARGS__;                                                                                                   \
    } break

#define FOR_ARITHMETIC_DTYPE(name, dtype, ...)                                                                         \
    switch (dtype) {                                                                                                   \
        CASE(name, DDPRT_F32, __VA_ARGS__);                                                                            \
        CASE(name, DDPRT_I32, __VA_ARGS__);                                                                            \
        CASE(name, DDPRT_I64, __VA_ARGS__);                                                                            \
    default: CASE(name, DDPRT_U8, __VA_ARGS__);                                                                        \
    }

#define FOR_DTYPE(name, dtype, ...)                                                                                    \
    switch (dtype) {                                                                                                   \
        CASE(name, DDPRT_F16, __VA_ARGS__);                                                                            \
        CASE(name, DDPRT_BF16, __VA_ARGS__);                                                                           \
        CASE(name, DDPRT_F64, __VA_ARGS__);                                                                            \
    default: FOR_ARITHMETIC_DTYPE(name, dtype, __VA_ARGS__)                                                            \
    }

#define FOR_ELEMENT_SIZE(name, nbytes, ...)                                                                            \
    switch (nbytes) {                                                                                                  \
        CASE(name, 1, __VA_ARGS__);                                                                                    \
        CASE(name, 2, __VA_ARGS__);                                                                                    \
        CASE(name, 4, __VA_ARGS__);                                                                                    \
    default: CASE(name, 8, __VA_ARGS__);                                                                               \
    }

DDPRT_INLINE size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

DDPRT_INLINE void copy_element(void *dst, size_t to, const void *src, size_t from, size_t nbytes) {
    memcpy((char *)dst + to * nbytes, (const char *)src + from * nbytes, nbytes);
}

DDPRT_INLINE void note_fault(ddprt_stream *stream, ddprt_fault_kind kind, int64_t value, size_t limit) {
    if (stream->fault->kind == DDPRT_FAULT_NONE)
        *stream->fault = (ddprt_fault){kind, value, (int64_t)limit};
}

/* Each kernel takes its type from its entry in the table. */
#define DECLARE_KERNEL(name) __typeof__(*ddprt_cpu.kernels.name) ON_PATH(name);
DDPRT_FOR_EACH_KERNEL(DECLARE_KERNEL)
#define FOR_EACH_COLLECTIVE_KERNEL(X)                                                                                  \
    X(combine) X(divide_sum) X(all_finite) X(largest_finite) X(to_halves) X(from_halves)
#define DECLARE_COLLECTIVE_KERNEL(name) __typeof__(*ddprt_cpu.name) ON_PATH(name);
FOR_EACH_COLLECTIVE_KERNEL(DECLARE_COLLECTIVE_KERNEL)

/* Computes one product of the batch, if `a` has so many zeros that skipping them is faster. Returns whether it did. */
bool ON_PATH(multiply_if_sparse)(const ddprt_product *product, ddprt_stream *stream);

/* These two run on the calling thread alone. */
double ON_PATH(dot)(const float *x, const float *y, size_t count);
/* dst = scale * a + scale * b, computed in f32. dst may be a or b. */
void ON_PATH(add_halves)(uint16_t *dst, const uint16_t *a, const uint16_t *b, ddprt_dtype dtype, float scale,
                         size_t count);

/* The arithmetic that every device implements. The scalar CPU path defines the answers.
 *
 * The runtime has checked the arguments. Arrays are contiguous, aligned only to their element, and never overlap one
 * that is written, except that a binary operand may be x itself. A count is never 0 unless its comment allows it.
 * "Arithmetic dtypes" are f32, i32, i64 and u8: the runtime widens the 16-bit floats. Every kernel is deterministic. */
#pragma once

#include "options.h"

typedef enum {
    DDPRT_FAULT_NONE,
    DDPRT_FAULT_POSITION, /* `value` is outside [0, limit) */
    DDPRT_FAULT_LABEL,    /* a label, `value`, is outside [0, limit) */
    DDPRT_FAULT_DIVISION, /* an integer was divided by zero */
    DDPRT_FAULT_SELECTED, /* the mask selects `value`, and the packed array holds `limit` */
    DDPRT_FAULT_ORDER,    /* position `value` follows `limit`, and is no greater */
    DDPRT_FAULT_LIBRARY   /* a matrix library returned status `value` */
} ddprt_fault_kind;

/* A kernel that meets bad data records it here, and touches nothing out of bounds. */
typedef struct {
    int64_t kind, value, limit;
} ddprt_fault;

typedef struct ddprt_stream {
    void *native; /* the device's own stream */
    ddprt_fault *fault;
    /* Returns device memory, aligned to 256, that lasts for one kernel call. Asking again replaces it. On NULL the
     * kernel returns, and the runtime reports the failure. */
    void *(*scratch)(struct ddprt_stream *stream, size_t nbytes);
    /* The factors of matrix products have been rounded to this (f32, f16 or bf16), so a library may multiply in it. */
    ddprt_dtype precision;
} ddprt_stream;

/* Strides are in elements. Those of the source may be 0. */
typedef struct {
    int ndim;
    int64_t sizes[DDPRT_MAX_DIMS], dst_strides[DDPRT_MAX_DIMS], src_strides[DDPRT_MAX_DIMS];
} ddprt_strided;

/* data[i * step], with a step of 0 or 1; `number` if data is NULL. With data, DDPRT_ADD scales it by `number`. */
typedef struct {
    const void *data;
    size_t step;
    double number;
} ddprt_operand;

/* An array seen as [outer][length][inner]. */
typedef struct {
    size_t outer, length, inner;
} ddprt_axis;

/* Picks [outer][picked][inner] values along an axis, whose length may be 0. */
typedef struct {
    ddprt_axis axis;
    size_t picked;
    const void *positions; /* [picked] if `shared`, else [outer][picked][inner] */
    ddprt_dtype dtype;     /* i32 or i64 */
    bool shared;
    bool one_value; /* a scatter has one value for all that it picks */
} ddprt_lookup;

/* c[m][n] = alpha a[m][k] b[k][n] + beta c, `batch` times, all row-major and dense. A transposed a is stored [k][m]. */
typedef struct {
    float *c;
    const float *a, *b;
    size_t batch, m, n, k;
    bool a_transposed, b_transposed;
    float alpha, beta;
    ddprt_dtype factor_dtype; /* what a and b really point to: always f32 on the host, else f16 or bf16 too */
    bool a_shared, b_shared;  /* one matrix serves the whole batch */
    bool reproducible;        /* on the host, only the path may decide the bits */
    bool symmetric;           /* with that: m is n, and c's upper triangle is to mirror its lower one */
} ddprt_product;

/* The state of parameter freezing for each scalar, and its settings. */
typedef struct {
    float *mean, *magnitude;
    uint32_t *counters;
    float ema, threshold;
} ddprt_stability;

/* A ddprt_lowrank_part with its offset in the buffer and in each factor. Column j of its P starts at
 * p_offset + j * rows, and of its Q at q_offset + j * columns. At rank 0, P holds its `count` values, if any. */
typedef struct {
    int64_t count, rows, columns, rank, offset, p_offset, q_offset;
} ddprt_matrix;

typedef struct {
    const ddprt_matrix *on_host, *on_device; /* the same list */
    size_t count;
} ddprt_matrices;

/* One or more values that share a scale, with their offsets in the buffer, in the payload, and among all the tiles. */
typedef struct {
    size_t count, offset, first_word, first_tile;
} ddprt_sign_part;

typedef struct {
    const ddprt_sign_part *on_host, *on_device; /* the same list */
    size_t count, words, tiles;
} ddprt_sign_parts;

/* The settings of one step of Adam, computed in f64 and then rounded. */
typedef struct {
    float penalty, shrink;                 /* the two kinds of weight decay */
    float mean_rate, square_rate, beta2;   /* the rates are 1 - beta */
    float step_size, root_correction, eps; /* lr / (1 - beta1^t), and 1 / sqrt(1 - beta2^t) */
} ddprt_adam_factors;

struct ddprt_program;

typedef struct {
    /* Any dtype. */
    void (*copy_strided)(void *dst, const void *src, size_t element_nbytes, const ddprt_strided *layout,
                         ddprt_stream *stream);
    void (*convert)(void *dst, ddprt_dtype dst_dtype, const void *src, ddprt_dtype src_dtype, size_t count,
                    ddprt_stream *stream);

    /* Arithmetic dtypes, as element.h defines each operation. Integers get only DDPRT_ABS and DDPRT_SIGN of the unary
     * operations. DDPRT_SUB never arrives: it is DDPRT_ADD with the number negated, which for integers wraps. */
    void (*unary)(void *x, ddprt_dtype dtype, ddprt_unary op, size_t count, ddprt_stream *stream);
    void (*binary)(void *x, ddprt_dtype dtype, ddprt_binary op, ddprt_operand other, size_t count,
                   ddprt_stream *stream);
    void (*compare)(uint8_t *mask, const void *x, ddprt_dtype dtype, ddprt_comparison op, ddprt_operand other,
                    size_t count, ddprt_stream *stream);
    void (*where)(void *x, ddprt_dtype dtype, const uint8_t *mask, ddprt_operand other, size_t count,
                  ddprt_stream *stream);
    /* Accumulates in f64. Any NaN gives NaN, except at p = 0, where it counts. p may be infinite. */
    void (*statistic)(double *out, ddprt_statistic op, const void *x, const void *y, ddprt_dtype dtype, double p,
                      size_t count, ddprt_stream *stream);
    /* As fused.h describes it. */
    void (*fused)(const struct ddprt_program *program, ddprt_stream *stream);
    void (*sum_along)(float *out, const float *x, ddprt_axis axis, bool accumulate, ddprt_stream *stream);
    void (*matmul)(const ddprt_product *product, ddprt_stream *stream);
    /* x[i] = ddprt_random_value(..., i) of philox.h */
    void (*random)(float *x, ddprt_distribution distribution, float a, float b, uint64_t key, uint64_t draw,
                   size_t count, ddprt_stream *stream);

    /* Any dtype; `selected` may be 0. With a NULL x, `pack` packs the positions, as integers of that size. */
    void (*pack)(void *packed, const void *x, const uint8_t *mask, size_t element_nbytes, size_t count, size_t selected,
                 ddprt_stream *stream);
    void (*unpack)(void *x, const void *packed, const uint8_t *mask, size_t element_nbytes, size_t count,
                   size_t selected, ddprt_stream *stream);
    void (*gather)(void *values, const void *x, size_t element_nbytes, const ddprt_lookup *lookup,
                   ddprt_stream *stream);
    /* Arithmetic dtypes. Values for one position are added in order; without `add` the last one stays. */
    void (*scatter)(void *x, const void *values, ddprt_dtype dtype, bool add, const ddprt_lookup *lookup,
                    ddprt_stream *stream);
    /* The k largest of each row by ddprt_rank_key of element.h, in order of position; lower positions win ties. */
    void (*topk)(float *values, int32_t *positions, const float *x, size_t rows, size_t length, size_t k,
                 bool by_magnitude, ddprt_stream *stream);

    /* PowerSGD's passes, as ddprt.h describes them. `residual` may be NULL, and a part of rank 0 leaves it as it is.
     * Here and in the codecs, the old residual is at `before`, which may be `residual` itself. */
    void (*orthonormalize)(float *factor, ddprt_factor which, ddprt_matrices matrices, uint64_t seed,
                           ddprt_stream *stream);
    void (*project)(float *p, float *buffer, const float *residual, const float *q, ddprt_matrices matrices,
                    ddprt_stream *stream);
    void (*backproject)(float *q, const float *buffer, const float *p, ddprt_matrices matrices, ddprt_stream *stream);
    void (*reconstruct)(float *buffer, float *residual, const float *before, const float *p, const float *q,
                        const float *own_q, ddprt_matrices matrices, ddprt_stream *stream);

    /* The codecs, as ddprt.h and codec.h describe them. The senders' payloads lie end to end, and are added in that
     * order. `lengths` is on the host, and its entries may be 0. */
    void (*topk_encode)(float *values, int32_t *positions, float *residual, const float *before, const float *buffer,
                        size_t count, size_t k, ddprt_stream *stream);
    void (*topk_decode)(float *buffer, size_t count, const float *values, const int32_t *positions,
                        const size_t *lengths, size_t senders, ddprt_stream *stream);
    void (*sign_encode)(uint32_t *payload, float *residual, const float *before, const float *buffer,
                        ddprt_sign_parts parts, ddprt_stream *stream);
    void (*sign_decode)(float *buffer, const uint32_t *payloads, size_t senders, ddprt_sign_parts parts,
                        ddprt_stream *stream);
    void (*quantize_encode)(uint32_t *payload, const float *buffer, size_t count, ddprt_quantizer quantizer,
                            ddprt_stream *stream);
    void (*quantize_decode)(float *buffer, size_t count, const uint32_t *payloads, size_t senders,
                            ddprt_quantizer quantizer, ddprt_stream *stream);

    /* Multiplies x by `scale`, and writes nothing if that is 1. If x then holds an inf or a NaN, zeroes all of it and
     * sets the flag to 1. It never clears the flag. */
    void (*check_finite)(float *x, int32_t *flag, float scale, size_t count, ddprt_stream *stream);
    void (*sgd)(float *weights, float *velocity, const float *gradients, ddprt_sgd settings, size_t count,
                ddprt_stream *stream);
    void (*adam)(float *weights, float *mean, float *square, const float *gradients, ddprt_adam_factors by,
                 size_t count, ddprt_stream *stream);
    /* There may be no rows. */
    void (*cross_entropy)(float *losses, float *gradient, uint8_t *hits, float *counted, const float *logits,
                          const int32_t *labels, ddprt_cross_entropy_options options, size_t rows, size_t classes,
                          ddprt_stream *stream);

    /* Parameter freezing, as freezing.h and runtime/internal/training.h describe it. `packed` holds the `selected`
     * scalars that are active, which may be 0. */
    void (*pack_change)(float *packed, const float *weights, const float *anchor, const uint8_t *active, size_t count,
                        size_t selected, ddprt_stream *stream);
    void (*apply_change)(float *weights, float *anchor, const float *packed, const uint8_t *active, size_t count,
                         size_t selected, ddprt_stream *stream);
    void (*check_stability)(ddprt_stability of, uint8_t *active, const float *packed, size_t count, size_t selected,
                            ddprt_stream *stream);
    void (*digest_mask)(uint64_t *digest, const uint8_t *mask, size_t count, ddprt_stream *stream);

    /* Each of these families has a header of its name. */
    const struct ddprt_vision_kernels *vision;
    const struct ddprt_sequence_kernels *sequence;
    const struct ddprt_augment_kernels *augment;
    const struct ddprt_code_kernels *codes;
    const struct ddprt_tiling_kernels *tiling;
} ddprt_kernels;

/* clang-format off */
#define DDPRT_FOR_EACH_KERNEL(X) \
    X(copy_strided) X(convert) X(unary) X(binary) X(compare) X(where) X(statistic) X(sum_along) X(matmul) X(random) \
    X(fused) X(pack) X(unpack) X(gather) X(scatter) X(topk) \
    X(orthonormalize) X(project) X(backproject) X(reconstruct) \
    X(topk_encode) X(topk_decode) X(sign_encode) X(sign_decode) X(quantize_encode) X(quantize_decode) \
    X(check_finite) X(sgd) X(adam) X(cross_entropy) X(pack_change) X(apply_change) X(check_stability) X(digest_mask)
/* clang-format on */

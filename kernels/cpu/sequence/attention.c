/* Attention, one head and one block of queries at a time. A block's scores are [key][query], so that the softmax runs
 * down whole vectors. They never leave the cache: backward recomputes them. Under a causal mask, a block stops at
 * the key of its last query. One thread takes all the heads that share keys, and so sums those keys' gradients. */
#include <omp.h>

#include "../strip.h"
#include "../transpose.h"
#include "activation.h"
#include "entries.h"
#include "heads.h"

enum { QUERIES = STRIP > 16 ? STRIP : 16 };

typedef float per_query[QUERIES];

/* One thread's copies, in which a head's rows are dense and `padded` long. */
typedef struct {
    const ddprt_attention_input *of;
    size_t padded;
    ddprt_dtype precision;
    float *keys, *values, *grad_keys, *grad_values; /* [keys][padded] */
    float *rows;                                    /* [QUERIES][padded] */
    per_query *columns;                             /* [padded] */
    per_query *weights, *grad_scores, *factors;     /* [keys, and up to 3 more] */
} workspace;

/* The queries from `first` of a head, which counts through the whole batch, and the keys that any of them sees. */
typedef struct {
    size_t head, first, count, keys;
} query_block;

static size_t round_up(size_t count, size_t unit) {
    return (count + unit - 1) / unit * unit;
}

static size_t workspace_floats(const ddprt_attention_input *of) {
    size_t padded = round_up(of->depth, QUERIES);
    return (4 * of->keys.length + 2 * (size_t)QUERIES) * padded + 3 * round_up(of->keys.length, 4) * QUERIES;
}

static workspace own_workspace(const ddprt_attention_input *of, float *scratch, ddprt_dtype precision) {
    size_t padded = round_up(of->depth, QUERIES), matrix = of->keys.length * padded,
           keys = round_up(of->keys.length, 4);
    float *own = scratch + (size_t)omp_get_thread_num() * workspace_floats(of);
    per_query *columns = (per_query *)(own + 4 * matrix + QUERIES * padded), *weights = columns + padded;
    return (workspace){.of = of,
                       .padded = padded,
                       .precision = precision,
                       .keys = own,
                       .values = own + matrix,
                       .grad_keys = own + 2 * matrix,
                       .grad_values = own + 3 * matrix,
                       .rows = own + 4 * matrix,
                       .columns = columns,
                       .weights = weights,
                       .grad_scores = weights + keys,
                       .factors = weights + 2 * keys};
}

static query_block block_at(const ddprt_attention_input *of, size_t head, size_t first) {
    size_t count = least(QUERIES, of->queries.length - first), keys = of->keys.length;
    return (query_block){head, first, count, of->causal ? least(first + count, keys) : keys};
}

/* Copies `count` rows of a head's depth, times `scale`, and fills each up to `filled` with zeros. */
static void copy_rows(float *restrict to, size_t to_stride, const float *from, size_t from_stride, size_t count,
                      size_t depth, size_t filled, float scale) {
    for (size_t row = 0; row < count; row++, to += to_stride, from += from_stride) {
#pragma omp simd
        for (size_t i = 0; i < depth; i++)
            to[i] = from[i] * scale;
        for (size_t i = depth; i < filled; i++)
            to[i] = 0;
    }
}

/* Scaling the keys here also scales the scores and the queries' gradients. */
static void load_keys_and_values(const workspace *space, size_t key_head) {
    const ddprt_attention_input *of = space->of;
    size_t first = ddprt_head_offset(of->keys, key_head, 0), stride = of->keys.position_stride;
    copy_rows(space->keys, space->padded, of->k + first, stride, of->keys.length, of->depth, of->depth, of->scale);
    copy_rows(space->values, space->padded, of->v + first, stride, of->keys.length, of->depth, of->depth, 1);
}

/* c[m][n] = a[m][k] b[k][n], or with `accumulate` c += that. Rows of b and c are dense, and n is a multiple of STRIP.
 * a's strides may transpose it. */
static __attribute__((noinline, nonnull)) void multiply(float *c, const float *a, const float *b, size_t m, size_t n,
                                                        size_t k, size_t a_row, size_t a_step, bool accumulate) {
    for (size_t left = 0; left < n; left += STRIP)
        multiply_strip(
            (strip_product){c + left, accumulate ? c + left : NULL, a, b + left, m, k, n, n, a_row, a_step, n});
}

/* products[key][query] = matrix[key] . rows[query] */
static void dot_with_keys(per_query *products, const workspace *space, query_block block, const float *matrix,
                          const float *rows, size_t stride) {
    size_t depth = space->of->depth;
    if (block.count < QUERIES)
        memset(space->columns, 0, depth * sizeof(per_query));
    transpose_floats(space->columns[0], QUERIES, rows, stride, block.count, depth);
    multiply(products[0], matrix, space->columns[0], block.keys, QUERIES, depth, space->padded, 1, false);
}

/* rows[query] = scales[query] times the sum over keys of weights[key][query] matrix[key]. `scales` may be NULL. */
static void sum_over_keys(float *rows, size_t stride, const workspace *space, query_block block, per_query *weights,
                          const float *matrix, const float *restrict scales) {
    size_t depth = space->of->depth;
    per_query *columns = space->columns;
    multiply(columns[0], matrix, weights[0], depth, QUERIES, block.keys, 1, space->padded, false);
    for (size_t i = 0; scales && i < depth; i++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++)
            columns[i][query] *= scales[query];
    transpose_floats(rows, stride, columns[0], QUERIES, depth, block.count);
}

/* matrix[key] += the sum over queries of weights[key][query] rows[query] */
static void add_over_queries(float *matrix, const workspace *space, query_block block, per_query *weights,
                             const float *rows, size_t stride) {
    size_t padded = space->padded;
    copy_rows(space->rows, padded, rows, stride, block.count, space->of->depth, padded, 1);
    multiply(matrix, weights[0], space->rows, block.keys, padded, block.count, QUERIES, 1, true);
}

static void score(const workspace *space, query_block block) {
    const ddprt_attention_input *of = space->of;
    const float *queries = of->q + ddprt_head_offset(of->queries, block.head, block.first);
    dot_with_keys(space->weights, space, block, space->keys, queries, of->queries.position_stride);
    for (size_t ahead = 1; of->causal && block.first + ahead < block.keys; ahead++) {
        float *scores = space->weights[block.first + ahead];
#pragma omp simd
        for (int query = 0; query < QUERIES; query++)
            scores[query] += query < (int)ahead ? -INFINITY : 0;
    }
}

static void exponentiate(per_query *restrict scores, float *restrict sums, const float *restrict offsets, size_t keys) {
    for (size_t key = 0; key < keys; key++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++) {
            scores[key][query] = ddprt_exp_of_negative(scores[key][query] - offsets[query]);
            sums[query] += scores[key][query];
        }
}

static void draw_factors(const workspace *space, query_block block) {
    ddprt_dropout_options dropout = space->of->dropout;
    for (size_t key = 0; key < block.keys; key += 4) {
        uint64_t position = ddprt_attention_position(space->of, block.head, block.first, key);
        per_query *factors = space->factors + key;
        for (size_t query = 0; query < QUERIES; query++) {
            ddprt_drop_factors four = ddprt_drop(dropout, position + query);
            for (size_t part = 0; part < 4; part++)
                factors[part][query] = four.at[part];
        }
    }
}

static void apply_factors(per_query *restrict x, per_query *restrict factors, size_t keys) {
    for (size_t key = 0; key < keys; key++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++)
            x[key][query] *= factors[key][query];
}

/* Under mixed precision, the factors that the softmax makes are rounded as the others were. `scales` may be NULL. */
static void round_factors(per_query *restrict x, const float *restrict scales, size_t keys, ddprt_dtype precision) {
    for (size_t key = 0; key < keys; key++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++)
            x[key][query] = ddprt_rounded_factor(x[key][query] * (scales ? scales[query] : 1), precision);
}

static void forward_block(float *y, float *log_sums, const workspace *space, query_block block) {
    per_query largest, sums = {0}, *weights = space->weights;
    score(space, block);
    memcpy(largest, weights[0], sizeof largest);
    for (size_t key = 1; key < block.keys; key++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++)
            largest[query] = weights[key][query] > largest[query] ? weights[key][query] : largest[query];
    exponentiate(weights, sums, largest, block.keys);
    for (size_t query = 0; query < block.count; query++)
        log_sums[block.head * space->of->queries.length + block.first + query] = largest[query] + logf(sums[query]);
    for (size_t query = 0; query < QUERIES; query++)
        sums[query] = 1 / sums[query];
    if (space->of->dropout.rate > 0) {
        draw_factors(space, block);
        apply_factors(weights, space->factors, block.keys);
    }
    float *results = y + ddprt_head_offset(space->of->results, block.head, block.first);
    bool rounds = space->precision != DDPRT_F32;
    if (rounds)
        round_factors(weights, sums, block.keys, space->precision);
    sum_over_keys(results, space->of->results.position_stride, space, block, weights, space->values,
                  rounds ? NULL : sums);
}

static float *scratch_for_all_threads(const ddprt_attention_input *of, ddprt_stream *stream) {
    return stream->scratch(stream, (size_t)omp_get_max_threads() * workspace_floats(of) * sizeof(float));
}

void ON_PATH(attend)(float *y, float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream) {
    float *scratch = scratch_for_all_threads(of, stream);
    if (!scratch)
        return;
    size_t key_heads = of->batch * of->keys.heads, group = ddprt_group_size(of);
    THREADED(key_heads * group * of->queries.length * of->keys.length)
    for (size_t key_head = 0; key_head < key_heads; key_head++) {
        workspace space = own_workspace(of, scratch, stream->precision);
        load_keys_and_values(&space, key_head);
        for (size_t head = key_head * group; head < (key_head + 1) * group; head++)
            for (size_t first = 0; first < of->queries.length; first += QUERIES)
                forward_block(y, log_sums, &space, block_at(of, head, first));
    }
}

static float dot(const float *a, const float *b, size_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(LANES)
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* A score's gradient is its weight times how far the weight's gradient is above their weighted mean. That mean is also
 * y . its gradient, which takes no pass over the keys. */
static void backward_block(float *grad_q, const float *grad_output, const float *y, const float *log_sums,
                           const workspace *space, query_block block) {
    const ddprt_attention_input *of = space->of;
    size_t in_y = ddprt_head_offset(of->results, block.head, block.first), y_stride = of->results.position_stride;
    size_t in_q = ddprt_head_offset(of->queries, block.head, block.first), q_stride = of->queries.position_stride;
    bool drops = of->dropout.rate > 0;
    per_query offsets = {0}, means = {0}, sums = {0}, *weights = space->weights, *grad_scores = space->grad_scores;
    for (size_t query = 0; query < block.count; query++) {
        offsets[query] = log_sums[block.head * of->queries.length + block.first + query];
        means[query] = dot(y + in_y + query * y_stride, grad_output + in_y + query * y_stride, of->depth);
    }
    score(space, block);
    exponentiate(weights, sums, offsets, block.keys);
    dot_with_keys(grad_scores, space, block, space->values, grad_output + in_y, y_stride);
    if (drops) {
        draw_factors(space, block);
        apply_factors(grad_scores, space->factors, block.keys);
    }
    for (size_t key = 0; key < block.keys; key++)
#pragma omp simd
        for (size_t query = 0; query < QUERIES; query++)
            grad_scores[key][query] = weights[key][query] * (grad_scores[key][query] - means[query]);
    if (drops)
        apply_factors(weights, space->factors, block.keys);
    if (space->precision != DDPRT_F32) {
        round_factors(weights, NULL, block.keys, space->precision);
        round_factors(grad_scores, NULL, block.keys, space->precision);
    }
    add_over_queries(space->grad_values, space, block, weights, grad_output + in_y, y_stride);
    add_over_queries(space->grad_keys, space, block, grad_scores, of->q + in_q, q_stride);
    sum_over_keys(grad_q + in_q, q_stride, space, block, grad_scores, space->keys, NULL);
}

void ON_PATH(attend_backward)(ddprt_attention_gradients grads, const float *grad_output, const float *y,
                              const float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream) {
    float *scratch = scratch_for_all_threads(of, stream);
    if (!scratch)
        return;
    size_t key_heads = of->batch * of->keys.heads, group = ddprt_group_size(of);
    size_t keys = of->keys.length, stride = of->keys.position_stride, depth = of->depth;
    THREADED(key_heads * group * of->queries.length * keys)
    for (size_t key_head = 0; key_head < key_heads; key_head++) {
        workspace space = own_workspace(of, scratch, stream->precision);
        load_keys_and_values(&space, key_head);
        memset(space.grad_keys, 0, keys * space.padded * sizeof(float));
        memset(space.grad_values, 0, keys * space.padded * sizeof(float));
        for (size_t head = key_head * group; head < (key_head + 1) * group; head++)
            for (size_t first = 0; first < of->queries.length; first += QUERIES)
                backward_block(grads.q, grad_output, y, log_sums, &space, block_at(of, head, first));
        size_t in_k = ddprt_head_offset(of->keys, key_head, 0);
        copy_rows(grads.k + in_k, stride, space.grad_keys, space.padded, keys, depth, depth, of->scale);
        copy_rows(grads.v + in_k, stride, space.grad_values, space.padded, keys, depth, depth, 1);
    }
}

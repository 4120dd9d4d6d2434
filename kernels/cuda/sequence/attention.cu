// Attention as batched products in cuBLAS, around kernels for the softmax. The scores live only in scratch memory, for
// as many heads at a time as fit in a fixed amount of it, and backward recomputes them. cuBLAS may or may not
// round f32 factors to 16 bits, so those that the softmax makes are rounded here, as the others were by the caller.
#include "../entries.cuh"
#include "activation.h"
#include "entries.cuh"
#include "heads.h"
#include "rows.cuh"

namespace ddprt::sequence {
namespace {

constexpr size_t MOST_SCORES = 1 << 24;

// Consecutive heads of one array, which count through the whole batch. In scratch memory they are
// [head][length][depth].
struct Matrices {
    ddprt_head_layout layout;
    size_t first, count, depth;

    DDPRT_SHARED_CODE size_t floats() const {
        return count * layout.length * depth;
    }

    DDPRT_DEVICE size_t offset_of(size_t row) const {
        return ddprt_head_offset(layout, first + row / layout.length, row % layout.length);
    }
};

// A run of the queries' heads, each with scores of [query][key]. Every `stacked` of them share keys, and are one matrix
// in the products, which so sum those keys' gradients.
struct Heads {
    ddprt_attention_input of;
    size_t first, count, stacked;
    ddprt_dtype precision;

    DDPRT_SHARED_CODE size_t rows() const {
        return count * of.queries.length;
    }

    size_t score_floats() const {
        return rows() * of.keys.length;
    }

    Matrices queries() const {
        return {of.queries, first, count, of.depth};
    }

    Matrices keys() const {
        return {of.keys, first / ddprt_group_size(&of), count / stacked, of.depth};
    }

    DDPRT_SHARED_CODE Matrices results() const {
        return {of.results, first, count, of.depth};
    }

    DDPRT_DEVICE size_t keys_seen(size_t row) const {
        return of.causal ? lesser(row % of.queries.length + 1, of.keys.length) : of.keys.length;
    }

    DDPRT_DEVICE float drop_factor(size_t row, size_t key) const {
        if (of.dropout.rate == 0)
            return 1;
        size_t head = first + row / of.queries.length, query = row % of.queries.length;
        ddprt_drop_factors four = ddprt_drop(of.dropout, ddprt_attention_position(&of, head, query, key));
        return key & 2 ? (key & 1 ? four.at[3] : four.at[2]) : (key & 1 ? four.at[1] : four.at[0]);
    }
};

__global__ void gather_kernel(float *dense, const float *array, Matrices matrices) {
    for (size_t i = thread_index(); i < matrices.floats(); i += thread_count())
        dense[i] = array[matrices.offset_of(i / matrices.depth) + i % matrices.depth];
}

void gather_heads(float *dense, const float *array, Matrices matrices, ddprt_stream *stream) {
    launch(gather_kernel, thread_each(matrices.floats(), stream), stream, dense, array, matrices);
}

__global__ void scatter_kernel(float *array, const float *dense, Matrices matrices, bool accumulate) {
    for (size_t i = thread_index(); i < matrices.floats(); i += thread_count()) {
        size_t at = matrices.offset_of(i / matrices.depth) + i % matrices.depth;
        array[at] = accumulate ? array[at] + dense[i] : dense[i];
    }
}

void scatter_heads(float *array, const float *dense, Matrices matrices, bool accumulate, ddprt_stream *stream) {
    launch(scatter_kernel, thread_each(matrices.floats(), stream), stream, array, dense, matrices, accumulate);
}

__global__ void softmax_kernel(float *all_scores, float *log_sums, Heads heads) {
    size_t length = heads.of.keys.length;
    for_each_row(heads.rows(), [&](size_t row) {
        float *scores = all_scores + row * length;
        size_t seen = heads.keys_seen(row);
        float largest = row_largest(scores, seen);
        float sum = row_sum(seen, [&](size_t key) { return expf(scores[key] - largest); });
        for (size_t key = lane_index(); key < length; key += WARP) {
            float weight = key < seen ? expf(scores[key] - largest) / sum * heads.drop_factor(row, key) : 0;
            scores[key] = ddprt_rounded_factor(weight, heads.precision);
        }
        if (lane_index() == 0)
            log_sums[heads.first * heads.of.queries.length + row] = largest + logf(sum);
    });
}

// Turns the scores into the weights, and the weights' gradients into the scores'.
__global__ void softmax_backward_kernel(float *scores, float *grad_scores, const float *grad_output, const float *y,
                                        const float *log_sums, Heads heads) {
    size_t length = heads.of.keys.length;
    for_each_row(heads.rows(), [&](size_t row) {
        size_t in_y = heads.results().offset_of(row), seen = heads.keys_seen(row);
        float mean = row_sum(heads.of.depth, [&](size_t i) { return y[in_y + i] * grad_output[in_y + i]; });
        float log_sum = log_sums[heads.first * heads.of.queries.length + row];
        for (size_t key = lane_index(); key < length; key += WARP) {
            size_t i = row * length + key;
            float weight = key < seen ? expf(scores[i] - log_sum) : 0;
            float factor = key < seen ? heads.drop_factor(row, key) : 0;
            scores[i] = ddprt_rounded_factor(weight * factor, heads.precision);
            grad_scores[i] = ddprt_rounded_factor(weight * (grad_scores[i] * factor - mean), heads.precision);
        }
    });
}

ddprt_product product_of(float *c, const float *a, const float *b, float alpha, Heads heads) {
    ddprt_product product = {};
    product.c = c;
    product.a = a;
    product.b = b;
    product.alpha = alpha;
    product.batch = heads.count / heads.stacked;
    return product;
}

// scores = alpha a b'
void dot_rows(float *scores, const float *a, const float *b, float alpha, Heads heads, ddprt_stream *stream) {
    ddprt_product product = product_of(scores, a, b, alpha, heads);
    product.m = heads.stacked * heads.of.queries.length;
    product.n = heads.of.keys.length;
    product.k = heads.of.depth;
    product.b_transposed = true;
    matmul(&product, stream);
}

enum class Over { KEYS, QUERIES };

// sums = alpha weights matrix, with the weights transposed for a sum over the queries.
void sum_rows(float *sums, Over over, const float *weights, const float *matrix, float alpha, Heads heads,
              ddprt_stream *stream) {
    ddprt_product product = product_of(sums, weights, matrix, alpha, heads);
    size_t queries = heads.stacked * heads.of.queries.length, keys = heads.of.keys.length;
    product.m = over == Over::KEYS ? queries : keys;
    product.n = heads.of.depth;
    product.k = over == Over::KEYS ? keys : queries;
    product.a_transposed = over == Over::QUERIES;
    matmul(&product, stream);
}

// A pass's scratch memory. Only backward has the gradients.
struct Scratch {
    float *queries, *keys, *values, *scores, *grad_output, *grad_scores;
};

// Calls visit(heads, scratch) for each run, with its queries, keys and values gathered. A run is whole groups, or one
// head if a group's scores do not fit.
template <class Visit>
void for_each_run(const ddprt_attention_input &of, bool is_backward, ddprt_stream *stream, Visit visit) {
    size_t all = of.batch * of.queries.heads, group = ddprt_group_size(&of);
    size_t groups = MOST_SCORES / (group * of.queries.length * of.keys.length);
    Heads heads = {of, 0, groups ? lesser(all, groups * group) : 1, groups ? group : 1, stream->precision};
    size_t most = heads.count, query_floats = heads.queries().floats(), key_floats = heads.keys().floats();
    size_t score_floats = heads.score_floats(), passes = is_backward ? 2 : 1;
    Scratch scratch = {};
    scratch.queries = scratch_of<float>(2 * key_floats + passes * (query_floats + score_floats), stream);
    if (!scratch.queries)
        return;
    scratch.keys = scratch.queries + query_floats;
    scratch.values = scratch.keys + key_floats;
    scratch.scores = scratch.values + key_floats;
    if (is_backward) {
        scratch.grad_output = scratch.scores + score_floats;
        scratch.grad_scores = scratch.grad_output + query_floats;
    }
    for (; heads.first < all; heads.first += most) {
        heads.count = lesser(most, all - heads.first);
        gather_heads(scratch.queries, of.q, heads.queries(), stream);
        gather_heads(scratch.keys, of.k, heads.keys(), stream);
        gather_heads(scratch.values, of.v, heads.keys(), stream);
        visit(heads, scratch);
    }
}

} // namespace

void attend(float *y, float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream) {
    for_each_run(*of, false, stream, [&](Heads heads, Scratch own) {
        float *results = own.queries;
        dot_rows(own.scores, own.queries, own.keys, of->scale, heads, stream);
        launch(softmax_kernel, warp_each(heads.rows(), stream), stream, own.scores, log_sums, heads);
        sum_rows(results, Over::KEYS, own.scores, own.values, 1, heads, stream);
        scatter_heads(y, results, heads.results(), false, stream);
    });
}

// Each gradient takes the place of a matrix that is no longer needed.
void attend_backward(ddprt_attention_gradients grads, const float *grad_output, const float *y, const float *log_sums,
                     const ddprt_attention_input *of, ddprt_stream *stream) {
    for_each_run(*of, true, stream, [&](Heads heads, Scratch own) {
        float *grad_values = own.values, *grad_queries = own.grad_output, *grad_keys = own.keys;
        gather_heads(own.grad_output, grad_output, heads.results(), stream);
        dot_rows(own.scores, own.queries, own.keys, of->scale, heads, stream);
        dot_rows(own.grad_scores, own.grad_output, own.values, 1, heads, stream);
        launch(softmax_backward_kernel, warp_each(heads.rows(), stream), stream, own.scores, own.grad_scores,
               grad_output, y, log_sums, heads);
        sum_rows(grad_values, Over::QUERIES, own.scores, own.grad_output, 1, heads, stream);
        sum_rows(grad_queries, Over::KEYS, own.grad_scores, own.keys, of->scale, heads, stream);
        sum_rows(grad_keys, Over::QUERIES, own.grad_scores, own.queries, of->scale, heads, stream);
        bool continues_group = heads.first % ddprt_group_size(of) != 0;
        scatter_heads(grads.q, grad_queries, heads.queries(), false, stream);
        scatter_heads(grads.k, grad_keys, heads.keys(), continues_group, stream);
        scatter_heads(grads.v, grad_values, heads.keys(), continues_group, stream);
    });
}

} // namespace ddprt::sequence

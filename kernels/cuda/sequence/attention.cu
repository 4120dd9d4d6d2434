// Attention as batched products in cuBLAS, around kernels for the softmax. The scores live only in scratch memory, for
// as many heads at a time as fit in a fixed amount of it, and backward recomputes them. cuBLAS may or may not
// round f32 factors to 16 bits, so those that the softmax makes are rounded here, as the others were by the caller.
#include "../entries.cuh"
#include "activation.h"
#include "entries.cuh"
#include "rows.cuh"

namespace ddprt::sequence {
namespace {

constexpr size_t MOST_SCORES = 1 << 24;

// A run of heads, which count through the whole batch. Each has matrices of [length][depth], and scores of
// [query][key].
struct Heads {
    ddprt_attention_input of;
    size_t first, count;
    ddprt_dtype precision;

    DDPRT_SHARED_CODE size_t rows() const {
        return count * of.length;
    }

    DDPRT_SHARED_CODE size_t matrix_floats() const {
        return rows() * of.depth;
    }

    size_t score_floats() const {
        return rows() * of.length;
    }

    float scale() const {
        return 1 / sqrtf((float)of.depth);
    }

    // The offset of a row in one of the `parts` of an array: qkv has 3, and y has 1.
    DDPRT_DEVICE size_t offset_of(size_t row, size_t part, size_t parts) const {
        size_t head = first + row / of.length, heads = of.settings.heads;
        return (((head / heads * of.length + row % of.length) * parts + part) * heads + head % heads) * of.depth;
    }

    DDPRT_DEVICE size_t keys_seen(size_t row) const {
        return of.settings.causal ? row % of.length + 1 : of.length;
    }

    DDPRT_DEVICE float drop_factor(size_t row, size_t key) const {
        if (of.settings.dropout.rate == 0)
            return 1;
        uint64_t position = ddprt_attention_position(first + row / of.length, row % of.length, key, of.length);
        ddprt_drop_factors four = ddprt_drop(of.settings.dropout, position);
        return key & 2 ? (key & 1 ? four.at[3] : four.at[2]) : (key & 1 ? four.at[1] : four.at[0]);
    }
};

// Copies between an array of the whole batch and the heads' matrices, which are [part][head][length][depth].
template <bool ToMatrices> __global__ void regroup_kernel(float *to, const float *from, Heads heads, size_t parts) {
    size_t depth = heads.of.depth;
    for (size_t i = thread_index(); i < parts * heads.matrix_floats(); i += thread_count()) {
        size_t row = i / depth, spread = heads.offset_of(row % heads.rows(), row / heads.rows(), parts) + i % depth;
        to[ToMatrices ? i : spread] = from[ToMatrices ? spread : i];
    }
}

template <bool ToMatrices> void regroup(float *to, const float *from, Heads heads, size_t parts, ddprt_stream *stream) {
    launch(regroup_kernel<ToMatrices>, thread_each(parts * heads.matrix_floats(), stream), stream, to, from, heads,
           parts);
}

__global__ void softmax_kernel(float *all_scores, float *log_sums, Heads heads) {
    size_t length = heads.of.length;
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
            log_sums[heads.first * length + row] = largest + logf(sum);
    });
}

// Turns the scores into the weights, and the weights' gradients into the scores'.
__global__ void softmax_backward_kernel(float *scores, float *grad_scores, const float *grad_output, const float *y,
                                        const float *log_sums, Heads heads) {
    size_t length = heads.of.length;
    for_each_row(heads.rows(), [&](size_t row) {
        size_t in_y = heads.offset_of(row, 0, 1), seen = heads.keys_seen(row);
        float mean = row_sum(heads.of.depth, [&](size_t i) { return y[in_y + i] * grad_output[in_y + i]; });
        float log_sum = log_sums[heads.first * length + row];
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
    product.batch = heads.count;
    product.m = product.n = product.k = heads.of.length;
    return product;
}

// scores = alpha a b'
void dot_rows(float *scores, const float *a, const float *b, float alpha, Heads heads, ddprt_stream *stream) {
    ddprt_product product = product_of(scores, a, b, alpha, heads);
    product.k = heads.of.depth;
    product.b_transposed = true;
    matmul(&product, stream);
}

enum class Over { KEYS, QUERIES };

// sums = alpha weights matrix, with the weights transposed for a sum over the queries.
void sum_rows(float *sums, Over over, const float *weights, const float *matrix, float alpha, Heads heads,
              ddprt_stream *stream) {
    ddprt_product product = product_of(sums, weights, matrix, alpha, heads);
    product.n = heads.of.depth;
    product.a_transposed = over == Over::QUERIES;
    matmul(&product, stream);
}

// Calls visit(heads, scratch) for each run, with room for that many matrices and sets of scores for each head.
template <class Visit>
void for_each_run(const ddprt_attention_input &of, size_t matrices, size_t scores, ddprt_stream *stream, Visit visit) {
    size_t all = of.batch * of.settings.heads;
    Heads most = {of, 0, lesser(all, greater<size_t>(1, MOST_SCORES / (of.length * of.length))), stream->precision};
    float *scratch = scratch_of<float>(matrices * most.matrix_floats() + scores * most.score_floats(), stream);
    for (size_t first = 0; scratch && first < all; first += most.count)
        visit(Heads{of, first, lesser(most.count, all - first), stream->precision}, scratch);
}

} // namespace

void attend(float *y, float *log_sums, const ddprt_attention_input *of, ddprt_stream *stream) {
    for_each_run(*of, 3, 1, stream, [&](Heads heads, float *queries) {
        size_t matrix = heads.matrix_floats();
        float *keys = queries + matrix, *values = keys + matrix, *scores = values + matrix, *results = queries;
        regroup<true>(queries, of->qkv, heads, 3, stream);
        dot_rows(scores, queries, keys, heads.scale(), heads, stream);
        launch(softmax_kernel, warp_each(heads.rows(), stream), stream, scores, log_sums, heads);
        sum_rows(results, Over::KEYS, scores, values, 1, heads, stream);
        regroup<false>(y, results, heads, 1, stream);
    });
}

void attend_backward(float *grad_qkv, const float *grad_output, const float *y, const float *log_sums,
                     const ddprt_attention_input *of, ddprt_stream *stream) {
    for_each_run(*of, 7, 2, stream, [&](Heads heads, float *queries) {
        size_t matrix = heads.matrix_floats();
        float *keys = queries + matrix, *values = keys + matrix, *grad_rows = values + matrix,
              *results = grad_rows + matrix;
        float *scores = results + 3 * matrix, *grad_scores = scores + heads.score_floats();
        regroup<true>(queries, of->qkv, heads, 3, stream);
        regroup<true>(grad_rows, grad_output, heads, 1, stream);
        dot_rows(scores, queries, keys, heads.scale(), heads, stream);
        dot_rows(grad_scores, grad_rows, values, 1, heads, stream);
        launch(softmax_backward_kernel, warp_each(heads.rows(), stream), stream, scores, grad_scores, grad_output, y,
               log_sums, heads);
        sum_rows(results, Over::KEYS, grad_scores, keys, heads.scale(), heads, stream);
        sum_rows(results + matrix, Over::QUERIES, grad_scores, queries, heads.scale(), heads, stream);
        sum_rows(results + 2 * matrix, Over::QUERIES, scores, grad_rows, 1, heads, stream);
        regroup<false>(grad_qkv, results, heads, 3, stream);
    });
}

} // namespace ddprt::sequence

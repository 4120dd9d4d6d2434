/* PowerSGD's passes. Each value is read from memory three times and written three times: the residual's update needs
 * only this rank's Q, so it follows each block of Q while that block of M is in cache. */
#include "panel.h"
#include "philox.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { BLOCK_ROWS = 32, BLOCK_COLUMNS = 1024, UNCACHED_FROM = 1 << 21 };

static void scale_by(float *x, double factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] = (float)(x[i] * factor);
}

/* Makes `column` a unit vector at right angles to those before it, unless it is zero, not finite or dependent. */
static bool orthonormalize_column(float *column, const float *earlier, size_t earlier_count, size_t length) {
    double norm = sqrt(ON_PATH(dot)(column, column, length));
    if (!(norm > 0 && isfinite(norm)))
        return false;
    scale_by(column, 1 / norm, length);
    /* Twice, since one round leaves a nearly dependent column far from orthogonal. */
    for (size_t turn = 0; turn < 2 * earlier_count; turn++) {
        const float *other = earlier + turn % earlier_count * length;
        float overlap = (float)ON_PATH(dot)(column, other, length);
        for (size_t i = 0; i < length; i++)
            column[i] -= overlap * other[i];
    }
    norm = sqrt(ON_PATH(dot)(column, column, length));
    if (norm < DDPRT_DEPENDENT_BELOW)
        return false;
    scale_by(column, 1 / norm, length);
    return true;
}

void ON_PATH(orthonormalize)(float *factor, ddprt_factor which, ddprt_matrices matrices, uint64_t seed,
                             ddprt_stream *stream) {
#pragma omp parallel for schedule(dynamic) if (matrices.count > 1)
    for (size_t index = 0; index < matrices.count; index++) {
        const ddprt_matrix *matrix = &matrices.on_host[index];
        float *columns = factor + (which == DDPRT_FACTOR_P ? matrix->p_offset : matrix->q_offset);
        size_t length = which == DDPRT_FACTOR_P ? matrix->rows : matrix->columns;
        for (size_t j = 0; j < (size_t)matrix->rank; j++) {
            float *column = columns + j * length;
            for (int attempt = 0; !orthonormalize_column(column, columns, j, length) && attempt < 256; attempt++)
                for (size_t i = 0; i < length; i++)
                    column[i] = ddprt_redrawn_value(seed, index, j, attempt, i);
        }
    }
}

/* The part of a matrix's whole rows from row `top` and column `left`. Padding leaves the row after them short. */
static panel block_of(const ddprt_matrix *matrix, size_t top, size_t rows, size_t left, size_t columns) {
    return (panel){least(rows, matrix->count / matrix->columns - top), least(columns, matrix->columns - left),
                   matrix->rank, matrix->columns, matrix->rows};
}

static panel short_row_of(const ddprt_matrix *matrix, size_t left, size_t columns) {
    size_t length = matrix->count % matrix->columns;
    return (panel){length > left, length > left ? least(columns, length - left) : 0, matrix->rank, matrix->columns,
                   matrix->rows};
}

static float *offset_or_null(float *x, size_t offset) {
    return x ? x + offset : NULL;
}

static void project_matrix(float *p, float *residual, const float *m, const float *q, const ddprt_matrix *matrix) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    if (whole < (size_t)matrix->rows)
        memset(p, 0, matrix->rows * matrix->rank * sizeof *p);
    THREADED(matrix->count)
    for (size_t top = 0; top < whole; top += BLOCK_ROWS)
        ON_PATH(panel_project)
    (p + top, offset_or_null(residual, top * columns), m + top * columns, q,
     block_of(matrix, top, BLOCK_ROWS, 0, columns));
    ON_PATH(panel_project)
    (p + whole, offset_or_null(residual, whole * columns), m + whole * columns, q, short_row_of(matrix, 0, columns));
}

void ON_PATH(project)(float *p, float *residual, const float *buffer, const float *q, ddprt_matrices matrices,
                      ddprt_stream *stream) {
    for (const ddprt_matrix *matrix = matrices.on_host; matrix < matrices.on_host + matrices.count; matrix++)
        if (matrix->rank == 0)
            memcpy(p + matrix->p_offset, buffer + matrix->offset, matrix->count * sizeof *p);
        else
            project_matrix(p + matrix->p_offset, offset_or_null(residual, matrix->offset), buffer + matrix->offset,
                           q + matrix->q_offset, matrix);
}

static void backproject_matrix(float *q, float *residual, const float *m, const float *p, const ddprt_matrix *matrix) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    memset(q, 0, columns * matrix->rank * sizeof *q);
    THREADED(matrix->count)
    for (size_t left = 0; left < columns; left += BLOCK_COLUMNS) {
        panel block = block_of(matrix, 0, whole, left, BLOCK_COLUMNS), last = short_row_of(matrix, left, BLOCK_COLUMNS);
        ON_PATH(panel_backproject)(q + left, m + left, p, block);
        ON_PATH(panel_backproject)(q + left, m + whole * columns + left, p + whole, last);
        if (residual) {
            ON_PATH(panel_expand)(residual + left, p, q + left, block, true);
            ON_PATH(panel_expand)(residual + whole * columns + left, p + whole, q + left, last, true);
        }
    }
}

void ON_PATH(backproject)(float *q, float *residual, const float *buffer, const float *p, ddprt_matrices matrices,
                          ddprt_stream *stream) {
    /* From the end, which the projection has left in cache. */
    for (const ddprt_matrix *matrix = matrices.on_host + matrices.count; matrix-- > matrices.on_host;)
        if (matrix->rank > 0)
            backproject_matrix(q + matrix->q_offset, offset_or_null(residual, matrix->offset),
                               (residual ? residual : buffer) + matrix->offset, p + matrix->p_offset, matrix);
}

#ifdef __AVX2__
/* A plain store first reads its cache line from memory. For a buffer that will not stay in cache, these do not. */
static void expand_past_cache(float *m, const float *p, const float *q, panel shape) {
    enum { LINE = 16, PIECE = 512 };
    for (size_t row = 0; row < shape.rows; row++, m += shape.stride) {
        panel part = {1, least(shape.columns, -((uintptr_t)m / sizeof *m) % LINE), shape.rank, shape.stride,
                      shape.p_stride};
        ON_PATH(panel_expand)(m, p + row, q, part, false);
        size_t left = part.columns;
        for (; (part.columns = least(PIECE, (shape.columns - left) / LINE * LINE)); left += part.columns) {
            _Alignas(64) float piece[PIECE];
            ON_PATH(panel_expand)(piece, p + row, q + left, part, false);
            for (size_t i = 0; i < part.columns; i += 8)
                _mm256_stream_ps(m + left + i, _mm256_load_ps(piece + i));
        }
        part.columns = shape.columns - left;
        ON_PATH(panel_expand)(m + left, p + row, q + left, part, false);
    }
    _mm_sfence();
}
#endif

static void expand(float *m, const float *p, const float *q, panel shape, bool is_large) {
#ifdef __AVX2__
    if (is_large && shape.columns >= BLOCK_COLUMNS / 2) {
        expand_past_cache(m, p, q, shape);
        return;
    }
#endif
    ON_PATH(panel_expand)(m, p, q, shape, false);
}

static void reconstruct_matrix(float *m, const float *p, const float *q, const ddprt_matrix *matrix, bool is_large) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    THREADED(matrix->count)
    for (size_t top = 0; top < whole; top += BLOCK_ROWS)
        expand(m + top * columns, p + top, q, block_of(matrix, top, BLOCK_ROWS, 0, columns), is_large);
    ON_PATH(panel_expand)(m + whole * columns, p + whole, q, short_row_of(matrix, 0, columns), false);
}

void ON_PATH(reconstruct)(float *buffer, const float *p, const float *q, ddprt_matrices matrices,
                          ddprt_stream *stream) {
    const ddprt_matrix *last = &matrices.on_host[matrices.count - 1];
    bool is_large = last->offset + last->count >= UNCACHED_FROM;
    for (const ddprt_matrix *matrix = matrices.on_host; matrix < matrices.on_host + matrices.count; matrix++)
        if (matrix->rank == 0)
            memcpy(buffer + matrix->offset, p + matrix->p_offset, matrix->count * sizeof *p);
        else
            reconstruct_matrix(buffer + matrix->offset, p + matrix->p_offset, q + matrix->q_offset, matrix, is_large);
}

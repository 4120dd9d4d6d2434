/* PowerSGD's passes. They are memory-bound, and a write costs little just after a read of the same address. So M is
 * left in the buffer, and the last pass turns it into the residual and the result together. */
#include "panel.h"
#include "philox.h"
#include "vector.h"

#include <omp.h>

enum { BLOCK_ROWS = 32, LEAST_WIDTH = 256, RECONSTRUCTED_ROWS = 96, UNCACHED_FROM = 1 << 21 };

static void scale_by(float *x, double factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] = (float)(x[i] * factor);
}

/* Makes `column` a unit vector orthogonal to those before it, unless it is zero, not finite or dependent. */
static bool orthonormalize_column(float *column, const float *earlier, size_t earlier_count, size_t length) {
    double norm = sqrt(ON_PATH(dot)(column, column, length));
    if (!(norm > 0 && isfinite(norm)))
        return false;
    scale_by(column, 1 / norm, length);
    /* Gram-Schmidt runs twice, since one round leaves a nearly dependent column far from orthogonal. */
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

/* A block of the matrix's full rows, from row `top` and column `left`. A padded matrix also has a partial row. */
static panel block_of(const ddprt_matrix *matrix, size_t top, size_t rows, size_t left, size_t columns) {
    return (panel){least(rows, matrix->count / matrix->columns - top), least(columns, matrix->columns - left),
                   matrix->rank, matrix->columns, matrix->rows};
}

static panel short_row_of(const ddprt_matrix *matrix, size_t left, size_t columns) {
    size_t length = matrix->count % matrix->columns;
    return (panel){length > left, length > left ? least(columns, length - left) : 0, matrix->rank, matrix->columns,
                   matrix->rows};
}

#define OFFSET_OR_NULL(x, offset) ((x) ? (x) + (offset) : NULL)

static void project_matrix(float *p, float *m, const float *residual, const float *q, const ddprt_matrix *matrix) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    if (whole < (size_t)matrix->rows)
        memset(p, 0, matrix->rows * matrix->rank * sizeof *p);
    THREADED(matrix->count)
    for (size_t top = 0; top < whole; top += BLOCK_ROWS) {
        panel block = block_of(matrix, top, BLOCK_ROWS, 0, columns);
        ON_PATH(panel_project)(p + top, m + top * columns, OFFSET_OR_NULL(residual, top * columns), q, block);
    }
    panel last = short_row_of(matrix, 0, columns);
    ON_PATH(panel_project)(p + whole, m + whole * columns, OFFSET_OR_NULL(residual, whole * columns), q, last);
}

void ON_PATH(project)(float *p, float *buffer, const float *residual, const float *q, ddprt_matrices matrices,
                      ddprt_stream *stream) {
    for (const ddprt_matrix *matrix = matrices.on_host; matrix < matrices.on_host + matrices.count; matrix++)
        if (matrix->rank == 0)
            memcpy(p + matrix->p_offset, buffer + matrix->offset, matrix->count * sizeof *p);
        else
            project_matrix(p + matrix->p_offset, buffer + matrix->offset, OFFSET_OR_NULL(residual, matrix->offset),
                           q + matrix->q_offset, matrix);
}

/* A column's sum has the same order however the columns are shared out. */
static void backproject_matrix(float *q, const float *m, const float *p, const ddprt_matrix *matrix) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    size_t width = (columns / omp_get_max_threads() / LEAST_WIDTH + 1) * LEAST_WIDTH;
    memset(q, 0, columns * matrix->rank * sizeof *q);
    THREADED(matrix->count)
    for (size_t left = 0; left < columns; left += width) {
        ON_PATH(panel_backproject)(q + left, m + left, p, block_of(matrix, 0, whole, left, width));
        ON_PATH(panel_backproject)(q + left, m + whole * columns + left, p + whole, short_row_of(matrix, left, width));
    }
}

void ON_PATH(backproject)(float *q, const float *buffer, const float *p, ddprt_matrices matrices,
                          ddprt_stream *stream) {
    /* This starts at the end of the buffer, which the projection has left in cache. */
    for (const ddprt_matrix *matrix = matrices.on_host + matrices.count; matrix-- > matrices.on_host;)
        if (matrix->rank > 0)
            backproject_matrix(q + matrix->q_offset, buffer + matrix->offset, p + matrix->p_offset, matrix);
}

static void reconstruct_rows(const panel_pass *all, const ddprt_matrix *matrix, size_t top, panel rows) {
    size_t at = matrix->offset + top * matrix->columns;
    panel_pass of = {all->m + at,
                     OFFSET_OR_NULL(all->residual, at),
                     all->p + matrix->p_offset + top,
                     all->q + matrix->q_offset,
                     OFFSET_OR_NULL(all->own_q, matrix->q_offset),
                     all->non_temporal};
    ON_PATH(panel_reconstruct)(of, rows);
}

static void reconstruct_matrix(const panel_pass *of, const ddprt_matrix *matrix) {
    size_t columns = matrix->columns, whole = matrix->count / columns;
    size_t rows = least(RECONSTRUCTED_ROWS, whole / omp_get_max_threads() + 1);
#pragma omp parallel if (matrix->count >= THREADED_FROM)
    {
#pragma omp for schedule(static) nowait
        for (size_t top = 0; top < whole; top += rows)
            reconstruct_rows(of, matrix, top, block_of(matrix, top, rows, 0, columns));
#pragma omp single nowait
        reconstruct_rows(of, matrix, whole, short_row_of(matrix, 0, columns));
        fence_stores();
    }
}

void ON_PATH(reconstruct)(float *buffer, float *residual, const float *before, const float *p, const float *q,
                          const float *own_q, ddprt_matrices matrices, ddprt_stream *stream) {
    const ddprt_matrix *last = &matrices.on_host[matrices.count - 1];
    panel_pass of = {buffer, residual, p, q, own_q, last->offset + last->count >= UNCACHED_FROM};
    for (const ddprt_matrix *matrix = matrices.on_host; matrix <= last; matrix++)
        if (matrix->rank == 0) {
            memcpy(buffer + matrix->offset, p + matrix->p_offset, matrix->count * sizeof *p);
            if (residual != before)
                memcpy(residual + matrix->offset, before + matrix->offset, matrix->count * sizeof *p);
        } else {
            reconstruct_matrix(&of, matrix);
        }
}

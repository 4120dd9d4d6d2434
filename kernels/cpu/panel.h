/* The three products of a block of a matrix with thin factors, of which PowerSGD's passes are made.
 * panel_scalar.c defines them, and the other panel files have the fast versions. They run on the calling thread. */
#pragma once

#include "path.h"

/* M(i, c) = m[i * stride + c], P(i, j) = p[j * p_stride + i] and Q(c, j) = q[j * stride + c]. */
typedef struct {
    size_t rows, columns, rank, stride, p_stride;
} panel;

/* P = M Q, once any residual has been added to M. */
void ON_PATH(panel_project)(float *p, float *m, const float *residual, const float *q, panel shape);
/* Q += M'P */
void ON_PATH(panel_backproject)(float *q, const float *m, const float *p, panel shape);

typedef struct {
    float *m, *residual;
    const float *p, *q, *own_q;
    /* A plain store first reads its cache line from memory, which is wasted on an array that will not stay in cache.
     * Non-temporal stores avoid that, and the caller then needs a store fence. */
    bool non_temporal;
} panel_pass;

/* residual = M - P own_Q', unless it is NULL, and then M = P Q'. */
void ON_PATH(panel_reconstruct)(panel_pass of, panel shape);

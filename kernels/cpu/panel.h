/* The three products of a block of a matrix with thin factors, of which PowerSGD's passes are made.
 * panel_scalar.c defines them, and panel_vector.c has the fast versions. They run on the calling thread. */
#ifndef DDPRT_PANEL_H
#define DDPRT_PANEL_H

#include "path.h"

/* M(i, c) = m[i * stride + c], P(i, j) = p[j * p_stride + i] and Q(c, j) = q[j * stride + c]. */
typedef struct {
    size_t rows, columns, rank, stride, p_stride;
} panel;

/* P = M Q, where M is m; or with a residual, their sum, which replaces the residual. */
void ON_PATH(panel_project)(float *p, float *residual, const float *m, const float *q, panel shape);
/* Q += M'P */
void ON_PATH(panel_backproject)(float *q, const float *m, const float *p, panel shape);
/* M -= P Q' if `subtract`, and otherwise M = P Q'. */
void ON_PATH(panel_expand)(float *m, const float *p, const float *q, panel shape, bool subtract);

#endif

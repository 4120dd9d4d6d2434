/* The transforms of Winograd's F(4, 3), along one side of a tile: 4 outputs of a filter of 3 take 6 products, not 12.
 * The polynomials are taken at 0, NEAR, -NEAR, FAR, -FAR and infinity. These points round less than 1 and 2 do. */
#pragma once

#include "../vector.h"

enum { FILTER_SIDE = 3, TILE_SIDE = 4, SIDE = 6, POINTS = SIDE * SIDE };

#define NEAR 0.75F
#define FAR 1.5F
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
#define ZERO_SCALE (1 / (NEAR2 * FAR2))
#define NEAR_SCALE (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define FAR_SCALE (1 / (2 * FAR2 * (FAR2 - NEAR2)))

/* The last two are the transposes of TO_OUTPUTS and FROM_FILTER, and carry gradients back through them. */
typedef enum { FROM_INPUTS, FROM_FILTER, TO_OUTPUTS, FROM_GRAD_OUTPUT, TO_FILTER } transform;

DDPRT_INLINE size_t taken_by(transform which) {
    return which == FROM_FILTER ? FILTER_SIDE : which == FROM_GRAD_OUTPUT ? TILE_SIDE : SIDE;
}

DDPRT_INLINE size_t given_by(transform which) {
    return which == TO_FILTER ? FILTER_SIDE : which == TO_OUTPUTS ? TILE_SIDE : SIDE;
}

DDPRT_INLINE void both_signs(vector *pair, const vector *even, const vector *odd, float scale) {
    pair[0] = *even + scale * *odd;
    pair[1] = *even - scale * *odd;
}

DDPRT_INLINE void from_inputs(vector *out, const vector *in) {
    vector even[2] = {in[4] - FAR2 * in[2], in[4] - NEAR2 * in[2]};
    vector odd[2] = {in[3] - FAR2 * in[1], in[3] - NEAR2 * in[1]};
    out[0] = in[4] - (NEAR2 + FAR2) * in[2] + NEAR2 * FAR2 * in[0];
    both_signs(out + 1, even, odd, NEAR);
    both_signs(out + 3, even + 1, odd + 1, FAR);
    out[5] = in[5] - (NEAR2 + FAR2) * in[3] + NEAR2 * FAR2 * in[1];
}

DDPRT_INLINE void from_filter(vector *out, const vector *in) {
    vector even[2] = {NEAR_SCALE * (in[0] + NEAR2 * in[2]), FAR_SCALE * (in[0] + FAR2 * in[2])};
    out[0] = ZERO_SCALE * in[0];
    both_signs(out + 1, even, in + 1, NEAR_SCALE * NEAR);
    both_signs(out + 3, even + 1, in + 1, FAR_SCALE * FAR);
    out[5] = in[2];
}

DDPRT_INLINE void to_outputs(vector *out, const vector *in) {
    vector even[2] = {in[1] + in[2], in[3] + in[4]}, odd[2] = {in[1] - in[2], in[3] - in[4]};
    out[0] = in[0] + even[0] + even[1];
    out[1] = NEAR * odd[0] + FAR * odd[1];
    out[2] = NEAR2 * even[0] + FAR2 * even[1];
    out[3] = in[5] + NEAR2 * NEAR * odd[0] + FAR2 * FAR * odd[1];
}

DDPRT_INLINE void from_grad_output(vector *out, const vector *in) {
    vector even[2] = {in[0] + NEAR2 * in[2], in[0] + FAR2 * in[2]};
    vector odd[2] = {in[1] + NEAR2 * in[3], in[1] + FAR2 * in[3]};
    out[0] = in[0];
    both_signs(out + 1, even, odd, NEAR);
    both_signs(out + 3, even + 1, odd + 1, FAR);
    out[5] = in[3];
}

DDPRT_INLINE void to_filter(vector *out, const vector *in) {
    vector even[2] = {NEAR_SCALE * (in[1] + in[2]), FAR_SCALE * (in[3] + in[4])};
    out[0] = even[0] + even[1] + ZERO_SCALE * in[0];
    out[1] = NEAR_SCALE * NEAR * (in[1] - in[2]) + FAR_SCALE * FAR * (in[3] - in[4]);
    out[2] = in[5] + NEAR2 * even[0] + FAR2 * even[1];
}

DDPRT_INLINE void transform_line(transform which, float *dst, size_t dst_step, const float *src, size_t src_step) {
    vector in[SIDE], out[SIDE];
    UNROLLED for (size_t i = 0; i < taken_by(which); i++) in[i] = AT(src + i * src_step);
    switch (which) {
    case FROM_INPUTS: from_inputs(out, in); break;
    case FROM_FILTER: from_filter(out, in); break;
    case TO_OUTPUTS: to_outputs(out, in); break;
    case FROM_GRAD_OUTPUT: from_grad_output(out, in); break;
    case TO_FILTER: to_filter(out, in); break;
    }
    UNROLLED for (size_t i = 0; i < given_by(which); i++) AT(dst + i * dst_step) = out[i];
}

/* Along both sides of a square of vectors, whose rows and columns are these many floats apart. */
DDPRT_INLINE void transform_square(transform which, float *dst, size_t dst_row, size_t dst_column, const float *src,
                                   size_t src_row, size_t src_column) {
    _Alignas(64) float halfway[SIDE][SIDE * LANES];
    for (size_t column = 0; column < taken_by(which); column++)
        transform_line(which, halfway[0] + column * LANES, (size_t)SIDE * LANES, src + column * src_column, src_row);
    for (size_t row = 0; row < given_by(which); row++)
        transform_line(which, dst + row * dst_row, dst_column, halfway[row], LANES);
}

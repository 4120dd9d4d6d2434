/* For the bindings: tiles, what works on several dimensions at once, transforms and random positions.
 * `dims` has bit i set for dimension i. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* A view [down, across, rows, columns] of x as a matrix of its first dimension by the rest; a vector is one row. Each
 * side is cut by its largest divisor up to `rows` or `columns`. */
ddprt_status ddprt_tensor_tiles(ddprt_tensor **view, const ddprt_tensor *x, int64_t rows, int64_t columns);

typedef enum {
    DDPRT_REDUCE_SUM,
    DDPRT_REDUCE_MEAN,
    DDPRT_REDUCE_MIN,
    DDPRT_REDUCE_MAX,
    DDPRT_REDUCE_NORM,
    DDPRT_REDUCE_VAR,
    DDPRT_REDUCE_STD
} ddprt_reduce_op;

/* Fills `out`, which has an element for each index of the other dimensions. `parameter` is a norm's p, or what a
 * variance subtracts from the count. */
ddprt_status ddprt_tensor_reduce(ddprt_tensor *out, ddprt_reduce_op op, const ddprt_tensor *x, unsigned dims,
                                 double parameter);

/* The bindings ask this in most calls, and reading it through the shape's address costs them an allocation. */
int ddprt_tensor_ndim(const ddprt_tensor *x);

/* A view, in this shape, of a contiguous tensor's elements from `offset` on. */
ddprt_status ddprt_tensor_view_part(ddprt_tensor **view, const ddprt_tensor *x, int64_t offset,
                                    const ddprt_shape *shape);
/* A new tensor of one part or more, end to end along `dim`; with DDPRT_FLAT, a vector of all their elements. */
ddprt_status ddprt_tensor_cat(ddprt_tensor **joined, const ddprt_tensor **parts, int count, int dim);

/* A view of a contiguous tensor's bytes as another dtype. The last dimension changes its size to fit. */
ddprt_status ddprt_tensor_view_dtype(ddprt_tensor **view, const ddprt_tensor *x, ddprt_dtype dtype);

/* In these four the dimensions from `first` on count as one, in row-major order. */
ddprt_status ddprt_tensor_topk_tiles(ddprt_tensor **values, ddprt_tensor **positions, const ddprt_tensor *x, int64_t k,
                                     int first, bool by_magnitude);
ddprt_status ddprt_tensor_gather_tiles(ddprt_tensor **values, const ddprt_tensor *x, const ddprt_tensor *positions,
                                       int first);
ddprt_status ddprt_tensor_scatter_tiles(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values,
                                        int first, bool add);
/* Each element that is picked becomes the mean of the values for it. `first` may be DDPRT_FLAT. */
ddprt_status ddprt_tensor_scatter_mean(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values,
                                       int first);

/* A new mask of the elements whose magnitude is over the one element of `bound`, or is NaN. */
ddprt_status ddprt_tensor_mask_above(ddprt_tensor **mask, const ddprt_tensor *x, const ddprt_tensor *bound);

typedef enum { DDPRT_DCT, DDPRT_IDCT, DDPRT_HADAMARD } ddprt_transform;

/* Orthonormal, in place, and along each of the dimensions. */
ddprt_status ddprt_tensor_transform(ddprt_tensor *x, ddprt_transform transform, unsigned dims);

/* Fills an i32 tensor with distinct values from [0, population), in ascending order. */
ddprt_status ddprt_tensor_draw_positions(ddprt_tensor *x, int64_t population, uint64_t key, uint64_t draw);

#pragma GCC visibility pop

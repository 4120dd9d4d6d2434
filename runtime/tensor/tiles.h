#pragma once

#include "internal/tiling.h"
#include "tensor/operation.h"
#include "tiling.h"

/* x's layout with its dimensions in the order of memory. `order` gets the dimension of x that each is. */
ddprt_tensor ddprt_tensor_in_memory_order(int *order, const ddprt_tensor *x);

/* Takes `dims` as a tile, and the other dimensions as the tiles' index. Returns the layout to hand to an operation,
 * whose dense array `tiling` describes. It is contiguous wherever x's memory can serve as it lies. */
ddprt_tensor ddprt_tensor_as_tiles(ddprt_tiling *tiling, const ddprt_tensor *x, unsigned dims);

/* Fills in the count of what a scatter picks from its shape, and checks that the values fit that. */
ddprt_status ddprt_expect_scattered(ddprt_tensor *picked, const ddprt_tensor *values);
/* The operation has counted all of x as moved, but the kernel touches only the elements that it picks. */
void ddprt_count_only_picked(const ddprt_tensor *x, ddprt_dtype dtype, size_t picked, int times);

/* Whether `other` is an expanded operand that ddprt_tensor_broadcast can apply to x with no dense copy. */
bool ddprt_tensor_is_broadcast(const ddprt_tensor *x, const ddprt_tensor *other);
/* The operands have been checked, and DDPRT_SUB has become DDPRT_ADD. */
ddprt_status ddprt_tensor_broadcast(ddprt_tensor *x, ddprt_binary binary, const ddprt_tensor *other, double scale);

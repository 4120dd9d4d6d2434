/* What the CPU's and CUDA's kernels of attention and rotary positions share. A `head` counts through the batch. */
#pragma once

#include "element.h"
#include "sequence.h"

DDPRT_INLINE size_t ddprt_head_offset(ddprt_head_layout layout, size_t head, size_t position) {
    return head / layout.heads * layout.sample_stride + head % layout.heads * layout.head_stride +
           position * layout.position_stride;
}

/* How many consecutive heads of queries share a head of keys and values. */
DDPRT_INLINE size_t ddprt_group_size(const ddprt_attention_input *of) {
    return of->queries.heads / of->keys.heads;
}

/* The block of Philox that decides whether a weight is dropped. */
DDPRT_INLINE uint64_t ddprt_attention_position(const ddprt_attention_input *of, size_t head, size_t query, size_t key) {
    return (head * of->keys.length + key / 4) * of->queries.length + query;
}

/* The angle by which a pair turns from one position to the next. In f32, a late position's angle would be off by more
 * than the results' rounding. */
DDPRT_INLINE double ddprt_rotary_step(ddprt_rotation rotation, size_t pair) {
    double angle = pow(rotation.base, -2 * (double)pair / (double)rotation.depth);
    return rotation.inverse ? -angle : angle;
}

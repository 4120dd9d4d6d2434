/* A path's widest vector of floats, in the compilers' portable notation. */
#pragma once

#include "path.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { LANES = DDPRT_LANES };

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

#define AT(pointer) (*(vector *)(pointer))
#define UNROLLED _Pragma("GCC unroll 24")

/* A non-temporal store does not first read the cache line that it fills. It must be aligned. */
DDPRT_INLINE void store(float *out, const vector *value, bool non_temporal) {
#if defined __AVX2__ && DDPRT_LANES == 16
    if (non_temporal)
        _mm512_stream_ps(out, *value);
    else
#elif defined __AVX2__
    if (non_temporal)
        _mm256_stream_ps(out, *value);
    else
#endif
        AT(out) = *value;
}

/* Call this after non-temporal stores, before anything reads their results. */
DDPRT_INLINE void fence_stores(void) {
#ifdef __AVX2__
    _mm_sfence();
#endif
}

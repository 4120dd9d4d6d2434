/* A path's widest vector of floats, in the compilers' portable notation. */
#ifndef DDPRT_VECTOR_H
#define DDPRT_VECTOR_H

#include "path.h"

enum { LANES = DDPRT_LANES };

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

#define AT(pointer) (*(vector *)(pointer))
#define UNROLLED _Pragma("GCC unroll 24")

#endif

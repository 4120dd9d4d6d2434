// The entries of ddprt_cuda_kernels, each with the type that kernels.h gives it.
#ifndef DDPRT_CUDA_ENTRIES_CUH
#define DDPRT_CUDA_ENTRIES_CUH

#include <type_traits>

#include "kernels.h"

#define DDPRT_CUDA_ENTRY(name) std::remove_pointer_t<decltype(ddprt_kernels::name)> name

namespace ddprt {

DDPRT_CUDA_ENTRY(copy_strided);
DDPRT_CUDA_ENTRY(convert);
DDPRT_CUDA_ENTRY(unary);
DDPRT_CUDA_ENTRY(binary);
DDPRT_CUDA_ENTRY(compare);
DDPRT_CUDA_ENTRY(where);
DDPRT_CUDA_ENTRY(statistic);
DDPRT_CUDA_ENTRY(sum_along);
DDPRT_CUDA_ENTRY(matmul);
DDPRT_CUDA_ENTRY(random);
DDPRT_CUDA_ENTRY(pack);
DDPRT_CUDA_ENTRY(unpack);
DDPRT_CUDA_ENTRY(gather);
DDPRT_CUDA_ENTRY(scatter);
DDPRT_CUDA_ENTRY(topk);
DDPRT_CUDA_ENTRY(pack_bits);
DDPRT_CUDA_ENTRY(unpack_bits);
DDPRT_CUDA_ENTRY(orthonormalize);
DDPRT_CUDA_ENTRY(project);
DDPRT_CUDA_ENTRY(backproject);
DDPRT_CUDA_ENTRY(reconstruct);
DDPRT_CUDA_ENTRY(topk_encode);
DDPRT_CUDA_ENTRY(topk_decode);
DDPRT_CUDA_ENTRY(sign_encode);
DDPRT_CUDA_ENTRY(sign_decode);
DDPRT_CUDA_ENTRY(quantize_encode);
DDPRT_CUDA_ENTRY(quantize_decode);
DDPRT_CUDA_ENTRY(screen);
DDPRT_CUDA_ENTRY(sgd);
DDPRT_CUDA_ENTRY(cross_entropy);
DDPRT_CUDA_ENTRY(pack_change);
DDPRT_CUDA_ENTRY(apply_change);
DDPRT_CUDA_ENTRY(check_stability);
DDPRT_CUDA_ENTRY(digest_mask);

} // namespace ddprt

#endif

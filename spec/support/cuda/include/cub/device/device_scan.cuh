// A stand-in for the part of CUB's scans that ddprt uses, with the `int` count of CUDA 11.8.
#ifndef EMULATED_CUB_DEVICE_SCAN_CUH
#define EMULATED_CUB_DEVICE_SCAN_CUH

#include "emulated/cub.h"

namespace cub {

struct DeviceScan {
    template <class T>
    static cudaError_t ExclusiveSum(void *storage, size_t &nbytes, const T *in, T *out, int count,
                                    cudaStream_t stream = nullptr) {
        static_assert(std::is_integral_v<T>, "CUB adds floats in no fixed order");
        return emulated::run_cub(storage, nbytes, count, stream, [=] {
            T sum = 0;
            for (int i = 0; i < count; i++)
                out[i] = std::exchange(sum, sum + in[i]);
        });
    }
};

} // namespace cub

#endif

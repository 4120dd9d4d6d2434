// What a CUDA thread knows of the others: its indices, barriers, shuffles and votes.
#ifndef EMULATED_THREADS_H
#define EMULATED_THREADS_H

#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#ifdef __SANITIZE_THREAD__ // as constants, a kernel reads and reports them only once
extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
#else
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
#endif

namespace emulated {

struct Site {
    const char *file;
    int line;
    static Site here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        return {file, line};
    }
};

enum class Exchange { shuffle, ballot };

// Each suspends the thread until the others have come. The first returns how many came with a true predicate.
int sync_block(bool predicate, Site site);
uint64_t sync_warp(Exchange kind, unsigned mask, uint64_t value, unsigned source_lane, Site site);

} // namespace emulated
#pragma GCC visibility pop

constexpr int warpSize = 32;

namespace emulated {

inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

// Like CUDA's overloads, this widens small integers and takes nothing else but numbers.
template <class T> auto shuffle(unsigned mask, T value, unsigned source_lane, Site site) {
    auto widened = +value;
    static_assert(std::is_arithmetic_v<decltype(widened)>, "only numbers can be shuffled");
    uint64_t bits = 0;
    memcpy(&bits, &widened, sizeof widened);
    bits = sync_warp(Exchange::shuffle, mask, bits, source_lane, site);
    memcpy(&widened, &bits, sizeof widened);
    return widened;
}

} // namespace emulated

#define EMULATED_SITE emulated::Site site = emulated::Site::here()

inline void __syncthreads(EMULATED_SITE) {
    emulated::sync_block(false, site);
}

inline int __syncthreads_or(int predicate, EMULATED_SITE) {
    return emulated::sync_block(predicate, site) != 0;
}

inline unsigned __ballot_sync(unsigned mask, int predicate, EMULATED_SITE) {
    return unsigned(emulated::sync_warp(emulated::Exchange::ballot, mask, predicate != 0, 0, site));
}

template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, EMULATED_SITE) {
    unsigned lane = emulated::lane();
    return emulated::shuffle(mask, value, lane >= delta ? lane - delta : lane, site);
}

template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flip, EMULATED_SITE) {
    return emulated::shuffle(mask, value, (emulated::lane() ^ unsigned(flip)) % warpSize, site);
}

#endif

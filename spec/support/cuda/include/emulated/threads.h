// What a CUDA thread knows of the others: its place, barriers, shuffles and votes.
#ifndef EMULATED_THREADS_H
#define EMULATED_THREADS_H

#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulated {

struct Site {
    const char *file;
    int line;
    static Site here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        return {file, line};
    }
};

enum class Exchange { sync, shuffle, ballot, match, add };

// Each suspends the thread until the others have come. The first returns how many came with a true predicate.
int meet_block(bool predicate, Site site);
uint64_t meet_warp(Exchange kind, unsigned mask, uint64_t value, unsigned source_lane, Site site);

} // namespace emulated
#pragma GCC visibility pop

constexpr int warpSize = 32;

namespace emulated {

inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

// The first lane of this thread's group of `width`.
inline unsigned group_start(int width) {
    return lane() & ~unsigned(width - 1);
}

// Like CUDA's overloads, this widens small integers and takes nothing else but numbers.
template <class T> auto shuffle(unsigned mask, T value, unsigned source_lane, Site site) {
    auto widened = +value;
    static_assert(std::is_arithmetic_v<decltype(widened)>, "only numbers can be shuffled");
    uint64_t bits = 0;
    memcpy(&bits, &widened, sizeof widened);
    bits = meet_warp(Exchange::shuffle, mask, bits, source_lane, site);
    memcpy(&widened, &bits, sizeof widened);
    return widened;
}

} // namespace emulated

#define EMULATED_SITE emulated::Site site = emulated::Site::here()

inline void __syncthreads(EMULATED_SITE) {
    emulated::meet_block(false, site);
}

inline int __syncthreads_count(int predicate, EMULATED_SITE) {
    return emulated::meet_block(predicate, site);
}

inline int __syncthreads_or(int predicate, EMULATED_SITE) {
    return emulated::meet_block(predicate, site) != 0;
}

inline int __syncthreads_and(int predicate, EMULATED_SITE) {
    return emulated::meet_block(!predicate, site) == 0;
}

inline void __syncwarp(unsigned mask = ~0U, EMULATED_SITE) {
    emulated::meet_warp(emulated::Exchange::sync, mask, 0, 0, site);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, EMULATED_SITE) {
    return unsigned(emulated::meet_warp(emulated::Exchange::ballot, mask, predicate != 0, 0, site));
}

inline int __any_sync(unsigned mask, int predicate, EMULATED_SITE) {
    return __ballot_sync(mask, predicate, site) != 0;
}

inline int __all_sync(unsigned mask, int predicate, EMULATED_SITE) {
    return __ballot_sync(mask, predicate, site) == mask;
}

template <class T> unsigned __match_any_sync(unsigned mask, T value, EMULATED_SITE) {
    static_assert(std::is_integral_v<T>, "the emulation matches integers only");
    return unsigned(emulated::meet_warp(emulated::Exchange::match, mask, uint64_t(value), 0, site));
}

template <class T> T __reduce_add_sync(unsigned mask, T value, EMULATED_SITE) {
    static_assert(std::is_integral_v<T> && sizeof(T) == 4, "a warp reduces 32-bit integers only");
    return T(emulated::meet_warp(emulated::Exchange::add, mask, uint64_t(value), 0, site));
}

template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize, EMULATED_SITE) {
    return emulated::shuffle(mask, value, emulated::group_start(width) + unsigned(source & (width - 1)), site);
}

template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, EMULATED_SITE) {
    unsigned lane = emulated::lane();
    return emulated::shuffle(mask, value, lane >= emulated::group_start(width) + delta ? lane - delta : lane, site);
}

template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, EMULATED_SITE) {
    unsigned lane = emulated::lane(), end = emulated::group_start(width) + unsigned(width);
    return emulated::shuffle(mask, value, lane + delta < end ? lane + delta : lane, site);
}

template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, EMULATED_SITE) {
    unsigned lane = emulated::lane(), other = lane ^ unsigned(flip);
    return emulated::shuffle(mask, value, other < emulated::group_start(width) + unsigned(width) ? other : lane, site);
}

#endif

// The device functions that involve one thread only, as far as the kernels use them.
#ifndef EMULATED_INTRINSICS_H
#define EMULATED_INTRINSICS_H

#include <math.h>
#include <type_traits>

inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}

inline float __uint_as_float(unsigned bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) {
    return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) {
    return T(b) > T(a) || a != a ? T(b) : T(a);
}

template <class T> void __stwb(T *address, std::common_type_t<T> value) {
    *address = value;
}

namespace emulated {
// CUDA has no atomics on `long`, and so none on int64_t or size_t. Float atomics do not repeat, so they are left out.
template <class T>
using Atomic = std::enable_if_t<std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, long long> ||
                                    std::is_same_v<T, unsigned long long>,
                                T>;

__attribute__((visibility("default"))) void check_atomic(const void *address, size_t nbytes, const void *code);
} // namespace emulated

// A thread yields only at a barrier or a shuffle, so every update is atomic. It is reported as one access.
#define EMULATED_ATOMIC_WITH(name, result, ...)                                                                        \
    template <class T> __attribute__((noinline, no_sanitize("thread"))) T name(T *address, __VA_ARGS__) {              \
        emulated::check_atomic(address, sizeof(T), __builtin_return_address(0));                                       \
        T old = *address;                                                                                              \
        *address = T(result);                                                                                          \
        return old;                                                                                                    \
    }
#define EMULATED_ATOMIC(name, result) EMULATED_ATOMIC_WITH(name, result, emulated::Atomic<T> value)

EMULATED_ATOMIC_WITH(atomicCAS, old == expected ? value : old, emulated::Atomic<T> expected, emulated::Atomic<T> value)
EMULATED_ATOMIC(atomicAdd, std::make_unsigned_t<T>(old) + std::make_unsigned_t<T>(value))
EMULATED_ATOMIC(atomicExch, value)
EMULATED_ATOMIC(atomicMax, old < value ? value : old)

#endif

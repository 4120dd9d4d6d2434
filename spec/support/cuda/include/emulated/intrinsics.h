// The device functions that involve one thread only: bits, arithmetic, cache hints and atomics.
#ifndef EMULATED_INTRINSICS_H
#define EMULATED_INTRINSICS_H

#include <math.h>
#include <type_traits>

inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}

inline int __popcll(unsigned long long x) {
    return __builtin_popcountll(x);
}

inline int __ffs(int x) {
    return __builtin_ffs(x);
}

inline int __ffsll(long long x) {
    return __builtin_ffsll(x);
}

inline int __clz(int x) {
    return x ? __builtin_clz(unsigned(x)) : 32;
}

inline int __clzll(long long x) {
    return x ? __builtin_clzll((unsigned long long)x) : 64;
}

inline unsigned __umulhi(unsigned x, unsigned y) {
    return unsigned((unsigned long long)x * y >> 32);
}

namespace emulated {
template <class To, class From> inline To same_bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
} // namespace emulated

inline unsigned __float_as_uint(float x) {
    return emulated::same_bits<unsigned>(x);
}

inline float __uint_as_float(unsigned x) {
    return emulated::same_bits<float>(x);
}

inline int __float_as_int(float x) {
    return emulated::same_bits<int>(x);
}

inline float __int_as_float(int x) {
    return emulated::same_bits<float>(x);
}

inline float __fadd_rn(float x, float y) {
    return x + y;
}

inline float __fmul_rn(float x, float y) {
    return x * y;
}

inline float __fmaf_rn(float x, float y, float z) {
    return fmaf(x, y, z);
}

template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) {
    return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) {
    return T(b) > T(a) || a != a ? T(b) : T(a);
}

template <class T> T __ldg(const T *address) {
    return *address;
}

template <class T> T __ldcg(const T *address) {
    return *address;
}

template <class T> T __ldcs(const T *address) {
    return *address;
}

template <class T> void __stwb(T *address, std::common_type_t<T> value) {
    *address = value;
}

// A thread yields only at a barrier or a shuffle, so every store is seen at once and every update is atomic.
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

namespace emulated {
// CUDA has no atomics on `long`, and so none on int64_t or size_t. Float atomics do not repeat, so they are left out.
template <class T>
using Atomic = std::enable_if_t<std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, long long> ||
                                    std::is_same_v<T, unsigned long long>,
                                T>;
} // namespace emulated

#define EMULATED_ATOMIC(name, result)                                                                                  \
    template <class T> T name(T *address, emulated::Atomic<T> value) {                                                 \
        T old = *address;                                                                                              \
        *address = T(result);                                                                                          \
        return old;                                                                                                    \
    }

EMULATED_ATOMIC(atomicAdd, std::make_unsigned_t<T>(old) + std::make_unsigned_t<T>(value))
EMULATED_ATOMIC(atomicSub, std::make_unsigned_t<T>(old) - std::make_unsigned_t<T>(value))
EMULATED_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
EMULATED_ATOMIC(atomicMin, min(old, value))
EMULATED_ATOMIC(atomicMax, max(old, value))
EMULATED_ATOMIC(atomicAnd, (old & value))
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicXor, old ^ value)
EMULATED_ATOMIC(atomicExch, value)

template <class T> T atomicCAS(T *address, emulated::Atomic<T> expected, emulated::Atomic<T> value) {
    T old = *address;
    *address = old == expected ? value : old;
    return old;
}

#endif

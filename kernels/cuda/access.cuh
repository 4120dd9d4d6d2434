// How kernels walk arrays: grid strides, wide loads and stores, and the report of bad data.
#pragma once

#include <type_traits>

#include "launch.cuh"

namespace ddprt {

DDPRT_DEVICE size_t thread_index() {
    return (size_t)blockIdx.x * blockDim.x + threadIdx.x;
}

DDPRT_DEVICE size_t thread_count() {
    return (size_t)gridDim.x * blockDim.x;
}

template <class T, int N> struct Values { T at[N]; };

// The type that moves N values of T, or 16 bytes of them, in one access.
template <class T, int N, size_t Nbytes = N * sizeof(T)>
using Word = std::conditional_t<
    Nbytes % 16 == 0, std::conditional_t<std::is_same_v<T, float>, float4, uint4>,
    std::conditional_t<Nbytes == 8, uint64_t,
                       std::conditional_t<Nbytes == 4, uint32_t, std::conditional_t<Nbytes == 2, uint16_t, uint8_t>>>>;

// Vectors are taken apart and put together by member: given a memcpy, nvcc falls back to 4-byte accesses.
template <class W> DDPRT_DEVICE void take_apart(void *bytes, W word) {
    if constexpr (sizeof word == 16) {
        decltype(word.x) members[] = {word.x, word.y, word.z, word.w};
        memcpy(bytes, members, sizeof word);
    } else {
        memcpy(bytes, &word, sizeof word);
    }
}

template <class W> DDPRT_DEVICE W put_together(const void *bytes) {
    if constexpr (sizeof(W) == 16) {
        decltype(W::x) members[4];
        memcpy(members, bytes, sizeof members);
        return {members[0], members[1], members[2], members[3]};
    } else {
        W word;
        memcpy(&word, bytes, sizeof word);
        return word;
    }
}

// Loads N values in the fewest accesses. The address is aligned to their size, or to 16.
template <int N, class T> DDPRT_DEVICE Values<T, N> load(const T *from) {
    using W = std::conditional_t<N == 1, T, Word<T, N>>;
    Values<T, N> values;
#pragma unroll
    for (int e = 0; e < N; e += sizeof(W) / sizeof(T))
        take_apart(values.at + e, *(const W *)(from + e));
    return values;
}

template <int N, class T> DDPRT_DEVICE void store(T *to, const Values<T, N> &values) {
    using W = std::conditional_t<N == 1, T, Word<T, N>>;
#pragma unroll
    for (int e = 0; e < N; e += sizeof(W) / sizeof(T))
        if constexpr (sizeof(W) == 16)
            __stwb((W *)(to + e), put_together<W>(values.at + e)); // nvcc splits some plain assignments into four
        else
            *(W *)(to + e) = put_together<W>(values.at + e);
}

// Loads N values at any alignment. If they need N accesses, those are all in flight at once.
template <int N, class T> DDPRT_DEVICE Values<T, N> load_anywhere(const T *from) {
    if constexpr (N > 1)
        if (is_aligned(from, sizeof(Word<T, N>)))
            return load<N>(from);
    Values<T, N> values;
#pragma unroll
    for (int e = 0; e < N; e++)
        values.at[e] = from[e];
    return values;
}

// x[first], ... x[first + N - 1] at any alignment, with zeros from `end` on.
template <int N, class T> DDPRT_DEVICE Values<T, N> load_before(const T *x, size_t first, size_t end) {
    if (first + N <= end && is_aligned(x + first, sizeof(Word<T, N>)))
        return load<N>(x + first);
    Values<T, N> values;
    for (int e = 0; e < N; e++)
        values.at[e] = first + e < end ? x[first + e] : T();
    return values;
}

// The matching store, which drops the values from `end` on.
template <int N, class T> DDPRT_DEVICE void store_before(T *x, size_t first, size_t end, const Values<T, N> &values) {
    if (first + N <= end && is_aligned(x + first, sizeof(Word<T, N>)))
        return store(x + first, values);
#pragma unroll
    for (int e = 0; e < N; e++)
        if (first + e < end)
            x[first + e] = values.at[e];
}

// Splits arrays of one length into `groups` aligned groups of N from `head` on, and single elements around them.
template <int N> struct Span {
    size_t count, head, groups;

    size_t tasks() const {
        return greater(groups, count - groups * N);
    }

    Grid grid(ddprt_stream *stream) const {
        return thread_each(tasks(), stream);
    }
};

// Finds the first element at which all the arrays are aligned. Views of one bucket share their misalignment, so there
// usually is one. NULL arrays do not count.
template <int N, class... T> Span<N> span_of(size_t count, const T *...arrays) {
    for (size_t head = 0; head < N && head < count; head++)
        if (((!arrays || is_aligned(arrays + head, sizeof(Word<T, N>))) && ...))
            return {count, head, (count - head) / N};
    return {count, 0, 0};
}

template <int N> using Width = std::integral_constant<int, N>;

// Calls visit(first element, Width<N or 1>) for this thread's share.
template <int N, class Visit> DDPRT_DEVICE void for_each(Span<N> span, Visit visit) {
    for (size_t group = thread_index(); group < span.groups; group += thread_count())
        visit(span.head + group * N, Width<N>());
    size_t grouped = span.groups * N;
    for (size_t i = thread_index(); i < span.count - grouped; i += thread_count())
        visit(i < span.head ? i : i + grouped, Width<1>());
}

// The number of values of T that fill 16 bytes.
template <class T> constexpr int WIDE = 16 / sizeof(T);

// The first fault stays: the thread that sets the kind writes the details, and the host waits for the kernel before it
// reads them. The record is in mapped memory, where an atomic is slow, so most threads only look.
DDPRT_DEVICE void note_fault(ddprt_fault *fault, ddprt_fault_kind kind, int64_t value, int64_t limit) {
    if (*(volatile int64_t *)&fault->kind != DDPRT_FAULT_NONE ||
        atomicCAS((unsigned long long *)&fault->kind, DDPRT_FAULT_NONE, kind) != DDPRT_FAULT_NONE)
        return;
    fault->value = value;
    fault->limit = limit;
}

} // namespace ddprt

// A stand-in for the part of CUB's radix sort that ddprt uses, with the `int` count of CUDA 11.8.
#ifndef EMULATED_CUB_DEVICE_RADIX_SORT_CUH
#define EMULATED_CUB_DEVICE_RADIX_SORT_CUH

#include "emulated/cub.h"

namespace cub {

template <class T> struct DoubleBuffer {
    T *d_buffers[2];
    int selector = 0;

    DoubleBuffer(T *current, T *alternate) : d_buffers{current, alternate} {}

    T *Current() const {
        return d_buffers[selector];
    }

    T *Alternate() const {
        return d_buffers[selector ^ 1];
    }
};

struct DeviceRadixSort {
    // It is stable, and compares only the given bits. As in CUB, their number decides which buffer gets the result.
    template <class Key, class Value>
    static cudaError_t SortPairs(void *storage, size_t &nbytes, DoubleBuffer<Key> &keys, DoubleBuffer<Value> &values,
                                 int count, int begin_bit, int end_bit, cudaStream_t stream = nullptr) {
        static_assert(std::is_unsigned_v<Key>, "only unsigned keys are emulated");
        if (begin_bit < 0 || begin_bit >= end_bit || end_bit > int(8 * sizeof(Key)))
            return cudaErrorInvalidValue;
        for (int shift = begin_bit; shift < end_bit; shift += digit_bits) {
            cudaError_t error = emulated::run_cub(storage, nbytes, count, stream, [=] {
                sort_by_digit(keys, values, count, shift, (1U << min(digit_bits, end_bit - shift)) - 1);
            });
            if (error != cudaSuccess || !storage)
                return error;
            keys.selector ^= 1;
            values.selector ^= 1;
        }
        return cudaSuccess;
    }

  private:
    static constexpr int digit_bits = 8;

    template <class Key, class Value>
    static void sort_by_digit(DoubleBuffer<Key> keys, DoubleBuffer<Value> values, int count, int shift, unsigned mask) {
        const Key *from = keys.Current();
        int next[(1 << digit_bits) + 1] = {};
        for (int i = 0; i < count; i++)
            next[(from[i] >> shift & mask) + 1]++;
        for (unsigned digit = 0; digit < mask; digit++)
            next[digit + 1] += next[digit];
        for (int i = 0; i < count; i++) {
            int to = next[from[i] >> shift & mask]++;
            keys.Alternate()[to] = from[i];
            values.Alternate()[to] = values.Current()[i];
        }
    }
};

} // namespace cub

#endif

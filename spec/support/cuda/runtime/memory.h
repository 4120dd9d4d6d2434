#ifndef EMULATED_MEMORY_H
#define EMULATED_MEMORY_H

#include "state.h"

#pragma GCC visibility push(default)
namespace emulated {

struct Range {
    uintptr_t begin = 0, end = 0;

    Range() = default;
    Range(const void *data, size_t nbytes) : begin(uintptr_t(data)), end(begin + nbytes) {}
    bool holds(Range other) const {
        return begin <= other.begin && other.begin <= other.end && other.end <= end;
    }
    bool overlaps(Range other) const {
        return begin < other.end && other.begin < end;
    }
};

constexpr int pinned = -1;

struct Allocation {
    Range range;
    int device; // or `pinned`
};

// The live allocation that holds this byte, if any.
const Allocation *allocation_at(uintptr_t address);
// True also between allocations and for those that were freed.
bool is_device_address(uintptr_t address);
bool is_on_device(Range range, int device);

// Queued work calls this before it touches device memory. It stays open until the lock is released.
void open_device_memory();
void close_device_memory();

} // namespace emulated
#pragma GCC visibility pop

#endif

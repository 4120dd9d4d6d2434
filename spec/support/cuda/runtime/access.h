// Which memory the running kernel may touch. The compiler reports each load and store of a .cu file to hooks.cpp.
#ifndef EMULATED_ACCESS_H
#define EMULATED_ACCESS_H

#include <vector>

#include "races.h"

#pragma GCC visibility push(default)
namespace emulated {

struct Reachable {
    Range range;
    Sharing sharing = Sharing::local;
};

// While one lives, this host thread is a GPU. It reaches that device's memory, pinned memory and the given ranges.
struct KernelScope {
    KernelScope(int device, std::vector<Reachable> others);
    ~KernelScope();
    KernelScope(const KernelScope &) = delete;

    int device;
    std::vector<Reachable> others;
};

// Ranges that were found legal during this launch. Host threads may read stale ones, and need no answer anyway.
extern Reachable legal_ranges[256];

inline Reachable &legal_range_near(uintptr_t address) {
    return legal_ranges[(address >> 16) * 0x9e3779b97f4a7c15U >> 56];
}

// In host code these do nothing. `code` is the address of the instruction.
void check_access(Range range, Use use, const void *code);
void report_misaligned(Site site, const void *address, size_t alignment);
void report_bad_index(Site site);

} // namespace emulated
#pragma GCC visibility pop

#endif

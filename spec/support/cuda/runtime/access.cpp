#include "access.h"

#include <algorithm>
#include <dlfcn.h>

#include "block.h"

namespace emulated {
namespace {

thread_local const KernelScope *scope;

const char *describe(Range range) {
    const Allocation *allocation = allocation_at(range.begin);
    if (allocation && allocation->range.holds(range))
        return "in another GPU's memory";
    return allocation || is_device_address(range.begin) ? "outside every allocation" : "in host memory";
}

} // namespace

Range legal_ranges[256];

KernelScope::KernelScope(int own_device, std::vector<Range> ranges) : device(own_device), others(std::move(ranges)) {
    std::fill(std::begin(legal_ranges), std::end(legal_ranges), Range());
    open_device_memory();
    scope = this;
}

KernelScope::~KernelScope() {
    scope = nullptr;
}

void check_access(Range range, bool is_store, const void *code) {
    if (!scope)
        return;
    for (Range other : scope->others)
        if (other.holds(range)) {
            legal_range_near(range.begin) = other;
            return;
        }
    if (is_on_device(range, scope->device) || is_on_device(range, pinned)) {
        legal_range_near(range.begin) = allocation_at(range.begin)->range;
        return;
    }
    Dl_info module = {};
    dladdr(code, &module);
    fail_thread(cudaErrorIllegalAddress, "%s %zu bytes at %#zx, %s; see `addr2line -Cfie %s %#zx`",
                is_store ? "wrote" : "read", range.end - range.begin, range.begin, describe(range), module.dli_fname,
                uintptr_t(code) - uintptr_t(module.dli_fbase) - 1);
}

void report_misaligned(Site site, const void *address, size_t alignment) {
    if (scope)
        fail_thread(cudaErrorMisalignedAddress, "used %p, which is not aligned to %zu bytes, at %s:%d", address,
                    alignment, site.file, site.line);
}

void report_bad_index(Site site) {
    if (scope)
        fail_thread(cudaErrorIllegalAddress, "indexed outside an array at %s:%d", site.file, site.line);
}

} // namespace emulated

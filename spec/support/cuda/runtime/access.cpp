#include "access.h"

#include <algorithm>

#include "block.h"
#include "source.h"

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

Reachable legal_ranges[256];

KernelScope::KernelScope(int own_device, std::vector<Reachable> ranges)
    : device(own_device), others(std::move(ranges)) {
    std::fill(std::begin(legal_ranges), std::end(legal_ranges), Reachable());
    open_device_memory();
    scope = this;
}

KernelScope::~KernelScope() {
    scope = nullptr;
}

void check_access(Range range, Use use, const void *code) {
    if (!scope)
        return;
    auto is_around = [&](const Reachable &other) { return other.range.holds(range); };
    auto other = std::find_if(scope->others.begin(), scope->others.end(), is_around);
    Reachable &legal = legal_range_near(range.begin);
    if (other != scope->others.end())
        legal = *other;
    else if (is_on_device(range, scope->device) || is_on_device(range, pinned))
        legal = {allocation_at(range.begin)->range, Sharing::grid};
    else
        fail_thread(cudaErrorIllegalAddress, "%s %zu bytes at %#zx, %s, at %s",
                    use == Use::write || use == Use::atomic ? "wrote" : "read", range.end - range.begin, range.begin,
                    describe(range), source_of(code).c_str());
    if (legal.sharing != Sharing::local)
        watch_access(range, use, legal.sharing, code);
}

void check_atomic(const void *address, size_t nbytes, const void *code) {
    if (scope && uintptr_t(address) % nbytes)
        fail_thread(cudaErrorMisalignedAddress, "made an atomic on %p, which is not aligned to %zu bytes, at %s",
                    address, nbytes, source_of(code).c_str());
    check_access({address, nbytes}, Use::atomic, code);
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

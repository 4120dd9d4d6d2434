// Copies and fills. Each returns as early, and runs as late, as CUDA's rules for its kinds of memory allow.
#include <vector>

#include "memory.h"
#include "queue.h"
#include "races.h"

using namespace emulated;

namespace {

enum class Space { pageable, pinned_host, device, invalid };

Space space_of(Range range) {
    const Allocation *allocation = allocation_at(range.begin);
    if (!allocation)
        return !range.begin || is_device_address(range.begin) ? Space::invalid : Space::pageable;
    if (!allocation->range.holds(range))
        return Space::invalid;
    return allocation->device == pinned ? Space::pinned_host : Space::device;
}

cudaError_t copy(const char *call, void *dst, const void *src, size_t nbytes, cudaMemcpyKind kind, cudaStream_t handle,
                 bool is_async) {
    cudaStream_t stream = find_stream(call, handle);
    if (!stream)
        return cudaErrorInvalidResourceHandle;
    if (!nbytes)
        return cudaSuccess;
    Space to = space_of({dst, nbytes}), from = space_of({src, nbytes});
    if (to == Space::invalid || from == Space::invalid)
        return EMULATED_REFUSE(cudaErrorInvalidValue, "%s: the %s's %zu bytes are not inside one allocation", call,
                               to == Space::invalid ? "destination" : "source", nbytes);
    auto actual = cudaMemcpyKind(2 * (from == Space::device) + (to == Space::device));
    if (kind != cudaMemcpyDefault && kind != actual)
        return EMULATED_REFUSE(cudaErrorInvalidMemcpyDirection, "%s: the kind is wrong for a copy from %s to %s", call,
                               from == Space::device ? "device" : "host", to == Space::device ? "device" : "host");
    if (Range(dst, nbytes).overlaps({src, nbytes}))
        return EMULATED_REFUSE(cudaErrorInvalidValue, "%s: the source and the destination overlap", call);

    // Pageable memory is staged before the call returns. Even cudaMemcpy need not have delivered it by then.
    std::vector<char> staged;
    if (from == Space::pageable && to == Space::device) {
        staged.assign(static_cast<const char *>(src), static_cast<const char *>(src) + nbytes);
        if (!is_async)
            wait_for(enqueue(stream, nullptr));
    }
    Marker copied = enqueue(stream, [=, staged = std::move(staged)] {
        open_device_memory();
        memcpy(dst, staged.empty() ? src : staged.data(), nbytes);
        traffic_nbytes += nbytes * ((from == Space::device) + (to == Space::device));
        return true;
    });
    bool has_pinned_side = to == Space::pinned_host || from == Space::pinned_host;
    if (to == Space::pageable || actual == cudaMemcpyHostToHost || (!is_async && has_pinned_side))
        wait_for(copied);
    return cudaSuccess;
}

} // namespace

cudaError_t cudaMemcpy(void *dst, const void *src, size_t nbytes, cudaMemcpyKind kind) {
    return runtime_call([&] { return copy("cudaMemcpy", dst, src, nbytes, kind, nullptr, false); });
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t nbytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return runtime_call([&] { return copy("cudaMemcpyAsync", dst, src, nbytes, kind, stream, true); });
}

cudaError_t cudaMemsetAsync(void *data, int byte, size_t nbytes, cudaStream_t handle) {
    return runtime_call([&] {
        cudaStream_t stream = find_stream("cudaMemset", handle);
        if (!stream)
            return cudaErrorInvalidResourceHandle;
        if (!nbytes)
            return cudaSuccess;
        if (!is_on_device({data, nbytes}, stream->device))
            return EMULATED_REFUSE(cudaErrorInvalidValue, "cudaMemset: %zu bytes are not inside one device allocation",
                                   nbytes);
        enqueue(stream, [=] {
            open_device_memory();
            memset(data, byte, nbytes);
            traffic_nbytes += nbytes;
            return true;
        });
        return cudaSuccess;
    });
}

// Despite its name, it does not wait.
cudaError_t cudaMemset(void *data, int byte, size_t nbytes) {
    return cudaMemsetAsync(data, byte, nbytes, nullptr);
}

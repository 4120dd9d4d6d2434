#include "access.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

template <class T> __global__ void gather_kernel(T *values, const T *x, ddprt_lookup lookup, ddprt_fault *fault) {
    ddprt_axis axis = lookup.axis;
    for (size_t i = thread_index(); i < axis.outer * lookup.picked * axis.inner; i += thread_count()) {
        size_t slice = i / axis.inner, outer = slice / lookup.picked;
        int64_t position =
            ddprt_load_integer(lookup.positions, lookup.dtype, lookup.shared ? slice % lookup.picked : i);
        if ((uint64_t)position >= axis.length)
            return note_fault(fault, DDPRT_FAULT_POSITION, position, (int64_t)axis.length);
        values[i] = x[(outer * axis.length + position) * axis.inner + i % axis.inner];
    }
}

} // namespace

void gather(void *values, const void *x, size_t element_nbytes, const ddprt_lookup *given, ddprt_stream *stream) {
    ddprt_lookup lookup = *given;
    // Whole slices move in the widest words that fit.
    while (lookup.shared && element_nbytes < 16 && lookup.axis.inner % 2 == 0 &&
           is_aligned(values, 2 * element_nbytes) && is_aligned(x, 2 * element_nbytes)) {
        element_nbytes *= 2;
        lookup.axis.inner /= 2;
    }
    Grid grid = thread_each(lookup.axis.outer * lookup.picked * lookup.axis.inner, stream);
    with_word_type(element_nbytes, [&](auto type) {
        launch(gather_kernel<decltype(type)>, grid, stream, values, x, lookup, stream->fault);
    });
}

} // namespace ddprt

// Packing and unpacking by a mask.
#include "entries.cuh"
#include "selection.cuh"

namespace ddprt {
namespace {

template <class T> struct Pack {
    T *packed;
    const T *x; // null to pack the positions

    DDPRT_DEVICE void operator()(Run run) const {
        Values<T, PER_THREAD> values = x ? run.read(x) : Values<T, PER_THREAD>{};
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (run.active.at[e])
                packed[run.packed_index++] = x ? values.at[e] : (T)(run.first + e);
    }
};

template <class T> struct Unpack {
    T *x;
    const T *packed;

    DDPRT_DEVICE void operator()(Run run) const {
        Values<T, PER_THREAD> values = run.expand(packed);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (run.active.at[e])
                x[run.first + e] = values.at[e];
    }
};

} // namespace

void pack(void *packed, const void *x, const uint8_t *mask, size_t element_nbytes, size_t count, size_t selected,
          ddprt_stream *stream) {
    with_element_type(element_nbytes, [&](auto type) {
        using T = decltype(type);
        visit_selection(Pack<T>{(T *)packed, (const T *)x}, mask, count, selected, stream);
    });
}

void unpack(void *x, const void *packed, const uint8_t *mask, size_t element_nbytes, size_t count, size_t selected,
            ddprt_stream *stream) {
    with_element_type(element_nbytes, [&](auto type) {
        using T = decltype(type);
        visit_selection(Unpack<T>{(T *)x, (const T *)packed}, mask, count, selected, stream);
    });
}

} // namespace ddprt

#include "reduction.h"

#include "element.h"

namespace emulated {
namespace {

template <class T> struct Native {
    using Stored = T;
    static T widen(T x) {
        return x;
    }
    static T narrow(T x) {
        return x;
    }
};

template <bool IsBrain> struct Half {
    using Stored = uint16_t;
    static float widen(uint16_t x) {
        return IsBrain ? ddprt_from_bf16(x) : ddprt_from_f16(x);
    }
    static uint16_t narrow(float x) {
        return IsBrain ? ddprt_to_bf16(x) : ddprt_to_f16(x);
    }
};

template <class Use> void with_format(ncclDataType_t dtype, Use use) {
    switch (dtype) {
    case ncclInt8: return use(Native<int8_t>());
    case ncclUint8: return use(Native<uint8_t>());
    case ncclInt32: return use(Native<int32_t>());
    case ncclUint32: return use(Native<uint32_t>());
    case ncclInt64: return use(Native<int64_t>());
    case ncclUint64: return use(Native<uint64_t>());
    case ncclFloat16: return use(Half<false>());
    case ncclFloat32: return use(Native<float>());
    case ncclFloat64: return use(Native<double>());
    case ncclBfloat16: return use(Half<true>());
    }
}

// Integers wrap. Like a GPU's, this min and max drop a NaN.
template <class T> T combine(T a, T b, ncclRedOp_t op) {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    switch (op) {
    case ncclProd: return T(Wrapping(a) * Wrapping(b));
    case ncclMax: return T(max(a, b));
    case ncclMin: return T(min(a, b));
    default: return T(Wrapping(a) + Wrapping(b));
    }
}

} // namespace

size_t element_nbytes(ncclDataType_t dtype) {
    size_t nbytes = 0;
    with_format(dtype, [&](auto format) { nbytes = sizeof(typename decltype(format)::Stored); });
    return nbytes;
}

void reduce_in_ring(void *output, const std::vector<const char *> &parts, size_t begin, size_t end, size_t last,
                    ncclDataType_t dtype, ncclRedOp_t op) {
    with_format(dtype, [&](auto format) {
        using Stored = typename decltype(format)::Stored;
        using Wide = decltype(format.widen(0));
        auto rounded = [&](Wide x) { return format.widen(format.narrow(x)); };
        // An average of floats scales each part first, by a rounded 1/W. One of integers divides the sum.
        bool scales = op == ncclAvg && !std::is_integral_v<Wide>, divides = op == ncclAvg && !scales;
        Wide size = Wide(parts.size()), share = rounded(Wide(1 / size));
        Stored *results = static_cast<Stored *>(output);
        for (size_t hop = 1; hop <= parts.size(); hop++) {
            auto *part = reinterpret_cast<const Stored *>(parts[(last + hop) % parts.size()]);
            for (size_t i = begin; i < end; i++) {
                Wide value = scales ? rounded(Wide(format.widen(part[i]) * share)) : format.widen(part[i]);
                results[i] = format.narrow(hop == 1 ? value : combine(format.widen(results[i]), value, op));
            }
        }
        for (size_t i = begin; divides && i < end; i++)
            results[i] = Stored(results[i] / size);
    });
}

} // namespace emulated

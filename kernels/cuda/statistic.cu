// Sums, extremes and norms of a whole array: each block folds its share, and one block folds their results.
#include "block.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

enum class Fold { Sum, Least, Greatest, Dot, SquareSum, AbsoluteSum, AbsoluteGreatest, Nonzero, PowerSum };

template <Fold Kind> struct Merge {
    static constexpr double START = Kind == Fold::Least ? INFINITY : Kind == Fold::Greatest ? -INFINITY : 0;

    DDPRT_DEVICE double operator()(double a, double b) const {
        if constexpr (Kind == Fold::Least)
            return b < a || b != b ? b : a;
        else if constexpr (Kind == Fold::Greatest || Kind == Fold::AbsoluteGreatest)
            return b > a || b != b ? b : a;
        else
            return a + b;
    }
};

struct Folding {
    double *out, *partials;
    const void *x, *y;
    size_t count;
    double divisor; // of a sum
    double p;       // PowerSum is of |x / *out| ^ p, with the largest magnitude in *out, so that no power overflows
};

template <Fold Kind> DDPRT_DEVICE double term(double x, double y, const Folding &job) {
    switch (Kind) {
    case Fold::Dot: return x * y;
    case Fold::SquareSum: return x * x;
    case Fold::AbsoluteSum:
    case Fold::AbsoluteGreatest: return fabs(x);
    case Fold::Nonzero: return x != 0 ? 1.0 : 0.0;
    case Fold::PowerSum: return pow(fabs(x) / *job.out, job.p);
    default: return x;
    }
}

template <Fold Kind> DDPRT_DEVICE double finish(double folded, const Folding &job) {
    switch (Kind) {
    case Fold::Sum: return folded / job.divisor;
    case Fold::SquareSum: return sqrt(folded);
    case Fold::PowerSum: return *job.out > 0 && *job.out <= DBL_MAX ? *job.out * pow(folded, 1 / job.p) : *job.out;
    default: return folded;
    }
}

// Groups start at the array's start whatever its alignment, so that the order of a sum does not depend on addresses.
template <Fold Kind, class T> __global__ void fold_kernel(Folding job) {
    constexpr int N = Kind == Fold::PowerSum ? 1 : WIDE<T>;
    Merge<Kind> merge;
    double folded = Merge<Kind>::START;
    for (size_t first = thread_index() * N; first < job.count; first += thread_count() * N) {
        Values<T, N> x = load_before<N>((const T *)job.x, first, job.count);
        Values<T, N> y = Kind == Fold::Dot ? load_before<N>((const T *)job.y, first, job.count) : x;
#pragma unroll
        for (int e = 0; e < N; e++)
            if (first + e < job.count)
                folded = merge(folded, term<Kind>((double)x.at[e], (double)y.at[e], job));
    }
    folded = block_reduce(folded, merge);
    if (threadIdx.x == 0)
        job.partials[blockIdx.x] = folded;
}

template <Fold Kind> __global__ void fold_finish_kernel(Folding job, size_t partial_count) {
    Merge<Kind> merge;
    double folded = Merge<Kind>::START;
    for (size_t i = threadIdx.x; i < partial_count; i += blockDim.x)
        folded = merge(folded, job.partials[i]);
    folded = block_reduce(folded, merge);
    if (threadIdx.x == 0)
        *job.out = finish<Kind>(folded, job);
}

template <Fold Kind> void fold(const Folding &job, ddprt_dtype dtype, ddprt_stream *stream) {
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        size_t groups = divide_up(job.count, WIDE<T>);
        Grid grid = block_each(divide_up(groups, BLOCK), stream, whole_warps(groups));
        launch(fold_kernel<Kind, T>, grid, stream, job);
        launch(fold_finish_kernel<Kind>, {1, whole_warps(grid.blocks)}, stream, job, grid.blocks);
    });
}

void norm(const Folding &job, ddprt_dtype dtype, ddprt_stream *stream) {
    if (job.p == 0)
        return fold<Fold::Nonzero>(job, dtype, stream);
    if (job.p == 1)
        return fold<Fold::AbsoluteSum>(job, dtype, stream);
    if (job.p == 2)
        return fold<Fold::SquareSum>(job, dtype, stream);
    fold<Fold::AbsoluteGreatest>(job, dtype, stream);
    if (job.p <= DBL_MAX)
        fold<Fold::PowerSum>(job, dtype, stream);
}

} // namespace

void statistic(double *out, ddprt_statistic op, const void *x, const void *y, ddprt_dtype dtype, double p, size_t count,
               ddprt_stream *stream) {
    Folding job = {out,   scratch_of<double>(full_grid(stream), stream), x, y,
                   count, op == DDPRT_STAT_MEAN ? (double)count : 1,     p};
    if (!job.partials)
        return;
    switch (op) {
    case DDPRT_STAT_SUM:
    case DDPRT_STAT_MEAN: return fold<Fold::Sum>(job, dtype, stream);
    case DDPRT_STAT_MIN: return fold<Fold::Least>(job, dtype, stream);
    case DDPRT_STAT_MAX: return fold<Fold::Greatest>(job, dtype, stream);
    case DDPRT_STAT_DOT: return fold<Fold::Dot>(job, dtype, stream);
    case DDPRT_STAT_NORM: return norm(job, dtype, stream);
    }
}

} // namespace ddprt

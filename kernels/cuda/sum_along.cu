// Sums along one axis, in f64. With too few sums to fill the device, the axis is cut into segments first.
#include "access.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

constexpr int PER_THREAD = 8; // the fewest values that are worth a thread

struct Summing {
    ddprt_axis axis;
    int team;          // the threads that share a sum: a power of two
    Segments segments; // of the axis; the output is [segment][outer][inner]

    DDPRT_SHARED_CODE size_t sums() const {
        return axis.outer * axis.inner;
    }

    DDPRT_SHARED_CODE size_t blocks_per_segment() const {
        return divide_up(sums(), BLOCK / team);
    }
};

template <class Out, class In> __global__ void sum_along_kernel(Out *out, const In *x, Summing job, bool accumulate) {
    __shared__ double partials[BLOCK];
    // Neighbouring threads read neighbouring values: along the axis if it is the last, and otherwise across it.
    int teams = BLOCK / job.team, thread = threadIdx.x;
    bool last = job.axis.inner == 1;
    int member = last ? thread % job.team : thread / teams, team = last ? thread / job.team : thread % teams;
    size_t across = job.blocks_per_segment();

    for (size_t task = blockIdx.x; task < across * job.segments.count; task += gridDim.x) {
        size_t segment = task / across, index = task % across * teams + team;
        size_t begin = segment * job.segments.length, end = lesser(begin + job.segments.length, job.axis.length);
        double sum = 0;
        if (index < job.sums()) {
            const In *line = x + index / job.axis.inner * job.axis.length * job.axis.inner + index % job.axis.inner;
#pragma unroll 4
            for (size_t along = begin + member; along < end; along += job.team)
                sum += line[along * job.axis.inner];
        }
        for (int half = job.team / 2; half > 0; half /= 2) {
            if (member >= half && member < 2 * half)
                partials[thread] = sum;
            __syncthreads();
            if (member < half)
                sum += partials[thread + half * (last ? 1 : teams)];
        }
        if (member == 0 && index < job.sums()) {
            Out *total = out + segment * job.sums() + index;
            *total = (Out)(accumulate ? *total + sum : sum);
        }
        __syncthreads();
    }
}

int power_of_two_from(size_t wanted, int most) {
    int power = 1;
    while (power < most && (size_t)power < wanted)
        power *= 2;
    return power;
}

Summing uncut(ddprt_axis axis) {
    int largest_team = BLOCK / power_of_two_from(axis.inner, WARP);
    return {axis, power_of_two_from(axis.length / PER_THREAD, largest_team), {1, axis.length}};
}

template <class Out, class In> void run(Out *out, const In *x, Summing job, bool accumulate, ddprt_stream *stream) {
    Grid grid = block_each(job.blocks_per_segment() * job.segments.count, stream);
    launch(sum_along_kernel<Out, In>, grid, stream, out, x, job, accumulate);
}

} // namespace

void sum_along(float *out, const float *x, ddprt_axis axis, bool accumulate, ddprt_stream *stream) {
    Summing job = uncut(axis);
    size_t segments = lesser(full_grid(stream) / job.blocks_per_segment(), axis.length / (4 * PER_THREAD * job.team));
    if (segments <= 1)
        return run(out, x, job, accumulate, stream);
    job.segments = segments_of(axis.length, job.team, segments);
    double *partials = scratch_of<double>(job.segments.count * job.sums(), stream);
    if (!partials)
        return;
    run(partials, x, job, false, stream);
    run(out, partials, uncut({1, job.segments.count, job.sums()}), accumulate, stream);
}

} // namespace ddprt

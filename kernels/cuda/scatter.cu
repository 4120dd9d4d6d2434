// Scatter with no atomics on values, so that those for one position are applied in order. A line is the part of x at
// one outer and one inner index. The first way that fits is taken:
// - one value that is stored needs no order;
// - if each line gets few values, a thread handles a line;
// - positions that pick whole slices, or that must repeat many times over, are sorted, and a thread handles each run;
// - other positions are hashed into linked lists, and a thread applies each list. The order of a list depends on the
//   threads' timing, but it is applied in the order of the positions.
#include "block.cuh"
#include "cub.cuh"
#include "entries.cuh"

namespace ddprt {
namespace {

constexpr size_t MOST_UNSORTED = 32;
constexpr size_t MOST_REPEATS = 8;    // on average, for lists
constexpr size_t FEW_TARGETS = 16;    // whose long runs would each be left to one thread after a sort
constexpr unsigned LONGEST_LIST = 32; // that one thread applies
constexpr size_t NONE_BAD = SIZE_MAX;
// Positions are sorted in batches, which bounds the scratch memory and keeps CUB's counts under 2^31.
constexpr size_t BATCH_PER_MULTIPROCESSOR = 1 << 16;

struct Scatter {
    ddprt_lookup lookup;
    bool add;
    size_t count;      // of positions
    size_t *first_bad; // for each block of the check, the index of the first bad position that it saw
    size_t checks;
    ddprt_fault *fault;

    DDPRT_DEVICE int64_t position(size_t entry) const {
        return ddprt_load_integer(lookup.positions, lookup.dtype, entry);
    }

    DDPRT_DEVICE size_t value_index(size_t entry) const {
        return lookup.one_value ? 0 : entry;
    }

    // The offset in x of value [outer][pick][inner].
    DDPRT_DEVICE size_t target_of(size_t entry) const {
        size_t inner = lookup.axis.inner, slice = entry / inner;
        size_t along = position(lookup.shared ? slice % lookup.picked : entry);
        return (slice / lookup.picked * lookup.axis.length + along) * inner + entry % inner;
    }

    DDPRT_SHARED_CODE size_t values() const {
        return lookup.axis.outer * lookup.picked * lookup.axis.inner;
    }

    // The offset of a line in an array that has `length` along the axis.
    DDPRT_DEVICE size_t start_of(size_t line, size_t length) const {
        return line / lookup.axis.inner * length * lookup.axis.inner + line % lookup.axis.inner;
    }
};

// It clears some memory for the next kernel too.
__global__ void scatter_check_kernel(Scatter job, unsigned *cleared, size_t cleared_count) {
    for (size_t i = thread_index(); i < cleared_count; i += thread_count())
        cleared[i] = 0;
    size_t bad = NONE_BAD;
    for (size_t i = thread_index(); i < job.count; i += thread_count())
        if ((uint64_t)job.position(i) >= job.lookup.axis.length)
            bad = lesser(bad, i);
    bad = block_reduce(bad, Least());
    if (threadIdx.x == 0)
        job.first_bad[blockIdx.x] = bad;
}

// One bad position leaves all of x as it was.
DDPRT_DEVICE bool positions_fit(const Scatter &job) {
    size_t bad = NONE_BAD;
    for (size_t i = threadIdx.x; i < job.checks; i += blockDim.x)
        bad = lesser(bad, job.first_bad[i]);
    if (!__syncthreads_or(bad != NONE_BAD))
        return true;
    bad = block_reduce(bad, Least());
    if (thread_index() == 0)
        note_fault(job.fault, DDPRT_FAULT_POSITION, job.position(bad), (int64_t)job.lookup.axis.length);
    return false;
}

template <class T> DDPRT_DEVICE T plus(T a, T b) {
    if constexpr (std::is_same_v<T, float>)
        return ddprt_binary_float(DDPRT_ADD, a, b, 1);
    else
        return (T)ddprt_binary_integer(DDPRT_ADD, a, b, 1);
}

template <class T> DDPRT_DEVICE T applied(T old, T value, const Scatter &job) {
    return job.add ? plus(old, value) : value;
}

template <class T> __global__ void scatter_one_kernel(T *x, const T *value, Scatter job) {
    if (!positions_fit(job))
        return;
    for (size_t entry = thread_index(); entry < job.values(); entry += thread_count())
        x[job.target_of(entry)] = *value;
}

template <class T> __global__ void scatter_lines_kernel(T *x, const T *values, Scatter job) {
    if (!positions_fit(job))
        return;
    ddprt_axis axis = job.lookup.axis;
    for (size_t line = thread_index(); line < axis.outer * axis.inner; line += thread_count()) {
        T *targets = x + job.start_of(line, axis.length);
        size_t entry = job.start_of(line, job.lookup.picked);
        for (size_t pick = 0; pick < job.lookup.picked; pick++, entry += axis.inner) {
            T &target = targets[job.position(job.lookup.shared ? pick : entry) * axis.inner];
            target = applied(target, values[job.value_index(entry)], job);
        }
    }
}

// A link is an entry plus 1, and 0 ends a list.
struct Lists {
    unsigned *heads, *lengths; // for each slot
    unsigned *has_long;
    unsigned *links; // for each entry
    int bits;        // of a slot

    DDPRT_DEVICE size_t slot_of(size_t target) const {
        return target * 0x9E3779B97F4A7C15ULL >> (64 - bits);
    }
};

__global__ void scatter_link_kernel(Lists lists, Scatter job) {
    for (size_t entry = thread_index(); entry < job.values(); entry += thread_count()) {
        size_t slot = lists.slot_of(job.target_of(entry));
        lists.links[entry] = atomicExch(&lists.heads[slot], (unsigned)entry + 1);
        if (atomicAdd(&lists.lengths[slot], 1U) == LONGEST_LIST)
            atomicExch(lists.has_long, 1U);
    }
}

template <class T> DDPRT_DEVICE void apply_short_lists(T *x, const T *values, const Lists &lists, const Scatter &job) {
    for (size_t slot = thread_index(); slot < (size_t)1 << lists.bits; slot += thread_count())
        for (unsigned left = lists.lengths[slot], done = 0; left > 0 && left <= LONGEST_LIST; left--) {
            unsigned next = UINT32_MAX;
            for (unsigned link = lists.heads[slot]; link; link = lists.links[link - 1])
                next = link > done ? lesser(next, link) : next;
            T &target = x[job.target_of(next - 1)];
            target = applied(target, values[job.value_index(next - 1)], job);
            done = next;
        }
}

// Each block that has a long list reads all the positions in order, a thread for each. Of the threads that hold one
// of its targets, the first applies all their values.
template <class T> DDPRT_DEVICE void apply_long_lists(T *x, const T *values, const Lists &lists, const Scatter &job) {
    __shared__ size_t targets[BLOCK];
    __shared__ T held[BLOCK];
    bool has_long = false;
    for (size_t slot = blockIdx.x + (size_t)threadIdx.x * gridDim.x; slot < (size_t)1 << lists.bits;
         slot += thread_count())
        has_long |= lists.lengths[slot] > LONGEST_LIST;
    if (!__syncthreads_or(has_long))
        return;
    for (size_t first = 0; first < job.values(); first += BLOCK) {
        size_t entry = first + threadIdx.x, target = entry < job.values() ? job.target_of(entry) : 0;
        size_t slot = lists.slot_of(target);
        bool is_ours = entry < job.values() && slot % gridDim.x == blockIdx.x && lists.lengths[slot] > LONGEST_LIST;
        if (!__syncthreads_or(is_ours))
            continue;
        targets[threadIdx.x] = is_ours ? target : SIZE_MAX;
        held[threadIdx.x] = is_ours ? values[job.value_index(entry)] : T();
        __syncthreads();
        for (unsigned earlier = 0; is_ours && earlier < threadIdx.x; earlier++)
            is_ours = targets[earlier] != target;
        if (!is_ours)
            continue;
        T result = x[target];
        for (unsigned later = threadIdx.x; later < BLOCK; later++)
            result = targets[later] == target ? applied(result, held[later], job) : result;
        x[target] = result;
    }
}

template <class T> __global__ void scatter_lists_kernel(T *x, const T *values, Lists lists, Scatter job) {
    if (!positions_fit(job))
        return;
    apply_short_lists(x, values, lists, job);
    if (*lists.has_long)
        apply_long_lists(x, values, lists, job);
}

// The positions from `first` on. A pair's value counts from there.
struct Batch {
    Pairs pairs;
    size_t first, count;
};

// Positions that are not shared become offsets in x, so that x and the values are then one line each.
DDPRT_SHARED_CODE ddprt_axis sorted_axis(const ddprt_lookup &lookup) {
    ddprt_axis axis = lookup.axis;
    return lookup.shared ? axis : ddprt_axis{1, axis.outer * axis.length * axis.inner, 1};
}

__global__ void scatter_keys_kernel(Batch batch, Scatter job) {
    for (size_t i = thread_index(); i < batch.count; i += thread_count()) {
        batch.pairs.values[i] = (uint32_t)i;
        batch.pairs.keys[i] = job.lookup.shared ? job.position(batch.first + i) : job.target_of(batch.first + i);
    }
}

// The end of the run of equal keys that starts at `first`. With the end known, a long run's loads can overlap.
DDPRT_DEVICE size_t end_of_run(const uint64_t *keys, size_t count, size_t first) {
    auto in_run = [&, key = keys[first]](size_t i) { return i < count && keys[i] == key; };
    size_t last = first, step = 1;
    for (; in_run(last + step); step *= 2)
        last += step;
    for (step /= 2; step > 0; step /= 2)
        if (in_run(last + step))
            last += step;
    return last + 1;
}

// A task is [outer][sorted position][inner]. The first task of each run of equal keys applies the whole run.
template <class T> __global__ void scatter_runs_kernel(T *x, const T *values, Batch batch, Scatter job) {
    if (!positions_fit(job))
        return;
    ddprt_axis axis = sorted_axis(job.lookup);
    const uint64_t *keys = batch.pairs.keys;
    for (size_t task = thread_index(); task < axis.outer * batch.count * axis.inner; task += thread_count()) {
        size_t inner = task % axis.inner, first = task / axis.inner % batch.count;
        if (first > 0 && keys[first - 1] == keys[first])
            continue;
        size_t outer = task / axis.inner / batch.count, end = end_of_run(keys, batch.count, first);
        size_t start = (outer * job.count + batch.first) * axis.inner + inner;
        auto value_of = [&](size_t i) { return values[job.value_index(start + batch.pairs.values[i] * axis.inner)]; };
        T &target = x[(outer * axis.length + keys[first]) * axis.inner + inner];
        T result = job.add ? target : value_of(end - 1);
        if (job.add) {
#pragma unroll 4
            for (size_t i = first; i < end; i++)
                result = plus(result, value_of(i));
        }
        target = result;
    }
}

void scatter_directly(void *x, const void *values, ddprt_dtype dtype, Scatter job, ddprt_stream *stream) {
    job.first_bad = scratch_of<size_t>(job.checks, stream);
    if (!job.first_bad)
        return;
    launch(scatter_check_kernel, {job.checks}, stream, job, nullptr, 0);
    bool is_one = job.lookup.one_value && !job.add;
    Grid grid = one_wave(is_one ? job.values() : job.lookup.axis.outer * job.lookup.axis.inner, stream);
    with_arithmetic_type(dtype, [&](auto type) {
        using T = decltype(type);
        launch(is_one ? scatter_one_kernel<T> : scatter_lines_kernel<T>, grid, stream, x, values, job);
    });
}

void scatter_listed(void *x, const void *values, ddprt_dtype dtype, Scatter job, ddprt_stream *stream) {
    int bits = 64 - __builtin_clzll(job.values() - 1);
    size_t slots = (size_t)1 << bits;
    job.first_bad = scratch_of<size_t>(job.checks + slots + job.values() / 2 + 1, stream);
    if (!job.first_bad)
        return;
    unsigned *heads = (unsigned *)(job.first_bad + job.checks);
    Lists lists = {heads, heads + slots, heads + 2 * slots, heads + 2 * slots + 1, bits};
    Grid grid = one_wave(job.values(), stream);
    launch(scatter_check_kernel, {job.checks}, stream, job, heads, 2 * slots + 1);
    launch(scatter_link_kernel, grid, stream, lists, job);
    with_arithmetic_type(
        dtype, [&](auto type) { launch(scatter_lists_kernel<decltype(type)>, grid, stream, x, values, lists, job); });
}

void scatter_sorted(void *x, const void *values, ddprt_dtype dtype, Scatter job, ddprt_stream *stream) {
    ddprt_axis axis = sorted_axis(job.lookup);
    int key_bits = 64 - __builtin_clzll(greater<size_t>(axis.length, 2) - 1);
    size_t most = lesser(job.count, queue_of(stream)->multiprocessors * BATCH_PER_MULTIPROCESSOR);
    Temporary temporary = {};
    for (size_t count : {most, (job.count - 1) % most + 1})
        sort_pairs({}, {}, count, key_bits, temporary, stream);
    // Scratch holds two arrays of keys, two of values, the check's results and CUB's storage.
    size_t padded = round_up(most, 64);
    uint64_t *keys = scratch_of<uint64_t>(3 * padded + job.checks + divide_up(temporary.nbytes, sizeof *keys), stream);
    if (!keys)
        return;
    Pairs unsorted = {keys, (uint32_t *)(keys + 2 * padded)}, spare = {keys + padded, unsorted.values + padded};
    job.first_bad = keys + 3 * padded;
    temporary.data = job.first_bad + job.checks;

    launch(scatter_check_kernel, {job.checks}, stream, job, nullptr, 0);
    for (size_t first = 0; first < job.count; first += most) {
        Batch batch = {unsorted, first, lesser(most, job.count - first)};
        launch(scatter_keys_kernel, one_wave(batch.count, stream), stream, batch, job);
        batch.pairs = sort_pairs(unsorted, spare, batch.count, key_bits, temporary, stream);
        Grid grid = one_wave(axis.outer * batch.count * axis.inner, stream);
        with_arithmetic_type(dtype, [&](auto type) {
            launch(scatter_runs_kernel<decltype(type)>, grid, stream, x, values, batch, job);
        });
    }
}

} // namespace

void scatter(void *x, const void *values, ddprt_dtype dtype, bool add, const ddprt_lookup *lookup,
             ddprt_stream *stream) {
    size_t count = lookup->picked * (lookup->shared ? 1 : lookup->axis.outer * lookup->axis.inner);
    Scatter job = {*lookup, add, count, nullptr, one_wave(count, stream).blocks, stream->fault};
    if (lookup->picked <= MOST_UNSORTED || (lookup->one_value && !add))
        return scatter_directly(x, values, dtype, job, stream);
    ddprt_axis axis = lookup->axis;
    bool repeats = lookup->picked > MOST_REPEATS * axis.length && axis.outer * axis.length * axis.inner > FEW_TARGETS;
    bool sorts = job.values() > count || count > INT32_MAX || repeats;
    (sorts ? scatter_sorted : scatter_listed)(x, values, dtype, job, stream);
}

} // namespace ddprt

// Top-k by radix select. Histograms of one digit after another find the k-th largest key; then one pass in order of
// position keeps the keys above it and the first of those equal to it. Counting is the only use of atomics.
// A long row is read twice: the second pass copies out the few values that the first digit leaves in question.
#include "block.cuh"
#include "entries.cuh"
#include "tiling/entries.cuh"

namespace ddprt {
namespace {

constexpr int KEY_BITS = 32;
constexpr int PER_THREAD = 4;
constexpr int STEP = PER_THREAD * BLOCK;

constexpr int SHORT_ROW = 16;
constexpr int SHORT_DIGIT = 8; // bits, where a block has a row to itself
constexpr int LONG_DIGIT = 11; // where blocks share a row, and each digit costs a launch
constexpr int LONG_BINS = 1 << LONG_DIGIT;
constexpr int LONG_PASSES = (KEY_BITS + LONG_DIGIT - 1) / LONG_DIGIT;
constexpr size_t SHORTEST_SEGMENT = 8 * STEP;
constexpr size_t VALUES_PER_CANDIDATE = 8; // a segment with more candidates is read again in their place

// A row is a tile, in row-major order.
struct Selection {
    float *values;
    int32_t *positions;
    const float *x;
    size_t rows, length, k;
    bool by_magnitude;
    ddprt_tiling tiling;
    float *cleared = nullptr; // x, if it is one row whose selected values become zeros

    DDPRT_DEVICE const float *start_of(size_t row) const {
        return x + ddprt_tile_start(tiling, row);
    }

    // A thread's values from `first` on, with zeros from `end` on.
    DDPRT_DEVICE Values<float, PER_THREAD> read(const float *start, size_t first, size_t end) const {
        Values<float, PER_THREAD> loaded = {};
        if (first >= end)
            return loaded;
        if (tiling.height == 1 || tiling.width % PER_THREAD == 0)
            return load_before<PER_THREAD>(start + ddprt_tile_offset(tiling, first), 0, end - first);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (first + e < end)
                loaded.at[e] = start[ddprt_tile_offset(tiling, first + e)];
        return loaded;
    }
};

// The leading `known` bits of the k-th largest key, and how many of the keys that start with them are wanted.
struct Threshold {
    uint32_t prefix, wanted;
    int known;

    DDPRT_DEVICE int next_digit_bits(int most) const {
        return lesser(most, KEY_BITS - known);
    }
};

// Positions are i32, so the counts of a row's keys above and at the threshold fit in the halves of one word.
constexpr uint64_t ONE_ABOVE = (uint64_t)1 << 32, ONE_EQUAL = 1;

DDPRT_DEVICE uint64_t tally_of(uint32_t key, const Threshold &threshold) {
    return key > threshold.prefix ? ONE_ABOVE : key == threshold.prefix ? ONE_EQUAL : 0;
}

// A stretch of a row, or the candidates that were copied out of one.
struct Piece {
    size_t row, begin, end;
    const float *candidates = nullptr;
    const int32_t *positions = nullptr;

    DDPRT_DEVICE Values<float, PER_THREAD> read(const Selection &job, const float *start, size_t first) const {
        return candidates ? load_before<PER_THREAD>(candidates, first, end) : job.read(start, first, end);
    }
};

template <class Visit> DDPRT_DEVICE void for_each_key(const Selection &job, Piece piece, Visit visit) {
    const float *x = job.start_of(piece.row);
    for (size_t first = piece.begin + threadIdx.x * PER_THREAD; first < piece.end; first += blockDim.x * PER_THREAD) {
        Values<float, PER_THREAD> values = piece.read(job, x, first);
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++)
            if (first + e < piece.end)
                visit(ddprt_rank_key(values.at[e], job.by_magnitude));
    }
}

// Counts the next digit of the keys that are still in question, of those that walk(count) gives to `count`. `bins` is
// shared memory.
template <class Walk> DDPRT_DEVICE void count_digits(uint32_t *bins, int bits, Threshold threshold, Walk walk) {
    for (int bin = threadIdx.x; bin < 1 << bits; bin += blockDim.x)
        bins[bin] = 0;
    __syncthreads();
    int shift = KEY_BITS - threshold.known - bits;
    walk([&](uint32_t key) {
        if (key >> shift >> bits == threshold.prefix)
            atomicAdd(&bins[key >> shift & ((1U << bits) - 1)], 1U);
    });
    __syncthreads();
}

// Adds to the threshold the digit at which the counts, from the top, reach the number wanted.
DDPRT_DEVICE Threshold refine(Threshold threshold, const uint32_t *bins, int bits) {
    __shared__ uint32_t found[2];
    int each = (int)divide_up(1 << bits, blockDim.x);
    int top = (1 << bits) - 1 - (int)threadIdx.x * each, bottom = greater(0, top - each + 1);
    uint32_t mine = 0;
    for (int bin = top; bin >= bottom; bin--)
        mine += bins[bin];
    uint32_t above = block_scan(mine).before;
    if (above < threshold.wanted && threshold.wanted <= above + mine) {
        int bin = top;
        while (above + bins[bin] < threshold.wanted)
            above += bins[bin--];
        found[0] = bin;
        found[1] = threshold.wanted - above;
    }
    __syncthreads();
    return {threshold.prefix << bits | found[0], found[1], threshold.known + bits};
}

// `earlier` is the tally of the row before this piece.
DDPRT_DEVICE void keep_selected(const Selection &job, Piece piece, Threshold threshold, uint64_t earlier) {
    const float *x = job.start_of(piece.row);
    for (size_t start = piece.begin; start < piece.end; start += blockDim.x * PER_THREAD) {
        size_t first = start + threadIdx.x * PER_THREAD;
        Values<float, PER_THREAD> values = piece.read(job, x, first);
        uint64_t tallies[PER_THREAD], mine = 0;
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++) {
            tallies[e] =
                first + e < piece.end ? tally_of(ddprt_rank_key(values.at[e], job.by_magnitude), threshold) : 0;
            mine += tallies[e];
        }
        Scan<uint64_t> scan = block_scan(mine);
        uint64_t before = earlier + scan.before;
        earlier += scan.total;
#pragma unroll
        for (int e = 0; e < PER_THREAD; e++) {
            uint32_t above = (uint32_t)(before / ONE_ABOVE), equal = (uint32_t)before;
            if (tallies[e] == ONE_ABOVE || (tallies[e] == ONE_EQUAL && equal < threshold.wanted)) {
                size_t slot = piece.row * job.k + above + lesser(equal, threshold.wanted);
                int32_t position = piece.positions ? piece.positions[first + e] : (int32_t)(first + e);
                job.values[slot] = values.at[e];
                job.positions[slot] = position;
                if (job.cleared)
                    job.cleared[position] = 0;
            }
            before += tallies[e];
        }
    }
}

__global__ void topk_rows_kernel(Selection job) {
    __shared__ uint32_t bins[1 << SHORT_DIGIT];
    for (size_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        Piece piece = {row, 0, job.length};
        Threshold threshold = {0, (uint32_t)job.k, 0};
        while (threshold.known < KEY_BITS) {
            count_digits(bins, SHORT_DIGIT, threshold, [&](auto count) { for_each_key(job, piece, count); });
            threshold = refine(threshold, bins, SHORT_DIGIT);
        }
        keep_selected(job, piece, threshold, 0);
    }
}

// Each thread has a row, and counts the keys that beat each of its own.
__global__ void topk_short_kernel(Selection job) {
    for (size_t row = thread_index(); row < job.rows; row += thread_count()) {
        const float *x = job.start_of(row);
        float values[SHORT_ROW];
#pragma unroll
        for (int i = 0; i < SHORT_ROW; i++)
            values[i] = i < (int)job.length ? x[ddprt_tile_offset(job.tiling, i)] : 0;
        size_t slot = row * job.k;
#pragma unroll
        for (int i = 0; i < SHORT_ROW; i++) {
            int key = ddprt_signed_key(values[i], job.by_magnitude), better = 0;
#pragma unroll
            for (int other = 0; other < SHORT_ROW; other++)
                better +=
                    other < (int)job.length && ddprt_signed_key(values[other], job.by_magnitude) >= key + (other >= i);
            if (i < (int)job.length && better < (int)job.k) {
                job.values[slot] = values[i];
                job.positions[slot++] = i;
            }
        }
    }
}

// Long rows: a block has one segment of one row.
struct Sharing {
    Segments segments;
    size_t room;                   // for each block's candidates
    float *candidates;             // [block][room]
    int32_t *positions;            // of the candidates
    uint32_t *histograms;          // [row][pass][bin]
    uint64_t *tallies, *survivors; // [block]; the second counts the candidates, whether or not they had room
};

DDPRT_DEVICE Piece segment_of_block(const Selection &job, Segments segments) {
    size_t begin = blockIdx.x % segments.count * segments.length;
    return {blockIdx.x / segments.count, begin, lesser(begin + segments.length, job.length)};
}

DDPRT_DEVICE Piece candidates_of_block(const Selection &job, const Sharing &sharing) {
    Piece segment = segment_of_block(job, sharing.segments);
    size_t count = sharing.survivors[blockIdx.x], first = blockIdx.x * sharing.room;
    if (count > sharing.room)
        return segment;
    return {segment.row, 0, count, sharing.candidates + first, sharing.positions + first};
}

// Every block works this out for itself, which is cheaper than a launch to do it once.
DDPRT_DEVICE Threshold threshold_after(int passes, const Selection &job, const Sharing &sharing, size_t row) {
    Threshold threshold = {0, (uint32_t)job.k, 0};
    for (int pass = 0; pass < passes; pass++)
        threshold = refine(threshold, sharing.histograms + (row * LONG_PASSES + pass) * LONG_BINS,
                           threshold.next_digit_bits(LONG_DIGIT));
    return threshold;
}

__global__ void topk_clear_kernel(uint32_t *histograms, size_t count) {
    for (size_t i = thread_index(); i < count; i += thread_count())
        histograms[i] = 0;
}

// Adds the block's counts of a digit to its row's. walk(threshold, count) gives the block's keys to `count`.
template <class Walk>
DDPRT_DEVICE void add_histogram(int pass, const Selection &job, const Sharing &sharing, Walk walk) {
    __shared__ uint32_t bins[LONG_BINS];
    size_t row = blockIdx.x / sharing.segments.count;
    Threshold threshold = threshold_after(pass, job, sharing, row);
    int bits = threshold.next_digit_bits(LONG_DIGIT);
    count_digits(bins, bits, threshold, [&](auto count) { walk(threshold, count); });
    uint32_t *histogram = sharing.histograms + (row * LONG_PASSES + pass) * LONG_BINS;
    for (int bin = threadIdx.x; bin < 1 << bits; bin += BLOCK)
        if (bins[bin] > 0)
            atomicAdd(&histogram[bin], bins[bin]);
}

// With `left` and `right`, the row is their sum, which this stores in `job.cleared`.
__global__ void topk_first_digit_kernel(Selection job, Sharing sharing, const float *left, const float *right) {
    Piece piece = segment_of_block(job, sharing.segments);
    add_histogram(0, job, sharing, [&](Threshold, auto count) {
        if (!left)
            return for_each_key(job, piece, count);
        for (size_t first = piece.begin + threadIdx.x * PER_THREAD; first < piece.end; first += STEP) {
            Values<float, PER_THREAD> sums = load_before<PER_THREAD>(left, first, piece.end);
            Values<float, PER_THREAD> others = load_before<PER_THREAD>(right, first, piece.end);
#pragma unroll
            for (int e = 0; e < PER_THREAD; e++) {
                sums.at[e] += others.at[e];
                if (first + e < piece.end)
                    count(ddprt_rank_key(sums.at[e], job.by_magnitude));
            }
            store_before(job.cleared, first, piece.end, sums);
        }
    });
}

// The candidates are the values whose first digit is at least the threshold's. They stay in order.
__global__ void topk_second_digit_kernel(Selection job, Sharing sharing) {
    Piece piece = segment_of_block(job, sharing.segments);
    const float *x = job.start_of(piece.row);
    uint32_t survivors = 0;
    add_histogram(1, job, sharing, [&](Threshold threshold, auto count) {
        Values<float, PER_THREAD> next = job.read(x, piece.begin + threadIdx.x * PER_THREAD, piece.end);
        for (size_t start = piece.begin; start < piece.end; start += STEP) {
            size_t first = start + threadIdx.x * PER_THREAD;
            Values<float, PER_THREAD> values = next;
            next = job.read(x, first + STEP, piece.end); // in flight during the scan
            uint32_t surviving = 0;
#pragma unroll
            for (int e = 0; e < PER_THREAD; e++) {
                uint32_t key = ddprt_rank_key(values.at[e], job.by_magnitude);
                if (first + e < piece.end && key >> (KEY_BITS - LONG_DIGIT) >= threshold.prefix) {
                    surviving |= 1U << e;
                    count(key);
                }
            }
            Scan<uint32_t> scan = block_scan((uint32_t)__popc(surviving));
            size_t slot = blockIdx.x * sharing.room + survivors + scan.before;
            survivors += scan.total;
#pragma unroll
            for (int e = 0; e < PER_THREAD; e++)
                if (surviving >> e & 1 && survivors <= sharing.room) {
                    sharing.candidates[slot] = values.at[e];
                    sharing.positions[slot++] = (int32_t)(first + e);
                }
        }
    });
    if (threadIdx.x == 0)
        sharing.survivors[blockIdx.x] = survivors;
}

__global__ void topk_last_digit_kernel(Selection job, Sharing sharing) {
    static_assert(LONG_PASSES == 3);
    Piece piece = candidates_of_block(job, sharing);
    add_histogram(2, job, sharing, [&](Threshold, auto count) { for_each_key(job, piece, count); });
}

__global__ void topk_tally_kernel(Selection job, Sharing sharing) {
    Piece piece = candidates_of_block(job, sharing);
    Threshold threshold = threshold_after(LONG_PASSES, job, sharing, piece.row);
    uint64_t tally = 0;
    for_each_key(job, piece, [&](uint32_t key) { tally += tally_of(key, threshold); });
    tally = block_reduce(tally);
    if (threadIdx.x == 0)
        sharing.tallies[blockIdx.x] = tally;
}

__global__ void topk_keep_kernel(Selection job, Sharing sharing) {
    Piece piece = candidates_of_block(job, sharing);
    Threshold threshold = threshold_after(LONG_PASSES, job, sharing, piece.row);
    size_t segment = blockIdx.x % sharing.segments.count;
    keep_selected(job, piece, threshold, block_sum_of(sharing.tallies + (blockIdx.x - segment), segment));
}

Segments segments_for(size_t rows, size_t length, ddprt_stream *stream) {
    return segments_of(length, STEP, lesser(length / SHORTEST_SEGMENT, full_grid(stream) / rows));
}

void select_in_long_rows(const Selection &job, Segments segments, const float *left, const float *right,
                         ddprt_stream *stream) {
    Grid grid = {job.rows * segments.count};
    size_t room = segments.length / VALUES_PER_CANDIDATE, bins = job.rows * LONG_PASSES * LONG_BINS;
    float *candidates = scratch_of<float>(grid.blocks * (2 * room + 4) + bins, stream);
    if (!candidates)
        return;
    int32_t *positions = (int32_t *)(candidates + grid.blocks * room);
    uint32_t *histograms = (uint32_t *)(positions + grid.blocks * room);
    uint64_t *tallies = (uint64_t *)(histograms + bins);
    Sharing sharing = {segments, room, candidates, positions, histograms, tallies, tallies + grid.blocks};
    launch(topk_clear_kernel, thread_each(bins, stream), stream, histograms, bins);
    launch(topk_first_digit_kernel, grid, stream, job, sharing, left, right);
    launch(topk_second_digit_kernel, grid, stream, job, sharing);
    launch(topk_last_digit_kernel, grid, stream, job, sharing);
    launch(topk_tally_kernel, grid, stream, job, sharing);
    launch(topk_keep_kernel, grid, stream, job, sharing);
}

} // namespace

bool take_topk_of_sum(float *values, int32_t *positions, float *rest, const float *left, const float *right,
                      size_t count, size_t k, ddprt_stream *stream) {
    Segments segments = segments_for(1, count, stream);
    if (segments.count > 1)
        select_in_long_rows({values, positions, rest, 1, count, k, true, {1, 1, 1, count}, rest}, segments, left, right,
                            stream);
    return segments.count > 1;
}

void topk(float *values, int32_t *positions, const float *x, size_t rows, size_t length, size_t k, bool by_magnitude,
          ddprt_stream *stream) {
    topk_tiles(values, positions, x, {1, 1, rows, length}, k, by_magnitude, stream);
}

void topk_tiles(float *values, int32_t *positions, const float *x, ddprt_tiling tiling, size_t k, bool by_magnitude,
                ddprt_stream *stream) {
    size_t rows = ddprt_tile_count(tiling), length = ddprt_tile_size(tiling);
    Selection job = {values, positions, x, rows, length, k, by_magnitude, tiling};
    if (length <= SHORT_ROW)
        return launch(topk_short_kernel, thread_each(rows, stream), stream, job);
    Segments segments = segments_for(rows, length, stream);
    if (segments.count == 1)
        return launch(topk_rows_kernel, block_each(rows, stream, whole_warps(length / (2 * PER_THREAD))), stream, job);
    select_in_long_rows(job, segments, nullptr, nullptr, stream);
}

} // namespace ddprt

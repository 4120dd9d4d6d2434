// What a thread does for each instruction of a fused program. The interpreting kernel runs this with instructions from
// its parameters. A generated kernel runs it with constants, so that the compiler keeps only the arithmetic. NVRTC
// reads this file, so it includes nothing of CUDA's or of C++'s.
#pragma once

#include "code_kernels.h"
#include "fused.h"

#define DDPRT_FUSED __device__ __forceinline__

namespace ddprt {
namespace fusion {

constexpr int LANES = 32, WIDE = 4;
constexpr unsigned EVERY_LANE = 0xffffffffU;

// A float is held as its bits, and an integer as an int64_t.
using Value = uint64_t;

template <int Opcode, int Variant, int Dtype, int From, int Result, int X, int Y, int Mask, int Argument> struct Fixed {
    static constexpr int opcode = Opcode, variant = Variant, dtype = Dtype, from = From;
    static constexpr int result = Result, x = X, y = Y, mask = Mask, argument = Argument;
};

DDPRT_FUSED float real(Value value) {
    return ddprt_float_of((uint32_t)value);
}

DDPRT_FUSED Value wrapped(int64_t whole, int dtype) {
    return dtype == DDPRT_U8 ? (uint8_t)whole : dtype == DDPRT_I32 ? (int32_t)whole : whole;
}

DDPRT_FUSED double number_of(Value value, int dtype) {
    switch (dtype) {
    case DDPRT_F32: return real(value);
    case DDPRT_F16: return ddprt_from_f16((uint16_t)value);
    case DDPRT_BF16: return ddprt_from_bf16((uint16_t)value);
    case DDPRT_I64: return (double)(int64_t)value;
    default: return (int32_t)value;
    }
}

template <class T> DDPRT_FUSED Value stored_as(double number, ddprt_dtype dtype) {
    T stored;
    ddprt_store_number(&stored, dtype, 0, number);
    return (Value)stored;
}

DDPRT_FUSED Value converted(Value value, int from, int to) {
    if (from == to)
        return value;
    if (from == DDPRT_U8 && to == DDPRT_F32) // most GPUs are slow at f64, and this spares masks and bits the detour
        return ddprt_bits_of((float)(uint32_t)value);
    double number = number_of(value, from);
    switch (to) {
    case DDPRT_F32: return ddprt_bits_of((float)number);
    case DDPRT_F16: return ddprt_to_f16((float)number);
    case DDPRT_BF16: return ddprt_to_bf16((float)number);
    case DDPRT_I32: return stored_as<int32_t>(number, DDPRT_I32);
    case DDPRT_I64: return stored_as<int64_t>(number, DDPRT_I64);
    default: return stored_as<uint8_t>(number, DDPRT_U8);
    }
}

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Group { T at[N]; };

template <class T, int N> DDPRT_FUSED void load_as(Value (&values)[N], const void *array, size_t first) {
    Group<T, N> group = *(const Group<T, N> *)((const T *)array + first);
#pragma unroll
    for (int e = 0; e < N; e++)
        values[e] = (Value)group.at[e];
}

template <int N> DDPRT_FUSED void load(Value (&values)[N], const void *array, int dtype, size_t first) {
    switch (dtype) {
    case DDPRT_F32: return load_as<uint32_t>(values, array, first);
    case DDPRT_I32: return load_as<int32_t>(values, array, first);
    case DDPRT_I64: return load_as<int64_t>(values, array, first);
    case DDPRT_U8: return load_as<uint8_t>(values, array, first);
    default: return load_as<uint16_t>(values, array, first);
    }
}

DDPRT_FUSED Value load_one(const void *array, int dtype, size_t index) {
    Value one[1];
    load(one, array, dtype, index);
    return one[0];
}

template <class T, int N> DDPRT_FUSED void store_as(void *array, size_t first, const Value (&values)[N]) {
    Group<T, N> group;
#pragma unroll
    for (int e = 0; e < N; e++)
        group.at[e] = (T)values[e];
    *(Group<T, N> *)((T *)array + first) = group;
}

template <int N> DDPRT_FUSED void store(void *array, int dtype, size_t first, const Value (&values)[N]) {
    switch (ddprt_element_nbytes((ddprt_dtype)dtype)) {
    case 1: return store_as<uint8_t>(array, first, values);
    case 2: return store_as<uint16_t>(array, first, values);
    case 4: return store_as<uint32_t>(array, first, values);
    default: return store_as<uint64_t>(array, first, values);
    }
}

// Eight values fill `bits` bytes. The lanes that hold them hand them to the first, which writes the bytes.
template <int N>
DDPRT_FUSED void pack(uint8_t *packed, int bits, size_t first, size_t count, const Value (&values)[N]) {
    unsigned long long four = 0;
#pragma unroll
    for (int e = 0; e < N; e++)
        four |= (first < count ? values[e] & ((1U << bits) - 1) : 0) << (e * bits);
#pragma unroll
    for (int held = N; held < 4; held *= 2)
        four |= __shfl_xor_sync(EVERY_LANE, four, held / N) << (held * bits);
    unsigned long long next = __shfl_xor_sync(EVERY_LANE, four, 4 / N);
    unsigned long long low = bits < 16 ? four | next << (4 * bits) : four, high = next >> (64 - 4 * bits);
    size_t nbytes = ddprt_packed_nbytes(count, bits), start = first / 8 * bits;
    for (int byte = 0; first % 8 == 0 && byte < bits; byte++)
        if (N > 1 || start + byte < nbytes)
            packed[start + byte] = (uint8_t)(byte < 8 ? low >> (8 * byte) : high >> (8 * byte - 64));
}

// The value of element `index`, for an instruction that makes one and is no plain load.
template <class Op>
DDPRT_FUSED Value compute(const Op &op, const ddprt_argument *given, size_t index, Value x, Value y, Value mask) {
    bool is_real = op.dtype == DDPRT_F32;
    switch (op.opcode) {
    case DDPRT_OP_NUMBER: return is_real ? ddprt_bits_of(given->real) : (Value)given->whole;
    case DDPRT_OP_LOAD_ONE: return converted(load_one(given->address, op.from, 0), op.from, op.dtype);
    case DDPRT_OP_LOAD_REPEATED:
        return load_one(given->address, op.dtype, index / (size_t)given[1].whole % (size_t)given[2].whole);
    case DDPRT_OP_UNPACK: return ddprt_bits_at((const unsigned char *)given->address, op.variant, index);
    case DDPRT_OP_RANDOM:
        return ddprt_bits_of(ddprt_random_value((ddprt_distribution)op.variant, given[0].real, given[1].real,
                                                given[2].whole, given[3].whole, index));
    case DDPRT_OP_CONVERT: return converted(x, op.from, op.dtype);
    case DDPRT_OP_UNARY:
        return is_real ? ddprt_bits_of(ddprt_unary_float((ddprt_unary)op.variant, real(x)))
                       : wrapped(ddprt_unary_integer((ddprt_unary)op.variant, (int64_t)x), op.dtype);
    case DDPRT_OP_BINARY:
        return is_real ? ddprt_bits_of(ddprt_binary_float((ddprt_binary)op.variant, real(x), real(y), given->real))
                       : wrapped(ddprt_binary_integer((ddprt_binary)op.variant, (int64_t)x, (int64_t)y, given->whole),
                                 op.dtype);
    case DDPRT_OP_COMPARE:
        return op.from == DDPRT_F32 ? DDPRT_COMPARE(op.variant, real(x), real(y))
                                    : DDPRT_COMPARE(op.variant, (int64_t)x, (int64_t)y);
    case DDPRT_OP_WHERE: return mask ? x : y;
    case DDPRT_OP_ENCODE: return (uint8_t)ddprt_code_nearest(op.variant, real(x));
    case DDPRT_OP_ENCODE_RANDOM:
        return (uint8_t)ddprt_code_at_random(op.variant, real(x), ddprt_noise(given->seed, (unsigned)index));
    case DDPRT_OP_DECODE: return ddprt_bits_of(ddprt_code_value(op.variant, (unsigned)x));
    default: return ddprt_bits_of(ddprt_round_at_random(real(x), ddprt_noise(given->seed, (unsigned)index)));
    }
}

// N elements from `first` on. With N = 1 that may be past the end, since a whole warp takes part in packing;
// such a thread loads zeros, and keeps nothing.
template <int N, int Registers> struct Elements {
    size_t first;
    Value registers[Registers][N];

    DDPRT_FUSED Value operand(int index, int e) const {
        return index < Registers ? registers[index < Registers ? index : 0][e] : 0;
    }

    template <class Op> DDPRT_FUSED void run(const Op &op, const ddprt_arguments &arguments, double *totals) {
        const ddprt_argument *given = arguments.at + op.argument;
        bool is_inside = N > 1 || first < arguments.count;
        size_t index = is_inside ? first : 0;
        Value values[N];
#pragma unroll
        for (int e = 0; e < N; e++)
            values[e] = op.opcode == DDPRT_OP_LOAD ? 0 : operand(op.x, e);
        if (op.opcode == DDPRT_OP_PACK)
            return pack((uint8_t *)given->address, op.variant, first, arguments.count, values);
        if (op.opcode == DDPRT_OP_STORE && is_inside)
            store(given->address, op.dtype, first, values);
        if (op.opcode == DDPRT_OP_LOAD && is_inside)
            load(values, given->address, op.dtype, index);
#pragma unroll
        for (int e = 0; e < N; e++)
            if (op.opcode == DDPRT_OP_LOAD)
                registers[op.result % Registers][e] = values[e];
            else if (op.opcode < DDPRT_OP_STORE)
                registers[op.result % Registers][e] =
                    compute(op, given, index + e, values[e], operand(op.y, e), operand(op.mask, e));
            else if (op.opcode == DDPRT_OP_FOLD && is_inside)
                fold(totals[op.result % DDPRT_MOST_FOLDS], op, values[e], operand(op.y, e));
    }

    template <class Op> static DDPRT_FUSED void fold(double &total, const Op &op, Value x, Value y) {
        total = ddprt_fold_merge(op.variant, total,
                                 ddprt_fold_term(op.variant, number_of(x, op.from), number_of(y, op.from)));
    }
};

DDPRT_FUSED double fold_warp(int fold, double total) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        total = ddprt_fold_merge(fold, total, __shfl_xor_sync(EVERY_LANE, total, distance));
    return total;
}

// A whole kernel. `code.each(use)` calls `use` on the instructions in order. The first `wide_count` elements, which are
// whole warps' and aligned, are taken WIDE at a time. Each warp leaves its share of each fold in `partials`.
template <int Registers, bool HasWide, class Code>
DDPRT_FUSED void run_program(const Code &code, const ddprt_arguments &arguments, size_t wide_count, double *partials) {
    size_t thread = (size_t)blockIdx.x * blockDim.x + threadIdx.x, threads = (size_t)gridDim.x * blockDim.x;
    double totals[DDPRT_MOST_FOLDS];
    code.each([&](const auto &op) {
        if (op.opcode == DDPRT_OP_FOLD)
            totals[op.result % DDPRT_MOST_FOLDS] = ddprt_fold_start(op.variant);
    });
    if constexpr (HasWide) {
        Elements<WIDE, Registers> wide;
        for (wide.first = thread * WIDE; wide.first < wide_count; wide.first += threads * WIDE)
            code.each([&](const auto &op) { wide.run(op, arguments, totals); });
    }
    Elements<1, Registers> single;
    for (single.first = wide_count + thread; single.first - thread % LANES < arguments.count; single.first += threads)
        code.each([&](const auto &op) { single.run(op, arguments, totals); });
    code.each([&](const auto &op) {
        if (op.opcode != DDPRT_OP_FOLD)
            return;
        double total = fold_warp(op.variant, totals[op.result % DDPRT_MOST_FOLDS]);
        if (thread % LANES == 0)
            partials[(op.result * threads + thread) / LANES] = total;
    });
}

} // namespace fusion
} // namespace ddprt

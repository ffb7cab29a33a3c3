// Rows of whole vectors that fit in the registers of one block need no tile: a team loads its row,
// applies Operation::finish and stores the result. A thread writes only what it has read.
#ifndef EF_CUDA_ROWS_SOFTMAX_REGISTERS_CUH
#define EF_CUDA_ROWS_SOFTMAX_REGISTERS_CUH

#include "cuda/common/statistics.cuh"
#include "cuda/rows/softmax/conversions.cuh"
#include "cuda/rows/softmax/thread_rows.cuh"

// Neighbouring threads, of one warp or of several. Each reduction may be called once.
struct Team {
    int bits;

    template <typename Reduce>
    __device__ __forceinline__ void reduce(float (&value)[1], float *of_warps,
                                           Reduce within) const {
        within(Lanes{min(1 << bits, warp_threads)});
        if (1 << bits <= warp_threads) return;
        const int warps = (1u << bits) / warp_threads, warp = threadIdx.x / warp_threads;
        if (threadIdx.x % warp_threads == 0) of_warps[warp] = value[0];
        __syncthreads();
        value[0] = of_warps[warp & -warps | threadIdx.x & warps - 1];
        within(Lanes{warps});
    }

    __device__ __forceinline__ void add(float (&value)[1]) const {
        __shared__ float sums[EF_SOFTMAX_MAX_THREADS / warp_threads];
        reduce(value, sums, [&](Lanes lanes) { lanes.add(value); });
    }

    __device__ __forceinline__ void maximize(float (&value)[1]) const {
        __shared__ float maxima[EF_SOFTMAX_MAX_THREADS / warp_threads];
        reduce(value, maxima, [&](Lanes lanes) { lanes.maximize(value); });
    }
};

// A thread's row, and its share of that.
struct Member {
    uint32_t batch, row;
    bool exists;
    int rank;
    Team lanes;

    template <typename Element>
    __device__ __forceinline__ Element *in(const Parameters &p, int slot) const {
        const ef_matrix &matrix = p.operands.at[slot];
        return reinterpret_cast<Element *>(matrix.data) + batch * matrix.batch_stride +
               row * matrix.row_stride;
    }

    // How many of the row's vectors it has.
    __device__ __forceinline__ int count(const Parameters &p, unsigned width) const {
        return exists ? (p.layout.length / width - rank + (1 << lanes.bits) - 1) >> lanes.bits : 0;
    }

    __device__ __forceinline__ void pad(float, int = 0) const {}
};

// The member's elements where all operands are aligned and of one dtype, and there is no bias, mask
// or batch.
template <typename Element, int Size> struct PlainVectors {
    static constexpr int size = Size, width = vector_width<Element>;
    static constexpr bool batched = false;
    const Parameters &p;
    const Member &me;

    __device__ __forceinline__ Handful<Element, width, Size / width, 0> in(int slot) const {
        return {me.in<Element>(p, slot) + unsigned(me.rank * width), width << me.lanes.bits,
                me.count(p, width)};
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing) const {
        in(EF_SOFTMAX_X).load(values, missing);
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing, int) const {
        in(EF_SOFTMAX_DY).load(values, missing);
    }

    __device__ __forceinline__ void store(const float (&values)[Size]) const {
        if (has(p, EF_SOFTMAX_RESULT)) in(EF_SOFTMAX_RESULT).store(values);
    }
};

// The same for any operands but f64. Its chunks are the rows of a fragment.
template <bool Backward, int Size = EF_SOFTMAX_HELD / (Backward ? 2 : 1)> struct AnyVectors {
    static constexpr int size = Size;
    static constexpr bool batched = true;
    using Values = Fragment<float, Size / EF_CHUNK, EF_CHUNK>;
    const Parameters &p;
    const Member &me;

    __device__ __forceinline__ Place place() const {
        return {0, 0, me.rank * EF_CHUNK, 1, me.count(p, EF_CHUNK), EF_CHUNK};
    }

    __device__ __forceinline__ ef_matrix in(int slot) const {
        ef_matrix matrix = p.operands.at[slot];
        matrix.data +=
            (me.batch * matrix.batch_stride + me.row * matrix.row_stride) * element_size(p, slot);
        matrix.row_stride = matrix.column_stride * unsigned(EF_CHUNK << me.lanes.bits);
        return matrix;
    }

    __device__ __forceinline__ void hide(Values &values, float hidden) const {
        apply_mask(in(EF_SOFTMAX_MASK), place(), hidden, values);
    }

    __device__ __forceinline__ void deliver(const Values &own, float missing,
                                            float (&values)[Size]) const {
        const int count = place().rows;
#pragma unroll
        for (int i = 0; i < Size; i++)
            values[i] = i / EF_CHUNK < count ? own.at[i / EF_CHUNK][i % EF_CHUNK] : missing;
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing) const {
        Values own;
        load_fragment(in(EF_SOFTMAX_X), place(), own);
        const float scale = p.scale.f32;
        if (has(p, EF_SOFTMAX_BIAS)) {
            Values bias;
            load_fragment(in(EF_SOFTMAX_BIAS), place(), bias);
            update(own, bias, [=](float x, float b) { return fmaf(x, scale, b); });
        } else if (scale != 1) {
            update(own, [=](float x) { return rounded_product(x, scale); });
        }
        if (p.scores && has(p, EF_SOFTMAX_MASK)) hide(own, -INFINITY);
        deliver(own, missing, values);
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing, int) const {
        Values own;
        load_fragment(in(EF_SOFTMAX_DY), place(), own);
        deliver(own, missing, values);
    }

    __device__ __forceinline__ void store(const float (&values)[Size]) const {
        if (!has(p, EF_SOFTMAX_RESULT)) return;
        Values own;
        memcpy(&own, values, sizeof own);
        if (Backward && p.masks_result) hide(own, 0);
        store_fragment(in(EF_SOFTMAX_RESULT), place(), own);
    }
};

template <typename Operation, typename Elements>
__device__ __forceinline__ void finish_share(const Parameters &p, const Member &me,
                                             const Elements &elements) {
    typename Operation::Terms terms = {};
    if (Operation::inputs == 2 && p.prepares && me.exists) terms = Operation::prepare(p, me);
    const auto sum = Operation::finish(p, me, elements, terms);
    if (p.records && me.exists && me.rank == 0) Operation::record(p, sum, me);
}

template <typename Operation, typename Vectors>
__device__ __forceinline__ void finish_row(const Parameters &p) {
    Member me;
    me.lanes = {p.teams.rank_bits};
    me.rank = threadIdx.x & (1 << me.lanes.bits) - 1;
    me.batch = 0;
    me.row = blockIdx.x * p.teams.count + (threadIdx.x >> me.lanes.bits);
    me.exists = me.row < uint32_t(p.jobs);
    if constexpr (Vectors::batched) {
        int64_t batch = me.row;
        me.row = take_remainder(batch, p.row_tiles);
        me.batch = batch;
    }
    griddepcontrol_launch_and_wait();
    finish_share<Operation>(p, me, Vectors{p, me});
}

// Short shares have a kernel of their own, since they need more threads to keep as many bytes in
// flight.
#define SHORT_SHARES_KERNEL(name, Operation, Element, blocks)                                      \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, blocks)                   \
        name(const __grid_constant__ Parameters p) {                                               \
        finish_row<Operation<Element>, PlainVectors<Element, EF_SOFTMAX_HELD / 2>>(p);             \
    }

#define LONG_SHARES_KERNEL(name, Operation, Element)                                               \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, 4)                        \
        name(const __grid_constant__ Parameters p) {                                               \
        if (p.teams.held == EF_SOFTMAX_HELD)                                                       \
            finish_row<Operation<Element>, PlainVectors<Element, EF_SOFTMAX_HELD>>(p);             \
        else                                                                                       \
            finish_row<Operation<Element>, PlainVectors<Element, EF_SOFTMAX_HELD * 3 / 4>>(p);     \
    }

#define ANY_ROWS_KERNEL(name, Operation)                                                           \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS,                           \
                                                 2 + Operation<float>::inputs)                     \
        name(const __grid_constant__ Parameters p) {                                               \
        finish_row<Operation<float>, AnyVectors<Operation<float>::inputs == 2>>(p);                \
    }

#endif

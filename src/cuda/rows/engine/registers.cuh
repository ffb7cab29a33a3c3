// The kernels for rows of whole vectors that fit in the registers of one block. These need no tile:
// a row group loads its row, applies Operation::finish and stores the result. A thread writes only
// what it has read.
#ifndef EF_CUDA_ROWS_ENGINE_REGISTERS_CUH
#define EF_CUDA_ROWS_ENGINE_REGISTERS_CUH

#include "cuda/rows/engine/conversions.cuh"
#include "cuda/rows/engine/slices.cuh"

// The 2^bits threads of a row, in one warp or in several. Each reduction may be called once.
struct RowGroup {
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
        __shared__ float sums[EF_ROW_MAX_THREADS / warp_threads];
        reduce(value, sums, [&](Lanes lanes) { lanes.add(value); });
    }

    __device__ __forceinline__ void maximize(float (&value)[1]) const {
        __shared__ float maxima[EF_ROW_MAX_THREADS / warp_threads];
        reduce(value, maxima, [&](Lanes lanes) { lanes.maximize(value); });
    }
};

// A thread's row, and its slice of that.
struct RowThread {
    uint32_t batch, row;
    bool exists;
    int rank;
    RowGroup lanes;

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

// A thread's fragment where all operands are aligned and of one dtype, and there is no bias, mask
// or batch.
template <typename Element, int Size> struct PlainVectors {
    static constexpr int size = Size, width = vector_width<Element>;
    static constexpr bool batched = false;
    const Parameters &p;
    const RowThread &me;

    __device__ __forceinline__ SliceFragment<Element, width, Size / width, 0> in(int slot) const {
        return {me.in<Element>(p, slot) + unsigned(me.rank * width), width << me.lanes.bits,
                me.count(p, width)};
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing) const {
        in(EF_ROW_X).load(values, missing);
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing, int) const {
        in(EF_ROW_X2).load(values, missing);
    }

    __device__ __forceinline__ void store(const float (&values)[Size],
                                          int slot = EF_ROW_RESULT) const {
        if (has(p, slot)) in(slot).store(values);
    }
};

// The same for any operands but f64. Its chunks are the rows of a fragment.
template <int Inputs, int Size = EF_ROW_HELD / Inputs> struct AnyVectors {
    static constexpr int size = Size;
    static constexpr bool batched = true;
    using Values = Fragment<float, Size / EF_CHUNK, EF_CHUNK>;
    const Parameters &p;
    const RowThread &me;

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
        apply_mask(in(EF_ROW_MASK), place(), hidden, values);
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
        load_fragment(in(EF_ROW_X), place(), own);
        const float scale = p.scale.f32;
        if (has(p, EF_ROW_BIAS)) {
            Values bias;
            load_fragment(in(EF_ROW_BIAS), place(), bias);
            update(own, bias, [=](float x, float b) { return fmaf(x, scale, b); });
        } else if (scale != 1) {
            update(own, [=](float x) { return rounded_product(x, scale); });
        }
        if (p.transforms_x && has(p, EF_ROW_MASK)) hide(own, -INFINITY);
        deliver(own, missing, values);
    }

    __device__ __forceinline__ void load(float (&values)[Size], float missing, int) const {
        Values own;
        load_fragment(in(EF_ROW_X2), place(), own);
        deliver(own, missing, values);
    }

    __device__ __forceinline__ void store(const float (&values)[Size],
                                          int slot = EF_ROW_RESULT) const {
        if (!has(p, slot)) return;
        Values own;
        memcpy(&own, values, sizeof own);
        if (Inputs == 2 && p.masks_result) hide(own, 0);
        store_fragment(in(slot), place(), own);
    }
};

template <typename Operation, typename Elements>
__device__ __forceinline__ void finish_slice(const Parameters &p, const RowThread &me,
                                             const Elements &elements) {
    typename Operation::Terms terms = {};
    if (Operation::prepares_to_reduce && p.prepares && me.exists) terms = Operation::prepare(p, me);
    const auto sum = Operation::finish(p, me, elements, terms);
    if (p.records && me.exists && me.rank == 0) Operation::record(p, sum, me);
}

template <typename Operation, typename Vectors>
__device__ __forceinline__ void run_registers(const Parameters &p) {
    RowThread me;
    me.lanes = {p.mapping.group_bits};
    me.rank = threadIdx.x & (1 << me.lanes.bits) - 1;
    me.batch = 0;
    me.row = blockIdx.x * p.mapping.rows + (threadIdx.x >> me.lanes.bits);
    me.exists = me.row < uint32_t(p.work_items);
    if constexpr (Vectors::batched) {
        int64_t batch = me.row;
        me.row = take_remainder(batch, p.row_tiles);
        me.batch = batch;
    }
    griddepcontrol_launch_and_wait();
    finish_slice<Operation>(p, me, Vectors{p, me});
}

template <typename Operation>
__device__ __forceinline__ void run_short_slices(const Parameters &p) {
    run_registers<Operation, PlainVectors<typename Operation::Element, EF_ROW_HELD / 2>>(p);
}

template <typename Operation> __device__ __forceinline__ void run_long_slices(const Parameters &p) {
    using Element = typename Operation::Element;
    if (p.mapping.held == EF_ROW_HELD)
        run_registers<Operation, PlainVectors<Element, EF_ROW_HELD>>(p);
    else
        run_registers<Operation, PlainVectors<Element, EF_ROW_HELD * 3 / 4>>(p);
}

#endif

// A GLU and its gradients. A thread reads its chunk of every input before it writes any output, and
// no two threads share an element, so an output may be any of the inputs.
#include "cuda/kernels/operands.cuh"

// An aligned vector of operands that all have one dtype.
template <typename Element> struct WholeChunk {
    static constexpr int width = vector_width<Element>;
    using Values = Fragment<float, 1, width>;
    const ef_operand_table &table;
    int64_t batch, row, index;

    __device__ __forceinline__ bool find(const ef_glu_parameters &) { return true; }

    __device__ __forceinline__ Element *address(int slot) const {
        const ef_matrix &matrix = table.at[slot];
        return reinterpret_cast<Element *>(matrix.data) + batch * matrix.batch_stride +
               row * matrix.row_stride + index * width;
    }

    __device__ __forceinline__ Values load(int slot) const {
        const auto vector = Vector<Element, width>::load(address(slot));
        Values values;
#pragma unroll
        for (int j = 0; j < width; j++) values.at[0][j] = vector[j];
        return values;
    }

    __device__ __forceinline__ void store(int slot, const Values &values) const {
        Vector<Element, width>::rounding(values.at[0]).store(address(slot));
    }
};

// One row of the slot, as a matrix.
__device__ __forceinline__ ef_matrix row_matrix(const ef_operand_table &table, int slot,
                                                int64_t batch, int64_t row) {
    const ef_matrix &matrix = table.at[slot];
    const int size = element_size(matrix.dtype);
    return {matrix.data + (batch_offset(table, slot, batch) + row * matrix.row_stride) * size, 0, 0,
            matrix.column_stride, matrix.dtype};
}

// Up to EF_CHUNK columns of any operands.
template <typename Real> struct AnyChunk {
    using Values = Fragment<Real, 1, EF_CHUNK>;
    const ef_operand_table &table;
    int64_t batch, row, index;
    Place place;

    // Returns false if it lies past the end of the row.
    __device__ __forceinline__ bool find(const ef_glu_parameters &glu) {
        const int head = glu.peels ? find_head(row_matrix(table, glu.leader, batch, row), 0, 0) : 0;
        place = at_chunk({0, 0, 0, 0, 1, 0}, index, head, glu.columns);
        return place.columns > 0;
    }

    __device__ __forceinline__ Values load(int slot) const {
        Values values;
        load_fragment(row_matrix(table, slot, batch, row), place, values);
        return values;
    }

    __device__ __forceinline__ void store(int slot, const Values &values) const {
        store_fragment(row_matrix(table, slot, batch, row), place, values);
    }
};

template <typename Values> __device__ __forceinline__ Values times(Values a, const Values &b) {
    update(a, b, [](auto x, auto y) { return x * y; });
    return a;
}

template <typename Chunk, typename Values>
__device__ __forceinline__ void write(const Chunk &chunk, int slot, bool add, Values values) {
    if (!chunk.table.at[slot].dtype) return;
    if (add) update(values, chunk.load(slot), [](auto x, auto y) { return x + y; });
    chunk.store(slot, values);
}

template <typename Chunk, bool Backward>
__device__ __forceinline__ void apply(const ef_glu_parameters &glu) {
    using Values = typename Chunk::Values;
    const int64_t index = int64_t(blockIdx.x) * EF_TILE_THREADS + threadIdx.x;
    Chunk chunk = {glu.operands, index};
    chunk.index = take_remainder(chunk.batch, glu.row_chunks);
    chunk.row = take_remainder(chunk.batch, glu.rows);
    join_stream_order();
    if (index >= glu.chunks || !chunk.find(glu)) return;

    Values slope = chunk.load(EF_GLU_GATE), dy = {};
    const Values value = chunk.load(EF_GLU_VALUE);
    if constexpr (Backward) dy = chunk.load(EF_GLU_DY);
    Values activated = slope;
    if (glu.activation != EF_IDENTITY) activate(activated, glu.activation);
    write(chunk, EF_GLU_Y, false, times(activated, value));
    if constexpr (Backward) {
        write(chunk, EF_GLU_DVALUE, glu.add_dvalue, times(dy, activated));
        Values dgate = times(dy, value);
        if (glu.activation != EF_IDENTITY) {
            differentiate(slope, glu.activation);
            dgate = times(dgate, slope);
        }
        write(chunk, EF_GLU_DGATE, glu.add_dgate, dgate);
    }
}

#define GLU_KERNELS(suffix, Chunk, forward_blocks, backward_blocks)                                \
    extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, forward_blocks)                  \
        ef_glu_##suffix(const __grid_constant__ ef_glu_parameters glu) {                           \
        apply<Chunk, false>(glu);                                                                  \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, backward_blocks)                 \
        ef_glu_gradient_##suffix(const __grid_constant__ ef_glu_parameters glu) {                  \
        apply<Chunk, true>(glu);                                                                   \
    }

GLU_KERNELS(f32, WholeChunk<float>, 8, 6)
GLU_KERNELS(bf16, WholeChunk<__nv_bfloat16>, 8, 5)
GLU_KERNELS(f16, WholeChunk<__half>, 8, 5)
GLU_KERNELS(any, AnyChunk<float>, 5, 4)
GLU_KERNELS(f64, AnyChunk<double>, 2, 1)

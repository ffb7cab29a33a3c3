// A GLU and its gradients. A thread reads its chunk of every input before it writes any output, and
// no two threads share an element, so an output may be any of the inputs.
#include "cuda/common/indices.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/elementwise/glu_parameters.h"

// An aligned vector of operands that all have one dtype.
template <typename Element> struct WholeChunk {
    static constexpr bool takes_extras = true; // gradients that add, and a y beside them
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

// `Count` pieces of `Width` elements, of operands that all have one dtype. Neighbouring threads
// take neighbouring pieces, so a warp moves whole lines however the rows are aligned.
template <typename Element, int Width, int Count> struct Pieces {
    static constexpr bool takes_extras = false;
    using Values = Fragment<float, Count, Width>;
    using Piece = Vector<Element, Width>;
    using Single = Pieces<Element, Width, 1>;
    static constexpr int tile = Count * EF_TILE_THREADS;
    const ef_operand_table &table;
    uint32_t batch, row, column; // of the first piece of the block, and of the thread
    int columns;
    int rows[Count]; // of each piece, from `row`

    // The block's pieces start at `first`, and all of this thread's exist.
    __device__ __forceinline__ Pieces(const ef_glu_tiles &tiles, uint32_t batch, uint32_t first)
        : table(tiles.glu.operands), batch(batch), row(first), columns(tiles.glu.columns) {
        column = take_remainder(row, tiles.glu.row_chunks);
        const uint32_t rest =
            min(uint32_t(tiles.glu.row_chunks.value) - column, uint32_t(tiles.period.value));
        const uint32_t phase = tiles.period.value - rest + threadIdx.x;
#pragma unroll
        for (int i = 0; i < Count; i++) rows[i] = (phase + i * EF_TILE_THREADS) / tiles.period;
        column += threadIdx.x;
    }

    __device__ __forceinline__ Element *address(int slot, int i) const {
        const ef_matrix &matrix = table.at[slot];
        const int gap = int(matrix.row_stride) - columns;
        Element *first = row_of<Element>(matrix, batch, row) + column * Width;
        return advanced(first, rows[i] * gap, sizeof(Element)) + i * EF_TILE_THREADS * Width;
    }

    __device__ __forceinline__ Values load(int slot) const {
        Values values;
#pragma unroll
        for (int i = 0; i < Count; i++) {
            const Piece piece = Piece::load(address(slot, i));
#pragma unroll
            for (int j = 0; j < Width; j++) values.at[i][j] = piece[j];
        }
        return values;
    }

    __device__ __forceinline__ void store(int slot, const Values &values) const {
#pragma unroll
        for (int i = 0; i < Count; i++) Piece::rounding(values.at[i]).store(address(slot, i));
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
    static constexpr bool takes_extras = true;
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
    if (Chunk::takes_extras && add)
        update(values, chunk.load(slot), [](auto x, auto y) { return x + y; });
    chunk.store(slot, values);
}

template <bool Backward, typename Chunk>
__device__ __forceinline__ void gate(const ef_glu_parameters &glu, const Chunk &chunk) {
    using Values = typename Chunk::Values;
    Values activated = chunk.load(EF_GLU_GATE);
    const Values value = chunk.load(EF_GLU_VALUE);
    if constexpr (Backward) {
        const Values dy = chunk.load(EF_GLU_DY);
        Values slope;
        activate_with_slope(activated, slope, glu.activation);
        if (Chunk::takes_extras) write(chunk, EF_GLU_Y, false, times(activated, value));
        write(chunk, EF_GLU_DVALUE, glu.add_dvalue, times(dy, activated));
        write(chunk, EF_GLU_DGATE, glu.add_dgate, times(times(dy, value), slope));
    } else {
        if (glu.activation != EF_IDENTITY) activate(activated, glu.activation);
        chunk.store(EF_GLU_Y, times(activated, value));
    }
}

template <typename Chunk, bool Backward>
__device__ __forceinline__ void apply(const ef_glu_parameters &glu) {
    const int64_t index = int64_t(blockIdx.x) * EF_TILE_THREADS + threadIdx.x;
    Chunk chunk = {glu.operands, index};
    chunk.index = take_remainder(chunk.batch, glu.row_chunks);
    chunk.row = take_remainder(chunk.batch, glu.rows);
    griddepcontrol_launch_and_wait();
    if (index < glu.chunks && chunk.find(glu)) gate<Backward>(glu, chunk);
}

template <typename Chunk, bool Backward>
__device__ __forceinline__ void apply(const ef_glu_tiles &tiles) {
    uint32_t batch = blockIdx.x, first = take_remainder(batch, tiles.tiles) * Chunk::tile;
    const uint32_t end = tiles.glu.chunks;
    griddepcontrol_launch_and_wait();
    if (first + Chunk::tile <= end) return gate<Backward>(tiles.glu, Chunk(tiles, batch, first));
#pragma unroll 1
    for (; first + threadIdx.x < end; first += EF_TILE_THREADS)
        gate<Backward>(tiles.glu, typename Chunk::Single(tiles, batch, first));
}

#define GLU_KERNELS(suffix, Parameters, Chunk, forward_blocks, backward_blocks)                    \
    extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, forward_blocks)                  \
        ef_glu_##suffix(const __grid_constant__ Parameters glu) {                                  \
        apply<Chunk, false>(glu);                                                                  \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, backward_blocks)                 \
        ef_glu_gradient_##suffix(const __grid_constant__ Parameters glu) {                         \
        apply<Chunk, true>(glu);                                                                   \
    }

GLU_KERNELS(f32, ef_glu_parameters, WholeChunk<float>, 8, 6)
GLU_KERNELS(bf16, ef_glu_parameters, WholeChunk<__nv_bfloat16>, 8, 5)
GLU_KERNELS(f16, ef_glu_parameters, WholeChunk<__half>, 8, 5)
GLU_KERNELS(any, ef_glu_parameters, AnyChunk<float>, 5, 4)
GLU_KERNELS(f64, ef_glu_parameters, AnyChunk<double>, 2, 1)
template <typename Element>
using Words =
    Pieces<Element, 4 / sizeof(Element), sizeof(Element) == 4 ? EF_GLU_FLOATS : EF_CHUNK / 2>;
template <typename Element> using Singles = Pieces<Element, 1, EF_CHUNK>;
GLU_KERNELS(words_f32, ef_glu_tiles, Words<float>, 6, 5)
GLU_KERNELS(words_bf16, ef_glu_tiles, Words<__nv_bfloat16>, 8, 5)
GLU_KERNELS(words_f16, ef_glu_tiles, Words<__half>, 8, 5)
GLU_KERNELS(singles_bf16, ef_glu_tiles, Singles<__nv_bfloat16>, 6, 4)
GLU_KERNELS(singles_f16, ef_glu_tiles, Singles<__half>, 6, 4)

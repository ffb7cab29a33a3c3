// All that an epilogue knows of the kernel around it: where its tile lies, how the accumulators are
// spread over the threads, and how to store them.
//
// An epilogue is a struct template <Tile, Element> that is made afresh for each tile. It has
//     Params                              its own parameters
//     vector_count                        the f32 vectors along N for which it wants shared memory
//     prepare(params, tile)               starts its own loads, before the main loop if there is
//     room finish(params, tile, accumulators)  runs after the main loop
#ifndef EF_CUDA_GEMM_EPILOGUE_TILE_CUH
#define EF_CUDA_GEMM_EPILOGUE_TILE_CUH

#include "cuda/gemm/epilogue/parameters.h"
#include "cuda/gemm/parameters.h"
#include "cuda/ptx/sm80.cuh"

constexpr int subtile_columns = EF_SUBTILE_N;

// An Element that stands for "whichever the parameters say".
struct EitherElement;

// Named barriers from this one on belong to the epilogue, one for each group of four warps.
constexpr int epilogue_barrier = 3;

// The part of a tile that four warps hold: `Blocks` blocks of 64 rows, 16 of each to a warp, in the
// accumulator layout that mma.sync and wgmma share. Its first row may lie beyond the matrix. If
// LeastWidth is below Columns, the host chooses the width between the two.
//
// `StorePolicy` is the architecture's way from registers to a 16-bit y; see sm90/store.cuh.
template <int Blocks, int Columns, int LeastWidth, typename StorePolicy> struct OutputTile {
    using Store = StorePolicy;
    static constexpr int threads = 128, blocks = Blocks, columns = Columns;
    static constexpr int registers = Columns / 2; // of a thread, for each block
    static constexpr int span = Store::span;      // columns that a warp stores at once
    static constexpr bool has_runtime_width = LeastWidth < Columns;
    using Accumulators = float[blocks][registers];

    const ef_gemm_shape &shape;
    const typename Store::Params &store; // the first of two
    int batch, row, column, n_tile;
    int group, warp, lane; // which four warps of the CTA, which warp of those, and its lane
    char *staging;         // the warp's own shared memory: 16 rows of `span` 16-bit elements
    float *vectors;        // the group's own: vector_count x columns
    bool staging_is_free = false;

    static __device__ __forceinline__ int width_of(const ef_gemm_shape &shape) {
        const int width = has_runtime_width ? shape.tile_n : Columns;
        __builtin_assume(width >= LeastWidth);
        return width;
    }
    __device__ __forceinline__ int width() const { return width_of(shape); }
    // A bound on the columns of a tile that starts at `first`.
    __device__ __forceinline__ int end(int first) const {
        return has_runtime_width ? min(first + width(), shape.n) : shape.n;
    }

    // The first of the warp's 16 rows in a block, from the tile's first.
    __device__ __forceinline__ int warp_row(int block) const { return 64 * block + 16 * warp; }
    // The thread holds two rows of each block; this is the one with the given index among them all.
    __device__ __forceinline__ int thread_row(int index) const {
        return warp_row(index / 2) + 8 * (index % 2) + lane / 4;
    }
    // The thread holds this column and the next of every eight, so a quad of lanes holds a row.
    __device__ __forceinline__ int thread_column() const { return 2 * (lane % 4); }

    __device__ __forceinline__ bool has_y() const { return store.y.dtype; }
    __device__ __forceinline__ bool has_second() const { return (&store)[1].y.dtype; }
    // The same tile of the second output. A store that directly follows one of `Behind` columns can
    // be staged behind that, and then need not wait for it.
    template <int Behind = 0> __device__ __forceinline__ OutputTile second() const {
        static_assert(2 * Behind <= span);
        return {shape,   (&store)[1], batch, row,  column,
                n_tile,  group,       warp,  lane, staging + 16 * Behind * 2,
                vectors, Behind > 0};
    }
    __device__ __forceinline__ void sync() const { bar_sync(epilogue_barrier + group, threads); }
};

// For an epilogue that needs no vectors and loads nothing ahead.
struct EpilogueDefaults {
    static constexpr int vector_count = 1; // an array cannot be empty
    // Whether it needs the registers of the accumulators that it has finished with.
    static constexpr bool reuses_registers = false;

    template <typename Params, typename Tile>
    __device__ __forceinline__ void prepare(const Params &, const Tile &) {}
};

// Calls visit(value, row index, column offset) on each accumulator. The row index is as for
// thread_row, and the offset counts from thread_column. Subtiles from `width` on are skipped.
template <int Blocks, int Registers, typename Visit>
__device__ __forceinline__ void for_each(float (&accumulators)[Blocks][Registers], Visit visit,
                                         int width = 2 * Registers) {
#pragma unroll
    for (int i = 0; i < Registers; i++) {
        if (i > 0 && 2 * i % subtile_columns == 0 && 2 * i >= width) break;
#pragma unroll
        for (int block = 0; block < Blocks; block++)
            visit(accumulators[block][i], 2 * block + i / 2 % 2, 8 * (i / 4) + i % 2);
    }
}

// Stores a warp's 16 rows by Span columns at (row, column) of y, from the registers at `values`.
template <typename Element, int Span, typename Tile>
__device__ __forceinline__ void store_span(const Tile &tile, const float *values, int row,
                                           int column) {
    Tile::Store::template store<Element, Span>(tile, values, row, column);
}

template <typename Element, typename Tile>
__device__ __forceinline__ void
store_block(const Tile &tile, const typename Tile::Accumulators &accumulators, int block) {
#pragma unroll
    for (int column = 0; column < Tile::columns; column += Tile::span) {
        store_span<Element, Tile::span>(tile, accumulators[block] + column / 2,
                                        tile.row + tile.warp_row(block), tile.column + column);
        __syncwarp();
    }
}

#endif

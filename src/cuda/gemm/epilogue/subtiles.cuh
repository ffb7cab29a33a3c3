// For epilogues that read and write whole matrices of any dtype and strides. A warp's accumulators
// pass through its staging memory in subtiles of 16 x 64, which lays them out for whole-sector
// accesses and lets one rolled copy of the epilogue serve the tile.
#ifndef EF_CUDA_GEMM_EPILOGUE_SUBTILES_CUH
#define EF_CUDA_GEMM_EPILOGUE_SUBTILES_CUH

#include "cuda/common/pointwise.cuh"
#include "cuda/gemm/epilogue/tile.cuh"

// Each half of the warp takes every other row, and each lane four columns.
using Subtile = Fragment<float, 8, 4>;

// Where four columns of a row are staged. The XOR spreads a column's rows over the banks.
__device__ __forceinline__ unsigned staged_quad(unsigned row, unsigned quad) {
    return row * subtile_columns * sizeof(float) + (quad ^ row % 8 * 2) * 16;
}

// Calls visit(registers) on subtile `across` of block `block`. Registers can be indexed only by
// constants, hence a copy of the visit for each subtile.
template <typename Tile, typename Visit>
__device__ __forceinline__ void with_subtile(const typename Tile::Accumulators &accumulators,
                                             int block, int across, Visit visit) {
    constexpr int subtiles_across = Tile::columns / subtile_columns;
    // A mask, since after a test for equality the compiler would index the registers by it.
    const int wanted = only_here(1 << (block * subtiles_across + across));
#pragma unroll
    for (int subtile = 0; subtile < Tile::blocks * subtiles_across; subtile++)
        if (wanted >> subtile & 1)
            visit(accumulators[subtile / subtiles_across] +
                  subtile % subtiles_across * subtile_columns / 2);
}

template <typename Tile>
__device__ __forceinline__ void stage_subtile(const Tile &tile,
                                              const typename Tile::Accumulators &accumulators,
                                              int block, int across, unsigned lane = fresh_lane()) {
    static_assert(Tile::span * 2 >= subtile_columns * sizeof(float),
                  "a subtile must fit the staging");
    const uint32_t first =
        shared_address(tile.staging) + staged_quad(lane / 4, lane / 2 % 2) + lane % 2 * 8;
    __syncwarp();
    with_subtile<Tile>(accumulators, block, across, [&](const float *values) {
#pragma unroll
        for (int i = 0; i < subtile_columns / 2; i += 2)
            st_shared_v2((first ^ staged_quad(0, i / 4 * 2)) + staged_quad(i / 2 % 2 * 8, 0),
                         values[i], values[i + 1]);
    });
    __syncwarp();
}

// The thread's part of the staged subtile: `Rows` runs of `Columns`, from row `first` on. The lanes
// lie along a row, and then down the rows.
template <int Rows, int Columns, typename Tile>
__device__ __forceinline__ void read_staged(const Tile &tile, int first,
                                            Fragment<float, Rows, Columns> &values,
                                            unsigned lane = fresh_lane()) {
    constexpr int lanes_across = subtile_columns / Columns, row_step = 32 / lanes_across;
    const unsigned start =
        staged_quad(first + lane / lanes_across, lane % lanes_across * (Columns / 4));
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j += 4) {
            const float4 four = *reinterpret_cast<const float4 *>(
                tile.staging + (start ^ staged_quad(row_step * i, j / 4)));
            values.at[i][j] = four.x, values.at[i][j + 1] = four.y, values.at[i][j + 2] = four.z,
            values.at[i][j + 3] = four.w;
        }
}

template <typename Tile>
__device__ __forceinline__ Subtile take_subtile(const Tile &tile,
                                                const typename Tile::Accumulators &accumulators,
                                                int block, int across) {
    Subtile subtile;
    stage_subtile(tile, accumulators, block, across);
    read_staged(tile, 0, subtile);
    return subtile;
}

// A lane without elements would hold up its warp, by going through the accesses for ragged edges.
__device__ __forceinline__ bool has_elements(const Place &place) {
    return place.rows > 0 && place.columns > 0;
}

// Calls visit(block, across, place) for each subtile that has elements, among the `Across` subtiles
// of each block that start at `first_column`.
template <int Across, typename Tile, typename Visit>
__device__ __forceinline__ void for_each_subtile(const Tile &tile, int first_column, Visit visit) {
    const int end = tile.end(first_column);
#pragma unroll 1
    for (int subtile = 0; subtile < Tile::blocks * Across; subtile++) {
        const int block = subtile / Across, across = subtile % Across;
        const int top = tile.row + tile.warp_row(block),
                  left = first_column + across * subtile_columns;
        if (top >= tile.shape.m || left >= end) continue;
        const int row = top + tile.lane / 16, column = left + tile.lane % 16 * 4;
        visit(block, across,
              Place{tile.batch, row, column, 2, (tile.shape.m - row + 1) >> 1, end - column});
        __syncwarp();
    }
}

// Brings the tile's part of a matrix with contiguous rows into L2, for use after the main loop.
template <typename Tile>
__device__ __forceinline__ void prefetch_tile(const Tile &tile, const ef_matrix &matrix) {
    if (matrix.column_stride != 1 || matrix.row_stride == 0) return;
    const int bytes = min(tile.shape.n - tile.column, tile.width()) * element_size(matrix.dtype);
#pragma unroll
    for (int top = 0; top < 64 * Tile::blocks; top += Tile::threads) {
        const int down = top + 32 * tile.warp + tile.lane, row = tile.row + down;
        const char *first = cursor_at<4>(matrix, {tile.batch, row, tile.column}).first;
        const bool has_row = down < 64 * Tile::blocks && row < tile.shape.m;
#pragma unroll
        for (int offset = 0; offset < Tile::columns * sizeof(float); offset += 128)
            if (has_row && offset < bytes) prefetch_l2(first + offset);
    }
}

#endif

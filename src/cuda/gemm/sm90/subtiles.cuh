// For epilogues that read and write whole matrices of any dtype and strides. A warp's accumulators
// pass through its staging memory in pieces of 16 x 64, which lays them out for whole-sector
// accesses and lets one rolled copy of the epilogue serve the tile.
#ifndef EF_CUDA_GEMM_SM90_SUBTILES_CUH
#define EF_CUDA_GEMM_SM90_SUBTILES_CUH

#include "cuda/common/pointwise.cuh"
#include "cuda/gemm/sm90/tile.cuh"
#include "cuda/ptx/sm90.cuh"

constexpr int piece_columns = 64;

// Each half of the warp takes every other row, and each lane four columns.
using Piece = Fragment<float, 8, 4>;

// Where four columns of a row are staged. The XOR spreads a column's rows over the banks.
__device__ __forceinline__ unsigned staged_quad(unsigned row, unsigned quad) {
    return row * piece_columns * sizeof(float) + (quad ^ row % 8 * 2) * 16;
}

// Calls visit(registers) on piece `across` of block `block`. Registers can be indexed only by
// constants, hence a copy of the visit for each piece.
template <typename Tile, typename Visit>
__device__ __forceinline__ void with_piece(const typename Tile::Accumulators &accumulators,
                                           int block, int across, Visit visit) {
    constexpr int pieces_across = Tile::columns / piece_columns;
    // A mask, since after a test for equality the compiler would index the registers by it.
    const int wanted = only_here(1 << (block * pieces_across + across));
#pragma unroll
    for (int piece = 0; piece < Tile::blocks * pieces_across; piece++)
        if (wanted >> piece & 1)
            visit(accumulators[piece / pieces_across] + piece % pieces_across * piece_columns / 2);
}

template <typename Tile>
__device__ __forceinline__ void stage_piece(const Site &site,
                                            const typename Tile::Accumulators &accumulators,
                                            int block, int across) {
    static_assert(Tile::span * 2 >= piece_columns * sizeof(float), "a piece must fit the staging");
    const unsigned lane = fresh_lane();
    const uint32_t first =
        shared_address(site.staging) + staged_quad(lane / 4, lane / 2 % 2) + lane % 2 * 8;
    __syncwarp();
    with_piece<Tile>(accumulators, block, across, [&](const float *values) {
#pragma unroll
        for (int i = 0; i < piece_columns / 2; i += 2)
            st_shared_v2((first ^ staged_quad(0, i / 4 * 2)) + staged_quad(i / 2 % 2 * 8, 0),
                         values[i], values[i + 1]);
    });
    __syncwarp();
}

// The thread's part of the staged piece: `Rows` runs of `Columns`, from row `first` on. The lanes
// lie along a row, and then down the rows.
template <int Rows, int Columns>
__device__ __forceinline__ void read_staged(const Site &site, int first,
                                            Fragment<float, Rows, Columns> &values) {
    constexpr int lanes_across = piece_columns / Columns, row_step = 32 / lanes_across;
    const unsigned lane = fresh_lane();
    const unsigned start =
        staged_quad(first + lane / lanes_across, lane % lanes_across * (Columns / 4));
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j += 4) {
            const float4 four = *reinterpret_cast<const float4 *>(
                site.staging + (start ^ staged_quad(row_step * i, j / 4)));
            values.at[i][j] = four.x, values.at[i][j + 1] = four.y, values.at[i][j + 2] = four.z,
            values.at[i][j + 3] = four.w;
        }
}

template <typename Tile>
__device__ __forceinline__ Piece take_piece(const Site &site,
                                            const typename Tile::Accumulators &accumulators,
                                            int block, int across) {
    Piece piece;
    stage_piece<Tile>(site, accumulators, block, across);
    read_staged(site, 0, piece);
    return piece;
}

// A lane without elements would hold up its warp, by going through the accesses for ragged edges.
__device__ __forceinline__ bool has_elements(const Place &place) {
    return place.rows > 0 && place.columns > 0;
}

// Calls visit(block, across, place) for each piece that has elements, among the `Across` pieces of
// each block that start at `first_column`.
template <typename Tile, int Across, typename Visit>
__device__ __forceinline__ void for_each_piece(const ef_hopper_parameters &parameters,
                                               const Site &site, int first_column, Visit visit) {
    const int end = Tile::end(parameters, first_column);
#pragma unroll 1
    for (int piece = 0; piece < Tile::blocks * Across; piece++) {
        const int block = piece / Across, across = piece % Across;
        const int top = site.row + site.warp_row(block),
                  left = first_column + across * piece_columns;
        if (top >= parameters.rows || left >= end) continue;
        const int row = top + site.lane / 16, column = left + site.lane % 16 * 4;
        visit(block, across,
              Place{site.batch, row, column, 2, (parameters.rows - row + 1) >> 1, end - column});
        __syncwarp();
    }
}

// Brings the site's part of a matrix with dense rows into L2, for use after the main loop.
template <typename Tile>
__device__ __forceinline__ void prefetch_tile(const ef_hopper_parameters &parameters,
                                              const Site &site, const ef_matrix &matrix) {
    const int thread = 32 * site.warp + site.lane, row = site.row + thread;
    if (matrix.column_stride != 1 || matrix.row_stride == 0) return;
    const char *first = cursor_at<4>(matrix, {site.batch, row, site.column}).first;
    const bool has_row = thread < 64 * Tile::blocks && row < parameters.rows;
    const int bytes =
        min(parameters.columns - site.column, Tile::width(parameters)) * element_size(matrix.dtype);
#pragma unroll
    for (int offset = 0; offset < Tile::columns * sizeof(float); offset += 128)
        if (has_row && offset < bytes) prefetch_l2(first + offset);
}

#endif

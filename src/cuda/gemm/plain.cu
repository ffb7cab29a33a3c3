// An elementwise GEMM without tensor cores, for when cuBLASLt is missing or declines. A CTA
// stages K tiles of a and b in shared memory, and each thread owns 4 x 4 results.
#include "cuda/common/tiling.cuh"
#include "cuda/gemm/parameters.h"

constexpr int tile_k = 16;
constexpr int side_threads = 16; // along each side of the tile
constexpr int owned = EF_PLAIN_TILE / side_threads;
static_assert(side_threads * side_threads == EF_TILE_THREADS);

template <typename Real> using KTile = Real[tile_k][EF_PLAIN_TILE + 1]; // +1 spreads the banks

// Neighbouring threads follow the operand's contiguous axis. What lies outside it is 0.
template <typename Real>
__device__ __forceinline__ void stage(const ef_matrix &operand, int64_t batch, int64_t first_row,
                                      int64_t rows, int64_t first_k, int64_t total_k,
                                      KTile<Real> &staged) {
    const bool k_major = operand.column_stride == 1;
#pragma unroll
    for (int turn = 0; turn < tile_k * EF_PLAIN_TILE / EF_TILE_THREADS; turn++) {
        const unsigned index = turn * EF_TILE_THREADS + threadIdx.x;
        const int k = k_major ? index % tile_k : index / EF_PLAIN_TILE;
        const int row = k_major ? index / tile_k : index % EF_PLAIN_TILE;
        const int64_t offset = batch * operand.batch_stride +
                               (first_row + row) * operand.row_stride +
                               (first_k + k) * operand.column_stride;
        const bool exists = first_row + row < rows && first_k + k < total_k;
        staged[k][row] = exists ? load_element<Real>(operand.data, operand.dtype, offset) : 0;
    }
}

// Summing each K tile on its own first keeps the rounding error of a long K down.
template <typename Real>
__device__ __forceinline__ void accumulate(const KTile<Real> &a, const KTile<Real> &b, int row,
                                           int column, Fragment<Real, owned, owned> &totals) {
    Fragment<Real, owned, owned> subtotals = {};
#pragma unroll 4
    for (int k = 0; k < tile_k; k++)
#pragma unroll
        for (int i = 0; i < owned; i++)
#pragma unroll
            for (int j = 0; j < owned; j++) subtotals.at[i][j] += a[k][row + i] * b[k][column + j];
    update(totals, subtotals, [](Real total, Real subtotal) { return total + subtotal; });
}

template <typename Real> __device__ __forceinline__ void multiply(const ef_plain_gemm &plain) {
    const ef_gemm &gemm = plain.gemm;
    const ef_groups &groups = plain.groups;
    __shared__ KTile<Real> a, b;
    const ef_extents &extents = gemm.extents;
    const int64_t row_tiles = (extents.rows + EF_PLAIN_TILE - 1) / EF_PLAIN_TILE;
    const int64_t column_tiles = (extents.columns + EF_PLAIN_TILE - 1) / EF_PLAIN_TILE;
    const int row = threadIdx.x / side_threads * owned;
    const int column = threadIdx.x % side_threads * owned;

    for (int64_t tile = blockIdx.x; tile < extents.batch * row_tiles * column_tiles;
         tile += gridDim.x) {
        int64_t batch = tile / column_tiles / row_tiles;
        const int64_t first_row = tile / column_tiles % row_tiles * EF_PLAIN_TILE;
        const int64_t first_column = tile % column_tiles * EF_PLAIN_TILE;

        int64_t first_k = 0, end_k = gemm.k;
        if (gemm.groups_k) {
            first_k = groups.starts[batch], end_k = groups.ends[batch];
        } else if (groups.count) {
            batch = groups.of_tiles[first_row / EF_GROUP_ROWS];
            if (batch == groups.count) break;
        }

        Fragment<Real, owned, owned> totals = {};
        for (int64_t k = first_k; k < end_k; k += tile_k) {
            __syncthreads(); // the previous K tiles have been read
            stage<Real>(gemm.a, batch, first_row, extents.rows, k, end_k, a);
            stage<Real>(gemm.b, batch, first_column, extents.columns, k, end_k, b);
            __syncthreads();
            accumulate(a, b, row, column, totals);
        }

        Place place = {batch, first_row + row, first_column + column, 1};
        place.rows = clamp_count(extents.rows - place.row, owned);
        place.columns = clamp_count(extents.columns - place.column, owned);
        run_epilogue(gemm.epilogue, place, totals);
    }
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS)
    ef_plain_gemm_f32(const __grid_constant__ ef_plain_gemm plain) {
    multiply<float>(plain);
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS)
    ef_plain_gemm_f64(const __grid_constant__ ef_plain_gemm plain) {
    multiply<double>(plain);
}

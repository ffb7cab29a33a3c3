// The store of a 16-bit y. Each warp stages its own 16 rows in shared memory, so warps never wait
// for each other, and writes them out in whole lines.
#ifndef EF_CUDA_GEMM_SM80_STORE_CUH
#define EF_CUDA_GEMM_SM80_STORE_CUH

#include "cuda/common/pointwise_math.cuh"
#include "cuda/gemm/sm80/stage.cuh"

// The store policy of OutputTile. A warp stages `StagedColumns` columns at once.
template <int StagedColumns> struct StagedStore {
    using Params = ef_staged_store;
    static constexpr int span = StagedColumns, rows_staged = 16;
    using Layout =
        OperandLayout<rows_staged, true>; // panels of 64 columns, with a line for each row

    // As store_span.
    template <typename Element, int Span, typename Tile>
    static __device__ __forceinline__ void store(const Tile &tile, const float *values, int row,
                                                 int column) {
        const unsigned lane = tile.lane;
        const int rows = tile.shape.m - row, columns = min(tile.shape.n - column, Span);
        if (rows <= 0 || columns <= 0) return;
        const auto staged = [&](uint32_t first, int across, int down) {
            return tile.staging + Layout::moved(first, across, down);
        };

        __syncwarp();
        const uint32_t own_pair = Layout::offset(0, lane / 4) + lane % 4 * 4;
#pragma unroll
        for (int i = 0; i < Span / 4; i++)
            *reinterpret_cast<uint32_t *>(staged(own_pair, i / 2 * 8, i % 2 * 8)) =
                pack<Element>(values[2 * i], values[2 * i + 1]);
        __syncwarp();

        const ef_matrix &y = tile.store.y;
        uint16_t *const corner = reinterpret_cast<uint16_t *>(y.data) +
                                 tile.batch * y.batch_stride + row * y.row_stride + column;
        const int whole = tile.store.is_aligned ? columns & ~7 : 0, left = lane % 8 * 8;
        uint16_t *line = corner + lane / 8 * y.row_stride + left;
#pragma unroll
        for (int down = 0; down < rows_staged; down += 4, line += 4 * y.row_stride) {
            const uint32_t own_chunk = Layout::offset(left, lane / 8 + down);
#pragma unroll
            for (int across = 0; across < Span; across += EF_SM80_PANEL) {
                const uint4 chunk = *reinterpret_cast<const uint4 *>(staged(own_chunk, across, 0));
                if (int(lane / 8) + down < rows && left + across < whole)
                    *reinterpret_cast<uint4 *>(line + across) = chunk;
            }
        }

        // The ragged end of each row, or all of it if rows are not aligned.
#pragma unroll 1
        for (int across = whole + lane; across < columns; across += 32)
#pragma unroll 1
            for (int down = 0; down < min(rows, rows_staged); down++)
                corner[down * y.row_stride + across] = *reinterpret_cast<const uint16_t *>(
                    tile.staging + Layout::offset(across, down) + across % 8 * 2);
    }
};

#endif

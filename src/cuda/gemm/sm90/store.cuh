// Hopper's store of a 16-bit y. Each warp stages its own 16 rows in shared memory, so warps
// never wait for each other, and sends them on by TMA or, if y's rows are not aligned, by itself.
#ifndef EF_CUDA_GEMM_SM90_STORE_CUH
#define EF_CUDA_GEMM_SM90_STORE_CUH

#include "cuda/common/pointwise_math.cuh"
#include "cuda/gemm/sm90/parameters.h"
#include "cuda/ptx/sm90.cuh"

constexpr int staged_atom_bytes = EF_SM90_STORE_ROWS * 128;

// Staging holds boxes of 16 x 64 elements in TMA's 128-byte swizzle. A chunk is 8 elements of a
// row.
__device__ __forceinline__ int staged_chunk(int row, int chunk) {
    return chunk / 8 * staged_atom_bytes + row * 128 + (chunk ^ row) % 8 * 16;
}

// Elements `skip` to `skip` + 7 of the 16 in two chunks.
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, unsigned skip) {
    uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) words[i] = skip & 4 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; i++) words[i] = skip & 2 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], skip * 16);
    return {words[0], words[1], words[2], words[3]};
}

// Stores `rows` x `columns` staged elements to rows that start anywhere. Each row's aligned middle
// goes in 16-byte pieces, and the few elements on either side of that one by one.
template <int Span>
__device__ __forceinline__ void store_unaligned(const char *staging, uint16_t *y,
                                                int64_t row_stride, int rows, int columns,
                                                int lane) {
    constexpr int chunks = Span / 8;
    const auto head_of = [](const uint16_t *row) { return int(-uintptr_t(row) / 2 % 8); };
#pragma unroll 4
    for (unsigned item = lane; item < EF_SM90_STORE_ROWS * chunks; item += 32) {
        const int row = item / chunks, chunk = item % chunks;
        uint16_t *const start = y + row * row_stride;
        const int head = head_of(start);
        const uint4 low = *reinterpret_cast<const uint4 *>(staging + staged_chunk(row, chunk));
        const uint4 high = *reinterpret_cast<const uint4 *>(
            staging + staged_chunk(row, min(chunk + 1, chunks - 1)));
        if (row < rows && head + 8 * chunk + 8 <= columns)
            *reinterpret_cast<uint4 *>(start + head + 8 * chunk) = shifted(low, high, head);
    }
    // The two ends of a row have 8 elements between them unless the tile is ragged: then up to 14.
#pragma unroll 1
    for (int slot = lane % 8; slot < (columns % 8 ? 16 : 8); slot += 8)
#pragma unroll
        for (int i = 0; i < EF_SM90_STORE_ROWS / 4; i++) {
            const int row = lane / 8 + 4 * i;
            uint16_t *const start = y + row * row_stride;
            const int head = head_of(start);
            const unsigned column = slot < head ? slot : slot + (max(columns - head, 0) & ~7);
            if (row < rows && column < columns)
                start[column] = *reinterpret_cast<const uint16_t *>(
                    staging + staged_chunk(row, column / 8) + column % 8 * 2);
        }
}

// The store policy of OutputTile. A warp stages `StagedColumns` columns at once. With `Groups`, the
// tiles of a batch may share one y.
template <int StagedColumns, bool Groups> struct TmaStore {
    using Params = ef_tma_store;
    static constexpr int span = StagedColumns;

    static __device__ __forceinline__ void prefetch_maps(const Params &params,
                                                         const ef_gemm_shape &shape) {
        if (params.has_map) prefetch_tensormap(params.map);
        if (params.has_map && shape.tile_n % EF_SM90_ATOM) prefetch_tensormap(params.tail_map);
    }

    // The caller then synchronises the warp.
    static __device__ __forceinline__ void wait_for_staging() { tma_store_wait_read(); }

    // As store_span.
    template <typename Element, int Span, typename Tile>
    static __device__ __forceinline__ void store(const Tile &tile, const float *values, int row,
                                                 int column) {
        const Params &params = tile.store;
        const int rows = tile.shape.m - row;
        const int columns = min(tile.end(tile.column) - column, Span);
        if (rows <= 0 || columns <= 0) return;
        // TMA is trusted to clip only at whole 16-byte pieces.
        const bool in_boxes = params.has_map && columns % 8 == 0;
        // A narrow tile may end in part of an atom. Its box is as narrow, and is staged with packed
        // rows.
        const int width = Tile::has_runtime_width ? tile.width() - (column - tile.column) : Span;
        const auto is_tail = [&](int first) { return in_boxes && first + EF_SM90_ATOM > width; };

        uint32_t words[Span / 4];
#pragma unroll
        for (int i = 0; i < Span / 4; i++) {
            if (i > 0 && 4 * i % EF_SM90_ATOM == 0 && 4 * i >= width) break;
            words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
        }

        if (!tile.staging_is_free) wait_for_staging();
        __syncwarp();
        const uint32_t staging = shared_address(tile.staging);
#pragma unroll
        for (int first = 0; first < Span; first += EF_SM90_ATOM) {
            if (first > 0 && first >= width) break;
            const uint32_t atom = staging + first / EF_SM90_ATOM * staged_atom_bytes;
            const int line = tile.lane % 16, half = tile.lane / 16;
            if (is_tail(first)) {
#pragma unroll
                for (int i = 0; i < 3; i++)
                    if (first + 16 * i < width)
                        stmatrix(atom + line * (width - first) * 2 + 32 * i + 16 * half,
                                 words + first / 4 + 4 * i);
            } else {
#pragma unroll
                for (int i = 0; i < 4 && first + 16 * i < Span; i++)
                    stmatrix(atom + staged_chunk(line, 2 * i + half), words + first / 4 + 4 * i);
            }
        }

        if (in_boxes) {
            fence_proxy_async();
            __syncwarp();
            if (tile.lane != 0) return;
#pragma unroll
            for (int first = 0; first < Span; first += EF_SM90_ATOM)
                if (first < columns)
                    tma_store(
                        is_tail(first) ? params.tail_map : params.map,
                        {column + first, row, Groups && !params.y.batch_stride ? 0 : tile.batch},
                        staging + first / EF_SM90_ATOM * staged_atom_bytes);
            tma_store_commit();
        } else {
            __syncwarp();
            const ef_matrix &y = params.y;
            store_unaligned<Span>(tile.staging,
                                  reinterpret_cast<uint16_t *>(y.data) +
                                      tile.batch * y.batch_stride + row * y.row_stride + column,
                                  y.row_stride, rows, columns, tile.lane);
        }
    }
};

#endif

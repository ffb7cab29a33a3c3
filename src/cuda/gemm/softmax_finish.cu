// The kernels that follow a softmax whose tiles have left their statistics for later.
#include "cuda/common/pointwise.cuh"
#include "cuda/common/tile_statistics.cuh"
#include "cuda/gemm/epilogue/parameters.h"
#include "cuda/ptx/sm80.cuh"

// Writes the lse and, if there is a y, each tile's finishing terms. A row has a warp, or the whole
// CTA if there are as many CTAs as rows.
extern "C" __global__ void __launch_bounds__(EF_FINISH_THREADS)
    merge_tiles(const __grid_constant__ ef_softmax_finish finish) {
    constexpr int warps = EF_FINISH_THREADS / 32;
    __shared__ float2 of_warps[warps];
    griddepcontrol_launch_and_wait();
    const int64_t rows = finish.extents.batch * finish.extents.rows;
    const bool shares = gridDim.x == rows;
    const int threads = shares ? EF_FINISH_THREADS : 32, thread = threadIdx.x % threads;
    const int64_t row = shares ? blockIdx.x : int64_t(blockIdx.x) * warps + threadIdx.x / 32;
    if (row >= rows) return;
    float2 *const parts = static_cast<float2 *>(finish.softmax.statistics) + row * finish.n_tiles;

    Statistic whole;
#pragma unroll 8
    for (int tile = thread; tile < finish.n_tiles; tile += threads) {
        const float2 part = parts[tile];
        whole = merge(whole, {part.x, part.y});
    }
    whole = merge_lanes<32>(whole);
    if (shares) {
        if (thread % 32 == 0) of_warps[thread / 32] = {whole.maximum, whole.sum};
        __syncthreads();
        whole = merge_lanes<warps>({of_warps[thread % warps].x, of_warps[thread % warps].y});
    }
    const ef_normalization &normalization = finish.softmax.normalization;
    if (thread == 0)
        write_lse(normalization, row / finish.extents.rows, row % finish.extents.rows, whole);
    if (!finish.y.dtype) return;
#pragma unroll 4
    for (int tile = thread; tile < finish.n_tiles; tile += threads)
        parts[tile] = finishing_terms(normalization, parts[tile].x, whole);
}

// Finishes y in place. A CTA takes EF_RESCALE_SPAN elements of a row, counted from the
// 16-byte boundary at or before its start. The last rows come first, being those still in L2.
template <typename Element>
__device__ __forceinline__ void rescale(const ef_softmax_finish &finish) {
    using Chunk = Packed<Element, 8>;
    constexpr int chunks = EF_RESCALE_SPAN / 8 / EF_FINISH_THREADS;
    const int columns = finish.extents.columns;
    const unsigned spans = (columns + 7 + EF_RESCALE_SPAN - 1) / EF_RESCALE_SPAN;
    const unsigned item = gridDim.x - 1 - blockIdx.x, row = item / spans;
    const unsigned rows = finish.extents.rows;
    Element *const y = reinterpret_cast<Element *>(finish.y.data) +
                       row / rows * finish.y.batch_stride + row % rows * finish.y.row_stride;
    const float2 *const terms =
        static_cast<const float2 *>(finish.softmax.statistics) + int64_t(row) * finish.n_tiles;
    const int first = item % spans * EF_RESCALE_SPAN + 8 * threadIdx.x - uintptr_t(y) / 2 % 8;
    const auto finished = [](Element value, float2 term) {
        return narrow<Element>(multiply_add_flushing(widen<float>(value), term.x, term.y));
    };
    griddepcontrol_launch_and_wait();

    Chunk values[chunks];
#pragma unroll
    for (int i = 0; i < chunks; i++) {
        const int column = first + i * 8 * EF_FINISH_THREADS;
        if (column >= 0 && column + 8 <= columns)
            values[i] = *reinterpret_cast<const Chunk *>(y + column);
    }
#pragma unroll
    for (int i = 0; i < chunks; i++) {
        const int column = first + i * 8 * EF_FINISH_THREADS;
        if (column >= 0 && column + 8 <= columns) {
            // A chunk of a row that is not aligned may lie in two tiles.
            const unsigned tile = unsigned(column) / unsigned(finish.tile_n);
            const int in_tile = (tile + 1) * finish.tile_n - column;
            const float2 near = terms[tile], far = terms[tile + (in_tile < 8)];
#pragma unroll
            for (int j = 0; j < 8; j++)
                values[i].at[j] = finished(values[i].at[j], j < in_tile ? near : far);
            *reinterpret_cast<Chunk *>(y + column) = values[i];
        } else {
#pragma unroll 1
            for (int j = max(column, 0); j < min(column + 8, columns); j++)
                y[j] = finished(y[j], terms[j / finish.tile_n]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(EF_FINISH_THREADS)
    rescale_tiles(const __grid_constant__ ef_softmax_finish finish) {
    if (finish.y.dtype == EF_BF16)
        rescale<__nv_bfloat16>(finish);
    else
        rescale<__half>(finish);
}

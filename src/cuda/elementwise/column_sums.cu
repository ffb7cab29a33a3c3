// A lane has a column, and the warps of a block take turns at its rows.
#include "cuda/common/reduce.cuh"
#include "cuda/elementwise/column_sums.h"
#include "cuda/ptx/sm80.cuh"

extern "C" __global__ void __launch_bounds__(EF_COLUMN_SUM_THREADS)
    ef_sum_columns(const __grid_constant__ ef_column_sums all) {
    static_assert(EF_COLUMN_SUM_WIDTH == warp_threads);
    constexpr int warps = EF_COLUMN_SUM_THREADS / warp_threads, batch = 12;
    __shared__ float of_warps[warps][warp_threads];
    const ef_column_sum sum = all.at[blockIdx.x / all.blocks];
    const int warp = threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    const int column = blockIdx.x % all.blocks * warp_threads + lane;
    const bool exists = column < all.columns;
    griddepcontrol_launch_and_wait();

    float total = 0;
#pragma unroll 1
    for (int first = warp; exists && first < all.rows; first += batch * warps) {
        float terms[batch];
#pragma unroll
        for (int i = 0; i < batch; i++) {
            const int row = first + i * warps;
            terms[i] = row < all.rows ? sum.partials[row * all.row_stride + column] : 0;
        }
#pragma unroll
        for (float term : terms) total += term;
    }
    of_warps[warp][lane] = total;
    __syncthreads();
    if (warp != 0 || !exists) return;
#pragma unroll
    for (int other = 1; other < warps; other++) total += of_warps[other][lane];
    total *= sum.scale;
    if (sum.addend.dtype)
        total += load_element<float>(sum.addend.data, sum.addend.dtype,
                                     column * sum.addend.column_stride);
    store_element(sum.y.data, sum.y.dtype, column * sum.y.column_stride, total);
}

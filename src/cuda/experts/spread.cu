// Copies each token's row to those of its pairs. Going by tokens reads it once, where going by
// sorted rows would find it in L2 only while all the tokens fit.
#include "cuda/common/pointwise_math.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/experts/parameters.h"
#include "cuda/ptx/sm80.cuh"

__device__ __forceinline__ uint4 *chunks_of(const ef_matrix &matrix, int row) {
    return reinterpret_cast<uint4 *>(matrix.data +
                                     row * matrix.row_stride * element_size(matrix.dtype));
}

// A warp has a token, or else one of the rows that may pad a group.
extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_spread(const __grid_constant__ ef_spreading problem) {
    constexpr int in_flight = 4;
    const ef_routing &routing = problem.routing;
    const int64_t chunks = problem.columns * element_size(problem.sorted.dtype) / sizeof(uint4);
    const int token = blockIdx.x * EF_EXPERTS_WARPS + threadIdx.x / warp_threads;
    const int lane = threadIdx.x % warp_threads, padding = token - routing.tokens;
    griddepcontrol_launch_and_wait();
    if (padding >= 0) {
        const int group = padding / EF_GROUP_ROWS;
        if (group >= routing.groups.count) return;
        const int row = routing.groups.ends[group] + padding % EF_GROUP_ROWS;
        if (row >= routing.groups.starts[group + 1]) return;
        for (int64_t i = lane; i < chunks; i += warp_threads)
            chunks_of(problem.sorted, row)[i] = {};
        return;
    }
    for (int64_t first = lane; first < chunks; first += in_flight * warp_threads) {
        uint4 held[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            ld_global_if(first + i * warp_threads < chunks, held[i],
                         chunks_of(problem.source, token) + first + i * warp_threads);
        for (int choice = 0; choice < routing.choices; choice++) {
            const int row = routing.pair_rows[token * routing.choices + choice];
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                if (row >= 0 && first + i * warp_threads < chunks)
                    chunks_of(problem.sorted, row)[first + i * warp_threads] = held[i];
        }
    }
}

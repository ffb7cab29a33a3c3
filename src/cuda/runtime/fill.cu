// Resets the counters and flags of the kernel that follows.
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime/fill_parameters.h"

extern "C" __global__ void __launch_bounds__(EF_FILL_THREADS)
    ef_fill(const __grid_constant__ ef_fill_parameters fill) {
    const int64_t first = int64_t(blockIdx.x) * EF_FILL_BLOCK_WORDS + threadIdx.x;
    griddepcontrol_launch_and_wait();
#pragma unroll
    for (int offset = 0; offset < EF_FILL_BLOCK_WORDS; offset += EF_FILL_THREADS)
        if (first + offset < fill.count) fill.words[first + offset] = fill.value;
}

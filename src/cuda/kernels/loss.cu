// The losses in f32, and what needs no arithmetic of its own.
#include "cuda/kernels/loss_kernels.cuh"
#include "cuda/kernels/loss_tokens.cuh"

extern "C" __global__ void __launch_bounds__(1 << EF_LOSS_BLOCK_BITS)
    ef_cross_entropy_f32(const __grid_constant__ ef_loss_parameters parameters) {
    cross_entropy(parameters);
}

extern "C" __global__ void ef_weigh_labels_f32(const __grid_constant__ ef_label_survey survey) {
    weigh_labels(survey);
}

extern "C" __global__ void ef_move_rows_f32(const __grid_constant__ ef_row_move move) {
    move_rows(move);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_order_tokens_f32(const __grid_constant__ ef_label_survey survey) {
    order_tokens(survey);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_sum_losses_f32(const __grid_constant__ ef_loss_sum sum) {
    sum_losses(sum);
}

// One block. Factors that are not finite have no say, since nothing can save their rows.
extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_find_unit(const __grid_constant__ ef_row_move move) {
    constexpr unsigned mantissa = 0x007fffff, largest_power = 0x7e800000;
    __shared__ unsigned largest;
    if (threadIdx.x == 0) largest = mantissa;
    __syncthreads();
    join_stream_order();
    unsigned own = 0;
    for (int64_t i = threadIdx.x; i < move.rows; i += blockDim.x) {
        const float factor = move.order[i] < 0 ? 0 : fabsf(ef_move_factor(&move, i));
        if (isfinite(factor)) own = max(own, __float_as_uint(factor));
    }
    own = __reduce_max_sync(~0u, own);
    if (threadIdx.x % warp_threads == 0) atomicMax(&largest, own);
    __syncthreads();
    if (threadIdx.x == 0)
        *move.unit = __uint_as_float(min((largest + mantissa) & ~mantissa, largest_power));
}

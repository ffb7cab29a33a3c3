// The kernels that exist in both arithmetics. LOSS_KERNEL gives their names the suffix of one.
#ifndef EF_CUDA_ROWS_LOSS_ENTRY_POINTS_CUH
#define EF_CUDA_ROWS_LOSS_ENTRY_POINTS_CUH

#include "cuda/rows/loss/move_rows.cuh"
#include "cuda/rows/loss/tokens.cuh"

extern "C" __global__ void
LOSS_KERNEL(ef_weigh_labels)(const __grid_constant__ ef_label_survey survey) {
    weigh_labels(survey);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_THREADS, sizeof(ef_real) == 4 ? 4 : 2)
    LOSS_KERNEL(ef_move_rows)(const __grid_constant__ ef_row_move move) {
    move_rows(move);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    LOSS_KERNEL(ef_order_tokens)(const __grid_constant__ ef_label_survey survey) {
    order_tokens(survey);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    LOSS_KERNEL(ef_sum_losses)(const __grid_constant__ ef_loss_sum sum) {
    sum_losses(sum);
}

#endif

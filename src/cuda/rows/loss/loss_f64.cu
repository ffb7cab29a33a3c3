// The losses in f64.
#define EF_LOSS_F64
#include "cuda/rows/loss/kernels.cuh"
#include "cuda/rows/loss/tokens.cuh"

extern "C" __global__ void __launch_bounds__(1 << EF_LOSS_BLOCK_BITS)
    ef_cross_entropy_f64(const __grid_constant__ ef_loss_parameters parameters) {
    cross_entropy(parameters);
}

extern "C" __global__ void ef_weigh_labels_f64(const __grid_constant__ ef_label_survey survey) {
    weigh_labels(survey);
}

extern "C" __global__ void ef_move_rows_f64(const __grid_constant__ ef_row_move move) {
    move_rows(move);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_order_tokens_f64(const __grid_constant__ ef_label_survey survey) {
    order_tokens(survey);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_sum_losses_f64(const __grid_constant__ ef_loss_sum sum) {
    sum_losses(sum);
}

// The bodies of the kernels that look at the labels before the logits, and sum the losses after.
#ifndef EF_CUDA_ROWS_LOSS_TOKENS_CUH
#define EF_CUDA_ROWS_LOSS_TOKENS_CUH

#include "cuda/rows/loss/scores.cuh"

// A thread for each token.
__device__ __forceinline__ void weigh_labels(const ef_label_survey &survey) {
    griddepcontrol_launch_and_wait();
    for (int64_t line = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
         line < survey.batch * survey.rows; line += int64_t(gridDim.x) * blockDim.x) {
        const ef_token token = ef_token_at(&survey.tokens, line / survey.rows, line % survey.rows);
        ef_weigh_token(&survey, &token);
    }
}

// In the first block, each warp counts a range of the tokens, and then lists them after those of
// the warps before it. The other blocks have a thread for each token, to check its label, and to
// write its outputs if it is ignored.
__device__ __forceinline__ void order_tokens(const ef_label_survey &survey) {
    const ef_loss_rule &rule = survey.tokens.rule;
    const int warp = threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    const int64_t range = (survey.rows + blockDim.x - 1) / blockDim.x * warp_threads;
    const int64_t start = warp * range + lane, end = (warp + 1) * range;
    const auto token_at = [&](int64_t row) {
        return ef_token_at(&survey.tokens, 0, row < survey.rows ? row : -1);
    };

    griddepcontrol_launch_and_wait();
    if (blockIdx.x > 0) {
        const ef_token token = token_at(int64_t(blockIdx.x - 1) * blockDim.x + threadIdx.x);
        check_label(rule, token);
        if (token.exists && !token.counted) ef_write_ignored(&survey.tokens, &token);
        return;
    }

    __shared__ int of_warp[warp_threads];
    int own = 0;
    ef_real weight = 0;
#pragma unroll 4
    for (int64_t row = start; row < end; row += warp_threads) {
        const ef_token token = token_at(row);
        own += token.counted;
        weight += counted_weight(rule, token);
    }
    own = __reduce_add_sync(~0u, own);
    if (lane == 0) of_warp[warp] = own;
    weight = sum_block(weight); // whose barrier also publishes the counts
    const int64_t total = __reduce_add_sync(~0u, of_warp[lane]);
    int next = __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);

    for (int64_t row = start; row < end; row += warp_threads) {
        const ef_token token = token_at(row);
        const unsigned counted = __ballot_sync(~0u, token.counted);
        if (token.counted) survey.order[next + __popc(counted & ((1u << lane) - 1))] = row;
        if (row >= total && token.exists) survey.order[row] = -1;
        next += __popc(counted);
    }
    if (threadIdx.x != 0) return;
    const int64_t groups = max((total + EF_LIVE_ROWS - 1) / EF_LIVE_ROWS, int64_t(1));
    *survey.live = min(groups * EF_LIVE_ROWS, survey.rows);
    if (survey.total_weight.dtype) *reinterpret_cast<ef_real *>(survey.total_weight.data) = weight;
}

// One block.
__device__ __forceinline__ void sum_losses(const ef_loss_sum &sum) {
    griddepcontrol_launch_and_wait();
    ef_real total = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < sum.count; i += EF_LOSS_LONE_THREADS)
        total += reinterpret_cast<const ef_real *>(sum.terms.data)[i];
    total = sum_block(total);
    if (threadIdx.x != 0) return;
    if (sum.weight.dtype && ef_real_at(&sum.weight, 0) == 0) total = NAN;
    store_element(sum.loss.data, sum.loss.dtype, 0, total);
}

#endif

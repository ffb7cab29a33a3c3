// The sums over all tokens that come before and after the kernels for plain rows. No atomics are
// used, so every bit repeats.
#include "cuda/rows/loss/plain.cuh"

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_count_labels(const __grid_constant__ ef_label_count count) {
    constexpr int at_once = 8;
    const ef_matrix &labels = count.tokens.vectors[EF_TOKEN_TARGET];
    const ef_loss_rule &rule = count.tokens.rule;
    griddepcontrol_launch_and_wait();
    ef_partial_loss partial = {};
    // Backwards, so that the labels that are wanted next are the last to leave the cache.
    for (int64_t first = count.count - 1 - int64_t(blockIdx.x) * at_once * blockDim.x - threadIdx.x;
         first >= 0; first -= int64_t(gridDim.x) * at_once * blockDim.x) {
        ef_token tokens[at_once];
#pragma unroll
        for (int i = 0; i < at_once; i++) {
            int64_t batch = max(first - i * EF_LOSS_LONE_THREADS, int64_t(0));
            const int64_t row = take_remainder(batch, count.rows);
            tokens[i] = {batch, row};
            tokens[i].label = ef_whole_at(&labels, ef_token_index(&labels, &tokens[i]));
        }
#pragma unroll
        for (int i = 0; i < at_once; i++) {
            tokens[i].counted = first >= i * EF_LOSS_LONE_THREADS &&
                                (!rule.ignores || tokens[i].label != rule.ignore_index);
            partial.weight += counted_weight(rule, tokens[i]);
        }
    }
    partial = add_over_block(partial);
    if (threadIdx.x == 0) count.partials[blockIdx.x] = partial;
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_total_loss(const __grid_constant__ ef_loss_total total) {
    griddepcontrol_launch_and_wait();
    ef_partial_loss sum = {};
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < total.count; i += EF_LOSS_LONE_THREADS) {
        const ef_partial_loss partial = total.partials[i];
        sum.loss += partial.loss;
        sum.weight += partial.weight;
    }
    sum = add_over_block(sum);
    if (threadIdx.x != 0) return;
    if (total.result.dtype) write_result(total.result, sum);
    if (total.weight) *total.weight = sum.weight;
}

// The losses in f32, and what needs no arithmetic of its own.
#include "cuda/kernels/loss_kernels.cuh"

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

// One block. Each warp counts a range of the tokens, and then lists them after those of the warps
// before it.
extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_order_tokens(const __grid_constant__ ef_label_survey survey) {
    constexpr int warps = EF_LOSS_LONE_THREADS / warp_threads;
    const int warp = threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    const int64_t range = (survey.rows + blockDim.x - 1) / blockDim.x * warp_threads;
    const int64_t start = warp * range + lane, end = (warp + 1) * range;
    const auto counts = [&](int64_t row) {
        return ef_token_at(&survey.tokens, 0, row < survey.rows ? row : -1).counted;
    };

    join_stream_order();
    __shared__ int of_warp[warps];
    int own = 0;
#pragma unroll 4
    for (int64_t row = start; row < end; row += warp_threads) own += counts(row);
    own = __reduce_add_sync(~0u, own);
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();
    const int64_t total = __reduce_add_sync(~0u, of_warp[lane]);
    int next = __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);

    for (int64_t row = start; row < end; row += warp_threads) {
        const unsigned counted = __ballot_sync(~0u, counts(row));
        if (counted >> lane & 1) survey.order[next + __popc(counted & ((1u << lane) - 1))] = row;
        if (row >= total && row < survey.rows) survey.order[row] = -1;
        next += __popc(counted);
    }
    const int64_t groups = max((total + EF_LIVE_ROWS - 1) / EF_LIVE_ROWS, int64_t(1));
    if (threadIdx.x == 0) *survey.live = min(groups * EF_LIVE_ROWS, survey.rows);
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

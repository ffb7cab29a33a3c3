// The experts of a few tokens in two launches, with no sort. Their time is that of reading the
// weights, so those go straight from memory into the A fragments of mma.sync. The 8 columns of B
// are a batch: up to 8 pairs of one expert, which the first of them leads.
#include "cuda/common/alarm.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/experts/gate_rule.cuh"
#include "cuda/experts/parameters.h"
#include "cuda/ptx/streaming.cuh"

constexpr int batch_pairs = 8, step_k = 32;

// The block's copy of each pair's expert, or of what it has in place of a row.
struct Choices {
    int experts[EF_FEW_PAIRS];

    __device__ __forceinline__ void load(const ef_few_experts &problem) {
        const unsigned pair = threadIdx.x, choices = problem.choices;
        if (pair < problem.tokens * choices)
            experts[pair] =
                ef_group_of(&problem.indices, problem.experts, pair / choices, pair % choices);
        __syncthreads();
    }

    // The pair in the lane's column of the batch that `leader` leads, or -1. Lane 0 gets -1 only if
    // it leads none.
    __device__ __forceinline__ int pair_in_batch(int leader, int pairs) const {
        const int expert = experts[leader], lane = threadIdx.x % warp_threads;
        const auto same = [&](int first, int end) {
            return __ballot_sync(~0u, first + lane < end && experts[first + lane] == expert);
        };
        int before = 0;
        for (int first = 0; first < leader; first += warp_threads)
            before += __popc(same(first, leader));
        if (expert < 0 || before % batch_pairs != 0) return -1;
        int found = -1;
        for (int first = leader, skipped = lane / 4; first < pairs; first += warp_threads) {
            const unsigned mask = same(first, pairs);
            if (skipped >= 0 && skipped < __popc(mask)) found = first + __fns(mask, 0, skipped + 1);
            skipped -= __popc(mask);
        }
        return found;
    }
};

// The lane's sums are of the columns 2 (lane % 4) and the next. This is the pair of one of them.
__device__ __forceinline__ int pair_of_sum(int own_pair, int column) {
    return __shfl_sync(~0u, own_pair, 4 * (threadIdx.x % 4 * 2 + column));
}

template <typename Element>
__device__ __forceinline__ const Element *row_in(const ef_matrix &matrix, int batch, int64_t row) {
    return reinterpret_cast<const Element *>(matrix.data) + ef_offset_in(&matrix, batch, row, 0);
}

// One of so many parts of K. Each quad of lanes gives two rows of A, of which the lower may be
// null, and a column of B. The order of K is free, so a lane takes 8 neighbours as its part of two
// MMAs.
template <typename Element>
__device__ __forceinline__ void multiply(const Element *upper, const Element *lower,
                                         const Element *input, int k, int part, int parts,
                                         float (&sums)[4]) {
    constexpr int in_flight = 4;
    const int span = (k + parts * step_k - 1) / (parts * step_k) * step_k;
    const int end = min((part + 1) * span, k), own = threadIdx.x % 4 * 8;
#pragma unroll 1
    for (int first = part * span; first < end; first += in_flight * step_k) {
        uint4 high[in_flight] = {}, low[in_flight] = {}, b[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            const int at = first + i * step_k + own;
            ld_streaming_if(at < end, high[i], upper + at);
            ld_streaming_if(at < end && lower, low[i], lower + at);
            ld_global_if(at < end, b[i], reinterpret_cast<const uint4 *>(input + at));
        }
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            const uint32_t a[] = {high[i].x, low[i].x, high[i].y, low[i].y,
                                  high[i].z, low[i].z, high[i].w, low[i].w};
            const uint32_t words[] = {b[i].x, b[i].y, b[i].z, b[i].w};
            mma_sync_m16n8k16<Element>(sums, a, words);
            mma_sync_m16n8k16<Element>(sums, a + 4, words + 2);
        }
    }
}

__device__ __forceinline__ float element_or_0(const ef_matrix &matrix, int batch, int row,
                                              int column) {
    const int64_t at = ef_offset_in(&matrix, batch, row, column);
    return matrix.dtype ? load_element<float>(matrix.data, matrix.dtype, at) : 0;
}

// A block has 8 columns of a batch's hidden. A's upper rows are their gates' and its lower their
// values', so that partners meet in one thread. The warps share out K.
template <typename Element>
__device__ __forceinline__ void find_hidden(const ef_few_experts &problem) {
    __shared__ Choices choices;
    __shared__ float4 partials[EF_EXPERTS_WARPS][warp_threads];
    const unsigned warp = threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    const unsigned across = problem.width / EF_FEW_HIDDEN_COLUMNS, leader = blockIdx.x / across;
    const int column = blockIdx.x % across * EF_FEW_HIDDEN_COLUMNS + lane / 4;
    // In this order, so that the next kernel may read the indices before its own wait.
    griddepcontrol_wait();
    griddepcontrol_launch();
    choices.load(problem);
    const int pair = choices.pair_in_batch(leader, problem.tokens * problem.choices);
    if (__shfl_sync(~0u, pair, 0) < 0) return;

    const int expert = choices.experts[leader];
    const bool has_value = problem.value_weight.dtype;
    float sums[4] = {};
    multiply(row_in<Element>(problem.gate_weight, expert, column),
             has_value ? row_in<Element>(problem.value_weight, expert, column) : nullptr,
             row_in<Element>(problem.x, 0, max(pair, int(leader)) / int(problem.choices)),
             problem.features, warp, EF_EXPERTS_WARPS, sums);
    partials[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (warp > 0) return;

    const float gate_bias = element_or_0(problem.gate_bias, expert, 0, column);
    const float value_bias = element_or_0(problem.value_bias, expert, 0, column);
    Fragment<float, 1, 2> gates = {{{gate_bias, gate_bias}}}, slopes;
    float values[] = {value_bias, value_bias};
#pragma unroll
    for (int i = 0; i < EF_EXPERTS_WARPS; i++) {
        const float4 four = partials[i][lane];
        gates.at[0][0] += four.x, gates.at[0][1] += four.y, values[0] += four.z,
            values[1] += four.w;
    }
    activate_gates(problem.rule, gates, slopes);
#pragma unroll
    for (int j = 0; j < 2; j++) {
        const float factor = has_value ? factor_of_value(problem.rule, values[j]) : 1;
        if (const int row = pair_of_sum(pair, j); row >= 0)
            reinterpret_cast<Element *>(
                problem.hidden.data)[row * problem.hidden.row_stride + column] =
                narrow<Element>(gates.at[0][j] * factor);
    }
}

// While the last blocks of hidden finish, each warp asks L2 for one row of the block's weights.
template <typename Element>
__device__ __forceinline__ void prefetch_down(const ef_few_experts &problem, const Choices &choices,
                                              int pairs, int left) {
    static_assert(EF_FEW_DOWN_THREADS == EF_FEW_DOWN_COLUMNS * warp_threads);
    constexpr int line = 128 / sizeof(Element);
    const int row = left + threadIdx.x / warp_threads, lane = threadIdx.x % warp_threads;
    if (row >= problem.features) return;
    for (int pair = 0; pair < pairs; pair++) {
        const int expert = choices.experts[pair];
        if (expert < 0) continue;
        for (int k = lane * line; k < problem.width; k += warp_threads * line)
            prefetch_l2(row_in<Element>(problem.down_weight, expert, row) + k);
    }
}

// A block has 16 columns of y. Its warps share out the batches, and K too if there are few. Then a
// thread sums the pairs of each token.
template <typename Element>
__device__ __forceinline__ void project_down(const ef_few_parameters &parameters) {
    const ef_few_experts &problem = parameters.problem;
    constexpr int warps = EF_FEW_DOWN_THREADS / warp_threads, columns = EF_FEW_DOWN_COLUMNS;
    __shared__ Choices choices;
    __shared__ float partials[EF_FEW_PAIRS][columns]; // for each part of each pair
    const int pairs = problem.tokens * problem.choices, parts = max(warps / pairs, 1);
    const int left = blockIdx.x * columns, own = threadIdx.x % warp_threads / 4;
    __threadfence(); // L1 may still hold an earlier call's indices
    choices.load(problem);
    prefetch_down<Element>(problem, choices, parameters.prefetched_pairs, left);
    griddepcontrol_launch_and_wait();

    for (int item = threadIdx.x / warp_threads; item < pairs * parts; item += warps) {
        const int leader = item / parts, part = item % parts, expert = choices.experts[leader];
        const int pair = choices.pair_in_batch(leader, pairs);
        if (__shfl_sync(~0u, pair, 0) < 0) continue;
        const Element *const upper = row_in<Element>(problem.down_weight, expert, left + own);
        float sums[4] = {};
        multiply(upper,
                 left + 8 < problem.features ? upper + 8 * problem.down_weight.row_stride : nullptr,
                 row_in<Element>(problem.hidden, 0, max(pair, leader)), problem.width, part, parts,
                 sums);
#pragma unroll
        for (int j = 0; j < 2; j++)
            if (const int row = pair_of_sum(pair, j); row >= 0) {
                partials[row * parts + part][own] = sums[j];
                partials[row * parts + part][own + 8] = sums[2 + j];
            }
    }
    __syncthreads();

    const int across = threadIdx.x % columns, column = left + across;
    if (column >= problem.features) return;
    for (int token = threadIdx.x / columns; token < problem.tokens;
         token += EF_FEW_DOWN_THREADS / columns) {
        float sum = 0;
        for (int choice = 0; choice < problem.choices; choice++) {
            const int pair = token * problem.choices + choice, expert = choices.experts[pair];
            if (expert == EF_BAD_ROW) sum = NAN;
            if (expert == EF_BAD_ROW && column == 0) report_bad_expert(parameters.alarm);
            if (expert < 0) continue;
            float result = element_or_0(problem.down_bias, expert, 0, column);
            for (int part = 0; part < parts; part++)
                result += partials[pair * parts + part][across];
            sum = fmaf(element_or_0(problem.weights, 0, token, choice), result, sum);
        }
        store_element(problem.y.data, problem.y.dtype, ef_offset_in(&problem.y, 0, token, column),
                      sum);
    }
}

#define EF_KERNELS(suffix, Element)                                                                \
    extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS, 3)                            \
        mma_few_hidden_##suffix(const __grid_constant__ ef_few_parameters parameters) {            \
        find_hidden<Element>(parameters.problem);                                                  \
    }                                                                                              \
    extern "C" __global__ void __launch_bounds__(EF_FEW_DOWN_THREADS, 1)                           \
        mma_few_down_##suffix(const __grid_constant__ ef_few_parameters parameters) {              \
        project_down<Element>(parameters);                                                         \
    }
EF_KERNELS(bf16, __nv_bfloat16)
EF_KERNELS(f16, __half)

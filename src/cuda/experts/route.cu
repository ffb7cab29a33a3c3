// Sorts the pairs by counting, in three launches. The sort is stable, so that each expert sums its
// weights' gradients in the same order every time.
#include "cuda/common/alarm.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/experts/parameters.h"
#include "cuda/ptx/sm80.cuh"

__device__ __forceinline__ int own_warp() {
    return blockIdx.x * EF_EXPERTS_WARPS + threadIdx.x / warp_threads;
}

__device__ __forceinline__ int expert_of(const ef_routing &routing, unsigned pair) {
    const unsigned choices = routing.choices;
    return ef_group_of(&routing.indices, routing.groups.count, pair / choices, pair % choices);
}

// Leaves in pair_rows how many of the same expert's pairs go before each, within its segment.
extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_count_pairs(const __grid_constant__ ef_route_parameters parameters) {
    const ef_routing &routing = parameters.routing;
    const int segment = own_warp(), lane = threadIdx.x % warp_threads;
    griddepcontrol_launch_and_wait();
    if (segment >= parameters.segments) return;
    if (segment == 0 && lane == 0) *parameters.finished_blocks = 0;
    int32_t *const counts = parameters.counts + segment;
    for (int expert = lane; expert < routing.groups.count; expert += warp_threads)
        counts[expert * parameters.segments] = 0;

    const int first = segment * parameters.segment_pairs;
    const int end = min(int(routing.tokens * routing.choices) - first, parameters.segment_pairs);
    for (int done = 0; done < end; done += warp_threads) {
        const int pair = first + done + lane;
        const int expert = done + lane < end ? expert_of(routing, pair) : EF_NO_ROW;
        const unsigned peers = __match_any_sync(~0u, expert);
        __syncwarp(); // the counts have been written
        const int before = expert >= 0 ? counts[expert * parameters.segments] : 0;
        __syncwarp();
        if (expert < 0) continue;
        routing.pair_rows[pair] = before + __popc(peers & ((1u << lane) - 1));
        if (peers >> lane == 1) counts[expert * parameters.segments] = before + __popc(peers);
    }
}

// A warp calls visit(i, the sum of the terms before it) for each i, and gets the sum of all.
template <typename Term, typename Visit>
__device__ __forceinline__ int scan(int count, Term term, Visit visit) {
    const int lane = threadIdx.x % warp_threads;
    int total = 0, next = lane < count ? term(lane) : 0;
    for (int i = lane; i - lane < count; i += warp_threads) {
        const int own = next;
        next = i + warp_threads < count ? term(i + warp_threads) : 0;
        int sum = own;
#pragma unroll
        for (int distance = 1; distance < warp_threads; distance *= 2) {
            const int lower = __shfl_up_sync(~0u, sum, distance);
            if (lane >= distance) sum += lower;
        }
        if (i < count) visit(i, total + sum - own);
        total += __shfl_sync(~0u, sum, warp_threads - 1);
    }
    return total;
}

// A warp scans each expert's segments, and leaves its size in `ends`. The block that finishes last
// then lays out the groups.
extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_scan_pairs(const __grid_constant__ ef_route_parameters parameters) {
    const ef_groups &groups = parameters.routing.groups;
    griddepcontrol_launch_and_wait();
    if (const int expert = own_warp(); expert < groups.count) {
        int32_t *const counts = parameters.counts + expert * parameters.segments;
        const int size = scan(
            parameters.segments, [&](int i) { return counts[i]; },
            [&](int i, int before) { counts[i] = before; });
        if (threadIdx.x % warp_threads == 0) groups.ends[expert] = size;
    }
    __threadfence();
    __syncthreads();
    const bool is_last = __syncthreads_or(
        threadIdx.x == 0 && atomicAdd(parameters.finished_blocks, 1) == gridDim.x - 1);
    if (!is_last || threadIdx.x >= warp_threads) return;
    __threadfence();
    const int rows = scan(
        groups.count,
        [&](int i) { return (__ldcg(groups.ends + i) + EF_GROUP_ROWS - 1) & -EF_GROUP_ROWS; },
        [&](int i, int start) {
            groups.starts[i] = start;
            groups.ends[i] = start + __ldcg(groups.ends + i);
        });
    if (threadIdx.x == 0) groups.starts[groups.count] = rows;
}

// A null `pair` stands for a row that has none.
__device__ __forceinline__ void fill_row(const ef_routing &routing, int row, const uint2 *pair) {
    routing.row_tokens[row] = pair ? int(pair->x) : -1;
    const ef_matrix &weights = routing.weights, &target = routing.row_weights;
    if (!target.dtype) return;
    const int64_t at = pair ? ef_offset_in(&weights, 0, pair->x, pair->y) : 0;
    if (target.dtype == EF_F64)
        reinterpret_cast<double *>(target.data)[row] =
            pair ? reinterpret_cast<const double *>(weights.data)[at] : 0;
    else
        reinterpret_cast<float *>(target.data)[row] =
            pair ? load_element<float>(weights.data, weights.dtype, at) : 0;
}

__device__ __forceinline__ void place_pair(const ef_route_parameters &parameters, unsigned pair) {
    const ef_routing &routing = parameters.routing;
    const int expert = expert_of(routing, pair);
    if (expert == EF_BAD_ROW) report_bad_expert(parameters.alarm);
    if (expert < 0) {
        routing.pair_rows[pair] = expert;
        return;
    }
    const int row = routing.pair_rows[pair] +=
        routing.groups.starts[expert] +
        parameters.counts[expert * parameters.segments + pair / parameters.segment_pairs];
    const unsigned choices = routing.choices;
    const uint2 place = {pair / choices, pair % choices};
    fill_row(routing, row, &place);
}

// Finds the last group that starts at the row or before it. Past them all, that is one too many.
__device__ __forceinline__ void mark_row(const ef_routing &routing, int row) {
    const ef_groups &groups = routing.groups;
    int group = 0;
    for (int end = groups.count + 1; end - group > 1;) {
        const int middle = (group + end) / 2;
        (groups.starts[middle] <= row ? group : end) = middle;
    }
    if (group == groups.count || row >= groups.ends[group]) fill_row(routing, row, nullptr);
    if (row % EF_GROUP_ROWS == 0) groups.of_tiles[row / EF_GROUP_ROWS] = group;
}

// Each thread takes a pair, and a row.
extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_place_pairs(const __grid_constant__ ef_route_parameters parameters) {
    const ef_routing &routing = parameters.routing;
    const int index = blockIdx.x * EF_EXPERTS_THREADS + threadIdx.x;
    griddepcontrol_launch_and_wait();
    if (index < routing.tokens * routing.choices) place_pair(parameters, index);
    if (index < routing.rows) mark_row(routing, index);
}

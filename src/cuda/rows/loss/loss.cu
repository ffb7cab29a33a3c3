// The losses in f32, and what needs no arithmetic of its own.
#define LOSS_KERNEL(name) name##_f32
#include "cuda/rows/loss/entry_points.cuh"

// A warp for each row. Gives the largest magnitude that it would have without a unit.
extern "C" __global__ void __launch_bounds__(EF_LOSS_THREADS)
    ef_find_peaks(const __grid_constant__ ef_unit_search search) {
    const ef_row_move &move = search.move;
    const int64_t i = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / warp_threads;
    griddepcontrol_launch_and_wait();
    if (i >= move.rows || move.order[i] < 0) return;
    const ef_matrix source = row_of(move.source, move.order[i]);
    float peak = source.dtype ? 0 : 1;
    for_each_chunk(source.dtype ? move.columns : 0, [&](const Place &place) {
        Chunk values;
        load_fragment(source, place, values);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++)
            if (j < place.columns) peak = fmaxf(peak, fabsf(values.at[0][j]));
    });
    peak = max_lanes(peak);
    if (threadIdx.x % warp_threads == 0)
        search.peaks[i] = peak * ef_row_scale(&move, i) * ef_token_scale(&move, i);
}

// One block. What is not finite has no say, since nothing can save its row.
extern "C" __global__ void __launch_bounds__(EF_LOSS_LONE_THREADS)
    ef_find_unit(const __grid_constant__ ef_unit_search search) {
    const ef_row_move &move = search.move;
    griddepcontrol_launch_and_wait();
    float largest = 0;
    for (int64_t i = threadIdx.x; i < move.rows; i += blockDim.x) {
        if (move.order[i] < 0) continue;
        const float magnitude = fabsf(search.peaks ? search.peaks[i] : ef_token_scale(&move, i));
        if (isfinite(magnitude)) largest = fmaxf(largest, magnitude);
    }
    largest = max_block(largest);
    if (threadIdx.x == 0)
        *move.unit = largest > 0 ? ef_unit_for(largest, search.peaks ? 15 : 0) : 1;
}

// The gate of the experts' sorted rows as a pass, for the rules and dtypes that no GEMM's epilogue
// has. A warp takes a row.
#include "cuda/common/tiling.cuh"
#include "cuda/experts/gate_rule.cuh"
#include "cuda/experts/parameters.h"

// Gives the lane's part of the row's dot.
template <typename Real, int Width>
__device__ __forceinline__ Real gate_chunk(const ef_expert_gate &problem, const Place &place,
                                           Real weight) {
    using Chunk = Fragment<Real, 1, Width>;
    const Real limit = problem.rule.limit;
    Chunk gate, value = {}, dhidden = {}, active, slopes, hidden;
    load_fragment(problem.gate, place, gate);
    if (problem.value.dtype) load_fragment(problem.value, place, value);
    if (problem.dhidden.dtype) load_fragment(problem.dhidden, place, dhidden);
    activate_gates(problem.rule, active = gate, slopes);

    Real dot = 0;
#pragma unroll
    for (int j = 0; j < Width; j++) {
        Real &z = gate.at[0][j], &v = value.at[0][j];
        const Real factor = problem.value.dtype ? factor_of_value(problem.rule, v) : 1;
        const Real a = active.at[0][j], weighted = dhidden.at[0][j] * weight;
        if (j < place.columns) dot += dhidden.at[0][j] * (a * factor);
        hidden.at[0][j] = a * factor * weight;
        z = z > limit ? 0 : weighted * factor * slopes.at[0][j];
        v = fabs(v) > limit ? 0 : weighted * a;
    }
    if (problem.hidden.dtype) store_fragment(problem.hidden, place, hidden);
    if (problem.dgate.dtype) store_fragment(problem.dgate, place, gate);
    if (problem.dvalue.dtype) store_fragment(problem.dvalue, place, value);
    return dot;
}

template <typename Real> __device__ __forceinline__ void gate_row(const ef_expert_gate &problem) {
    constexpr int width = 32 / sizeof(Real);
    const int row = blockIdx.x * EF_EXPERTS_WARPS + threadIdx.x / warp_threads;
    const int lane = threadIdx.x % warp_threads;
    griddepcontrol_launch_and_wait();
    if (row >= *problem.live_rows) return;
    const Real weight = problem.row_weights.dtype
                            ? reinterpret_cast<const Real *>(problem.row_weights.data)[row]
                            : 1;
    Real dot = 0;
#pragma unroll 1
    for (int64_t column = lane * width; column < problem.columns; column += warp_threads * width)
        dot += gate_chunk<Real, width>(
            problem, {0, row, column, 0, 1, clamp_count(problem.columns - column, width)}, weight);
    dot = sum_lanes(dot);
    if (problem.dots.dtype && lane == 0)
        reinterpret_cast<Real *>(problem.dots.data)[row * problem.dots.row_stride] = dot;
}

extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_expert_gate_f32(const __grid_constant__ ef_expert_gate problem) {
    gate_row<float>(problem);
}

extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)
    ef_expert_gate_f64(const __grid_constant__ ef_expert_gate problem) {
    gate_row<double>(problem);
}

// The steps of attention's general path, and ef_merge_attention, with a warp to each row.
#include "backend/attention_general.h"
#include "cuda/common/reduce.cuh"

#define EF_ROW_FUNCTION static __device__ __forceinline__

// First what math/row_view.h asks for.
template <typename real> struct Warp {
    enum { LANES = 32 };
    EF_ROW_FUNCTION int lane() { return threadIdx.x % LANES; }

    template <typename Combine> EF_ROW_FUNCTION real reduce(real x, Combine combine) {
        __syncwarp();
#pragma unroll
        for (int distance = LANES / 2; distance > 0; distance /= 2)
            x = combine(x, shuffle_xor(x, distance));
        return x;
    }
    EF_ROW_FUNCTION real sum_over_lanes(real x) {
        return reduce(x, [](real a, real b) { return a + b; });
    }
    EF_ROW_FUNCTION real maximum_over_lanes(real x) {
        return reduce(x, [](real a, real b) { return maximum_or_nan(a, b); });
    }

    EF_ROW_FUNCTION real get(const char *data, ef_dtype dtype, int64_t index) {
        return load_element<real>(data, dtype, index);
    }
    EF_ROW_FUNCTION void put(char *data, ef_dtype dtype, int64_t index, real value) {
        store_element(data, dtype, index, value);
    }

    EF_ROW_FUNCTION float settled(ef_dtype, float x) { return __fadd_rn(x, 0); }
    EF_ROW_FUNCTION double settled(ef_dtype, double x) { return __dadd_rn(x, 0); }
    EF_ROW_FUNCTION real exp_in(ef_dtype, real x) { return exponential(x); }

#include "math/attention_rows.h"
#include "math/merge_rows.h"

    template <typename Work> EF_ROW_FUNCTION void share_rows(int64_t rows, Work work) {
        const int64_t warps = blockDim.x / LANES;
        for (int64_t row = blockIdx.x * warps + threadIdx.x / LANES; row < rows;
             row += gridDim.x * warps)
            work(row);
    }
    EF_ROW_FUNCTION void run(const ef_attention_stage &stage) {
        share_rows(stage.rows, [&](int64_t row) { run_stage_row(&stage, row); });
    }
    EF_ROW_FUNCTION void run(const ef_merge_problem &problem) {
        share_rows(problem.rows, [&](int64_t row) { merge_row(&problem, row); });
    }
};

extern "C" __global__ void ef_attention_step_f32(const __grid_constant__ ef_attention_stage stage) {
    Warp<float>::run(stage);
}

extern "C" __global__ void ef_attention_step_f64(const __grid_constant__ ef_attention_stage stage) {
    Warp<double>::run(stage);
}

extern "C" __global__ void ef_merge_attention_f32(const __grid_constant__ ef_merge_problem merge) {
    Warp<float>::run(merge);
}

extern "C" __global__ void ef_merge_attention_f64(const __grid_constant__ ef_merge_problem merge) {
    Warp<double>::run(merge);
}

// Sums each token's sorted rows, in the order of its choices. A thread has 16 bytes of each row.
#include "cuda/common/tiling.cuh"
#include "cuda/experts/parameters.h"

template <typename Element, typename Real>
__device__ __forceinline__ void combine_chunk(const ef_combination &problem, unsigned token,
                                              int64_t column) {
    constexpr int width = 16 / sizeof(Element), in_flight = 4;
    const unsigned batch = token / unsigned(problem.extents.rows);
    const Place place = {batch,  token - batch * problem.extents.rows,
                         column, 0,
                         1,      clamp_count(problem.extents.columns - column, width)};
    const int choices = problem.choices;
    const int32_t *const pair_rows = problem.pair_rows + token * choices;
    const Element *const sorted = reinterpret_cast<const Element *>(problem.sorted.data) + column;
    const ef_matrix &weights = problem.weights;

    Fragment<Real, 1, width> sums = {};
#pragma unroll 1
    for (int first = 0; first < choices; first += in_flight) {
        int rows[in_flight];
        Packed<Element, width> terms[in_flight];
        // A pair without a row loads the first, since a conditional load would be waited for.
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            rows[i] = first + i < choices ? pair_rows[first + i] : EF_NO_ROW;
            terms[i] = *reinterpret_cast<const Packed<Element, width> *>(
                sorted + max(rows[i], 0) * problem.sorted.row_stride);
        }
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            Real weight = rows[i] == EF_BAD_ROW ? NAN : 1;
            if (weights.dtype && rows[i] >= 0)
                weight = load_element<Real>(weights.data, weights.dtype,
                                            ef_offset_in(&weights, batch, place.row, first + i));
#pragma unroll
            for (int j = 0; j < width; j++)
                if (rows[i] != EF_NO_ROW) sums.at[0][j] += weight * widen<Real>(terms[i].at[j]);
        }
    }
    if (problem.add) {
        Fragment<Real, 1, width> contents;
        load_fragment(problem.y, place, contents);
        update(sums, contents, [](Real sum, Real content) { return sum + content; });
    }
    store_fragment(problem.y, place, sums);
}

template <typename Element, typename Real>
__device__ __forceinline__ void combine(const ef_combination &problem) {
    constexpr int width = 16 / sizeof(Element);
    const uint64_t chunks = (problem.extents.columns + width - 1) / width;
    const uint64_t count = problem.extents.batch * problem.extents.rows * chunks;
    griddepcontrol_launch_and_wait();
    for (uint64_t i = uint64_t(blockIdx.x) * EF_EXPERTS_THREADS + threadIdx.x; i < count;
         i += uint64_t(gridDim.x) * EF_EXPERTS_THREADS)
        combine_chunk<Element, Real>(problem, i / chunks, i % chunks * width);
}

#define EF_KERNEL(name, Element, Real)                                                             \
    extern "C" __global__ void __launch_bounds__(EF_EXPERTS_THREADS)                               \
        name(const __grid_constant__ ef_combination problem) {                                     \
        combine<Element, Real>(problem);                                                           \
    }
EF_KERNEL(ef_combine_bf16, __nv_bfloat16, float)
EF_KERNEL(ef_combine_f16, __half, float)
EF_KERNEL(ef_combine_f32, float, float)
EF_KERNEL(ef_combine_f64, double, double)

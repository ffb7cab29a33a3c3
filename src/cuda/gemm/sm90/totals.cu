// y = scale * a * b^T in f32, perhaps times an f32 number and plus an f32 matrix, straight from the
// registers. That is slow beside a short depth, but lets a long one use the largest tiles.
#include "cuda/gemm/sm90/mainloop.cuh"

// The memory does the sum, so nothing waits for y to arrive. Each element gets just one term, so
// the bits repeat.
__device__ __forceinline__ void add_in_memory(float *pair, const float (&values)[2]) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(pair), "f"(values[0]), "f"(values[1])
                 : "memory");
}

template <typename Tile, typename> struct Epilogue : EpilogueDefaults {
    // Calls visit(elements, accumulators) on each run of `Width` in a matrix with dense rows.
    template <int Width, typename Visit>
    static __device__ __forceinline__ void
    for_runs(const ef_hopper_parameters &parameters, const Site &site, const ef_matrix &matrix,
             typename Tile::Accumulators &accumulators, Visit visit) {
        const int left = site.column + site.thread_column();
#pragma unroll
        for (int row = 0; row < 2 * Tile::blocks; row++) {
            const int index = site.row + site.thread_row(row);
            const int columns = index < parameters.rows ? parameters.columns - left : 0;
            float *const line = reinterpret_cast<float *>(matrix.data) +
                                site.batch * matrix.batch_stride + index * matrix.row_stride + left;
            for_each(accumulators, [&](float &value, int own_row, int column) {
                if (own_row == row && column % Width == 0 && column < columns)
                    visit(line + column, reinterpret_cast<float(&)[Width]>(value));
            });
        }
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        const ef_epilogue &epilogue = parameters.epilogue;
        const bool multiplies = epilogue.op_count > 0 && epilogue.ops[0].kind == EF_OP_MULTIPLY;
        const ef_matrix &y = epilogue.y, &addend = epilogue.ops[multiplies].operand;
        const bool adds = epilogue.op_count > multiplies;
        const float scale =
            parameters.scale *
            (multiplies ? *reinterpret_cast<const float *>(epilogue.ops[0].operand.data) : 1);
        const bool in_place = adds && addend.data == y.data && addend.row_stride == y.row_stride &&
                              addend.batch_stride == y.batch_stride;
        const bool in_pairs = (uintptr_t(y.data) / sizeof(float) | y.row_stride | y.batch_stride |
                               parameters.columns) %
                                  2 ==
                              0;
        for_each(accumulators, [&](float &value, int, int) { value *= scale; });
        if (adds && !(in_place && in_pairs))
            for_runs<1>(parameters, site, addend, accumulators,
                        [](float *element, float(&values)[1]) { values[0] += *element; });
        if (!in_pairs)
            for_runs<1>(parameters, site, y, accumulators,
                        [](float *element, float(&values)[1]) { *element = values[0]; });
        else if (in_place)
            for_runs<2>(parameters, site, y, accumulators,
                        [](float *pair, float(&values)[2]) { add_in_memory(pair, values); });
        else
            for_runs<2>(parameters, site, y, accumulators, [](float *pair, float(&values)[2]) {
                *reinterpret_cast<float2 *>(pair) = {values[0], values[1]};
            });
        __syncwarp();
    }
};

EF_HOPPER_TOTALS_TILES(EF_HOPPER_KERNEL_FOR_EITHER)

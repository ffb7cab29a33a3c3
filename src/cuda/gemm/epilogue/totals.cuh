// y = scale * a * b^T in f32, perhaps times an f32 number and plus an f32 matrix, straight from the
// registers. That is slow beside a short K, but lets a long one use the largest tiles.
#ifndef EF_CUDA_GEMM_EPILOGUE_TOTALS_CUH
#define EF_CUDA_GEMM_EPILOGUE_TOTALS_CUH

#include "cuda/gemm/epilogue/tile.cuh"

template <typename Tile, typename> struct TotalsEpilogue : EpilogueDefaults {
    using Params = ef_ops_params;

    // Calls visit(elements, accumulators) on each run of `Width` in a matrix with contiguous rows.
    template <int Width, typename Visit>
    static __device__ __forceinline__ void for_runs(const Tile &tile, const ef_matrix &matrix,
                                                    typename Tile::Accumulators &accumulators,
                                                    Visit visit) {
        const int left = tile.column + tile.thread_column();
#pragma unroll
        for (int row = 0; row < 2 * Tile::blocks; row++) {
            const int index = tile.row + tile.thread_row(row);
            const int columns = index < tile.shape.m ? tile.shape.n - left : 0;
            float *const line = reinterpret_cast<float *>(matrix.data) +
                                tile.batch * matrix.batch_stride + index * matrix.row_stride + left;
            for_each(accumulators, [&](float &value, int own_row, int column) {
                if (own_row == row && column % Width == 0 && column < columns)
                    visit(line + column, reinterpret_cast<float(&)[Width]>(value));
            });
        }
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        const ef_epilogue &epilogue = params.rest;
        const bool multiplies = epilogue.op_count > 0 && epilogue.ops[0].kind == EF_OP_MULTIPLY;
        const ef_matrix &y = epilogue.y, &addend = epilogue.ops[multiplies].operand;
        const bool adds = epilogue.op_count > multiplies;
        const float scale =
            params.logits.scale *
            (multiplies ? *reinterpret_cast<const float *>(epilogue.ops[0].operand.data) : 1);
        const bool in_place = adds && addend.data == y.data && addend.row_stride == y.row_stride &&
                              addend.batch_stride == y.batch_stride;
        const uint64_t offsets =
            uintptr_t(y.data) / sizeof(float) | y.row_stride | y.batch_stride | tile.shape.n;
        const bool in_pairs = offsets % 2 == 0;
        for_each(accumulators, [&](float &value, int, int) { value *= scale; });
        if (adds && !(in_place && in_pairs))
            for_runs<1>(tile, addend, accumulators,
                        [](float *element, float(&values)[1]) { values[0] += *element; });
        if (!in_pairs)
            for_runs<1>(tile, y, accumulators,
                        [](float *element, float(&values)[1]) { *element = values[0]; });
        else if (in_place) // nothing waits for y; an element gets one term, so the bits repeat
            for_runs<2>(tile, y, accumulators,
                        [](float *pair, float(&values)[2]) { red_add_v2(pair, values); });
        else
            for_runs<2>(tile, y, accumulators, [](float *pair, float(&values)[2]) {
                *reinterpret_cast<float2 *>(pair) = {values[0], values[1]};
            });
        __syncwarp();
    }
};

#endif

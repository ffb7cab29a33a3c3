// y = exp(z - lse - remainder), perhaps times a factor for each row, in the dtype of a and b.
#ifndef EF_CUDA_GEMM_EPILOGUE_EXP_CUH
#define EF_CUDA_GEMM_EPILOGUE_EXP_CUH

#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename Element> struct ExpEpilogue : Vectors<Tile, EF_COLUMN_VECTORS> {
    using Params = ef_exp_params;

    // A quad of lanes holds four rows, and each lane loads for one of them.
    RawElement for_row[EF_ROW_VECTORS] = {};

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        Vectors<Tile, EF_COLUMN_VECTORS>::prepare(params, tile);
        const int row = tile.row + tile.thread_row(tile.lane % 4);
#pragma unroll
        for (int which = 0; which < EF_ROW_VECTORS; which++) {
            const ef_matrix &vector = params.row_vectors[which];
            if (vector.dtype)
                for_row[which].load(vector,
                                    tile.batch * vector.batch_stride + row * vector.row_stride,
                                    row < tile.shape.m);
        }
    }

    // A block at a time, so that the first is on its way out while the second is computed.
    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        const auto at_row = [&](int which, int index) {
            return __shfl_sync(~0u, for_row[which].widened(params.row_vectors[which].dtype), index,
                               4);
        };
        this->form_logits(params.logits, tile, accumulators);
        if (params.logits.vectors[EF_COLUMN_LSE].dtype)
            for_each(accumulators, [&](float &value, int, int column) {
                value = subtract_lse(value, this->at_column(tile, EF_COLUMN_LSE, column)) -
                        this->at_column(tile, EF_COLUMN_REMAINDER, column);
            });

#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            auto &values = reinterpret_cast<float(&)[1][Tile::registers]>(accumulators[block]);
            float lse[2], remainder[2];
#pragma unroll
            for (int row = 0; row < 2; row++) {
                lse[row] = at_row(EF_ROW_LSE, 2 * block + row);
                remainder[row] = at_row(EF_ROW_REMAINDER, 2 * block + row) * log2_e;
            }
            // An empty row is 0 whatever its z, so that becomes finite, and its lse +inf.
            if (__any_sync(~0u, isinf(lse[0]) || isinf(lse[1])))
                for_each(values,
                         [&](float &value, int row, int) { value = isinf(lse[row]) ? 0 : value; });
#pragma unroll
            for (float &each : lse) each = isinf(each) ? INFINITY : each;

            // Subtracted before the change of base, the lse cancels a large z exactly.
            for_each(values, [&](float &value, int row, int) {
                value = power_of_two(fmaf(value - lse[row], log2_e, -remainder[row]));
            });
            if (params.row_vectors[EF_ROW_FACTOR].dtype) {
                const float factors[] = {at_row(EF_ROW_FACTOR, 2 * block),
                                         at_row(EF_ROW_FACTOR, 2 * block + 1)};
                for_each(values, [&](float &value, int row, int) { value *= factors[row]; });
            }
            store_block<Element>(tile, accumulators, block);
        }
    }
};

#endif

// y = exp(z - lse - remainder), perhaps times a factor for each row, in the dtype of a and b.
#include "cuda/gemm/sm90/store.cuh"
#include "cuda/gemm/sm90/vectors.cuh"

template <typename Tile, typename Element> struct Epilogue : Vectors<Tile, EF_HOPPER_VECTORS> {
    // Of the four lanes that hold four rows, each loads for one.
    RawElement for_row[EF_HOPPER_ROW_VECTORS] = {};

    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        Vectors<Tile, EF_HOPPER_VECTORS>::prepare(parameters, site);
        const int row = site.row + site.thread_row(site.lane % 4);
#pragma unroll
        for (int which = 0; which < EF_HOPPER_ROW_VECTORS; which++) {
            const ef_matrix &vector = parameters.row_vectors[which];
            if (vector.dtype)
                for_row[which].load(vector,
                                    site.batch * vector.batch_stride + row * vector.row_stride,
                                    row < parameters.rows);
        }
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        const auto at_row = [&](int which, int index) {
            return __shfl_sync(~0u, for_row[which].widened(parameters.row_vectors[which].dtype),
                               index, 4);
        };
        this->form_logits(parameters, site, accumulators);
        if (parameters.vectors[EF_HOPPER_LSE].dtype)
            for_each(accumulators, [&](float &value, int, int column) {
                value = subtract_lse(value, this->at_column(site, EF_HOPPER_LSE, column)) -
                        this->at_column(site, EF_HOPPER_REMAINDER, column);
            });

            // A block at a time, so that the first is on its way out while the second is computed.
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            auto &values = reinterpret_cast<float(&)[1][Tile::registers]>(accumulators[block]);
            float lse[2], remainder[2];
#pragma unroll
            for (int row = 0; row < 2; row++) {
                lse[row] = at_row(EF_HOPPER_ROW_LSE, 2 * block + row);
                remainder[row] = at_row(EF_HOPPER_ROW_REMAINDER, 2 * block + row) * log2_e;
            }
            // An empty row is 0 whatever its z, so that becomes finite, and its lse +inf.
            if (__any_sync(~0u, isinf(lse[0]) || isinf(lse[1])))
                for_each(values,
                         [&](float &value, int row, int) { value = isinf(lse[row]) ? 0 : value; });
#pragma unroll
            for (float &each : lse) each = isinf(each) ? INFINITY : each;

            // The lse is subtracted before the change of base, so that it cancels a large z
            // exactly.
            for_each(values, [&](float &value, int row, int) {
                value = power_of_two(fmaf(value - lse[row], log2_e, -remainder[row]));
            });
            if (parameters.row_vectors[EF_HOPPER_ROW_FACTOR].dtype) {
                const float factors[] = {at_row(EF_HOPPER_ROW_FACTOR, 2 * block),
                                         at_row(EF_HOPPER_ROW_FACTOR, 2 * block + 1)};
                for_each(values, [&](float &value, int row, int) { value *= factors[row]; });
            }
            store_block<Tile, Element>(parameters, site, accumulators, block);
        }
    }
};

EF_HOPPER_EXP_TILES(EF_HOPPER_KERNEL_PAIR)

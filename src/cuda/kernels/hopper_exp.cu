// y = exp(z - lse - remainder), perhaps times a factor for each row, in the dtype of a and b.
#include "cuda/kernels/hopper_store.cuh"
#include "cuda/kernels/hopper_vectors.cuh"

template <typename Tile, typename Element> struct Epilogue : Vectors<Tile, EF_HOPPER_VECTORS> {
    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators);
        const bool per_column = parameters.lse_per_column;
        if (per_column)
            for_each(accumulators, [&](float &value, int, int column) {
                value = subtract_lse(value, this->at_column(site, EF_HOPPER_LSE, column)) -
                        this->at_column(site, EF_HOPPER_REMAINDER, column);
            });
        float lse[2 * Tile::blocks], remainder[2 * Tile::blocks];
#pragma unroll
        for (int row = 0; row < 2 * Tile::blocks; row++) {
            lse[row] = per_column ? 0 : this->at_row(site, EF_HOPPER_LSE, row);
            remainder[row] = per_column ? 0 : this->at_row(site, EF_HOPPER_REMAINDER, row) * log2_e;
        }
        // The lse is subtracted before the change of base, so that it cancels a large z exactly.
        for_each(accumulators, [&](float &value, int row, int) {
            value = power_of_two(fmaf(subtract_lse(value, lse[row]), log2_e, -remainder[row]));
        });
        if (parameters.vectors[EF_HOPPER_FACTOR].dtype)
            for_each(accumulators, [&](float &value, int row, int) {
                value *= this->at_row(site, EF_HOPPER_FACTOR, row);
            });
        store_tile<Tile, Element>(parameters, site, accumulators);
    }
};

EF_HOPPER_EXP_TILES(EF_HOPPER_KERNEL_PAIR)

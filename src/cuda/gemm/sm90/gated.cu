// hidden = activation(gate) * value. The left half of the tile's B is 64 rows of the gate's weight
// and the right half the same rows of the value's, so partners meet in one thread.
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/subtiles.cuh"

template <typename Tile, typename> struct Epilogue : EpilogueDefaults {
    static_assert(Tile::columns == 2 * piece_columns);
    static constexpr bool pairs_weights = true;

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        const ef_gating &gating = parameters.gating;
        for_each_piece<Tile, 1>(
            parameters, site, site.column / 2, [&](int block, int, const Place &place) {
                const bool exists = has_elements(place);
                Piece hidden;
                update(hidden, [](float) { return 1.0f; });
#pragma unroll 1
                for (int is_value = 0; is_value < 2; is_value++) {
                    Piece values = take_piece<Tile>(site, accumulators, block, is_value);
                    const ef_matrix &bias = is_value ? gating.value_bias : gating.gate_bias;
                    const ef_matrix &saved = is_value ? gating.value : gating.gate;
                    if (bias.dtype && exists) {
                        Fragment<float, 1, 4> row;
                        load_fragment(bias, place, row);
#pragma unroll
                        for (int i = 0; i < 32; i++) values.at[i / 4][i % 4] += row.at[0][i % 4];
                    }
                    if (saved.dtype && exists) store_fragment(saved, place, values);
                    if (!is_value && gating.activation != EF_IDENTITY)
                        activate(values, gating.activation);
                    update(hidden, values, [](float h, float v) { return h * v; });
                }
                if (gating.hidden.dtype && exists) store_fragment(gating.hidden, place, hidden);
            });
    }
};

EF_HOPPER_GATED_TILES(EF_HOPPER_KERNEL_FOR_EITHER)

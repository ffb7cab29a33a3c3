// hidden = activation(gate) * value. The left half of the tile's B is 64 rows of the gate's weight
// and the right half the same rows of the value's, so partners meet in one thread.
#ifndef EF_CUDA_GEMM_EPILOGUE_GATED_CUH
#define EF_CUDA_GEMM_EPILOGUE_GATED_CUH

#include "cuda/gemm/epilogue/subtiles.cuh"

template <typename Tile, typename> struct GatedEpilogue : EpilogueDefaults {
    using Params = ef_gating;
    static_assert(Tile::columns == 2 * subtile_columns);

    __device__ __forceinline__ void finish(const Params &gating, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        for_each_subtile<1>(tile, tile.column / 2, [&](int block, int, const Place &place) {
            const bool exists = has_elements(place);
            Subtile hidden;
            update(hidden, [](float) { return 1.0f; });
#pragma unroll 1
            for (int is_value = 0; is_value < 2; is_value++) {
                Subtile values = take_subtile(tile, accumulators, block, is_value);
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

#endif

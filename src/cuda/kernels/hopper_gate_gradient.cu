// The gate's backward, on accumulators that hold the gradient of hidden = activation(gate) * value.
// It also rebuilds hidden, from which the weight of that same product gets its gradient.
#include "cuda/kernels/hopper_loop.cuh"
#include "cuda/kernels/hopper_pieces.cuh"

template <typename Tile, typename> struct Epilogue : EpilogueDefaults {
    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        prefetch_tile<Tile>(parameters, site, parameters.gating.gate);
        prefetch_tile<Tile>(parameters, site, parameters.gating.value);
    }

    // Half a piece at a time, since four whole ones would not fit beside the accumulators.
    static __device__ __forceinline__ void finish_half(const ef_gating &gating, const Site &site,
                                                       Place place, int half) {
        using Half = Fragment<float, 4, 4>;
        const auto times = [](float a, float b) { return a * b; };
        place.row += 8 * half;
        place.rows -= 4 * half;
        Half slope, value, dhidden;
        load_fragment(gating.gate, place, slope);
        load_fragment(gating.value, place, value);
        read_staged(site, 4 * half, dhidden);

        Half active = slope;
        if (gating.activation == EF_IDENTITY) {
            update(slope, [](float) { return 1.0f; });
        } else {
            activate(active, gating.activation);
            differentiate(slope, gating.activation);
        }
        update(slope, value, times);
        update(slope, dhidden, times);
        store_fragment(gating.dgate, place, slope);
        update(dhidden, active, times);
        store_fragment(gating.dvalue, place, dhidden);
        update(value, active, times);
        if (gating.hidden.dtype) store_fragment(gating.hidden, place, value);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        for_each_piece<Tile, Tile::columns / piece_columns>(
            parameters, site, site.column, [&](int block, int across, const Place &place) {
                stage_piece<Tile>(site, accumulators, block, across);
#pragma unroll 1
                for (int half = 0; half < 2; half++)
                    finish_half(parameters.gating, site, place, half);
            });
    }
};

EF_HOPPER_GATE_GRADIENT_TILES(EF_HOPPER_KERNEL_FOR_EITHER)

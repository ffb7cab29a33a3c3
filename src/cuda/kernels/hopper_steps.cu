// Any other epilogue, into any dtype and strides.
#include "cuda/kernels/hopper_pieces.cuh"
#include "cuda/kernels/hopper_vectors.cuh"

template <typename Tile, typename> struct Epilogue : Vectors<Tile, 1> {
    static constexpr bool is_linear = true;

    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        Vectors<Tile, 1>::prepare(parameters, site);
#pragma unroll 1
        for (int i = 0; i < parameters.epilogue.step_count; i++)
            if (parameters.epilogue.steps[i].kind != EF_STEP_STORE)
                prefetch_tile<Tile>(parameters, site, parameters.epilogue.steps[i].operand);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators);
        for_each_piece<Tile, Tile::columns / piece_columns>(
            parameters, site, site.column, [&](int block, int across, const Place &place) {
                Piece values = take_piece<Tile>(site, accumulators, block, across);
                run_steps(parameters.epilogue, place, values);
            });
    }
};

EF_HOPPER_STEPS_TILES(EF_HOPPER_KERNEL_FOR_EITHER)

// Any other epilogue, into any dtype and strides.
#include "cuda/gemm/sm90/store.cuh"
#include "cuda/gemm/sm90/subtiles.cuh"
#include "cuda/gemm/sm90/vectors.cuh"

template <typename Tile, typename> struct Epilogue : Vectors<Tile, 1> {
    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        Vectors<Tile, 1>::prepare(parameters, site);
#pragma unroll 1
        for (int i = 0; i < parameters.epilogue.op_count; i++)
            if (parameters.epilogue.ops[i].kind != EF_OP_STORE)
                prefetch_tile<Tile>(parameters, site, parameters.epilogue.ops[i].operand);
    }

    // An activation alone does not care where its values lie, so they stay in their lanes.
    static __device__ __forceinline__ void
    activate_piece(const ef_hopper_parameters &parameters, const Site &site,
                   const typename Tile::Accumulators &accumulators, int block, int across) {
        Fragment<float, 1, piece_columns / 2> values;
        with_piece<Tile>(accumulators, block, across, [&](const float *registers) {
#pragma unroll
            for (int i = 0; i < piece_columns / 2; i++) values.at[0][i] = registers[i];
        });
        activate(values, parameters.activation);
        const int row = site.row + site.warp_row(block),
                  column = site.column + across * piece_columns;
        if (parameters.dtype == EF_BF16)
            store_span<Tile, __nv_bfloat16, piece_columns>(parameters, site, values.at[0], row,
                                                           column);
        else
            store_span<Tile, __half, piece_columns>(parameters, site, values.at[0], row, column);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        constexpr int pieces_across = Tile::columns / piece_columns;
        this->form_logits(parameters, site, accumulators);
        if (parameters.activation != EF_IDENTITY)
            for_each_piece<Tile, pieces_across>(
                parameters, site, site.column, [&](int block, int across, const Place &) {
                    activate_piece(parameters, site, accumulators, block, across);
                });
        else
            for_each_piece<Tile, pieces_across>(
                parameters, site, site.column, [&](int block, int across, const Place &place) {
                    Piece values = take_piece<Tile>(site, accumulators, block, across);
                    if (has_elements(place)) run_steps(parameters.epilogue, place, values);
                });
    }
};

EF_HOPPER_OPS_TILES(EF_HOPPER_KERNEL_FOR_EITHER)

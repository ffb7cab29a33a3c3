// Any list of elementwise ops, interpreted at run time, into a y of any dtype and strides.
#ifndef EF_CUDA_GEMM_EPILOGUE_OPS_CUH
#define EF_CUDA_GEMM_EPILOGUE_OPS_CUH

#include "cuda/gemm/epilogue/subtiles.cuh"
#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename> struct OpsEpilogue : Vectors<Tile, 1> {
    using Params = ef_ops_params;

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        Vectors<Tile, 1>::prepare(params, tile);
#pragma unroll 1
        for (int i = 0; i < params.rest.op_count; i++)
            if (params.rest.ops[i].kind != EF_OP_STORE)
                prefetch_tile(tile, params.rest.ops[i].operand);
    }

    // An activation alone does not care where its values lie, so they stay in their lanes.
    static __device__ __forceinline__ void
    activate_subtile(const Params &params, const Tile &tile,
                     const typename Tile::Accumulators &accumulators, int block, int across) {
        Fragment<float, 1, subtile_columns / 2> values;
        with_subtile<Tile>(accumulators, block, across, [&](const float *registers) {
#pragma unroll
            for (int i = 0; i < subtile_columns / 2; i++) values.at[0][i] = registers[i];
        });
        activate(values, params.activation);
        const int row = tile.row + tile.warp_row(block),
                  column = tile.column + across * subtile_columns;
        if (tile.shape.dtype == EF_BF16)
            store_span<__nv_bfloat16, subtile_columns>(tile, values.at[0], row, column);
        else
            store_span<__half, subtile_columns>(tile, values.at[0], row, column);
    }

    static __device__ __forceinline__ void
    store_logits(const Tile &tile, const typename Tile::Accumulators &accumulators) {
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
            if (tile.shape.dtype == EF_BF16)
                store_block<__nv_bfloat16>(tile, accumulators, block);
            else
                store_block<__half>(tile, accumulators, block);
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        constexpr int subtiles_across = Tile::columns / subtile_columns;
        this->form_logits(params.logits, tile, accumulators);
        if (__builtin_expect(tile.has_second(), 0)) store_logits(tile.second(), accumulators);
        if (params.activation != EF_IDENTITY)
            for_each_subtile<subtiles_across>(
                tile, tile.column, [&](int block, int across, const Place &) {
                    activate_subtile(params, tile, accumulators, block, across);
                });
        else
            for_each_subtile<subtiles_across>(
                tile, tile.column, [&](int block, int across, const Place &place) {
                    Subtile values = take_subtile(tile, accumulators, block, across);
                    if (has_elements(place)) run_ops(params.rest, place, values);
                });
    }
};

#endif

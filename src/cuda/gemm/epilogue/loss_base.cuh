// What the epilogues of the loss have in common. They finish a block of 64 rows at a time, of which
// a thread holds two.
#ifndef EF_CUDA_GEMM_EPILOGUE_LOSS_BASE_CUH
#define EF_CUDA_GEMM_EPILOGUE_LOSS_BASE_CUH

#include "cuda/common/softcap.cuh"
#include "cuda/gemm/epilogue/vectors.cuh"
#include "cuda/rows/loss/scores.cuh"

// Whether all the values of the warp are.
template <int Count> __device__ __forceinline__ bool are_below_cap(const float (&y)[Count]) {
    return !__any_sync(~0u, reaches_cap(y));
}

template <typename Tile> struct LossBase : Vectors<Tile, 2> {
    using Params = ef_loss_params;
    static_assert(EF_LOSS_TILES % Tile::columns == 0 && Tile::span == Tile::columns &&
                  Tile::blocks == 2);
    using Block = float[1][Tile::registers];

    // Under a softcap the accumulators are y = 2 z / cap. Few blocks hold a logit above the cap. A
    // tanh has the same bits whether its block does or not.
    static __device__ __forceinline__ void take_tanh(Block &values) {
        if (__builtin_expect(are_below_cap(values[0]), true))
            for_each(values, [](float &y, int, int) { y = TanhBelowCap()(y); });
        else
            for_each(values, [](float &y, int, int) { y = tanh_anywhere(y); });
    }

    // Calls finish(block, values) with the scores of each block, from what form_logits has left.
    template <typename Finish>
    static __device__ __forceinline__ void for_blocks(const ef_loss_tiles &loss,
                                                      typename Tile::Accumulators &accumulators,
                                                      Finish finish) {
        // Rolled, because the options make this more code than the instruction cache holds twice.
        Block &values = reinterpret_cast<Block &>(accumulators[0]);
#pragma unroll 1
        for (int block = 0;; block++) {
            if (loss.capped) take_tanh(values);
            if (loss.outer_scale != 1)
                for_each(values, [&](float &value, int, int) {
                    value = rounded_product(value, loss.outer_scale);
                });
            finish(block, values);
            if (block == 1) break;
#pragma unroll
            for (int i = 0; i < Tile::registers; i++) values[0][i] = accumulators[1][i];
        }
    }

    // Rows past the last get the last one's.
    static __device__ __forceinline__ ef_tile_token &
    token_of(const Params &params, const Tile &tile, int block, int row) {
        return params.loss
            .tokens[min(tile.row + tile.thread_row(2 * block + row), tile.shape.m - 1)];
    }

    // The token's column as an offset of for_each; past the tile if the tile lacks it.
    static __device__ __forceinline__ int offset_of(const Params &params, const Tile &tile,
                                                    int target) {
        const unsigned column = target - params.loss.first_column - tile.column;
        return column < Tile::columns ? column - tile.thread_column() : Tile::columns;
    }

    static __device__ __forceinline__ float class_weight(const Params &params, const Tile &tile,
                                                         int column) {
        return params.logits.vectors[EF_COLUMN_CLASS_WEIGHT].dtype
                   ? Vectors<Tile, 2>::at_column(tile, EF_COLUMN_CLASS_WEIGHT, column)
                   : 1;
    }

    template <typename Element>
    static __device__ __forceinline__ void store(Tile tile, int block, const Block &values) {
        tile.lane = fresh_lane(); // or the addresses are computed early, and spilled
        store_span<Element, Tile::span>(tile, values[0], tile.row + tile.warp_row(block),
                                        tile.column);
        __syncwarp();
    }
};

#endif

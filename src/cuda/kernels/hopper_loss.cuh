// What the epilogues of the loss have in common. They finish a block of 64 rows at a time, of which
// a thread holds two.
#ifndef EF_CUDA_KERNELS_HOPPER_LOSS_CUH
#define EF_CUDA_KERNELS_HOPPER_LOSS_CUH

#include "cuda/kernels/hopper_store.cuh"
#include "cuda/kernels/hopper_vectors.cuh"
#include "cuda/kernels/loss_scores.cuh"

// The vector after the bias holds the class weights.
template <typename Tile> struct LossEpilogue : Vectors<Tile, 2> {
    static_assert(Tile::columns == EF_HOPPER_LOSS_COLUMNS && Tile::span == Tile::columns);
    using Block = float[1][Tile::registers];

    // Calls finish(block, values) with the scores of each block.
    template <typename Finish>
    __device__ __forceinline__ void
    for_blocks(const ef_hopper_parameters &parameters, const Site &site,
               typename Tile::Accumulators &accumulators, Finish finish) const {
        const ef_hopper_loss &loss = parameters.loss;
        if (parameters.vectors[0].dtype || parameters.vectors[1].dtype)
            this->form_logits(parameters, site, accumulators);
        if (loss.capped)
            for_each(accumulators,
                     [&](float &value, int, int) { value = tanhf(value * loss.inner_scale); });
        if (loss.outer_scale != 1)
            for_each(accumulators, [&](float &value, int, int) {
                value = rounded_product(value, loss.outer_scale);
            });
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
            finish(block, reinterpret_cast<Block &>(accumulators[block]));
    }

    // Rows past the last get the last one's.
    static __device__ __forceinline__ ef_hopper_token &
    token_of(const ef_hopper_parameters &parameters, const Site &site, int block, int row) {
        return parameters.loss
            .tokens[min(site.row + site.thread_row(2 * block + row), parameters.rows - 1)];
    }

    // The token's column as an offset of for_each; past the tile if the tile lacks it.
    static __device__ __forceinline__ int offset_of(const ef_hopper_parameters &parameters,
                                                    const Site &site, int target) {
        const unsigned column = target - parameters.loss.first_column - site.column;
        return column < Tile::columns ? column - site.thread_column() : Tile::columns;
    }

    static __device__ __forceinline__ float class_weight(const ef_hopper_parameters &parameters,
                                                         const Site &site, int column) {
        return parameters.vectors[1].dtype ? Vectors<Tile, 2>::at_column(site, 1, column) : 1;
    }

    // Saturating turns the NaN of inf * 0 into 0.
    static __device__ __forceinline__ float slope_at(const ef_hopper_loss &loss, float score) {
        const float capped = __saturatef(fabsf(score) * loss.inverse_cap);
        return fmaf(-capped, capped, 1);
    }

    template <typename Element>
    static __device__ __forceinline__ void store(const ef_hopper_parameters &parameters,
                                                 const Site &site, int block, const Block &values) {
        store_span<Tile, Element>(parameters, site, values[0], site.row + site.warp_row(block),
                                  site.column);
        __syncwarp();
    }
};

#endif

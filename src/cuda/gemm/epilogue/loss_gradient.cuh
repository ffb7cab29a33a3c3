// The gradient of a cross-entropy by its logits, which are recomputed, from the lse of a forward.
#ifndef EF_CUDA_GEMM_EPILOGUE_LOSS_GRADIENT_CUH
#define EF_CUDA_GEMM_EPILOGUE_LOSS_GRADIENT_CUH

#include "cuda/gemm/epilogue/loss_base.cuh"

template <typename Tile, typename Element> struct LossGradientEpilogue : LossBase<Tile> {
    using Params = ef_loss_params;
    using Base = LossBase<Tile>;
    using Block = typename Base::Block;

    // Keeps what rounding takes from each target's entry; see ef_target_residuals. A thread's
    // entries are 0 unless it holds its row's target.
    static __device__ __forceinline__ void keep_residuals(const Params &params, const Tile &tile,
                                                          int block, const float (&entries)[2]) {
        constexpr ef_dtype dtype = std::is_same_v<Element, __half> ? EF_F16 : EF_BF16;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int index = tile.row + tile.thread_row(2 * block + row);
            if (params.loss.residuals && entries[row] != 0 && index < tile.shape.m)
                params.loss.residuals[index] = residual_of(entries[row], dtype);
        }
    }

    static __device__ __forceinline__ void finish_block(const Params &params, const Tile &tile,
                                                        int block, Block &values) {
        const ef_loss_tiles &loss = params.loss;
        ef_coefficients terms[2];
        int offsets[2];
        bool is_padding[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const ef_tile_token &token = Base::token_of(params, tile, block, row);
            terms[row] = {token.lse,      token.remainder, token.probability,
                          token.surprise, token.uniform,   token.target_term};
            offsets[row] = Base::offset_of(params, tile, token.target);
            is_padding[row] = token.target == EF_NO_TOKEN;
        }

        const bool is_rare =
            is_padding[0] || is_padding[1] || min(offsets[0], offsets[1]) < Tile::columns;
        if (loss.is_plain && !__any_sync(~0u, is_rare)) {
            for_each(values, [&](float &value, int row, int) {
                const ef_coefficients &own = terms[row];
                const float probability =
                    power_of_two(fmaf(value - own.lse, log2_e, -own.remainder * log2_e));
                value = fmaf(probability, own.probability, -own.uniform);
            });
        } else {
            float entries[2] = {};
            for_each(values, [&](float &value, int row, int column) {
                const float below = (value - terms[row].lse) - terms[row].remainder;
                const float gradient = ef_gradient_of(&terms[row], below, exponential(below),
                                                      Base::class_weight(params, tile, column),
                                                      column == offsets[row]) *
                                       slope_of_cap(value, loss.inverse_cap);
                value = is_padding[row] ? 0 : gradient;
                entries[row] = column == offsets[row] ? gradient : entries[row];
            });
            keep_residuals(params, tile, block, entries);
        }
        Base::template store<Element>(tile, block, values);
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(params.logits, tile, accumulators, params.logits.scale);
        Base::for_blocks(params.loss, accumulators, [&](int block, Block &scores) {
            finish_block(params, tile, block, scores);
        });
    }
};

#endif

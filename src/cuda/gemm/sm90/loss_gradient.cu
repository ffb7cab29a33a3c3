// The gradient of the logits, from the lse of an earlier forward.
#include "cuda/gemm/sm90/loss.cuh"

template <typename Tile, typename Element> struct Epilogue : LossEpilogue<Tile> {
    using Base = LossEpilogue<Tile>;
    using Block = typename Base::Block;

    // A thread's entries are 0 unless it holds its row's target.
    static __device__ __forceinline__ void keep_residuals(const ef_hopper_parameters &parameters,
                                                          const Site &site, int block,
                                                          const float (&entries)[2]) {
        constexpr ef_dtype dtype = std::is_same_v<Element, __half> ? EF_F16 : EF_BF16;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int index = site.row + site.thread_row(2 * block + row);
            if (parameters.loss.residuals && entries[row] != 0 && index < parameters.rows)
                parameters.loss.residuals[index] = residual_of(entries[row], dtype);
        }
    }

    static __device__ __forceinline__ void finish_block(const ef_hopper_parameters &parameters,
                                                        const Site &site, int block,
                                                        Block &values) {
        const ef_hopper_loss &loss = parameters.loss;
        ef_coefficients terms[2];
        int offsets[2];
        bool is_padding[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const ef_hopper_token &token = Base::token_of(parameters, site, block, row);
            terms[row] = {token.lse,      token.remainder, token.probability,
                          token.surprise, token.uniform,   token.target_term};
            offsets[row] = Base::offset_of(parameters, site, token.target);
            is_padding[row] = token.target == EF_HOPPER_NO_TOKEN;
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
                                                      Base::class_weight(parameters, site, column),
                                                      column == offsets[row]) *
                                       Base::slope_at(loss, value);
                value = is_padding[row] ? 0 : gradient;
                entries[row] = column == offsets[row] ? gradient : entries[row];
            });
            keep_residuals(parameters, site, block, entries);
        }
        Base::template store<Element>(parameters, site, block, values);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators, parameters.scale);
        Base::for_blocks(parameters.loss, accumulators, [&](int block, Block &scores) {
            finish_block(parameters, site, block, scores);
        });
    }
};

EF_HOPPER_LOSS_GRADIENT_TILES(EF_HOPPER_KERNEL_PAIR)

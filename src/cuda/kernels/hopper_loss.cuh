// What the epilogues of the loss have in common. They finish a block of 64 rows at a time, of which
// a thread holds two.
#ifndef EF_CUDA_KERNELS_HOPPER_LOSS_CUH
#define EF_CUDA_KERNELS_HOPPER_LOSS_CUH

#include "cuda/kernels/hopper_store.cuh"
#include "cuda/kernels/hopper_vectors.cuh"
#include "cuda/kernels/loss_scores.cuh"

// The minimax fit of tanh(x) / x in x^2, for |x| <= 1. Its own error is 0.1 * 2^-24.
__device__ __forceinline__ float tanh_up_to_one(float x) {
    constexpr float coefficients[] = {
        -0.000358451536f, 0.00230136304f, -0.00794610474f, 0.0214866567f,
        -0.0538798012f,   0.133323446f,   -0.333332956f,   1};
    const float square = x * x;
    float polynomial = coefficients[0];
#pragma unroll
    for (int i = 1; i < 8; i++) polynomial = fmaf(polynomial, square, coefficients[i]);
    return rounded_product(polynomial, x);
}

// The vector after the bias holds the class weights.
template <typename Tile> struct LossEpilogue : Vectors<Tile, 2> {
    static_assert(Tile::columns == EF_HOPPER_LOSS_COLUMNS && Tile::span == Tile::columns &&
                  Tile::blocks == 2);
    using Block = float[1][Tile::registers];

    // Most logits lie below the cap. The others are put right in groups that are small enough for
    // the registers.
    static __device__ __forceinline__ void take_tanh(Block &values, float scale) {
        constexpr int group = 8;
#pragma unroll
        for (int first = 0; first < Tile::registers; first += group) {
            float *const results = values[0] + first;
            float arguments[group], largest = 0;
#pragma unroll
            for (int i = 0; i < group; i++) {
                arguments[i] = results[i] * scale;
                largest = fmaxf(largest, fabsf(arguments[i]));
                results[i] = tanh_up_to_one(arguments[i]);
            }
            if (__builtin_expect(__all_sync(~0u, largest <= 1), true)) continue;
#pragma unroll
            for (int i = 0; i < group; i++) {
                const float tail = reciprocal(power_of_two(arguments[i] * (2 * log2_e)) + 1);
                results[i] = fabsf(arguments[i]) <= 1 ? results[i] : fmaf(-2, tail, 1);
            }
        }
    }

    // Calls finish(block, values) with the scores of each block.
    template <typename Finish>
    __device__ __forceinline__ void
    for_blocks(const ef_hopper_parameters &parameters, const Site &site,
               typename Tile::Accumulators &accumulators, Finish finish) const {
        const ef_hopper_loss &loss = parameters.loss;
        if (parameters.vectors[0].dtype || parameters.vectors[1].dtype)
            this->form_logits(parameters, site, accumulators);
        // Rolled, because the options make this more code than the instruction cache holds twice.
        Block &values = reinterpret_cast<Block &>(accumulators[0]);
#pragma unroll 1
        for (int block = 0; block < Tile::blocks; block++) {
            if (loss.capped) take_tanh(values, loss.inner_scale);
            if (loss.outer_scale != 1)
                for_each(values, [&](float &value, int, int) {
                    value = rounded_product(value, loss.outer_scale);
                });
            finish(block, values);
#pragma unroll
            for (int i = 0; i < Tile::registers; i++) values[0][i] = accumulators[1][i];
        }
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

// y = scale * a * b^T + bias, perhaps times one f32 from the device and plus a matrix, all in the
// dtype of a and b.
#ifndef EF_CUDA_GEMM_EPILOGUE_BIAS_CUH
#define EF_CUDA_GEMM_EPILOGUE_BIAS_CUH

#include "cuda/gemm/epilogue/staged_rows.cuh"
#include "cuda/gemm/epilogue/subtiles.cuh"
#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename Element> struct BiasEpilogue : Vectors<Tile, 1> {
    using Params = ef_bias_params;

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        Vectors<Tile, 1>::prepare(params, tile);
        if (__builtin_expect(params.addend.dtype, 0)) prefetch_tile(tile, params.addend);
    }

    static __device__ __forceinline__ void add(const Tile &tile, const ef_matrix &addend,
                                               typename Tile::Accumulators &accumulators) {
        const StagedRows<Tile::span, Tile> staged{tile};
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
#pragma unroll
            for (int first = 0; first < Tile::columns; first += Tile::span) {
                const int top = tile.row + tile.warp_row(block), left = tile.column + first;
                staged.claim();
                staged.request(addend, top, tile.end(tile.column) - left, [&](int down) {
                    return tile.batch * addend.batch_stride + (top + down) * addend.row_stride +
                           left;
                });
                staged.await();
#pragma unroll
                for (int across = 0; across < Tile::span; across += 16) {
                    float terms[8];
                    staged.template read<Element>(across, terms);
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        accumulators[block][(first + across) / 2 + i] += terms[i];
                }
            }
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(params.logits, tile, accumulators);
        const ef_matrix &factor = params.factor;
        if (factor.dtype) {
            const float number = *reinterpret_cast<const float *>(factor.data);
            for_each(accumulators, [&](float &value, int, int) { value *= number; });
        }
        if (__builtin_expect(params.addend.dtype, 0)) add(tile, params.addend, accumulators);
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
            store_block<Element>(tile, accumulators, block);
    }
};

#endif

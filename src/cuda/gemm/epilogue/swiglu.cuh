// `gated` for SiLU without biases, into rows of the operands' dtype. Its values stay in their
// lanes, which leaves it the registers for a wide tile. The first store takes hidden, and any
// second one the gates and the values, as a batch of two.
#ifndef EF_CUDA_GEMM_EPILOGUE_SWIGLU_CUH
#define EF_CUDA_GEMM_EPILOGUE_SWIGLU_CUH

#include "cuda/common/pointwise_math.cuh"
#include "cuda/gemm/epilogue/tile.cuh"

template <typename Tile, typename Element> struct SwigluEpilogue : EpilogueDefaults {
    using Params = ef_gating;
    static constexpr int columns = Tile::columns / 2; // of each of the three
    static_assert(Tile::span < columns && columns <= 2 * Tile::span);

    static __device__ __forceinline__ void store(Tile tile, int batch, int block,
                                                 const float *values) {
        const int row = tile.row + tile.warp_row(block), column = tile.column / 2;
        tile.batch = batch;
        store_span<Element, Tile::span>(tile, values, row, column);
        __syncwarp();
        store_span<Element, columns - Tile::span>(tile, values + Tile::span / 2, row,
                                                  column + Tile::span);
        __syncwarp();
    }

    // The activation comes between two stores, so that the second finds the staging memory free.
    __device__ __forceinline__ void finish(const Params &, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            float *const gates = accumulators[block], *const values = gates + columns / 2;
            if (tile.has_second()) store(tile.second(), 0, block, gates);
#pragma unroll
            for (int i = 0; i < columns / 2; i++) gates[i] *= sigmoid(gates[i]);
            if (tile.has_second()) store(tile.second(), 1, block, values);
#pragma unroll
            for (int i = 0; i < columns / 2; i++) gates[i] *= values[i];
            store(tile, 0, block, gates);
        }
    }
};

#endif

// y = scale * a * b^T + bias, perhaps times one f32 from the device, in the dtype of a and b.
#ifndef EF_CUDA_GEMM_EPILOGUE_BIAS_CUH
#define EF_CUDA_GEMM_EPILOGUE_BIAS_CUH

#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename Element> struct BiasEpilogue : Vectors<Tile, 1> {
    using Params = ef_bias_params;

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(params.logits, tile, accumulators);
        const ef_matrix &factor = params.factor;
        if (factor.dtype) {
            const float number = *reinterpret_cast<const float *>(factor.data);
            for_each(accumulators, [&](float &value, int, int) { value *= number; });
        }
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
            store_block<Element>(tile, accumulators, block);
    }
};

#endif

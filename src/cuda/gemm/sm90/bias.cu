// y = scale * a * b^T + bias, perhaps times one f32 from the device, in the dtype of a and b.
#include "cuda/gemm/sm90/store.cuh"
#include "cuda/gemm/sm90/vectors.cuh"

template <typename Tile, typename Element> struct Epilogue : Vectors<Tile, 1> {
    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators);
        const ef_matrix &factor = parameters.row_vectors[EF_HOPPER_ROW_FACTOR];
        if (factor.dtype) {
            const float number = *reinterpret_cast<const float *>(factor.data);
            for_each(accumulators, [&](float &value, int, int) { value *= number; });
        }
        store_tile<Tile, Element>(parameters, site, accumulators);
    }
};

EF_HOPPER_BIAS_TILES(EF_HOPPER_KERNEL_PAIR)

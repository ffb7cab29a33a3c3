// What a forward stores in place of exp(score - offset), where that will not do.
//
// A tile that cannot keep its row's offset is stored relative to its own maximum. So is every tile
// in f16, which has too little range for anything else.
#ifndef EF_CUDA_GEMM_EPILOGUE_LOSS_OFFSET_CUH
#define EF_CUDA_GEMM_EPILOGUE_LOSS_OFFSET_CUH

#include "math/loss_offset.h"

__device__ __forceinline__ float tile_offset(float maximum, float offset) {
    return ef_keeps_offset(maximum, offset) ? offset : maximum;
}

// What exp(score - tile_offset) is multiplied by, to use the whole range of f16.
__device__ __forceinline__ float boost_for(bool is_f16) { return is_f16 ? 0x1p15f : 1; }

// Smoothing under a softcap needs each score's slope once the lse is known. The logarithm of a
// stored exponential gives the score to within 2^-9, which is too coarse for the slope near the
// cap. So a score within 1 of the cap is stored as that margin instead, which gives both to a
// rounding.
//
// Exponentials are positive, so a margin m is stored as -m, or at the lower cap as -2^64 m.
struct CapMargin {
    float margin;
    bool is_upper;

    static __device__ __forceinline__ float store(float score, float cap, float otherwise) {
        const float margin = cap - fabsf(score);
        return margin < 1 ? margin * (score > 0 ? -1 : -0x1p64f) : otherwise;
    }

    __device__ __forceinline__ explicit CapMargin(float stored) : is_upper(stored > -2) {
        margin = stored * (is_upper ? -1 : -0x1p-64f);
    }

    __device__ __forceinline__ float score(float cap) const {
        return is_upper ? cap - margin : margin - cap;
    }

    __device__ __forceinline__ float slope(float inverse_cap) const {
        return margin * inverse_cap * (2 - margin * inverse_cap);
    }
};

#endif
